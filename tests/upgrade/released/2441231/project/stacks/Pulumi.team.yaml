config:
  dynorig:recipe: recipes/team.yaml
  dynorig:cluster: {kind: sandbox}
