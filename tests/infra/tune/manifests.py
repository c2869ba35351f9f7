"""A recipe whose manifest has placeholders to vary."""

_GRAPH = """
apiVersion: nvidia.com/v1alpha1
kind: DynamoGraphDeployment
metadata: {name: <GRAPH_NAME>}
spec:
  services:
    Frontend:
      componentType: frontend
      extraPodSpec: {mainContainer: {image: "nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0"}}
    Worker:
      componentType: worker
      replicas: <WORKER_COUNT>
      resources: {limits: {gpu: "1"}}
      extraPodSpec:
        mainContainer:
          image: nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0
          command: [python3, -m, dynamo.vllm]
          args: [--model, Qwen/Qwen3-0.6B, --max-num-seqs, <MAX_SEQS>, --block-size, <BLOCK_SIZE>]
"""
_RECIPE = """
hardware: {instanceType: p6-b200.48xlarge}
serving:
  manifest: deploy.yaml
  manifestValues: {GRAPH_NAME: team, WORKER_COUNT: "2", MAX_SEQS: "16", BLOCK_SIZE: "16"}
benchmark:
  concurrency: 192
  workload: {kind: fixed, inputTokens: 64, outputTokens: 8, requests: 400}
"""


def write_manifest_recipe(folder):
    (folder / "deploy.yaml").write_text(_GRAPH)
    (folder / "team.yaml").write_text(_RECIPE)
    return "team.yaml"
