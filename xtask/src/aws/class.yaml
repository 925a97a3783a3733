# Every field of an EC2NodeClass that changes a request.
amiSelectorTerms: [{alias: al2023@latest}]
capacityReservationSelectorTerms: [{id: cr-0a}]
associatePublicIPAddress: false
blockDeviceMappings:
  - deviceName: /dev/xvda
    rootVolume: true
    ebs:
      deleteOnTermination: true
      encrypted: true
      iops: 4000
      kmsKeyID: alias/nodes
      snapshotID: snap-0a
      throughput: 200
      volumeInitializationRate: 100
      volumeSize: 50Gi
      volumeType: gp3
connectionTracking: {tcpEstablishedTimeout: 600, udpStreamTimeout: 90, udpTimeout: 45}
context: reserved-for-aws
cpuOptions: {nestedVirtualization: disabled}
detailedMonitoring: true
ipPrefixCount: 1
metadataOptions: {httpPutResponseHopLimit: 2}
networkInterfaces: [{networkCardIndex: 0, deviceIndex: 0, interfaceType: interface}]
tags: {team: "a & b = ü+/%20"}
userData: |
  #!/bin/sh
  echo hello
