# The machine and the workload that all DGX Spark recipes share.
extends: _desk
hardware:
  gpusPerNode: 1
  gpuMemoryGi: 119 # What CUDA sees of the 128 GB.
  unifiedMemory: true
  cpus: 20
  memoryGi: 128
  arch: arm64
storage: {sizeGi: 150} # Room for the checkpoints of all four recipes.
serving:
  name: gemma4-31b-spark
  contextLength: 65536
  memoryGi: 104 # The GPU's share comes out of the host's memory, so the scheduler must count it.
benchmark:
  concurrency: 32
  cpus: 4
  memoryGi: 4
  processes: 4
  warmup: {requests: 2, inputTokens: 256, outputTokens: 32}
  workload:
    kind: sharegpt
    source: https://huggingface.co/datasets/anon8231489123/ShareGPT_Vicuna_unfiltered/resolve/192ab2185289094fc556ec8ce5ce1e8e587154ca/ShareGPT_V3_unfiltered_cleaned_split.json
    sha256: 35f0e213ce091ed9b9af2a1f0755e9d39f9ccec34ab281cd4ca60d70f6479ba4
    requests: 1000
    outputTokens: 256
    timeCapSeconds: 900
published:
  source: https://github.com/gauravmm/autobench
  note: Published with another load generator, not AIPerf.
