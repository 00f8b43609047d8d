# The manual's site, which `make docs` builds with Zensical.
site_name: confser
site_description: Save a training run and get exactly that run back.

theme:
  font: false  # The system's fonts, so that a page loads nothing from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

validation:
  invalid_links: true
  invalid_link_anchors: true

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [docs/.site/griffe_confser.py]
            filters: public
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - Guides:
      - accelerate.md
      - architecture.md
      - buckets.md
      - changing-models.md
      - checkpoints.md
      - cli.md
      - config-files.md
      - configs.md
      - distributed.md
      - dl4j-names.md
      - dl4j.md
      - existing-classes.md
      - folders.md
      - format.md
      - golden-files.md
      - incremental.md
      - jax.md
      - layers.md
      - lightning.md
      - loaders.md
      - losses.md
      - optimizers.md
      - other-checkpoints.md
      - performance.md
      - preprocessors.md
      - promises.md
      - pytorch.md
      - training.md
      - transformers.md
      - versions.md
      - weights.md
  - API:
      - api/checkpoints.md
      - api/configs.md
      - api/optimizers.md
      - api/training.md
      - api/networks.md
      - api/preprocessors.md
      - api/errors.md
      - api/testing.md
      - api/torch.md
      - api/lightning.md
      - api/transformers.md
      - api/jax.md
      - api/weights.md
      - api/dl4j.md
