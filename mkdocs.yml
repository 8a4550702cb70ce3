site_name: metalm
site_dir: build/site
use_directory_urls: false # So that the site opens from a folder, with no server.
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another site.
extra_css: [site.css]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            preload_modules: [callbacks, datamodules, lightning_modules]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members: false
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false}
nav:
  - index.md
  - tutorial.md
  - Data: [data.md, files.md, mixtures.md, preparation.md, annotate.md]
  - Studies: [experiments.md, reports.md, evaluation.md]
  - Training: [configuration.md, chat.md, tasks.md, models.md, lightning.md, checkpoints.md]
  - Hardware: [devices.md, clusters.md, tpu.md, performance.md]
  - Reference: [reference.md, bsmetadata.md, architecture.md]
