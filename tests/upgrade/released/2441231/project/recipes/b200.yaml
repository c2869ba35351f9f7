extends: _gemma4-31b-blackwell
description: Gemma-4-31B in NVFP4 on 8 B200 GPUs, with Dynamo and TensorRT-LLM.
hardware: {instanceType: p6-b200.48xlarge, nodes: 1}
serving:
  name: gemma4-31b-agg-b200-agentic
published:
  points:
    - {concurrency: 192, outputTokensPerSecondPerGpu: 1096.75, userTokensPerSecondP50: 57.22, ttftMsP50: 3052.24}
