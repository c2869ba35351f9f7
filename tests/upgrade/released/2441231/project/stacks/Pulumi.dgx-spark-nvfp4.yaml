config:
  dynorig:cluster: {kind: existing, runtimeClass: nvidia}
  dynorig:recipe: dgx-spark-nvfp4
