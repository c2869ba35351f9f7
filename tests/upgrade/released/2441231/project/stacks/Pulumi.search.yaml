config:
  dynorig:recipe: b200
  dynorig:cluster: {kind: sandbox}
  dynorig:serving:
    workers: 1
    engineConfig: {max_batch_size: 1}
    env: {DYNORIG_MOCK_SPEEDUP: "0.5"}
  dynorig:benchmark:
    concurrency: 4
    processes: 1
    probes: []
    warmup: {requests: 0}
    workload: {kind: fixed, requests: 8, inputTokens: 64, outputTokens: 40}
    slo: {ttftMsP50: 60000}
  dynorig:tune:
    vary:
      serving.engineConfig.max_batch_size: [0, 4]
