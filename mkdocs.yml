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
  - Start here: index.md
  - tutorial.md
  - Resume a run:
      - guides/pytorch.md
      - guides/lightning.md
      - guides/transformers.md
      - guides/jax.md
      - guides/distributed.md
  - Store checkpoints:
      - guides/checkpoints.md
      - guides/folders.md
      - guides/buckets.md
      - guides/other-formats.md
  - Change your code:
      - guides/configs.md
      - guides/versions.md
      - guides/changing-models.md
      - guides/testing.md
      - guides/extending.md
  - Train without a framework:
      - guides/training.md
      - guides/networks.md
      - guides/optimizers.md
      - guides/dl4j.md
  - Reference:
      - reference/promises.md
      - reference/cli.md
      - reference/restoring.md
      - reference/loaders.md
      - reference/frameworks.md
      - reference/ranks.md
      - reference/storage.md
      - reference/configs.md
      - reference/migrations.md
      - reference/trainer.md
      - reference/dl4j.md
      - performance.md
      - format.md
      - architecture.md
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
