"""What runs inside the namespaces: `python -m dynorig.sandbox.node`."""
