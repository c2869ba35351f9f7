extends: b200
serving:
  workers: 4
  gpusPerWorker: 2
  router: round-robin
  engineConfig:
    kv_cache_config: {free_gpu_memory_fraction: 0.9}
    multimodal_config: null
benchmark:
  repeats: 2
  slo: {userTokensPerSecondP50: 50, ttftMsP50: 5000}
  search: {min: 32, max: 256, step: 32}
  workload: {requests: 500, timeCapSeconds: 900}
