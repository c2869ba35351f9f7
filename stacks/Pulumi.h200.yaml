config:
  aws:region: us-east-2
  dynorig:recipe: h200
  dynorig:cluster: {kind: eks}
