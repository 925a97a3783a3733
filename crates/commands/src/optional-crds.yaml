apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeoverlays.karpenter.sh
spec:
  group: karpenter.sh
  scope: Cluster
  names:
    kind: NodeOverlay
    plural: nodeoverlays
    shortNames: [overlays]
    categories: [karpenter]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Weight, type: integer, jsonPath: .spec.weight, priority: 1}
      schema:
        openAPIV3Schema:
          description: Corrects the prices of some instance types, or adds resources to them.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [requirements]
              x-kubernetes-validations:
                - rule: '!(has(self.price) && has(self.priceAdjustment))'
                  message: set price or priceAdjustment, but not both
              properties:
                requirements:
                  description: Selects offerings by their labels and their pool's. An empty list selects all.
                  type: array
                  maxItems: 100
                  items:
                    type: object
                    required: [key, operator]
                    properties:
                      key: {type: string, maxLength: 316}
                      operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist, Gt, Gte, Lt, Lte]}
                      values: {type: array, items: {type: string}}
                price:
                  description: The price per hour, in place of the provider's.
                  type: string
                  pattern: '^[0-9]+([.][0-9]+)?$'
                priceAdjustment:
                  description: An amount or a percentage with its sign, such as +0.1 or -15%.
                  type: string
                  pattern: '^[-+][0-9]*[.]?[0-9]+%?$'
                capacity:
                  description: Extended resources that the Nodes will report.
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    pattern: '^[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$'
                weight:
                  description: Of the overlays that set the same thing, the heaviest applies. The default is 0.
                  type: integer
                  format: int32
                  minimum: 1
                  maximum: 10000
            status:
              type: object
              properties:
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items: {type: object, required: [type], properties: {type: {type: string}}, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: capacitybuffers.autoscaling.x-k8s.io
spec:
  group: autoscaling.x-k8s.io
  scope: Namespaced
  names:
    kind: CapacityBuffer
    plural: capacitybuffers
    shortNames: [cb]
    categories: [autoscaling]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Replicas, type: integer, jsonPath: .status.replicas}
        - {name: State, type: string, jsonPath: '.status.conditions[?(@.type=="Provisioning")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Keeps room on the nodes for pods that do not exist yet.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-validations:
                - rule: '!has(self.scalableRef) || !has(self.podTemplateRef)'
                  message: set podTemplateRef or scalableRef, but not both
                - rule: 'has(self.replicas) || has(self.limits) || !has(self.podTemplateRef)'
                  message: podTemplateRef needs replicas or limits
              properties:
                podTemplateRef:
                  description: The PodTemplate in this namespace that the pods look like.
                  type: object
                  required: [name]
                  properties:
                    name: {type: string, minLength: 1}
                scalableRef:
                  description: The Deployment, StatefulSet or ReplicaSet in this namespace that the pods look like.
                  type: object
                  required: [kind, name]
                  properties:
                    apiGroup: {type: string}
                    kind: {type: string, minLength: 1}
                    name: {type: string, minLength: 1}
                replicas:
                  description: How many pods to keep room for.
                  type: integer
                  format: int32
                  minimum: 0
                percentage:
                  description: The same as a share of scalableRef's replicas, rounded up. The larger number counts.
                  type: integer
                  format: int32
                  minimum: 0
                limits:
                  description: The most that the pods may request together.
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    pattern: '^[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$'
                provisioningStrategy:
                  description: Joiner supports only the default.
                  type: string
                  default: buffer.x-k8s.io/active-capacity
            status:
              type: object
              properties:
                replicas: {type: integer, format: int32}
                podTemplateRef: {type: object, properties: {name: {type: string}}}
                podTemplateGeneration: {type: integer, format: int64}
                provisioningStrategy: {type: string}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items: {type: object, required: [type], properties: {type: {type: string}}, x-kubernetes-preserve-unknown-fields: true}
