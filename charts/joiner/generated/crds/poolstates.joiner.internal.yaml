# Written by `cargo xtask generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: poolstates.joiner.internal
spec:
  group: joiner.internal
  names:
    kind: PoolState
    plural: poolstates
    singular: poolstate
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.paused
      name: Paused
      type: boolean
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: Joiner's records of one NodePool or Provisioner. Keep it out of Git.
        properties:
          spec:
            description: >-
              What Joiner remembers about one pool. It is created when needed, and deleted
              with the pool.
            properties:
              paused:
                default: false
                description: Whether `joiner pause` has paused the pool.
                type: boolean
              records:
                additionalProperties:
                  type: string
                description: >-
                  Each record as JSON. It is absent until the pool's annotations have been
                  imported.
                type: object
            type: object
        title: Resource
        type: object
    served: true
    storage: true
