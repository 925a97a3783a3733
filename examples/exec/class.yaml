apiVersion: joiner.internal/v1alpha1
kind: ExecNodeClass
metadata:
  name: folder
# Whatever the script needs. Editing it drifts the nodes.
spec:
  image: debian-13
