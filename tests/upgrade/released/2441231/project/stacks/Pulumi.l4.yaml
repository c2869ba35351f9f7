config:
  aws:region: us-east-2
  dynorig:recipe: l4
