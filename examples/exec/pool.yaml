apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: folder
spec:
  replicas: 2
  template:
    spec:
      nodeClassRef:
        group: joiner.internal
        kind: ExecNodeClass
        name: folder
      requirements:
        - key: node.kubernetes.io/instance-type
          operator: In
          values: [small]
