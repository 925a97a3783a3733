# A Prometheus rule file. It expects Joiner's pods to be scraped as the job "joiner".
groups:
  - name: joiner
    rules:
      - alert: JoinerDown
        expr: absent(up{job="joiner"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Joiner process answers, so no node is launched or drained.
          description: Look at the pods' status and the last line of their logs.

      - alert: JoinerLeaderless
        # The look back covers a controller whose pods have all gone, and their series with them.
        expr: >-
          max by (name) (max_over_time(leader_election_master_status{job="joiner"}[1h]))
          unless max by (name) (leader_election_master_status{job="joiner"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No process holds the Lease {{ $labels.name }}.
          description: Look at that controller's pods and their logs.

      - alert: JoinerCacheStale
        expr: karpenter_cluster_state_synced{job="joiner"} < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot watch the cluster, and does nothing until it can."
          description: Its log names the list or watch that fails.

      - alert: JoinerReconcileErrors
        expr: sum by (controller) (rate(controller_runtime_reconcile_errors_total{job="joiner"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.controller }} controller keeps failing.
          description: Its log names the object and the error, such as a missing permission.

      - alert: JoinerProviderDown
        # The count keeps its last value when no further call is made, so it must still be rising.
        expr: >-
          max by (method) (
            joiner_provider_consecutive_failures{job="joiner"}
            * (changes(joiner_provider_consecutive_failures{job="joiner"}[10m]) > bool 0)
          ) > 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The provider's {{ $labels.method }} has failed {{ $value }} times in a row.
          description: Check the cloud's status and Joiner's credentials for it. The log has the provider's message.

      - alert: JoinerProviderErrors
        expr: >-
          sum by (method, error)
          (rate(karpenter_cloudprovider_errors_total{job="joiner",error!="NodeClaimNotFoundError"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The provider's {{ $labels.method }} keeps failing.
          description: The claims' conditions and the log have the provider's message.

      - alert: JoinerProviderRepliesInvalid
        expr: sum by (method) (increase(joiner_provider_invalid_replies_total{job="joiner"}[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Joiner ignores part of what the provider's {{ $labels.method }} replies.
          description: >-
            The log names each bad field once, after "the provider's reply is not valid". Garbage
            collection does not delete such an instance, so it may still cost money.

      - alert: JoinerClaimStuck
        expr: max by (pool, stage) (joiner_claims_oldest_seconds{job="joiner",stage!~"ready|not_ready|terminating"}) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A claim of {{ $labels.pool }} has been {{ $labels.stage }} for {{ $value | humanizeDuration }}.
          description: Find it with `joiner status`, then run `joiner explain NAME`.

      - alert: JoinerNodeNotReady
        expr: max by (pool) (joiner_claims_oldest_seconds{job="joiner",stage="not_ready"}) > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A node of {{ $labels.pool }} has not been Ready for {{ $value | humanizeDuration }}.
          description: "`joiner status --nodes` lists it first. Read its conditions and its kubelet's log."

      - alert: JoinerClaimsFailing
        # Timeouts remove these claims before they count as stuck.
        expr: >-
          sum by (nodepool, provisioner, reason) (
            increase(karpenter_nodeclaims_disrupted_total{job="joiner",reason=~".*_timeout|insufficient_capacity|nodeclass_not_ready"}[1h])
            or increase(karpenter_machines_terminated{job="joiner",reason=~"liveness|insufficient_capacity|nodeclass_not_ready"}[1h])
          ) > 2
        labels: {severity: warning}
        annotations:
          summary: Claims of {{ $labels.nodepool }}{{ $labels.provisioner }} do not come up ({{ $labels.reason }}).
          description: The warning events in the namespace default say why.

      - alert: JoinerTerminationStuck
        expr: max by (pool) (joiner_claims_oldest_seconds{job="joiner",stage="terminating"}) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A claim of {{ $labels.pool }} has been terminating for {{ $value | humanizeDuration }}.
          description: "`joiner explain NAME` names the pod, the budget or the volume that holds it."

      - alert: JoinerPoolNearLimit
        expr: >-
          max by (nodepool, provisioner, resource_type) (
            karpenter_nodepools_usage{job="joiner"} / (karpenter_nodepools_limit{job="joiner"} > 0)
            or karpenter_provisioner_usage{job="joiner"} / (karpenter_provisioner_limit{job="joiner"} > 0)
          ) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.nodepool }}{{ $labels.provisioner }} is at {{ $value | humanizePercentage }}
            of its limit on {{ $labels.resource_type }}.
          description: At the limit it gets no new nodes, replacements included.

      - alert: JoinerPoolNotReady
        expr: max by (name) (operator_nodepool_status_condition_count{job="joiner",type="Ready",status="False"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The NodePool {{ $labels.name }} is not ready and gets no nodes.
          description: Run `joiner explain {{ $labels.name }}`.

      - alert: JoinerPoolProblem
        # A pool still gets nodes while one of these two is False, so nobody has to act at once.
        expr: max by (pool, condition) (joiner_pool_problem{job="joiner",condition!~"InstanceTypesMatchNodes|RequirementsDefined"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The condition {{ $labels.condition }} of the pool {{ $labels.pool }} is False.
          description: Run `joiner explain pool/{{ $labels.pool }}`.

      - alert: JoinerPodsUnschedulable
        expr: sum(karpenter_scheduler_unschedulable_pods_count{job="joiner"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No pool can take {{ $value }} pending pods.
          description: Run `joiner explain pod/NAME`, or read the pods' FailedScheduling events.
