"""What is served. A recipe is rendered into objects; those, or a user's own, are read and then bound to a stack."""
