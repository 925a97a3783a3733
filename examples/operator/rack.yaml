apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: racks
spec:
  template:
    spec:
      nodeClassRef: {group: example.com, kind: Rack, name: default}
      requirements: []
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: first
  labels:
    karpenter.sh/nodepool: racks
spec:
  nodeClassRef: {group: example.com, kind: Rack, name: default}
  requirements: []
