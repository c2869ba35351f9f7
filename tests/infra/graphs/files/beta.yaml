# v1beta1, aggregated on vLLM: an argument list, with a value from a ConfigMap.
apiVersion: v1
kind: ConfigMap
metadata:
  name: options
data:
  real: '{"method": "eagle3", "model": "lab/tiny-draft", "num_speculative_tokens": 3}'
  fake: '{"method": "eagle3", "model": "lab/tiny-draft", "num_speculative_tokens": 3, "rejection_sample_method": "synthetic"}'
---
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: team
spec:
  components:
    - name: Frontend
      type: frontend
      podTemplate:
        spec:
          containers:
            - name: main
              image: nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0
    - name: VllmDecodeWorker
      type: decode
      replicas: 2
      podTemplate:
        spec:
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-B200}
          containers:
            - name: main
              image: nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0
              command: [python3, -m, dynamo.vllm]
              args:
                - --model=lab/tiny
                - --max-model-len=4096
                - --speculative-config=$(SPECULATION)
              env:
                - {name: HF_HOME, value: /cache}
                - name: SPECULATION
                  valueFrom: {configMapKeyRef: {name: options, key: real}}
              envFrom:
                - secretRef: {name: hf-token-secret}
              resources:
                limits: {nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: cache, mountPath: /cache}
          volumes:
            - {name: cache, persistentVolumeClaim: {claimName: model-cache}}
