config:
  aws:region: us-east-1
  dynorig:cluster:
    kind: eks
    purchase: capacity-block # The only way that this type is sold. Add your block as reservationId.
  dynorig:recipe: gb200
