extends: _desk
description: Gemma-4-26B-A4B in NVFP4 with speculative decoding on one RTX 5090, with vLLM.
hardware:
  gpusPerNode: 1
  gpuMemoryGi: 31.8
  cpus: 8 # A modest host. Set cpus and memoryGi to yours.
  memoryGi: 32
storage: {sizeGi: 60}
serving:
  name: gemma4-26b-rtx5090
  engine: vllm
  image: vllm/vllm-openai:v0.28.0
  model: nvidia/Gemma-4-26B-A4B-NVFP4
  contextLength: 9216
  memoryGi: 16
  engineConfig:
    dtype: bfloat16
    kv-cache-dtype: fp8
    max-num-seqs: 32
    max-num-batched-tokens: 16384
    gpu-memory-utilization: 0.88
    enable-chunked-prefill: true
    async-scheduling: true
    enable-prefix-caching: false
    speculative-config:
      model: google/gemma-4-26B-A4B-it-assistant
      method: mtp
      num_speculative_tokens: 4
benchmark:
  concurrency: [1, 4, 8, 16]
  cpus: 2
  memoryGi: 4
  processes: 2
  warmup: {requests: 5, inputTokens: 1024, outputTokens: 256}
  workload:
    kind: fixed
    inputTokens: 1024
    outputTokens: 256
    requests: 256 # 16 rounds at the top concurrency, and about 5 minutes at the lowest.
published:
  source: A published Gemma-4-26B-A4B run on one RTX 5090, with vLLM 0.28.0
  note: The source names no draft model; this one, its 4 draft tokens and the 256 requests a point are our choice.
  points:
    - {concurrency: 1, requestsPerSecond: 0.80, outputTokensPerSecond: 205.3, ttftMsP95: 43, tpotMsP95: 8.39, e2eMsP95: 2179}
    - {concurrency: 4, requestsPerSecond: 2.68, outputTokensPerSecond: 687.2, ttftMsP95: 76.2, tpotMsP95: 9.64, e2eMsP95: 2511.3}
    - {concurrency: 8, requestsPerSecond: 4.78, outputTokensPerSecond: 1224.2, ttftMsP95: 132, tpotMsP95: 10.89, e2eMsP95: 2835.3}
    - {concurrency: 16, requestsPerSecond: 7.84, outputTokensPerSecond: 2007.4, ttftMsP95: 444.8, tpotMsP95: 12.85, e2eMsP95: 3387.1}
    - {concurrency: 16, requestsPerSecond: 7.76, outputTokensPerSecond: 1985.4, ttftMsP95: 451.3, tpotMsP95: 13.05, e2eMsP95: 3419.3}
    - {concurrency: 16, requestsPerSecond: 8.05, outputTokensPerSecond: 2060.5, ttftMsP95: 440.7, tpotMsP95: 12.62, e2eMsP95: 3351.9}
