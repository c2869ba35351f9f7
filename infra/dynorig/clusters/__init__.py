"""Each kind of cluster, behind one protocol."""
