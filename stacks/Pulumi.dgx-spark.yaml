config:
  dynorig:recipe: dgx-spark
  dynorig:cluster: {kind: existing, runtimeClass: nvidia}
