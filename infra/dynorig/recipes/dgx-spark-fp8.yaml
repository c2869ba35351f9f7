extends: _dgx-spark-vllm
description: Gemma-4-31B in FP8 on one DGX Spark, with vLLM.
serving:
  model: RedHatAI/gemma-4-31B-it-FP8-block
published:
  note: Published with another load generator, not AIPerf. The source names no FP8 checkpoint; this one is our choice.
  points:
    - {concurrency: 32, outputTokensPerSecond: 147.6, planned: 1000, complete: 603}
