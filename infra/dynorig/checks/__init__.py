"""The offline rules and the estimate."""
