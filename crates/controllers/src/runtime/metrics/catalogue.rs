//! Every metric with its labels and its meaning. The reference manual is written from this.

use metrics::{Label, counter, gauge, histogram};

/// A metric's type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// A count that only rises.
    Counter,
    /// A present value.
    Gauge,
    /// Observations in buckets.
    Histogram,
    /// Observations as quantiles, where Karpenter has them so.
    Summary,
}

/// A family of series.
#[derive(Debug)]
pub struct Metric {
    /// Its name.
    pub name: &'static str,
    /// Its type.
    pub shape: Shape,
    /// The names of its labels.
    pub labels: &'static [&'static str],
    /// What it measures.
    pub help: &'static str,
}

impl Metric {
    /// Values beyond the last label are dropped. A v1alpha5 metric has the first few labels of its
    /// v1 counterpart, so one list serves both.
    fn labelled(&self, values: &[&str]) -> Vec<Label> {
        self.labels.iter().zip(values).map(|(key, it)| Label::new(*key, (*it).to_owned())).collect()
    }

    pub(crate) fn counter(&self, values: &[&str]) -> metrics::Counter {
        counter!(self.name, self.labelled(values))
    }

    pub(crate) fn count(&self, values: &[&str]) {
        self.counter(values).increment(1);
    }

    pub(crate) fn gauge(&self, values: &[&str]) -> metrics::Gauge {
        gauge!(self.name, self.labelled(values))
    }

    pub(crate) fn record(&self, values: &[&str], seconds: f64) {
        histogram!(self.name, self.labelled(values)).record(seconds);
    }
}

macro_rules! catalogue {
    ($($title:literal {
        $($id:ident: $shape:ident $name:literal [$($label:ident)*] $help:literal;)*
    })*) => {
        $($(pub(crate) const $id: Metric = Metric {
            name: $name,
            shape: Shape::$shape,
            labels: &[$(stringify!($label)),*],
            help: $help,
        };)*)*

        /// Every metric, under a title that says which processes export it.
        pub const METRICS: &[(&str, &[Metric])] = &[$(($title, &[$($id),*])),*];
    };
}

