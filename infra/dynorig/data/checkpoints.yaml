# Sizes of the weights on Hugging Face, in GB (10^9 bytes), for the offline check. `files` is for single GGUF files.
# They are publicly reported, unless a comment shows how they were calculated. The download Job uses the real sizes.
google/gemma-4-31B-it: {gb: 62.6} # 31.3 billion parameters of 2 bytes
google/gemma-4-31B-it-assistant: {gb: 0.94}
google/gemma-4-26B-A4B-it-assistant: {gb: 0.84}
nvidia/Gemma-4-31B-IT-NVFP4: {gb: 32.7}
nvidia/Gemma-4-26B-A4B-NVFP4: {gb: 18.8}
RedHatAI/gemma-4-31B-it-FP8-Dynamic: {gb: 33.3} # 31 GiB
RedHatAI/gemma-4-31B-it-speculator.eagle3: {gb: 4.5}
HuggingFaceTB/SmolLM2-135M-Instruct: {gb: 0.27} # 135 million parameters of 2 bytes
ggml-org/gemma-4-31B-it-GGUF:
  files: {gemma-4-31B-it-Q4_K_M.gguf: 18.7, gemma-4-31B-it-Q8_0.gguf: 32.6}
bartowski/SmolLM2-135M-Instruct-GGUF:
  files: {SmolLM2-135M-Instruct-Q4_K_M.gguf: 0.105}
Qwen/Qwen3-0.6B: {gb: 1.5} # 752 million stored parameters of 2 bytes
