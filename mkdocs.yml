site_name: Refluent
docs_dir: build/manual  # `make docs` gathers the pages there, laid out as in the repository.
site_dir: build/site
use_directory_urls: false
theme: readthedocs

nav:
  - Overview: README.md
  - Kernels:
      - docs/tutorial-kernel.md
      - docs/kernels.md
      - docs/language.md
      - docs/refusals.md
      - docs/porting-from-numba.md
  - Cells:
      - docs/tutorial-cell.md
      - docs/tutorial-linear.md
      - docs/recurrence.md
  - Models:
      - docs/tutorial-model.md
      - docs/models.md
      - docs/from-flux.md
  - docs/api.md
  - The project:
      - docs/benchmarks.md
      - docs/amd.md
      - docs/architecture.md
      - CHANGELOG.md

validation:
  anchors: warn
  omitted_files: warn

markdown_extensions: [pycon, pymdownx.superfences]  # The first renders the docstrings' examples.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            show_source: false
            show_root_heading: true
            docstring_options: {warnings: false}
