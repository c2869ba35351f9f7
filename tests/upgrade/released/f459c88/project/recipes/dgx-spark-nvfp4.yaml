extends: _dgx-spark-vllm
description: Gemma-4-31B in NVFP4 on one DGX Spark, with vLLM.
serving:
  model: nvidia/Gemma-4-31B-IT-NVFP4
published:
  points:
    - {concurrency: 32, outputTokensPerSecond: 167.0, planned: 1000, complete: 672}
