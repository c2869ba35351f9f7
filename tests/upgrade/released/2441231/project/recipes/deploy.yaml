apiVersion: v1
kind: ConfigMap
metadata:
  name: engine
data:
  engine.yaml: |
    max_seq_len: 8192
    cache_transceiver_config: {backend: DEFAULT}
    speculative_config:
      decoding_type: Eagle
      max_draft_len: 3
      speculative_model_dir: lab/tiny-draft
---
apiVersion: nvidia.com/v1alpha1
kind: DynamoGraphDeployment
metadata:
  name: team
  namespace: <your-namespace>
spec:
  backendFramework: trtllm
  envs:
    - {name: MODEL, value: lab/tiny}
  pvcs:
    - {name: weights, create: false}
  services:
    Frontend:
      componentType: frontend
      extraPodSpec:
        mainContainer:
          image: nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.5.0
    Reader:
      componentType: worker
      subComponentType: prefill
      replicas: 1
      envFromSecret: hf-token
      resources: {limits: {gpu: "2"}}
      volumeMounts: &mounts
        - {name: weights, mountPoint: /opt/models}
      extraPodSpec:
        volumes: &volumes
          - {name: engine, configMap: {name: engine}}
        mainContainer: &main
          image: nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.5.0
          env:
            - {name: HF_HOME, value: /opt/models}
          volumeMounts:
            - {name: engine, mountPath: /etc/engine}
          command: [/bin/sh, -c]
          args:
            - |
              exec python3 -m dynamo.trtllm --model-path "${MODEL}" --served-model-name chat \
                --tensor-parallel-size 2 --extra-engine-args /etc/engine/engine.yaml --disaggregation-mode prefill
    Writer:
      componentType: worker
      subComponentType: decode
      replicas: 1
      envFromSecret: hf-token
      resources: {limits: {gpu: "1"}}
      volumeMounts: *mounts
      extraPodSpec:
        volumes: *volumes
        mainContainer:
          <<: *main
          args:
            - |
              exec python3 -m dynamo.trtllm --model-path $MODEL --served-model-name chat \
                --extra-engine-args /etc/engine/engine.yaml --disaggregation-mode decode
