"""`dynorig init`: writes a recipe and a stack from a model, a manifest or a result."""
