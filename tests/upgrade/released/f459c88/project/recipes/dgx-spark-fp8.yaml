extends: _dgx-spark-vllm
description: Gemma-4-31B in FP8 on one DGX Spark, with vLLM.
serving:
  model: RedHatAI/gemma-4-31B-it-FP8-Dynamic
published:
  note: >-
    Published with another load generator, not AIPerf.
    The FP8 checkpoint is our choice: the ladder names none, so we take the one in the source's FP8 run.
  loadSeconds: 416
  points:
    - {concurrency: 32, outputTokensPerSecond: 147.6, planned: 1000, complete: 603}
