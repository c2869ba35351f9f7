config:
  aws:region: us-east-1
  dynorig:recipe: gb200
  dynorig:cluster: {kind: eks}
