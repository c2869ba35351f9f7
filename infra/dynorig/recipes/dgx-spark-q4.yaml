extends: _dgx-spark
description: Gemma-4-31B in Q4_K_M on one DGX Spark, with llama.cpp.
serving:
  engine: llamacpp
  image: ghcr.io/ggml-org/llama.cpp:server-cuda13-b11669
  model: ggml-org/gemma-4-31B-it-GGUF
  modelFile: gemma-4-31B-it-Q4_K_M.gguf
  tokenizer: nvidia/Gemma-4-31B-IT-NVFP4 # The same token counts as on the rungs above.
  engineConfig:
    n-gpu-layers: all
    parallel: 32
    kv-unified: true # The slots draw on one pool of contextLength tokens.
    flash-attn: "on"
    metrics: true
published:
  note: >-
    Published with another load generator, not AIPerf.
    The source names no GGUF checkpoint; this one and its llama.cpp flags are our choice.
  points:
    - {concurrency: 32, outputTokensPerSecond: 78.5, planned: 1000, complete: 322}
