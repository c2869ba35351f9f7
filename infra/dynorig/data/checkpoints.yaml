# Facts about checkpoints, for the offline checks. The keys are those of a recipe's `models`.
# Sizes are as publicly reported unless a comment gives their arithmetic. Shapes are from each model's config.json.
google/gemma-4-31B-it: &gemma-4-31b
  weightsGb: 62.6 # 31.3 billion parameters of 2 bytes
  parametersBillion: 31.3
  maxContextLength: 262144
  layers:
    - {count: 50, kind: sliding, window: 1024, attentionHeads: 32, kvHeads: 16, headSize: 256}
    - {count: 10, kind: full, attentionHeads: 32, kvHeads: 4, headSize: 512}
nvidia/Gemma-4-31B-IT-NVFP4: {<<: *gemma-4-31b, weightsGb: 32.7, kvCacheDtype: fp8}
RedHatAI/gemma-4-31B-it-FP8-Dynamic: {<<: *gemma-4-31b, weightsGb: 33.3} # 31 GiB
ggml-org/gemma-4-31B-it-GGUF: &gemma-4-31b-gguf
  <<: *gemma-4-31b
  weightsGb: null
  filesGb: {gemma-4-31B-it-Q4_K_M.gguf: 18.7, gemma-4-31B-it-Q8_0.gguf: 32.6}
unsloth/gemma-4-31B-it-GGUF: *gemma-4-31b-gguf # Taken to be as large as the same quantization above.

nvidia/Gemma-4-26B-A4B-NVFP4:
  weightsGb: 18.8
  parametersBillion: 26 # These two are rounded, as in the model's name.
  activeParametersBillion: 4
  maxContextLength: 262144
  kvCacheDtype: fp8
  layers:
    - {count: 25, kind: sliding, window: 1024, attentionHeads: 16, kvHeads: 8, headSize: 256}
    - {count: 5, kind: full, attentionHeads: 16, kvHeads: 2, headSize: 512}

HuggingFaceTB/SmolLM2-135M-Instruct: &smollm2
  weightsGb: 0.27 # 135 million parameters of 2 bytes
  parametersBillion: 0.135
  maxContextLength: 8192
  layers:
    - {count: 30, kind: full, attentionHeads: 9, kvHeads: 3, headSize: 64}
bartowski/SmolLM2-135M-Instruct-GGUF:
  <<: *smollm2
  weightsGb: null
  filesGb: {SmolLM2-135M-Instruct-Q4_K_M.gguf: 0.105}

Qwen/Qwen3-0.6B:
  weightsGb: 1.5
  parametersBillion: 0.6
  maxContextLength: 40960
  layers:
    - {count: 28, kind: full, attentionHeads: 16, kvHeads: 8, headSize: 128}

# Draft models.
google/gemma-4-31B-it-assistant: {weightsGb: 0.94}
google/gemma-4-26B-A4B-it-assistant: {weightsGb: 0.84}
RedHatAI/gemma-4-31B-it-speculator.eagle3: {weightsGb: 4.5}
