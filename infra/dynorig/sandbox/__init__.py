"""A real one-node Kubernetes cluster in private namespaces. `launch` starts one, and `handle` finds and stops it."""
