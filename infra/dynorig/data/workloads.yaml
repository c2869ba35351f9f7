# Totals of published workloads, so that the offline check need not fetch them. Staging reads the real file.
agentic-15-percent:
  kind: trace
  url: https://media.githubusercontent.com/media/ai-dynamo/dynamo/66a95d5aa3b5d238fd94b6f8243c4e479cb7242c/recipes/kimi-k2.6/perf/traces/64k_400_90kv_agent_new_noschedule_short_15perc.jsonl
  sha256: f20d3f2bc83dd1306cda659fbe34e7c4d85ca5497626c98bc0b1c4d2211379d0
  rows: 3541
  outputTokens: 8694196 # Of all rows, as reported in https://github.com/ai-dynamo/dynamo/issues/12971
  medianInputTokens: 64000
  tooLong: {contextLength: 262144, rows: 130}

sharegpt-v3:
  kind: sharegpt
  url: https://huggingface.co/datasets/anon8231489123/ShareGPT_Vicuna_unfiltered/resolve/192ab2185289094fc556ec8ce5ce1e8e587154ca/ShareGPT_V3_unfiltered_cleaned_split.json
  sha256: 35f0e213ce091ed9b9af2a1f0755e9d39f9ccec34ab281cd4ca60d70f6479ba4
