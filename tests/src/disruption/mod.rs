//! Disruption: emptiness, consolidation, drift, expiry and repair.

mod availability;
mod backoff;
mod consolidation;
mod controls;
mod emptiness;
mod evictions;
mod fleet;
mod interruptions;
mod inventory;
mod records;
mod repair;
mod replacement;
mod steering;
