hardware: {instanceType: p6-b200.48xlarge}
serving: {manifest: deploy.yaml}
benchmark:
  concurrency: 2
  processes: 1
  warmup: {requests: 0}
  workload: {kind: fixed, requests: 4, inputTokens: 64, outputTokens: 8}
  probes: [chat, json]
  accuracy: {task: gsm8k, requests: 4, min: 0.9}
