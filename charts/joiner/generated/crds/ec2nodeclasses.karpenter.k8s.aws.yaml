# Written by `cargo xtask generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ec2nodeclasses.karpenter.k8s.aws
spec:
  group: karpenter.k8s.aws
  names:
    categories:
    - karpenter
    kind: EC2NodeClass
    plural: ec2nodeclasses
    shortNames:
    - ec2nc
    - ec2ncs
    singular: ec2nodeclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: Settings for nodes on EC2.
        properties:
          spec:
            description: How a node's EC2 instance is launched.
            properties:
              amiFamily:
                description: |-
                  Decides the user data and the default disks. It is needed unless the image is an alias. Only
                  AL2023, Bottlerocket and Custom are supported.
                enum:
                - AL2
                - AL2023
                - Bottlerocket
                - Custom
                - Windows2019
                - Windows2022
                - Windows2025
                type: string
              amiSelectorTerms:
                description: >-
                  The images that match any of these terms. The newest for each architecture is
                  used.
                items:
                  properties:
                    alias:
                      description: |-
                        A release of EKS's images, such as al2023@v20260101 or bottlerocket@latest. It must be the
                        only term.
                      type: string
                    id:
                      description: An image's ID.
                      type: string
                    name:
                      description: An image's name, in which * matches any text.
                      type: string
                    owner:
                      description: The image's owner. With a name, the default is self and amazon.
                      type: string
                    ssmParameter:
                      description: An SSM parameter that holds an image's ID.
                      type: string
                    tags:
                      additionalProperties:
                        type: string
                      description: Tags that must all match. The value * matches any.
                      type: object
                  type: object
                maxItems: 30
                minItems: 1
                type: array
              associatePublicIPAddress:
                description: Whether an instance gets a public address. By default its subnet decides.
                type: boolean
              blockDeviceMappings:
                description: The disks, in place of the family's.
                items:
                  properties:
                    deviceName:
                      description: Such as /dev/xvda.
                      type: string
                    ebs:
                      description: Its EBS volume.
                      properties:
                        deleteOnTermination:
                          description: Whether it is deleted with the instance.
                          type: boolean
                        encrypted:
                          description: Whether it is encrypted.
                          type: boolean
                        iops:
                          description: Its operations per second.
                          format: int64
                          type: integer
                        kmsKeyID:
                          description: The KMS key that encrypts it.
                          type: string
                        snapshotID:
                          description: The snapshot that it starts from.
                          type: string
                        throughput:
                          description: Its throughput in MiB per second.
                          format: int64
                          type: integer
                        volumeInitializationRate:
                          description: How fast the snapshot is copied, in MiB per second.
                          format: int32
                          maximum: 300.0
                          minimum: 100.0
                          type: integer
                        volumeSize:
                          description: Its size, such as 100Gi. It is rounded up to whole GiB.
                          pattern: ^[0-9]*[GT]i?$
                          type: string
                        volumeType:
                          description: Its type.
                          enum:
                          - standard
                          - io1
                          - io2
                          - gp2
                          - sc1
                          - st1
                          - gp3
                          type: string
                      type: object
                    rootVolume:
                      description: Whether it holds the kubelet's root directory, and so the ephemeral storage.
                      type: boolean
                  type: object
                maxItems: 50
                type: array
              capacityReservationSelectorTerms:
                description: The capacity reservations that match any of these terms.
                items:
                  properties:
                    id:
                      description: A capacity reservation's ID.
                      type: string
                    instanceMatchCriteria:
                      description: Which launches it accepts.
                      enum:
                      - open
                      - targeted
                      type: string
                    ownerID:
                      description: The account that owns it.
                      type: string
                    tags:
                      additionalProperties:
                        type: string
                      description: Tags that must all match. The value * matches any.
                      type: object
                  type: object
                maxItems: 30
                type: array
              connectionTracking:
                description: When the interfaces forget idle connections. This needs a Nitro instance type.
                properties:
                  tcpEstablishedTimeout:
                    description: The seconds for an established TCP connection.
                    format: int32
                    maximum: 432000.0
                    minimum: 60.0
                    type: integer
                  udpStreamTimeout:
                    description: The seconds for a UDP flow with several requests and replies.
                    format: int32
                    maximum: 180.0
                    minimum: 60.0
                    type: integer
                  udpTimeout:
                    description: The seconds for any other UDP flow.
                    format: int32
                    maximum: 60.0
                    minimum: 30.0
                    type: integer
                type: object
              context:
                description: Is passed to CreateFleet as its Context.
                type: string
              cpuOptions:
                description: Settings of the processor.
                properties:
                  nestedVirtualization:
                    description: >-
                      Whether the instance can run virtual machines. Only types that can are then
                      used.
                    enum:
                    - enabled
                    - disabled
                    type: string
                type: object
              detailedMonitoring:
                description: Whether CloudWatch gets the instance's metrics each minute.
                type: boolean
              instanceProfile:
                description: An instance profile that exists already. Set this or role.
                type: string
              instanceStorePolicy:
                description: RAID0 makes the instance store the node's ephemeral storage.
                enum:
                - RAID0
                type: string
              ipPrefixCount:
                description: How many address prefixes an interface gets at launch.
                format: int32
                minimum: 0.0
                type: integer
              kubelet:
                description: Settings of the kubelet.
                properties:
                  clusterDNS:
                    description: The pods' name servers. The default is the address of the Service kube-dns.
                    items:
                      type: string
                    type: array
                  cpuCFSQuota:
                    description: Whether CPU limits are enforced.
                    type: boolean
                  evictionHard:
                    additionalProperties:
                      type: string
                    description: The thresholds at which pods are evicted at once.
                    type: object
                  evictionMaxPodGracePeriod:
                    description: The most seconds that a pod gets to stop in a soft eviction.
                    format: int32
                    type: integer
                  evictionSoft:
                    additionalProperties:
                      type: string
                    description: The thresholds at which pods are evicted after a grace period.
                    type: object
                  evictionSoftGracePeriod:
                    additionalProperties:
                      type: string
                    description: The grace period of each soft threshold.
                    type: object
                  imageGCHighThresholdPercent:
                    description: The disk usage above which images are deleted.
                    format: int32
                    maximum: 100.0
                    minimum: 0.0
                    type: integer
                  imageGCLowThresholdPercent:
                    description: The disk usage down to which images are deleted.
                    format: int32
                    maximum: 100.0
                    minimum: 0.0
                    type: integer
                  kubeReserved:
                    additionalProperties:
                      type: string
                    description: What is kept for the kubelet and the container runtime.
                    type: object
                  maxPods:
                    description: >-
                      The most pods on a node. The default is as many as its interfaces have
                      addresses for.
                    format: int32
                    minimum: 0.0
                    type: integer
                  podsPerCore:
                    description: The most pods for each CPU. Bottlerocket does not have this setting.
                    format: int32
                    minimum: 0.0
                    type: integer
                  systemReserved:
                    additionalProperties:
                      type: string
                    description: What is kept for the operating system.
                    type: object
                type: object
              metadataOptions:
                default:
                  httpEndpoint: enabled
                  httpProtocolIPv6: disabled
                  httpPutResponseHopLimit: 1
                  httpTokens: required
                description: Who can reach the instance metadata service.
                properties:
                  httpEndpoint:
                    default: enabled
                    description: Whether the service answers.
                    enum:
                    - enabled
                    - disabled
                    type: string
                  httpProtocolIPv6:
                    default: disabled
                    description: Whether it answers over IPv6.
                    enum:
                    - enabled
                    - disabled
                    type: string
                  httpPutResponseHopLimit:
                    default: 1
                    description: >-
                      How many hops a token travels. With one, only pods on the host's network get
                      one.
                    format: int64
                    maximum: 64.0
                    minimum: 1.0
                    type: integer
                  httpTokens:
                    default: required
                    description: Whether a request needs a token.
                    enum:
                    - required
                    - optional
                    type: string
                type: object
              networkInterfaces:
                description: The network interfaces, in place of a single one.
                items:
                  properties:
                    deviceIndex:
                      description: Its place on that card.
                      format: int32
                      minimum: 0.0
                      type: integer
                    interfaceType:
                      description: An efa-only interface has no address.
                      enum:
                      - interface
                      - efa-only
                      type: string
                    networkCardIndex:
                      description: Its network card.
                      format: int32
                      minimum: 0.0
                      type: integer
                  required:
                  - deviceIndex
                  - interfaceType
                  - networkCardIndex
                  type: object
                maxItems: 150
                type: array
              placementGroupSelector:
                description: Not supported. A class that has it is not Ready.
                properties:
                  id:
                    description: A placement group's ID.
                    type: string
                  name:
                    description: A placement group's name.
                    type: string
                type: object
              role:
                description: >-
                  The nodes' IAM role, for which an instance profile is made. Set this or
                  instanceProfile.
                type: string
              securityGroupSelectorTerms:
                description: The security groups that match any of these terms.
                items:
                  properties:
                    id:
                      description: A security group's ID.
                      type: string
                    name:
                      description: A security group's name.
                      type: string
                    tags:
                      additionalProperties:
                        type: string
                      description: Tags that must all match. The value * matches any.
                      type: object
                  type: object
                maxItems: 30
                minItems: 1
                type: array
              subnetSelectorTerms:
                description: The subnets that match any of these terms.
                items:
                  properties:
                    id:
                      description: A subnet's ID.
                      type: string
                    tags:
                      additionalProperties:
                        type: string
                      description: Tags that must all match. The value * matches any.
                      type: object
                  type: object
                maxItems: 30
                minItems: 1
                type: array
              tags:
                additionalProperties:
                  type: string
                description: >-
                  Tags for instances, volumes, network interfaces, launch templates and instance
                  profiles.
                type: object
              userData:
                description: Is merged with the generated user data, or is all of it in the family Custom.
                type: string
            required:
            - amiSelectorTerms
            - securityGroupSelectorTerms
            - subnetSelectorTerms
            type: object
          status:
            description: What the selectors of a class have found.
            properties:
              amis:
                description: >-
                  The selected images. An instance type gets the first whose requirements it
                  meets.
                items:
                  properties:
                    deprecated:
                      description: Whether its owner has deprecated it.
                      type: boolean
                    id:
                      description: Its ID.
                      type: string
                    name:
                      description: Its name.
                      type: string
                    requirements:
                      description: The labels of the instance types that it suits.
                      items:
                        description: A requirement as a manifest writes it.
                        properties:
                          key:
                            description: The label.
                            maxLength: 316
                            pattern: >-
                              ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                            type: string
                          minValues:
                            description: How many distinct values the allowed instance types must offer for this label.
                            format: int32
                            maximum: 50.0
                            minimum: 1.0
                            type: integer
                          operator:
                            description: How it is compared.
                            enum:
                            - In
                            - NotIn
                            - Exists
                            - DoesNotExist
                            - Gt
                            - Lt
                            - Gte
                            - Lte
                            type: string
                          values:
                            description: What it is compared with.
                            items:
                              type: string
                            type: array
                        required:
                        - key
                        - operator
                        type: object
                      type: array
                  required:
                  - id
                  - requirements
                  type: object
                type: array
              capacityReservations:
                description: The selected capacity reservations.
                items:
                  properties:
                    availabilityZone:
                      description: Its zone.
                      type: string
                    endTime:
                      description: When it ends.
                      format: date-time
                      type: string
                    id:
                      description: Its ID.
                      type: string
                    instanceMatchCriteria:
                      description: open or targeted.
                      type: string
                    instanceType:
                      description: Its instance type.
                      type: string
                    interruptible:
                      default: false
                      description: Whether its owner can take it back.
                      type: boolean
                    ownerID:
                      description: The account that owns it.
                      type: string
                    reservationType:
                      default: ""
                      description: default or capacity-block.
                      type: string
                    state:
                      default: ""
                      description: active, or expiring for a capacity block that EC2 is about to empty.
                      type: string
                  required:
                  - availabilityZone
                  - id
                  - instanceMatchCriteria
                  - instanceType
                  - ownerID
                  type: object
                type: array
              conditions:
                description: Whether the class can be used, and why not.
                items:
                  description: One observation about an object.
                  properties:
                    lastTransitionTime:
                      description: When it last changed.
                      format: date-time
                      type: string
                    message:
                      description: A sentence for people.
                      type: string
                    observedGeneration:
                      description: The generation that it describes.
                      format: int64
                      type: integer
                    reason:
                      description: A word for programs.
                      type: string
                    severity:
                      description: "`Warning` on a v1alpha5 condition that has no bearing on Ready."
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: What was observed.
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
              instanceProfile:
                description: The instance profile of new instances.
                type: string
              securityGroups:
                description: The selected security groups.
                items:
                  properties:
                    id:
                      description: Its ID.
                      type: string
                    name:
                      description: Its name.
                      type: string
                  required:
                  - id
                  type: object
                type: array
              subnets:
                description: The selected subnets.
                items:
                  properties:
                    id:
                      description: Its ID.
                      type: string
                    zone:
                      description: Its zone's name.
                      type: string
                    zoneID:
                      description: Its zone's ID, which is the same in all accounts.
                      type: string
                  required:
                  - id
                  - zone
                  type: object
                type: array
            type: object
        title: EC2NodeClass
        type: object
    served: true
    storage: true
    subresources:
      status: {}
