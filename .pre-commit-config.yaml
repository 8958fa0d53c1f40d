repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: scripts/lint
        language: script
        types_or: [python, jupyter, toml]
        pass_filenames: false
