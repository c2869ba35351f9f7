extends: _gemma4-31b-blackwell
description: Gemma-4-31B in NVFP4 on 8 GB200 GPUs, with Dynamo and TensorRT-LLM.
hardware: {instanceType: p6e-gb200.36xlarge, nodes: 2}
serving:
  name: gemma4-31b-agg-gb200-agentic
published:
  points:
    - {concurrency: 192, outputTokensPerSecondPerGpu: 1037.40, userTokensPerSecondP50: 49.98, ttftMsP50: 2893.94}
