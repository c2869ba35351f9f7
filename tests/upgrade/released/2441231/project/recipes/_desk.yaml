# One worker behind a plain Service, on a single-node cluster.
cluster: {kind: existing, accessMode: ReadWriteOnce}
serving:
  dynamo: false
