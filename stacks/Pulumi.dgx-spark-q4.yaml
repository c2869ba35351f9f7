config:
  dynorig:recipe: dgx-spark-q4
  dynorig:cluster: {kind: existing, runtimeClass: nvidia}
