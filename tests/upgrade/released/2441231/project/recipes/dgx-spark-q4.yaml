extends: _dgx-spark
description: Gemma-4-31B in Q4_K_M on one DGX Spark, with llama.cpp.
serving:
  engine: llamacpp
  image: ghcr.io/ggml-org/llama.cpp:server-cuda13-b11669
  model: unsloth/gemma-4-31B-it-GGUF
  revision: c1ac76e99d5513b141e8adde7288b85c3f9c32ec # Files come and go in GGUF repositories.
  modelFile: gemma-4-31B-it-Q4_K_M.gguf
  tokenizer: nvidia/Gemma-4-31B-IT-NVFP4 # The same token counts as in the vLLM recipes.
  contextLength: 2048 # As published: 65,536 tokens, split among 32 slots.
  engineConfig:
    n-gpu-layers: 99
    parallel: 32
    cont-batching: true
    metrics: true
published:
  note: >-
    Published with another load generator, not AIPerf.
    The GGUF checkpoint is our choice: the ladder names none, so we take a file with the name that the source's Q4_K_M run used.
  points:
    - {concurrency: 32, outputTokensPerSecond: 78.5, planned: 1000, complete: 322}
