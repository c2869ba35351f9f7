config:
  aws:region: us-west-2
  dynorig:recipe: recipes/mine.yaml
  dynorig:deadline: 90m
  dynorig:cluster: {kind: eks}
  dynorig:serving:
    env: {TLLM_LOG_LEVEL: INFO}
