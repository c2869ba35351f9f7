"""An EKS cluster that the stack creates. docs/contributing.md says which module does what."""
