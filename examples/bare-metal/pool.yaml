apiVersion: example.com/v1
kind: Metal
metadata:
  name: default
spec:
  image: debian-13
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: metal
spec:
  replicas: 2
  template:
    spec:
      nodeClassRef: {group: example.com, kind: Metal, name: default}
      requirements: []
