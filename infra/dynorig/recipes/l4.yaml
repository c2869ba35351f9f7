description: Qwen3-0.6B on one L4, with Dynamo and vLLM. It tries the whole path on AWS for a few dollars.
hardware: {instanceType: g6.2xlarge, nodes: 1}
cluster:
  kind: eks
  systemInstanceType: m7i.xlarge # Its 4 vCPUs fit a new account's standard quota of 5.
storage: {sizeGi: 20}
serving:
  name: qwen3-small-l4
  engine: vllm
  image: nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0
  model: Qwen/Qwen3-0.6B
  contextLength: 4096
  sharedMemoryGi: 2
  startTimeoutMinutes: 30
  engineConfig:
    max-num-seqs: 32
    gpu-memory-utilization: 0.85
benchmark:
  concurrency: [4, 16]
  cpus: 1
  memoryGi: 4
  processes: 2
  warmup: {requests: 5, inputTokens: 1024, outputTokens: 128}
  workload: {kind: fixed, inputTokens: 1024, outputTokens: 128, requests: 200, timeCapSeconds: 180}
