"""The point runner. It needs an endpoint, a spec and a folder, and knows nothing of Kubernetes or the volume."""
