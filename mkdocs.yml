site_name: aionn
site_description: Run neural networks from async Python.
# Plain .html addresses, so that the site also opens from a folder.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/

theme:
  name: readthedocs
  # It would come from another host. Pygments colours the code instead.
  highlightjs: false
  navigation_depth: 3
extra_css: [site.css]

nav:
  - index.md
  - getting-started.md
  - recipes.md
  - from-to-thread.md
  - from-triton.md
  - Guide:
      - text.md
      - running.md
      - models.md
      - inputs.md
      - batching.md
      - exports.md
      - precision.md
      - sessions.md
      - generation.md
      - plans.md
      - fences.md
      - memory.md
      - model-pool.md
      - health.md
      - errors.md
  - Devices:
      - devices.md
      - openvino.md
      - gpus.md
      - isolation.md
      - ray.md
      - drivers.md
  - Tools:
      - serving.md
      - cli.md
      - testing.md
      - tracing.md
  - Reference:
      - api.md
      - protocol.md
      - limits.md
      - changelog.md
      - benchmarks.md
      - conformance.md
      - nnapi.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3

hooks: [docs/site_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
