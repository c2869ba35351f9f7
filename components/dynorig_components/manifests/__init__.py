"""Pure functions from specs to Kubernetes objects."""
