"""The offline rules. Each module has `problems(plan)`."""
