config:
  dynorig:cluster: {kind: sandbox}
  dynorig:recipe: b200
