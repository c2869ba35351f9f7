"""The offline rules. `findings.check` calls each of them."""
