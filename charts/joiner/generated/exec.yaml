# Written by `cargo xtask generate`.
nodeClass: joiner.internal/ExecNodeClass
controllers:
  launch:
    needsProvider: true
    takesNodeClass: false
    watchesPods: false
    flags: [api, cluster-id, kwok-config, kwok-templates, kwok-instance-types, kwok-skip-taint, kwok-interruptions, exec-timeout, cluster-endpoint, cluster-ca-bundle, isolated-vpc, eks-control-plane, vm-memory-overhead-percent, reserved-enis, disable-dry-run, ami-refresh-interval, subnet-refresh-interval, enable-zonal-shift, kube-client-qps, kube-client-burst, log-level, log-format, request-timeout, watch-timeout, leader-election-lease-duration, feature-gates, preference-policy, min-values-policy, launch-timeout, registration-timeout, initialization-timeout, gc-grace, karpenter-service, enable-profiling, disable-controller-warmup, disable-cluster-state-observability, memory-limit, cpu-requests, log-output-paths, log-error-output-paths, ignore-dra-requests]
    rules:
      Cluster:
        - {"apiGroups":[""],"resources":["nodes"],"verbs":["get","list","watch"]}
        - {"apiGroups":[""],"resourceNames":["kube-system"],"resources":["namespaces"],"verbs":["get"]}
        - {"apiGroups":["joiner.internal"],"resources":["execnodeclasses","poolstates"],"verbs":["list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines","nodeclaims"],"verbs":["delete","list","patch","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["nodeoverlays","nodepools","provisioners"],"verbs":["list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines/status","nodeclaims/status"],"verbs":["patch"]}
      Election:
        - {"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":["create"]}
        - {"apiGroups":["coordination.k8s.io"],"resourceNames":["joiner-launch-execnodeclass"],"resources":["leases"],"verbs":["get","update"]}
      default:
        - {"apiGroups":[""],"resources":["events"],"verbs":["create","patch"]}
  registration:
    needsProvider: false
    takesNodeClass: true
    watchesPods: false
    flags: [api, kube-client-qps, kube-client-burst, log-level, log-format, request-timeout, watch-timeout, leader-election-lease-duration, feature-gates, preference-policy, min-values-policy, karpenter-service, enable-profiling, disable-controller-warmup, disable-cluster-state-observability, memory-limit, cpu-requests, log-output-paths, log-error-output-paths, ignore-dra-requests]
    rules:
      Cluster:
        - {"apiGroups":[""],"resources":["nodes"],"verbs":["list","patch","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines","nodeclaims"],"verbs":["list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines/status","nodeclaims/status"],"verbs":["patch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines/finalizers","nodeclaims/finalizers"],"verbs":["update"]}
      Election:
        - {"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":["create"]}
        - {"apiGroups":["coordination.k8s.io"],"resourceNames":["joiner-registration"],"resources":["leases"],"verbs":["get"]}
        - {"apiGroups":["coordination.k8s.io"],"resourceNames":["joiner-registration-execnodeclass"],"resources":["leases"],"verbs":["get","update"]}
      default:
        - {"apiGroups":[""],"resources":["events"],"verbs":["create","patch"]}
  counter:
    needsProvider: false
    takesNodeClass: true
    watchesPods: false
    flags: [api, kube-client-qps, kube-client-burst, log-level, log-format, request-timeout, watch-timeout, leader-election-lease-duration, feature-gates, preference-policy, min-values-policy, metrics-per-node, karpenter-service, enable-profiling, disable-controller-warmup, disable-cluster-state-observability, memory-limit, cpu-requests, log-output-paths, log-error-output-paths, ignore-dra-requests]
    rules:
      Cluster:
        - {"apiGroups":[""],"resources":["nodes"],"verbs":["get","list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines","nodeclaims","nodepools","provisioners"],"verbs":["list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["nodepools/status","provisioners/status"],"verbs":["patch"]}
      Election:
        - {"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":["create"]}
        - {"apiGroups":["coordination.k8s.io"],"resourceNames":["joiner-counter"],"resources":["leases"],"verbs":["get"]}
        - {"apiGroups":["coordination.k8s.io"],"resourceNames":["joiner-counter-execnodeclass"],"resources":["leases"],"verbs":["get","update"]}
      default:
        - {"apiGroups":[""],"resources":["events"],"verbs":["create","patch"]}
  gc:
    needsProvider: true
    takesNodeClass: false
    watchesPods: false
    flags: [api, cluster-id, kwok-config, kwok-templates, kwok-instance-types, kwok-skip-taint, kwok-interruptions, exec-timeout, cluster-endpoint, cluster-ca-bundle, isolated-vpc, eks-control-plane, vm-memory-overhead-percent, reserved-enis, disable-dry-run, ami-refresh-interval, subnet-refresh-interval, enable-zonal-shift, kube-client-qps, kube-client-burst, log-level, log-format, request-timeout, watch-timeout, leader-election-lease-duration, feature-gates, preference-policy, min-values-policy, gc-interval, gc-grace, karpenter-service, enable-profiling, disable-controller-warmup, disable-cluster-state-observability, memory-limit, cpu-requests, log-output-paths, log-error-output-paths, ignore-dra-requests]
    rules:
      Cluster:
        - {"apiGroups":[""],"resources":["nodes"],"verbs":["delete","get","list","watch"]}
        - {"apiGroups":[""],"resources":["pods"],"verbs":["list"]}
        - {"apiGroups":[""],"resourceNames":["kube-system"],"resources":["namespaces"],"verbs":["get"]}
        - {"apiGroups":["joiner.internal"],"resources":["execnodeclasses"],"verbs":["list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines","nodeclaims"],"verbs":["delete","list","watch"]}
      Election:
        - {"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":["create"]}
        - {"apiGroups":["coordination.k8s.io"],"resourceNames":["joiner-gc-execnodeclass"],"resources":["leases"],"verbs":["get","update"]}
      default:
        - {"apiGroups":[""],"resources":["events"],"verbs":["create","patch"]}
  termination:
    needsProvider: true
    takesNodeClass: false
    watchesPods: true
    flags: [api, cluster-id, kwok-config, kwok-templates, kwok-instance-types, kwok-skip-taint, kwok-interruptions, exec-timeout, cluster-endpoint, cluster-ca-bundle, isolated-vpc, eks-control-plane, vm-memory-overhead-percent, reserved-enis, disable-dry-run, ami-refresh-interval, subnet-refresh-interval, enable-zonal-shift, kube-client-qps, kube-client-burst, log-level, log-format, request-timeout, watch-timeout, leader-election-lease-duration, feature-gates, preference-policy, min-values-policy, gc-grace, min-drain-time, karpenter-service, enable-profiling, disable-controller-warmup, disable-cluster-state-observability, memory-limit, cpu-requests, log-output-paths, log-error-output-paths, ignore-dra-requests]
    rules:
      Cluster:
        - {"apiGroups":[""],"resources":["pods/eviction"],"verbs":["create"]}
        - {"apiGroups":[""],"resources":["events"],"verbs":["create","patch"]}
        - {"apiGroups":[""],"resources":["nodes","pods"],"verbs":["delete","get","list","patch","watch"]}
        - {"apiGroups":[""],"resources":["persistentvolumeclaims","resourcequotas","services"],"verbs":["list","watch"]}
        - {"apiGroups":[""],"resources":["nodes/status"],"verbs":["patch"]}
        - {"apiGroups":[""],"resourceNames":["kube-system"],"resources":["namespaces"],"verbs":["get"]}
        - {"apiGroups":["apps"],"resources":["deployments","statefulsets"],"verbs":["list","watch"]}
        - {"apiGroups":["batch"],"resources":["jobs"],"verbs":["list","watch"]}
        - {"apiGroups":["joiner.internal"],"resources":["execnodeclasses"],"verbs":["list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines","nodeclaims"],"verbs":["create","delete","list","patch","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["nodepools","provisioners"],"verbs":["list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines/status","nodeclaims/status"],"verbs":["patch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines/finalizers","nodeclaims/finalizers"],"verbs":["update"]}
        - {"apiGroups":["policy"],"resources":["poddisruptionbudgets"],"verbs":["list","watch"]}
        - {"apiGroups":["storage.k8s.io"],"resources":["volumeattachments"],"verbs":["list","watch"]}
      Election:
        - {"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":["create"]}
        - {"apiGroups":["coordination.k8s.io"],"resourceNames":["joiner-termination-execnodeclass"],"resources":["leases"],"verbs":["get","update"]}
  provisioning:
    needsProvider: true
    takesNodeClass: false
    watchesPods: true
    flags: [api, cluster-id, kwok-config, kwok-templates, kwok-instance-types, kwok-skip-taint, kwok-interruptions, exec-timeout, cluster-endpoint, cluster-ca-bundle, isolated-vpc, eks-control-plane, vm-memory-overhead-percent, reserved-enis, disable-dry-run, ami-refresh-interval, subnet-refresh-interval, enable-zonal-shift, kube-client-qps, kube-client-burst, log-level, log-format, request-timeout, watch-timeout, leader-election-lease-duration, feature-gates, preference-policy, min-values-policy, batch-idle-duration, batch-max-duration, scheduling-timeout, max-nodes, metrics-per-node, metrics-per-pod, karpenter-service, enable-profiling, disable-controller-warmup, disable-cluster-state-observability, memory-limit, cpu-requests, log-output-paths, log-error-output-paths, ignore-dra-requests]
    rules:
      Cluster:
        - {"apiGroups":[""],"resources":["events"],"verbs":["create","patch"]}
        - {"apiGroups":[""],"resources":["podtemplates"],"verbs":["get"]}
        - {"apiGroups":[""],"resources":["nodes","pods"],"verbs":["list","patch","watch"]}
        - {"apiGroups":[""],"resources":["namespaces","persistentvolumeclaims","persistentvolumes","resourcequotas","services"],"verbs":["list","watch"]}
        - {"apiGroups":[""],"resources":["pods/status"],"verbs":["patch"]}
        - {"apiGroups":[""],"resourceNames":["kube-system"],"resources":["namespaces"],"verbs":["get"]}
        - {"apiGroups":["apps"],"resources":["replicasets"],"verbs":["get"]}
        - {"apiGroups":["apps"],"resources":["deployments","statefulsets"],"verbs":["get","list","watch"]}
        - {"apiGroups":["apps"],"resources":["daemonsets"],"verbs":["list","watch"]}
        - {"apiGroups":["autoscaling.x-k8s.io"],"resources":["capacitybuffers"],"verbs":["list","watch"]}
        - {"apiGroups":["autoscaling.x-k8s.io"],"resources":["capacitybuffers/status"],"verbs":["patch"]}
        - {"apiGroups":["batch"],"resources":["jobs"],"verbs":["list","watch"]}
        - {"apiGroups":["joiner.internal"],"resources":["poolstates"],"verbs":["create","list","patch","watch"]}
        - {"apiGroups":["joiner.internal"],"resources":["execnodeclasses"],"verbs":["list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines","nodeclaims"],"verbs":["create","delete","get","list","patch","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["nodeoverlays","nodepools","provisioners"],"verbs":["list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["nodeoverlays/status","nodepools/status","provisioners/status"],"verbs":["patch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["nodepools/finalizers","provisioners/finalizers"],"verbs":["update"]}
        - {"apiGroups":["policy"],"resources":["poddisruptionbudgets"],"verbs":["list","watch"]}
        - {"apiGroups":["storage.k8s.io"],"resources":["csinodes","storageclasses"],"verbs":["list","watch"]}
      Election:
        - {"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":["create"]}
        - {"apiGroups":["coordination.k8s.io"],"resourceNames":["joiner-provisioning-execnodeclass"],"resources":["leases"],"verbs":["get","update"]}
  disruption:
    needsProvider: true
    takesNodeClass: false
    watchesPods: true
    flags: [api, cluster-id, kwok-config, kwok-templates, kwok-instance-types, kwok-skip-taint, kwok-interruptions, exec-timeout, cluster-endpoint, cluster-ca-bundle, isolated-vpc, eks-control-plane, vm-memory-overhead-percent, reserved-enis, disable-dry-run, ami-refresh-interval, subnet-refresh-interval, enable-zonal-shift, kube-client-qps, kube-client-burst, log-level, log-format, request-timeout, watch-timeout, leader-election-lease-duration, feature-gates, preference-policy, min-values-policy, min-empty-time, min-consolidate-after, min-saving, replacement-timeout, instance-type-grace, missing-type-timeout, node-repair, repair-toleration, interruption-interval, dry-run, karpenter-service, enable-profiling, disable-controller-warmup, disable-cluster-state-observability, memory-limit, cpu-requests, log-output-paths, log-error-output-paths, ignore-dra-requests]
    rules:
      Cluster:
        - {"apiGroups":[""],"resources":["events"],"verbs":["create","patch"]}
        - {"apiGroups":[""],"resources":["nodes"],"verbs":["get","list","patch","watch"]}
        - {"apiGroups":[""],"resources":["namespaces","persistentvolumeclaims","persistentvolumes","pods","resourcequotas","services"],"verbs":["list","watch"]}
        - {"apiGroups":[""],"resourceNames":["kube-system"],"resources":["namespaces"],"verbs":["get"]}
        - {"apiGroups":["apps"],"resources":["daemonsets","deployments","statefulsets"],"verbs":["list","watch"]}
        - {"apiGroups":["batch"],"resources":["jobs"],"verbs":["list","watch"]}
        - {"apiGroups":["joiner.internal"],"resources":["poolstates"],"verbs":["create","list","patch","watch"]}
        - {"apiGroups":["joiner.internal"],"resources":["execnodeclasses"],"verbs":["list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines","nodeclaims"],"verbs":["delete","get","list","patch","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["nodepools","provisioners"],"verbs":["list","patch","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["nodeoverlays"],"verbs":["list","watch"]}
        - {"apiGroups":["karpenter.sh"],"resources":["machines/status","nodeclaims/status","nodepools/status","provisioners/status"],"verbs":["patch"]}
        - {"apiGroups":["policy"],"resources":["poddisruptionbudgets"],"verbs":["list","watch"]}
        - {"apiGroups":["storage.k8s.io"],"resources":["csinodes","storageclasses"],"verbs":["list","watch"]}
      Election:
        - {"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":["create"]}
        - {"apiGroups":["coordination.k8s.io"],"resourceNames":["joiner-disruption-execnodeclass"],"resources":["leases"],"verbs":["get","update"]}
