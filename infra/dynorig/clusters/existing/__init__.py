"""A cluster that already exists: a kubeconfig context, or the sandbox."""
