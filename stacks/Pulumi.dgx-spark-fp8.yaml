config:
  dynorig:recipe: dgx-spark-fp8
  dynorig:cluster: {kind: existing, runtimeClass: nvidia}
