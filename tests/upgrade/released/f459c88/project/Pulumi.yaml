name: dynorig
description: From an LLM serving recipe to a benchmark figure one can trust, and back to zero GPUs
runtime:
  name: python
  options:
    virtualenv: .venv
main: infra/
stackConfigDir: stacks
