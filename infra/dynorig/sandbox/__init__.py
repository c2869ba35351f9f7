"""A real one-node Kubernetes cluster in private namespaces. Its interface is `dynorig.sandbox.api`."""
