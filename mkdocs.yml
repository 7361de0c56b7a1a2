site_name: aioflow
site_dir: build/site
# The pages then also open from disk, though the search needs a server.
use_directory_urls: false
exclude_docs: architecture.md
hooks: [tools/mkdocs_hooks.py]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy, search.highlight]

extra_css: [wide.css]

markdown_extensions:
  - attr_list
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: index.md
  - tutorial.md
  - Concepts: [concepts.md, guarantees.md, comparison.md, performance.md]
  - Guides:
      - Write workflows:
          - guides/dags.md
          - guides/durable-steps.md
          - guides/retries.md
          - guides/sensors.md
          - guides/approvals.md
          - guides/messages.md
          - guides/saga.md
          - guides/rate-limits.md
          - guides/testing.md
      - Start runs:
          - guides/webhook.md
          - guides/schedules.md
          - guides/files.md
          - guides/assets.md
          - guides/rest.md
      - Reach other systems:
          - guides/connections.md
          - guides/commands.md
          - guides/extending.md
      - Run it:
          - guides/embedding.md
          - guides/several-processes.md
          - guides/events.md
          - guides/heavy-work.md
          - guides/production.md
          - guides/postgresql.md
          - guides/console.md
          - guides/access.md
          - guides/deploys.md
          - guides/repair.md
      - Come from Airflow:
          - guides/moving-from-airflow.md
          - guides/providers.md
  # The generated pages go after the first.
  - Reference: [reference/index.md, reference/airflow.md, changelog.md]
