extends: _dgx-spark
serving:
  engine: vllm
  image: vllm/vllm-openai:v0.28.0 # The published run used a nightly build.
  engineConfig:
    gpu-memory-utilization: 0.85
    max-num-seqs: 32
