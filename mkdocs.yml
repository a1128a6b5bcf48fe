site_name: Gradloom
theme: readthedocs
nav:
  - index.md
  - tutorial.md
  - pytorch.md
  - switching.md
  - Topics: [guide.md, data.md, training.md, jit.md, loops.md, sparse.md, science.md, graphs.md, distributed.md, gpu.md]
  - Look-up: [command.md, reference.md, operators.md, performance.md, architecture.md]
markdown_extensions: [tables]
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            heading_level: 2
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
