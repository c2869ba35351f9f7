config:
  dynorig:cluster: {kind: existing, runtimeClass: nvidia}
  dynorig:recipe: rtx5090
