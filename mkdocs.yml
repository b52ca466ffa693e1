site_name: kfac-family
site_description: Kronecker-factored second-order optimizers for PyTorch
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: material
  font: false  # the pages load nothing from the network
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Home: index.md
  - Training:
      - Choosing a method: choosing.md
      - Methods and defaults: methods.md
      - Training loops: training-loops.md
      - Layers: layers.md
      - Losses: losses.md
      - Checkpoints: checkpoints.md
      - Several processes: distributed.md
  - Research:
      - Writing a variant: extending.md
      - Curvature operators: operators.md
      - K-FAC without an optimizer: factors.md
      - Analysis: analysis.md
      - Convergence: convergence.md
      - Experiments: experiments.md
      - Command line: command-line.md
      - Problems: problems.md
  - The project:
      - Performance: performance.md
      - Papers: repository/papers/README.md
      - Architecture: architecture.md
      - Contributing: repository/CONTRIBUTING.md
  - API reference:
      - Optimizers: api/optimizers.md
      - Parts: api/parts.md
      - Operators, losses and layers: api/operators.md
      - Analysis and experiments: api/analysis.md

exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /repository/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/repository_links.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., layers, analysis]
          options:
            preload_modules: [kfac_layers, kfac_family]
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
