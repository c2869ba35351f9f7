config:
  dynorig:recipe: b200
  dynorig:cluster: {kind: sandbox}
