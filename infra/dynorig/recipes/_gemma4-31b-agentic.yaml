# The settings that NVIDIA's three Gemma-4-31B recipes for Dynamo share.
cluster: {kind: eks}
storage: {sizeGi: 1200}
serving:
  engine: trtllm
  image: nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.5.0-gemma-4-31b-dev.1
  contextLength: 262144
  router: kv
  sharedMemoryGi: 40
  capabilities: [IPC_LOCK, SYS_RESOURCE]
  engineConfig:
    backend: pytorch
    pipeline_parallel_size: 1
    max_num_tokens: 12288
    enable_chunked_prefill: true
    kv_cache_config:
      enable_block_reuse: true
      free_gpu_memory_fraction: 0.93
      avg_seq_len: 24576
    cuda_graph_config:
      enable_padding: true # Its max_batch_size follows the engine's.
    multimodal_config:
      encoder_cache_max_bytes: 0
  args:
    - --dyn-tool-call-parser
    - gemma4
    - --dyn-reasoning-parser
    - gemma4
    - --custom-jinja-template
    - examples/chat_templates/gemma4_tool.jinja
    - --enable-multimodal
    - --endpoint-types
    - chat
    - --guided-decoding-backend
    - xgrammar
  env:
    TRTLLM_ENABLE_PDL: "1"
benchmark:
  name: gemma4-31b-bench
  probes: [chat, responses, tools, reasoning, image, json]
  onProbeFailure: warn # No probe has run against this engine yet.
  # The worker accepts images only by public URL. Dynamo's documentation uses this one.
  probeImageUrl: https://vllm-public-assets.s3.us-west-2.amazonaws.com/vision_model_images/2560px-Gfp-wisconsin-madison-the-nature-boardwalk.jpg
  warmup: {requests: 5, inputTokens: 8000, outputTokens: 400}
  workload:
    kind: trace
    source: https://media.githubusercontent.com/media/ai-dynamo/dynamo/66a95d5aa3b5d238fd94b6f8243c4e479cb7242c/recipes/kimi-k2.6/perf/traces/64k_400_90kv_agent_new_noschedule_short_15perc.jsonl
    sha256: f20d3f2bc83dd1306cda659fbe34e7c4d85ca5497626c98bc0b1c4d2211379d0
published:
  source: https://github.com/ai-dynamo/dynamo/tree/main/recipes/gemma4-31b
