# The part of Dynamo's API that the stand-in acts on. Other fields are unknown here, so they cannot pass unheeded.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: dynamographdeployments.nvidia.com}
spec:
  group: nvidia.com
  scope: Namespaced
  names: {kind: DynamoGraphDeployment, plural: dynamographdeployments, shortNames: [dgd]}
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            status: &anything {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              type: object
              required: [components]
              properties:
                backendFramework:
                  type: string
                  enum: [sglang, trtllm, vllm]
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: backendFramework is immutable}
                env: {type: array, items: *anything}
                labels: &strings {type: object, additionalProperties: {type: string}}
                annotations: *strings
                restart: {type: object, properties: {id: {type: string}}}
                components:
                  type: array
                  maxItems: 25
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  x-kubernetes-validations:
                    - rule: self.size() == oldSelf.size() && self.all(new, oldSelf.exists(old, old.name == new.name))
                      message: components cannot be added, removed or renamed
                  items:
                    type: object
                    required: [name, type, podTemplate]
                    properties:
                      name: {type: string, maxLength: 63, pattern: "^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$"}
                      type: {type: string, enum: [frontend, worker]}
                      replicas: {type: integer, minimum: 0}
                      sharedMemorySize: {x-kubernetes-int-or-string: true}
                      runtimeVersionOverride: {type: string, pattern: '^\d+\.\d+\.\d+$'}
                      podTemplate: *anything
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: dynamoworkermetadatas.nvidia.com}
spec:
  group: nvidia.com
  scope: Namespaced
  names: {kind: DynamoWorkerMetadata, plural: dynamoworkermetadatas, shortNames: [dwm]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
