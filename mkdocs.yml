site_name: anyops
theme: readthedocs
nav:
  - index.md
  - reference.md
  - vectorize.md
  - conventions.md
  - migrating.md
  - spectra.md
  - recipes.md
  - dask.md
  - frameworks.md
  - gpu.md
  - backends.md
  - conformance.md
  - performance.md
  - architecture.md
exclude_docs: support/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_signature_annotations: false
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
validation:
  anchors: warn
