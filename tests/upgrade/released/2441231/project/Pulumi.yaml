name: dynorig
description: From an LLM serving recipe to a trustworthy benchmark result, and back to zero GPUs
runtime:
  name: python
  options:
    virtualenv: .venv
main: infra/
stackConfigDir: stacks
