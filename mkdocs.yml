site_name: xljax
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: public
            heading_level: 1
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Train a JAX model in parallel:
      - training.md
      - llama.md
  - Run a PopXL program:
      - porting.md
      - popart.md
  - Write a program:
      - programs.md
      - ops.md
      - autodiff.md
      - sessions.md
      - jax.md
      - patterns.md
  - Make a program parallel:
      - partitioning.md
      - replication.md
      - pipelines.md
      - remote.md
      - gpt2.md
  - Find a mistake:
      - debugging.md
      - mistakes.md
  - See what it costs:
      - reports.md
      - performance.md
  - Run a long or large job:
      - checkpoints.md
      - devices.md
      - scaling.md
  - limits.md
  - Reference:
      - xljax: reference/xljax.md
      - ops: reference/ops.md
      - ops.collectives: reference/collectives.md
      - ops.var_updates: reference/var_updates.md
      - transforms: reference/transforms.md
      - trees: reference/trees.md
      - parallel: reference/parallel.md
      - report: reference/report.md
      - testing: reference/testing.md
      - device: reference/device.md
      - errors: reference/errors.md
      - Utilities: reference/utilities.md
      - reference/popart.md
  - architecture.md
