"""Programs that run in the cluster. They arrive by ConfigMap, so they import only what their image has."""
