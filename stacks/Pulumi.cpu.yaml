config:
  dynorig:recipe: cpu
  dynorig:cluster: {kind: existing}
