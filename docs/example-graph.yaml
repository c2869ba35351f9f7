# A small DynamoGraphDeployment to try `dynorig init --manifest` with: Qwen3-0.6B on vLLM, with two workers of one L4.
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: qwen
spec:
  components:
    - name: Frontend
      type: frontend
      podTemplate:
        spec:
          containers:
            - name: main
              image: nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0
    - name: Worker
      type: worker
      replicas: 2
      podTemplate:
        spec:
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
          containers:
            - name: main
              image: nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0
              command: [python3, -m, dynamo.vllm]
              args: [--model=Qwen/Qwen3-0.6B, --max-model-len=4096]
              resources:
                limits: {nvidia.com/gpu: "1"}
