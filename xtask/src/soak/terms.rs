//! What the soak's cloud sells, and the bounds that the checker holds the soak to.

use std::time::Duration;

use jiff::SignedDuration;
use joiner_checker::Terms;

use super::flaw::Flaw;

/// A label that some machines' kubelets set to `slow`, and that no catalogue lists.
pub(super) const DISK: &str = "example.test/disk";
/// The instance types, with their CPUs. Each has as many GiB of memory.
pub(super) const SIZES: [(&str, u64); 2] = [("small", 2), ("large", 4)];
pub(super) const ZONES: [&str; 2] = ["a", "b"];
pub(super) const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) fn cpus_of(instance_type: &str) -> Option<u64> {
    SIZES.iter().find(|(name, _)| *name == instance_type).map(|(_, cpus)| *cpus)
}

pub(super) fn terms() -> Terms {
    Terms {
        launch_timeout: SignedDuration::from_mins(5),
        registration_timeout: SignedDuration::from_secs(REGISTRATION_TIMEOUT.as_secs() as i64),
        // The faults stall a watch for less than this.
        staleness: SignedDuration::from_secs(10),
        // The healthy pool's machines always work, but its launches still meet kills, failed
        // requests, failed calls and short catalogues. This leaves time for several in a row.
        patience: SignedDuration::from_secs(90),
        repairs: false,
        flawed_pools: Flaw::ALL.map(Flaw::pool).into(),
        crowded_pools: Vec::new(),
        reservation: 0,
        cpus: SIZES.into(),
        prices: SIZES.map(|(name, cpus)| (name, [cpus as f64; 2])).into(),
    }
}
