//! The timers and limits that the controllers go by.

use std::time::Duration;

/// The timers and limits that the controllers go by. Each is also a flag of the binaries.
#[derive(Debug, Clone)]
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
    /// How often the stand-in kubelet renews each Node's Lease.
    pub kwok_heartbeat: Duration,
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
            initialization_timeout: None,
            gc_interval: Duration::from_mins(2),
            gc_grace: Duration::from_secs(10),
            min_drain_time: Duration::from_secs(5),
            kwok_heartbeat: Duration::from_secs(10),
        }
    }
}
