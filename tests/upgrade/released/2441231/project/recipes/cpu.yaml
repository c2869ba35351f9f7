extends: _desk
description: SmolLM2-135M-Instruct in Q4_K_M on CPUs, with llama.cpp. Real results without a GPU.
hardware: {gpusPerNode: 0, cpus: 2, memoryGi: 8}
storage: {sizeGi: 5}
serving:
  name: smollm2-135m-cpu
  engine: llamacpp
  image: ghcr.io/ggml-org/llama.cpp:server-b11681
  model: bartowski/SmolLM2-135M-Instruct-GGUF
  modelFile: SmolLM2-135M-Instruct-Q4_K_M.gguf
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  gpusPerWorker: 0
  contextLength: 1024
  memoryGi: 2
  sharedMemoryGi: 1
  engineConfig:
    parallel: 2
    threads: 1 # Threads spin while they wait, so a second one helps only if its core is otherwise idle.
    cache-ram: 0
    metrics: true
benchmark:
  concurrency: 2
  cpus: 0.5
  memoryGi: 1
  processes: 1
  # Sized for the sandbox's llama.cpp, which has no AVX: it decodes slowly, and reads prompts under 32 tokens as slowly.
  warmup: {requests: 1, inputTokens: 64, outputTokens: 2}
  workload: {kind: fixed, inputTokens: 64, outputTokens: 16, requests: 4}
tune:
  vary:
    serving.engineConfig.threads: [1, 2]
    serving.engineConfig.parallel: [1, 2]
