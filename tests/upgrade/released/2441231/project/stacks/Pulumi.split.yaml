config:
  dynorig:recipe: b200
  dynorig:cluster: {kind: sandbox}
  dynorig:serving:
    engine: sglang
    image: nvcr.io/nvidia/ai-dynamo/sglang-runtime:1.5.0
    modelPath: models/ours
    workers: 1
    prefill: {workers: 1, gpusPerWorker: 2}
  dynorig:benchmark:
    concurrency: 2
    processes: 1
    probes: []
    warmup: {requests: 0}
    workload: {kind: fixed, requests: 4, inputTokens: 64, outputTokens: 8}
