site_name: rankwise
site_dir: build/site
hooks: [scripts/site_pages.py]

# `make docs` passes --strict, which turns these warnings into a failure.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # they would come from Google's servers
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # the anchors that GitHub makes

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # read the source, and import neither torch nor an engine
            group_by_category: false
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - index.md
      - Overview: overview.md
      - tutorial.md
      - migrating.md
      - fabric.md
      - libraries.md
  - Training:
      - data.md
      - losses.md
      - metrics.md
      - checkpoints.md
      - precision.md
      - models.md
      - verify.md
  - Engines:
      - strategies.md
      - estimate.md
      - large-models.md
      - deepspeed.md
      - sharding.md
      - tensor-parallel.md
      - horovod.md
      - ddp2.md
      - xla.md
  - Running jobs:
      - gpus.md
      - clusters.md
      - preemption.md
      - ray.md
      - spark.md
      - faults.md
      - timings.md
      - troubleshooting.md
  - Reference:
      - cli.md
      - api.md
      - reference.md
      - performance.md
  - Extending:
      - plugins.md
      - architecture.md
      - contributing.md

not_in_nav: /source/
