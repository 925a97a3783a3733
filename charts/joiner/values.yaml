# The cloud: aws, cluster-api, exec (a script) or kwok (simulated nodes, for test clusters only). Required.
provider: ""

# single: one Deployment runs every controller. separate: each has its own, and its own account.
mode: single

# The controllers to run, such as [registration, counter]. Empty means all that suit the provider.
controllers: []

# Flags without their dashes, such as {gc-interval: 5m, node-repair: false}. Each goes to the
# processes that take it. docs/reference.md lists them.
flags:
  log-format: json

crds:
  # Creates the CRDs that the cluster lacks. Helm never changes or deletes one that exists.
  install: true

leaderElection:
  # One Lease for the whole process, such as karpenter-leader-election. It needs mode single.
  # If empty, each controller has its own.
  name: ""
  # Where the Leases are. The release's namespace if empty.
  namespace: ""

# Set this where the admission plugin OwnerReferencesPermissionEnforcement is on, as on OpenShift.
# It grants registration the right to delete Nodes, which that plugin requires to set their owner.
ownerReferencesEnforced: false

image:
  # Build it from the Containerfile and push it to a registry of yours.
  repository: joiner
  # A tag, a digest (sha256:...) or both (TAG@sha256:...). The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# With provider: aws. All of it applies only to the processes that call AWS. Karpenter's other
# settings go in `flags`, such as {reserved-enis: 1, vm-memory-overhead-percent: "0.07"}.
aws:
  # The EKS cluster's name. Required.
  clusterName: ""
  # The SQS queue with EC2's notices, if it has another name than the cluster. "off" uses none.
  interruptionQueue: ""
  # A ServiceAccount in the release's namespace that already has the IAM role, such as karpenter.
  existingServiceAccount: ""
  # Or annotations for the chart's own, such as eks.amazonaws.com/role-arn. Pod Identity needs none.
  serviceAccountAnnotations: {}
  # The node's resolver, because the cluster's DNS may be waiting for a node from Joiner.
  dnsPolicy: Default

# With provider: cluster-api.
clusterAPI:
  # The Cluster object that stands for this cluster, as NAMESPACE/NAME. Required.
  cluster: ""
  # What the provider IDs of its Nodes start with, such as aws://. Required.
  providerIDPrefix: ""
  # The kinds that Joiner may create, such as [AWSMachine]. Write Kind.group for a kind outside
  # infrastructure.cluster.x-k8s.io or bootstrap.cluster.x-k8s.io. Needed for the Role.
  infrastructureKinds: []
  bootstrapKinds: [KubeadmConfig]
  # A Secret whose key `value` is the management cluster's kubeconfig. Leave it empty if this
  # cluster manages itself.
  kubeconfigSecret: ""
  # Renders templates/management.yaml, the account for a separate management cluster.
  managementAccount: false

# With provider: exec. All of it applies only to the processes that run the script.
exec:
  # The script's text: --set-file exec.script=provider.sh
  script: ""
  # Or its path in the image or on a volume.
  command: ""
  # The image that has the script's tools. If empty, the one above with -exec after its tag,
  # or exactly that one if it has a digest.
  image: ""
  # Added to the memory limit of withPods or withoutPods, because up to 32 scripts run at once.
  memory: 2Gi
  # A Secret whose keys become the script's environment variables. Joiner does not read them.
  envSecret: ""
  # A Secret whose keys become files in /etc/joiner/secret.
  filesSecret: ""
  # For an identity that the cloud ties to a ServiceAccount.
  serviceAccountAnnotations: {}

# Of each Deployment. One leads; the others stand by with a warm cache.
replicas: 2

# Chosen by what a process caches. A controller's name is a key too, and overrides these for that
# controller's Deployment.
resources:
  # The single process, and termination, provisioning, disruption and kwok.
  withPods:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 256Mi}
  withoutPods:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 128Mi}

podDisruptionBudget:
  enabled: true

# The first two need the Prometheus operator. Set the labels that your Prometheus selects by.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

priorityClassName: system-cluster-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}
  # In some clusters the control plane has the only nodes that Joiner does not manage.
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
affinity:
  nodeAffinity:
    # Joiner must not run on a node that it may remove, nor on a simulated node.
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: karpenter.sh/nodepool, operator: DoesNotExist}
            - {key: karpenter.sh/provisioner-name, operator: DoesNotExist}
            - {key: kwok.x-k8s.io/node, operator: DoesNotExist}

# Added to every pod.
podLabels: {}
podAnnotations: {}
env: []
volumes: []
volumeMounts: []
