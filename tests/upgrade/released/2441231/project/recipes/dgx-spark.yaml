extends: _dgx-spark-vllm
description: Gemma-4-31B in NVFP4 with an EAGLE3 draft model on one DGX Spark, with vLLM.
serving:
  model: nvidia/Gemma-4-31B-IT-NVFP4
  engineConfig:
    speculative-config:
      model: RedHatAI/gemma-4-31B-it-speculator.eagle3
      method: eagle3
      num_speculative_tokens: 3
published:
  loadSeconds: 394
  points:
    - concurrency: 32
      outputTokensPerSecond: 264.7
      prefillTokensPerSecond: 307.7
      requestsPerSecond: 1.14
      ttftMsP50: 706
      tpotMsP50: 108.8
      planned: 1000
      complete: 1000
      durationSeconds: 876