catalogue! {
    "every process" {
        BUILD_INFO: Gauge "karpenter_build_info" [version goarch commit]
            "Always 1.";
        SYNCED: Gauge "karpenter_cluster_state_synced" []
            "1 while the cache is current. Controllers act only then.";
        UNSYNCED_TIME: Gauge "karpenter_cluster_state_unsynced_time_seconds" []
            "The time since a scrape first found the cache stale; 0 while it is current.";
        LEADING: Gauge "leader_election_master_status" [name]
            "1 for each controller that this process leads, and 0 on a standby.";
        RECONCILES: Counter "controller_runtime_reconcile_total" [controller result]
            "Reconciles, by result: success, error, or requeue when the object changed meanwhile.";
        RECONCILE_ERRORS: Counter "controller_runtime_reconcile_errors_total" [controller]
            "Failures that were logged and will be retried.";
        RECONCILE_TIME: Histogram "controller_runtime_reconcile_time_seconds" [controller]
            "How long a reconcile took.";
        ACTIVE_WORKERS: Gauge "controller_runtime_active_workers" [controller]
            "Reconciles in progress.";
        QUEUE_DEPTH: Gauge "workqueue_depth" [controller name]
            "Objects that are waiting to be reconciled.";
    }
    "controllers that call the provider" {
        PROVIDER_TIME: Histogram "karpenter_cloudprovider_duration_seconds"
            [controller method provider]
            "How long calls to the provider took.";
        PROVIDER_ERRORS: Counter "karpenter_cloudprovider_errors_total"
            [controller method provider error]
            "Calls to the provider that answered with an error.";
        PROVIDER_FAILURES: Gauge "joiner_provider_consecutive_failures" [method]
            "How many calls in a row have timed out or failed with an untyped error.";
        INVALID_REPLIES: Counter "joiner_provider_invalid_replies_total" [method]
            "Replies in which an instance, a type, an offering or a value was not valid.";
        CLAIMS_DISRUPTED: Counter "karpenter_nodeclaims_disrupted_total"
            [reason nodepool capacity_type]
            "NodeClaims that launch, gc or disruption deleted.";
        MACHINES_TERMINATED: Counter "karpenter_machines_terminated" [reason provisioner]
            "Machines that launch, gc or disruption deleted.";
    }
    "launch and registration" {
        STAGE_TIME: Histogram "joiner_claim_stage_duration_seconds" [pool stage]
            "How long a claim spent launching, registering or initializing.";
        NODES_CREATED: Counter "karpenter_nodes_created_total" [nodepool zone]
            "Nodes registered for NodeClaims.";
        OLD_NODES_CREATED: Counter "karpenter_nodes_created" [provisioner]
            "Nodes registered for Machines that are not linked.";
        MACHINES_LAUNCHED: Counter "karpenter_machines_launched" [provisioner]
            "Machines launched.";
        MACHINES_REGISTERED: Counter "karpenter_machines_registered" [provisioner]
            "Machines registered.";
        MACHINES_INITIALIZED: Counter "karpenter_machines_initialized" [provisioner]
            "Machines initialized.";
    }
    "counter" {
        CLAIMS: Gauge "joiner_claims" [pool stage]
            "Claims by stage: launching, registering, initializing, ready, not_ready (its Node is no longer Ready) or terminating.";
        OLDEST_CLAIM: Gauge "joiner_claims_oldest_seconds" [pool stage]
            "The longest time that any claim has now been in the stage.";
        NODE_COUNT: Gauge "karpenter_cluster_state_node_count" []
            "The cluster's Nodes, and launched claims that have none yet.";
        POOL_LIMIT: Gauge "karpenter_nodepools_limit" [nodepool resource_type]
            "A NodePool's limit, in cores, bytes or units.";
        POOL_USAGE: Gauge "karpenter_nodepools_usage" [nodepool resource_type]
            "The capacity of a NodePool's machines.";
        PROVISIONER_LIMIT: Gauge "karpenter_provisioner_limit" [provisioner resource_type]
            "A Provisioner's limit.";
        PROVISIONER_USAGE: Gauge "karpenter_provisioner_usage" [provisioner resource_type]
            "The capacity of a Provisioner's machines.";
        PROVISIONER_PERCENT: Gauge "karpenter_provisioner_usage_pct" [provisioner resource_type]
            "That capacity as a percentage of the limit.";
    }
    "counter, about conditions" {
        CLAIM_CONDITIONS: Gauge "operator_nodeclaim_status_condition_count"
            [name type status reason nodepool]
            "NodeClaims with the condition.";
        CLAIM_CONDITION_AGE: Gauge "operator_nodeclaim_status_condition_current_status_seconds"
            [name type status reason nodepool]
            "The longest time that one of them has had that status.";
        CLAIM_TRANSITIONS: Counter "operator_nodeclaim_status_condition_transitions_total"
            [type status reason nodepool]
            "Changes of a NodeClaim's condition to this status.";
        CLAIM_TRANSITION_TIME: Histogram "operator_nodeclaim_status_condition_transition_seconds"
            [type status nodepool]
            "How long the condition had this status before it changed.";
        CLAIM_DELETING: Gauge "operator_nodeclaim_termination_current_time_seconds" [name nodepool]
            "The longest time that a NodeClaim has now been deleting.";
        CLAIM_DELETED: Histogram "operator_nodeclaim_termination_duration_seconds" [nodepool]
            "The time from a NodeClaim's deletion until it was gone.";
        NODE_CONDITIONS: Gauge "operator_node_status_condition_count"
            [name type status reason nodepool]
            "NodePools' Nodes with the condition. The reason is always empty.";
        NODE_CONDITION_AGE: Gauge "operator_node_status_condition_current_status_seconds"
            [name type status reason nodepool]
            "The longest time that one of them has had that status.";
        NODE_TRANSITIONS: Counter "operator_node_status_condition_transitions_total"
            [type status reason nodepool]
            "Changes of a Node's condition to this status.";
        NODE_TRANSITION_TIME: Histogram "operator_node_status_condition_transition_seconds"
            [type status nodepool]
            "How long the condition had this status before it changed.";
        NODE_DELETING: Gauge "operator_node_termination_current_time_seconds" [name nodepool]
            "The longest time that a Node has now been deleting.";
        NODE_DELETED: Histogram "operator_node_termination_duration_seconds" [nodepool]
            "The time from a Node's deletion until it was gone.";
        POOL_CONDITIONS: Gauge "operator_nodepool_status_condition_count" [name type status reason]
            "1 for each condition of a NodePool.";
        POOL_CONDITION_AGE: Gauge "operator_nodepool_status_condition_current_status_seconds"
            [name type status reason]
            "How long the condition has had that status.";
        POOL_TRANSITIONS: Counter "operator_nodepool_status_condition_transitions_total"
            [type status reason]
            "Changes of a NodePool's condition to this status.";
        POOL_TRANSITION_TIME: Histogram "operator_nodepool_status_condition_transition_seconds"
            [type status]
            "How long the condition had this status before it changed.";
        POOL_DELETING: Gauge "operator_nodepool_termination_current_time_seconds" [name]
            "How long a NodePool has now been deleting.";
        POOL_DELETED: Histogram "operator_nodepool_termination_duration_seconds" []
            "The time from a NodePool's deletion until it was gone, if a finalizer held it.";
    }
    "gc" {
        SWEPT: Counter "joiner_instances_swept_total" []
            "Instances that were deleted because they had no claim.";
    }
    "termination" {
        CLAIMS_TERMINATED: Counter "karpenter_nodeclaims_terminated_total"
            [nodepool capacity_type zone]
            "NodeClaims finalized.";
        CLAIM_TERMINATION: Histogram "karpenter_nodeclaims_termination_duration_seconds" [nodepool]
            "The time from a NodeClaim's deletion until it was finalized.";
        INSTANCE_TERMINATION: Histogram
            "karpenter_nodeclaims_instance_termination_duration_seconds" [nodepool]
            "How long the cloud took to delete an instance.";
        NODES_DRAINED: Counter "karpenter_nodes_drained_total" [nodepool]
            "NodeClaims' Nodes drained.";
        NODES_TERMINATED: Counter "karpenter_nodes_terminated_total" [nodepool zone]
            "NodeClaims' Nodes finalized.";
        OLD_NODES_TERMINATED: Counter "karpenter_nodes_terminated" [provisioner]
            "Machines' Nodes finalized.";
        NODE_TERMINATION: Summary "karpenter_nodes_termination_duration_seconds" [nodepool]
            "The time from a Node's deletion until it was finalized.";
        OLD_NODE_TERMINATION: Summary "karpenter_nodes_termination_time_seconds" [provisioner]
            "The same for Machines' Nodes.";
        NODE_LIFETIME: Histogram "karpenter_nodes_lifetime_duration_seconds" [nodepool]
            "A Node's age when it was finalized.";
        EVICTIONS: Counter "karpenter_pods_eviction_requests_total" [code]
            "Eviction requests by HTTP status; 429 is a disruption budget's refusal.";
        PODS_DRAINED: Counter "karpenter_pods_drained_total" [reason]
            "Pods evicted or deleted in a drain.";
    }
    "provisioning" {
        CLAIMS_CREATED: Counter "karpenter_nodeclaims_created_total"
            [reason nodepool min_values_relaxed]
            "NodeClaims created.";
        MACHINES_CREATED: Counter "karpenter_machines_created" [reason provisioner]
            "Machines created.";
        SOLVE_TIME: Histogram "karpenter_scheduler_scheduling_duration_seconds" [controller]
            "How long it took to plan nodes for a batch of pods.";
        UNPLACED: Gauge "karpenter_scheduler_unschedulable_pods_count" [controller]
            "Pods for which the last plan found no node.";
        POOL_PROBLEM: Gauge "joiner_pool_problem" [pool condition]
            "1 while this condition of the pool is False, and otherwise 0.";
        POD_DECISION: Histogram "karpenter_pods_scheduling_decision_duration_seconds" []
            "The time from a pending pod's creation until Joiner first chose a node for it.";
        POD_BOUND: Histogram "karpenter_pods_bound_duration_seconds" []
            "The time from a pod's creation until it was bound.";
        POD_STARTUP: Summary "karpenter_pods_startup_duration_seconds" []
            "The time from a pod's creation until it ran.";
        OLD_POD_STARTUP: Summary "karpenter_pods_startup_time_seconds" []
            "The same, where v1alpha5 is served.";
        POOL_PRICE: Gauge "joiner_pool_price_per_hour" [pool]
            "The summed price of the pool's machines, as the provider lists them.";
        POOL_REQUESTED: Gauge "joiner_pool_requested_ratio" [pool resource_type]
            "The share of the pool's allocatable CPU or memory that pods request, from 0 to 1.";
        POOL_PAUSED: Gauge "joiner_pool_paused" [pool] "1 while the pool is paused.";
        NODES_REMOVED: Counter "joiner_nodes_removed_total" [pool reason]
            "Launched claims that were deleted, by whomever, with the reason that the provider is told.";
        UTILIZATION: Gauge "karpenter_cluster_utilization_percent" [resource_type]
            "Pods' requests as a percentage of what all Nodes can allocate.";
    }
    "provisioning, with --metrics-per-node" {
        ALLOCATABLE: Gauge "karpenter_nodes_allocatable"
            [node_name managed nodepool provisioner capacity_type zone region instance_type arch os
             resource_type]
            "What a Node can allocate.";
        OVERHEAD: Gauge "karpenter_nodes_system_overhead"
            [node_name managed nodepool provisioner capacity_type zone region instance_type arch os
             resource_type]
            "Its capacity less that.";
        POD_REQUESTS: Gauge "karpenter_nodes_total_pod_requests"
            [node_name managed nodepool provisioner capacity_type zone region instance_type arch os
             resource_type]
            "Its pods' requests; on a Provisioner's Node, without those of DaemonSets.";
        DAEMON_REQUESTS: Gauge "karpenter_nodes_total_daemon_requests"
            [node_name managed nodepool provisioner capacity_type zone region instance_type arch os
             resource_type]
            "The requests of its DaemonSet pods.";
        NODE_AGE: Gauge "karpenter_nodes_current_lifetime_seconds"
            [node_name managed nodepool provisioner capacity_type zone region instance_type arch os]
            "Its age.";
    }
    "provisioning, with --metrics-per-pod" {
        POD_STATE: Gauge "karpenter_pods_state"
            [name namespace owner node phase scheduled ready managed nodepool provisioner
             capacity_type zone instance_type arch]
            "1 for each pod.";
        POD_UNBOUND: Gauge "karpenter_pods_unbound_time_seconds" [name namespace]
            "The age of a pod that has no node.";
        POD_UNSTARTED: Gauge "karpenter_pods_unstarted_time_seconds" [name namespace]
            "The age of a pod that is Pending.";
    }
    "disruption" {
        ALLOWED: Gauge "karpenter_nodepools_allowed_disruptions" [nodepool reason]
            "How many more nodes the budgets let go now.";
        CONSUMING: Gauge "karpenter_nodepools_nodes_consuming_budgets" [nodepool reason]
            "Nodes that count against the budgets, being on their way out or not Ready.";
        ELIGIBLE_NODES: Gauge "karpenter_voluntary_disruption_eligible_nodes" [reason]
            "NodeClaims that are marked as drifted, expired, empty or consolidatable and are not leaving yet.";
        ELIGIBLE_MACHINES: Gauge "karpenter_deprovisioning_eligible_machines" [deprovisioner]
            "The same for Machines.";
        DECISIONS: Counter "karpenter_voluntary_disruption_decisions_total"
            [decision reason consolidation_type]
            "NodeClaims deleted or replaced within budgets. A move of consolidation counts once.";
        POOL_DECISIONS: Counter "karpenter_voluntary_disruption_decisions_by_nodepool_total"
            [decision reason consolidation_type nodepool]
            "The same by NodePool.";
        ACTIONS: Counter "karpenter_deprovisioning_actions_performed" [action deprovisioner]
            "The same for Machines.";
        UNDONE: Counter "karpenter_voluntary_disruption_queue_failures_total"
            [decision reason consolidation_type]
            "Disruptions of NodeClaims that were begun and called off.";
        FAILED_VALIDATIONS: Counter "karpenter_voluntary_disruption_failed_validations_total"
            [consolidation_type]
            "Moves of consolidation that no longer held, and were undone.";
        EVALUATION_TIME: Histogram
            "karpenter_voluntary_disruption_decision_evaluation_duration_seconds"
            [reason consolidation_type]
            "How long one search for moves of consolidation took.";
        MOVES: Counter "karpenter_consolidation_moves_total" [decision nodepool policy]
            "Moves that were approved, and those that the policy Balanced rejected.";
        MOVE_SCORE: Histogram "karpenter_consolidation_score" [decision nodepool policy]
            "The scores of those moves under the policy Balanced, which needs 0.5.";
        REPLACEMENT_TIME: Histogram
            "karpenter_deprovisioning_replacement_machine_initialized_seconds" []
            "How long a Machine waited for its replacements.";
        INTERRUPTIONS: Counter "joiner_interruptions_total" [kind pool]
            "Claims whose instance the provider has said it will stop.";
        REPAIRS: Counter "karpenter_nodeclaims_unhealthy_disrupted_total"
            [condition nodepool capacity_type image_id]
            "NodeClaims deleted by node repair.";
    }
}
