name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  XLJAX_REQUIRE_DOT: "1"

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - python: "3.11"
            run: |
              make references lint docs
              XLJAX_REQUIRE_TORCH=1 make demo test
              .venv/bin/python -m benchmarks.gpt2 --check generation
          - { python: "3.12", run: make demo test }
          - { python: "3.13", run: make demo test }
          - { python: "3.14", run: make demo test }
          - python: "3.14"
            jax: newest
            run: XLJAX_SKIP_BROKEN_LIBRARIES=1 make newest-jax test
    name: Python ${{ matrix.python }}, ${{ matrix.jax || 'pinned' }} JAX
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - run: sudo apt-get update && sudo apt-get install -y graphviz
      - run: ${{ matrix.run }}
