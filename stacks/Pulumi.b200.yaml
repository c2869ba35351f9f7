config:
  aws:region: us-east-2
  dynorig:recipe: b200
  dynorig:cluster: {kind: eks}
