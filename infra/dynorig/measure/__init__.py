"""`dynorig measure`: the point runner against a server that is already running, with no cluster and no Pulumi."""
