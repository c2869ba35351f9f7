config:
  dynorig:cluster: {kind: existing}
  dynorig:recipe: cpu
