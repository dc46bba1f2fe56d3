PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo bench test lint docs install ci-oldest ci-newest

demo: install
	$(BIN)/python examples/train_digits.py

bench: install
	$(BIN)/python -m benchmarks

test: install
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

# For Python 3.11: everything, with the oldest JAX that we declare and with all references.
ci-oldest: install
	$(BIN)/python -m pip install -q -e ".[addons]" jax==0.10.2 jaxlib==0.10.2 torch==2.13.0 transformers
	$(MAKE) lint docs
	XLJAX_REQUIRE_TORCH=1 XLJAX_REQUIRE_DOT=1 $(MAKE) test
	$(BIN)/python -m benchmarks.gpt2 --check generation

# For Python 3.13: the tests, with the newest JAX.
ci-newest: install
	$(BIN)/python -m pip install -q --upgrade jax jaxlib
	XLJAX_REQUIRE_DOT=1 $(MAKE) test
