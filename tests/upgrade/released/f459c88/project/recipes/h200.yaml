extends: _gemma4-31b-agentic
description: Gemma-4-31B in BF16 on 8 H200 GPUs, with Dynamo and TensorRT-LLM.
hardware: {instanceType: p5en.48xlarge, nodes: 1}
serving:
  name: gemma4-31b-agg-h200-agentic
  model: google/gemma-4-31B-it
  workers: 2
  gpusPerWorker: 4
  engineConfig:
    max_batch_size: 16
    attn_backend: FLASHINFER
    kv_cache_config:
      dtype: auto # With fp8 the engine aborts as it starts.
      host_cache_size: 68719476736 # 64 GiB for each GPU
benchmark:
  concurrency: 32
published:
  points:
    - {concurrency: 32, outputTokensPerSecondPerGpu: 153.02, userTokensPerSecondP50: 63.02, ttftMsP50: 979.09}
