# The manual as a site, built by Zensical: make docs
site_name: priorwise
site_description: Translate between penalties and priors, and train any PyTorch model with them.
site_dir: build/site/docs # beside copies of the scripts that pages link to, as in the repository
use_directory_urls: false # so that the site also opens from a folder, with no server
validation: { invalid_links: true, invalid_link_anchors: true }
exclude_docs: |
  /*.py
  __pycache__/

theme:
  font: false # it would be fetched from the web
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
extra_css: [site.css]

# Pages use only Markdown that GitHub shows too.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            extensions: [docs/site_docstrings.py]
            filters: ["!^_", "!^(as_callbacks|extra_repr|forward|rows)$"]
            heading_level: 3
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_members_full_path: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Guides:
      - Fit a network:
          - training.md
          - error-bars.md
          - predictions.md
          - decisions.md
          - choosing.md
          - guarantees.md
      - Start from a trained model:
          - laplace.md
          - fine-tuning.md
          - language-models.md
      - Model a table or an experiment:
          - tables.md
          - command-line.md
          - statistical-models.md
      - Explain a regulariser:
          - auditing.md
          - gallery.md
      - Train at scale:
          - your-own-loop.md
          - large-jobs.md
          - compression.md
  - Reference:
      - reference.md
      - The objective:
          - losses.md
          - priors.md
          - divergences.md
          - factor.md
          - families.md
      - calculus.md
      - formulas.md
      - units.md
      - files.md
      - limits.md
      - figures.md
      - sources.md
      - design.md
