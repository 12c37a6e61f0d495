site_name: MeetSafe
site_description: Flag adversarial images for any PyTorch classifier.
site_dir: build/site
strict: true
# Pages link to each other's files, so the built site can be opened without a server.
use_directory_urls: false
# There is no `nav`, so every page under docs/ is listed.
exclude_docs: |
  *.py
  __pycache__/

validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [docs/reference/registries.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
