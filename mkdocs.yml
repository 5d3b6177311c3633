site_name: marl
site_description: Multi-agent reinforcement learning on TorchRL, for studying how agents learn to communicate
site_dir: build/site
use_directory_urls: false  # So that the pages also open as plain files.

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

hooks: [docs/hooks.py]
watch: [README.md, marl]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Read the source, and never import torch.
            docstring_options: {warn_missing_types: false, warn_unknown_params: true}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - A first study: first-study.md
      - Probing a language: source/experiments/examples/language.ipynb.md
      - hummingbird.md
      - coming-from.md
  - How-to:
      - parts.md
      - Games and data:
          - writing-an-env.md
          - own-data.md
          - perception.md
          - pointers.md
          - Other envs: other-envs.md
          - unity.md
      - Agents and training:
          - own-networks.md
          - own-algorithms.md
          - communication.md
          - teams.md
          - language-models.md
          - callbacks.md
          - partners.md
      - Studies:
          - runs.md
          - conditions.md
          - sweeps.md
          - clusters.md
          - reports.md
          - recording.md
          - wandb.md
          - export.md
  - Reference:
      - configuration.md
      - games.md
      - algorithms.md
      - models.md
      - discrete-actions.md
      - language.md
      - faults.md
      - formats.md
      - api.md
      - glossary.md
  - Background:
      - results.md
      - reproductions.md
      - performance.md
      - architecture.md
      - contributing.md
