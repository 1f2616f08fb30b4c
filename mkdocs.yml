site_name: modcap
site_description: A plugin-based image-captioning toolkit on MMEngine
# The workflow that publishes the manual knows its address.
site_url: !ENV SITE_URL
theme:
  name: material
  font: false
  # The button goes round these three. The first follows the system.
  palette:
    - media: "(prefers-color-scheme)"
      toggle: { icon: material/brightness-auto, name: Switch to the light theme }
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/brightness-7, name: Switch to the dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/brightness-4, name: Follow the system's theme }
  features: [content.code.copy, navigation.sections]
extra_css: [assets/manual.css]
extra_javascript: [assets/search.js]
hooks: [tools/docs_math.py]
plugins:
  - search:
      # Punctuation ends a word too, so that "GeoJSON," and "city.geojson" are found.
      separator: '[\s\-,.:;!?=/()\[\]"]+'
      # By default, a heading with one word of "--beam-size" outranks the text that has both.
      fields: { title: { boost: 2 } }
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
markdown_extensions:
  - tables
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.superfences
  - toc: { permalink: true }
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Home: index.md
  - Start from what you have:
      - guides/no-captions.md
      - guides/some-captions.md
      - guides/photo-library.md
      - guides/text-to-image.md
      - guides/teacher.md
      - guides/geotiff.md
      - guides/reproduce.md
      - recipes.md
      - quick-start.md
  - Use:
      - pretrained.md
      - endpoints.md
      - wording.md
      - own-data.md
      - captioning.md
      - maps.md
      - lists.md
      - xmp.md
      - review.md
      - guides/ship.md
      - evaluation.md
      - gpu.md
  - Extend:
      - guides/config.md
      - plugins.md
      - guides/reward-and-loss.md
      - ablations.md
      - cross-validation.md
      - configs.md
  - Papers and results:
      - papers/pcsftr.md
      - papers/a2c.md
      - best.md
      - instant.md
      - results.md
      - performance.md
  - Reference:
      - glossary.md
      - datasets.md
      - images.md
      - architecture.md
      - commands.md
      - api.md
