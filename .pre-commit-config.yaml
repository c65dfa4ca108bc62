repos:
  - repo: local
    hooks:
      - id: lint
        name: style, types and the import contracts
        entry: make lint
        language: system
        types_or: [python, ts, css]
        pass_filenames: false
