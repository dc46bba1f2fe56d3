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
  - Programs:
      - programs.md
      - ops.md
      - autodiff.md
      - sessions.md
      - replication.md
      - remote.md
      - patterns.md
      - pipelines.md
      - devices.md
  - Going parallel:
      - training.md
      - partitioning.md
  - Tools:
      - jax.md
      - debugging.md
      - mistakes.md
      - reports.md
      - checkpoints.md
      - gpt2.md
      - llama.md
  - PopXL:
      - porting.md
      - popart.md
  - Size and speed:
      - scaling.md
      - performance.md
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
  - architecture.md
