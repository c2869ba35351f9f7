# NVFP4 weights on eight one-GPU workers, with multi-token prediction (MTP).
extends: _gemma4-31b-agentic
serving:
  model: nvidia/Gemma-4-31B-IT-NVFP4
  workers: 8
  gpusPerWorker: 1
  engineConfig:
    max_batch_size: 24
    kv_cache_config:
      dtype: fp8
      host_cache_size: 137438953472 # 128 GiB for each GPU
    speculative_config:
      decoding_type: MTP
      max_draft_len: 3
      mtp_eagle_one_model: true
      speculative_model: google/gemma-4-31B-it-assistant
benchmark:
  concurrency: 192
published:
  note: The published run may have forced the draft acceptance length to 2.88; this recipe verifies every draft token.
tune:
  vary:
    serving.kvEvents: [false, true]
    serving.engineConfig.max_batch_size: [24, 32, 48]
    layout:
      - {serving.workers: 8, serving.gpusPerWorker: 1}
      - {serving.workers: 4, serving.gpusPerWorker: 2}
