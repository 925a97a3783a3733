//! The timers and limits of the controllers.

use std::time::Duration;

use lifecycle_api::Pool;
use serde::{Deserialize, Serialize};

use crate::Controller;

/// The timers and limits of the controllers. Each is also a flag of the binaries.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Settings {
    /// How long one request to the API server may take.
    pub request_timeout: Duration,
    /// How long a watch lasts before it is renewed, which bounds how long a silent connection
    /// goes unnoticed.
    pub watch_timeout: Duration,
    /// How long a standby waits for a Lease that is not renewed. The leader stops after two
    /// thirds of it.
    pub lease_duration: Duration,
    /// How long after its creation a claim may stay unlaunched.
    pub launch_timeout: Duration,
    /// How long after its launch a claim may stay unregistered.
    pub registration_timeout: Duration,
    /// How long after its registration a claim may stay uninitialized; for ever if `None`.
    pub initialization_timeout: Option<Duration>,
    /// How often the cloud's instances are compared with the claims.
    pub gc_interval: Duration,
    /// How long the cloud may take to show a new instance.
    pub gc_grace: Duration,
    /// How long a drain lasts at least, so that load balancers and the scheduler see it.
    pub min_drain_time: Duration,
    /// How long without a new pending pod ends a batch.
    pub batch_idle: Duration,
    /// How long a batch lasts at most.
    pub batch_max: Duration,
    /// How long a pod may stay pending although a node has room for it, and how long a new Node may
    /// keep a taint that its pool does not declare.
    pub scheduling_timeout: Duration,
    /// The most nodes over all pools; no limit if `None`.
    pub max_nodes: Option<usize>,
    /// How long a node must be empty at least before it is removed, whatever its pool says.
    pub min_empty_time: Duration,
    /// How long a node's pods must be unchanged at least before it takes part in consolidation,
    /// whatever its pool says.
    pub min_consolidate_after: Duration,
    /// The share of its nodes' price that a move of consolidation must save, from 0 to 1.
    pub min_saving: f64,
    /// Whether consolidation may replace spot nodes by other spot nodes.
    pub spot_to_spot_consolidation: bool,
    /// Whether pools with `replicas` are kept at that size.
    pub static_capacity: bool,
    /// Whether `reserved` offerings may be launched.
    pub reserved_capacity: bool,
    /// Whether plans leave out pods' preferences, as under Karpenter's preference policy `Ignore`.
    pub ignores_preferences: bool,
    /// Whether provisioning lowers `minValues` that cannot be met, as under Karpenter's `BestEffort`.
    pub relaxes_min_values: bool,
    /// Whether NodeOverlays apply, where their CRD is installed.
    pub node_overlay: bool,
    /// Whether CapacityBuffers keep room, where their CRD is installed.
    pub capacity_buffer: bool,
    /// How long a replacement may take to be initialized before the old node is kept.
    pub replacement_timeout: Duration,
    /// How old a claim must be before a missing instance type counts as drift.
    pub instance_type_grace: Duration,
    /// How long an instance type must stay missing from the catalogue to count as drift.
    pub missing_type_timeout: Duration,
    /// Whether unhealthy nodes are replaced.
    pub node_repair: bool,
    /// Whether that includes a provider whose delete may leave the machine running. Asking for
    /// repair by its flag or its feature gate sets this.
    pub repair_without_proof: bool,
    /// How long a node may be unhealthy; as the provider says if `None`.
    pub repair_toleration: Option<Duration>,
    /// How often a provider that reports interruptions is asked for them.
    pub interruption_interval: Duration,
    /// Whether disruption only logs what it would do.
    pub dry_run: bool,
    /// How often the simulated kubelet renews each Node's Lease.
    pub kwok_heartbeat: Duration,
    /// How long a pod on a simulated Node takes to become Ready.
    pub kwok_pod_start_delay: Duration,
    pub(crate) metrics_per_node: bool,
    pub(crate) metrics_per_pod: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let timeouts = cluster_state::Timeouts::default();
        Self {
            request_timeout: timeouts.request,
            watch_timeout: timeouts.watch,
            lease_duration: Duration::from_secs(15),
            launch_timeout: Duration::from_mins(5),
            registration_timeout: Duration::from_mins(15),
            initialization_timeout: Some(Duration::from_mins(30)),
            gc_interval: Duration::from_mins(2),
            gc_grace: Duration::from_secs(10),
            min_drain_time: Duration::from_secs(5),
            batch_idle: Duration::from_secs(1),
            batch_max: Duration::from_secs(10),
            scheduling_timeout: Duration::from_mins(1),
            max_nodes: None,
            min_empty_time: Duration::from_secs(15),
            min_consolidate_after: Duration::from_secs(10),
            min_saving: 0.1,
            spot_to_spot_consolidation: false,
            static_capacity: true,
            reserved_capacity: true,
            ignores_preferences: false,
            relaxes_min_values: false,
            node_overlay: true,
            capacity_buffer: true,
            replacement_timeout: Duration::from_mins(10),
            instance_type_grace: Duration::from_hours(1),
            missing_type_timeout: Duration::from_mins(10),
            node_repair: true,
            repair_without_proof: false,
            repair_toleration: None,
            interruption_interval: Duration::from_secs(5),
            dry_run: false,
            kwok_heartbeat: Duration::from_secs(10),
            kwok_pod_start_delay: Duration::ZERO,
            metrics_per_node: false,
            metrics_per_pod: false,
        }
    }
}

impl Settings {
    /// Whether `pool` is static while that feature gate is off, so that nothing replaces its nodes.
    pub(crate) fn ignores(&self, pool: &Pool) -> bool {
        pool.replicas.is_some() && !self.static_capacity
    }

    /// Lengthens the defaults for a cloud that may take `delay` to show a new instance. A claim
    /// whose create had no reply waits that long before its next try.
    pub(crate) fn allow_for_visibility(&mut self, delay: Duration) {
        let usual = Self::default();
        if self.gc_grace == usual.gc_grace {
            self.gc_grace = self.gc_grace.max(delay);
        }
        if self.launch_timeout == usual.launch_timeout {
            self.launch_timeout = self.launch_timeout.saturating_add(delay.min(self.gc_grace));
        }
    }

    pub(crate) fn is_dry_run(&self, controller: Controller) -> bool {
        self.dry_run && controller == Controller::Disruption
    }
}
