# One worker behind a plain Service, on a cluster of one node.
cluster: {kind: existing, accessMode: ReadWriteOnce}
serving:
  dynamo: false
