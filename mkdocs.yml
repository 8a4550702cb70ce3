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
  - Start: [index.md, tutorial.md, commands.md, glossary.md]
  - Data: [data.md, files.md, mixtures.md, preparation.md, annotate.md]
  - Studies: [experiments.md, sweeps.md, reports.md, study.md, compare.md, evaluation.md]
  - Training: [configuration.md, watching.md, checkpoints.md, models.md, lora.md, optimizers.md, lightning.md]
  - Other tasks: [chat.md, classification.md, text-to-text.md, masked-lm.md]
  - Using a model: [generate.md, exports.md]
  - Hardware: [gpu.md, multi-device.md, tpu.md, mlu.md, clusters.md, buckets.md, doctor.md, performance.md]
  - Reference: [troubleshooting.md, privacy.md, reference.md, bsmetadata.md]
  - Contributors: [architecture.md, internals.md]
