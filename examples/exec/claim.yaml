# One machine, without a pool.
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: first
spec:
  nodeClassRef:
    group: joiner.internal
    kind: ExecNodeClass
    name: folder
  requirements: []
  resources:
    requests:
      cpu: 4
