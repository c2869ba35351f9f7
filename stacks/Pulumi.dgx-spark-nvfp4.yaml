config:
  dynorig:recipe: dgx-spark-nvfp4
  dynorig:cluster: {kind: existing, runtimeClass: nvidia}
