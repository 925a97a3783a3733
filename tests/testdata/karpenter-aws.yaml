# For src/aws/karpenter.rs. Each class is merged into the usual one, and gets a pool and a Deployment.
classes:
  plain: {}
  tuned:
    role: null
    instanceProfile: existing
    amiSelectorTerms: [{alias: al2023@v20260101}]
    subnetSelectorTerms: [{id: subnet-0b}, {id: subnet-0c}]
    securityGroupSelectorTerms: [{name: nodes}, {id: sg-0f}]
    tags: {team: web & <shop>, cost-center: "42"}
    detailedMonitoring: true
    associatePublicIPAddress: false
    metadataOptions: {httpPutResponseHopLimit: 2}
    blockDeviceMappings:
      - deviceName: /dev/xvda
        rootVolume: true
        ebs: {volumeSize: 100Gi, volumeType: gp3, iops: 4000, throughput: 200, encrypted: true, deleteOnTermination: true}
    kubelet:
      maxPods: 40
      clusterDNS: [10.0.0.53]
      kubeReserved: {cpu: 200m, memory: 1Gi}
      systemReserved: {memory: 100Mi}
      evictionHard: {memory.available: 5%}
      evictionSoft: {memory.available: 500Mi}
      evictionSoftGracePeriod: {memory.available: 1m}
      imageGCHighThresholdPercent: 80
      imageGCLowThresholdPercent: 60
      evictionMaxPodGracePeriod: 30
      podsPerCore: 15
      cpuCFSQuota: false
    userData: |
      #!/bin/bash
      echo "hello"
  bottlerocket:
    amiSelectorTerms: [{alias: bottlerocket@latest}]
    instanceStorePolicy: RAID0
    kubelet: {maxPods: 50, kubeReserved: {cpu: 100m}}
    userData: |
      [settings.host-containers.admin]
      enabled = true
  networked:
    context: own
    ipPrefixCount: 2
    networkInterfaces:
      - {networkCardIndex: 0, deviceIndex: 0, interfaceType: interface}
      - {networkCardIndex: 0, deviceIndex: 1, interfaceType: interface}
    connectionTracking: {tcpEstablishedTimeout: 600, udpTimeout: 40}
    instanceStorePolicy: RAID0
    blockDeviceMappings:
      - deviceName: /dev/xvda
        ebs: {volumeSize: 50G, snapshotID: snap-0a, volumeInitializationRate: 200, kmsKeyID: alias/own}
    userData: |
      apiVersion: node.eks.aws/v1alpha1
      kind: NodeConfig
      spec: {kubelet: {config: {shutdownGracePeriod: 30s}}}
  custom:
    role: null
    instanceProfile: existing
    amiFamily: Custom
    amiSelectorTerms: [{tags: {image: own}}]
    userData: |
      #!/bin/bash
      /opt/join
  reserved:
    role: null
    instanceProfile: existing
    amiFamily: AL2023
    amiSelectorTerms: [{name: amazon-eks-node-al2023-x86_64-standard-*}]
    capacityReservationSelectorTerms: [{id: cr-0a}]

# Where Joiner differs on purpose. A difference is excused if its path contains one of these.
differences:
  # Joiner's own records on a claim, and the tags by which it finds a claim's instance again.
  - "> joiner/"
  # Joiner ranks on-demand offerings itself, so that overlays and the spread over zones count.
  - OnDemandOptions > AllocationStrategy
  - "> Priority"
  # Karpenter has this resource from a table that EC2 does not serve.
  - vpc.amazonaws.com/pod-eni
  # Karpenter also writes this when it is false.
  - karpenter.sh/nodeclaim-min-values-relaxed
  # The same amount in other units: 50G and 48828125Ki.
  - networked > claim > capacity > ephemeral-storage
