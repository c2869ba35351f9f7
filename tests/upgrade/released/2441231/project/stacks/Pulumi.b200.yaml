config:
  aws:region: us-east-2
  dynorig:cluster: {kind: eks}
  dynorig:recipe: b200
