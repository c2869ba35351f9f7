config:
  dynorig:recipe: rtx5090
  dynorig:cluster: {kind: existing, runtimeClass: nvidia}
