//! Sums over resource maps.

use crate::{Quantity, SortedMap};

/// Amounts by resource name, such as a Node's capacity or a pod's requests.
pub type Resources = SortedMap<Quantity>;

impl Resources {
    /// The amount of `resource`; zero if it is absent.
    pub fn amount(&self, resource: &str) -> Quantity {
        self.value(resource).copied().unwrap_or_default()
    }

    fn combine(&mut self, other: &Self, with: impl Fn(Quantity, Quantity) -> Quantity) {
        for (resource, amount) in other.entries() {
            self.set(resource, with(self.amount(resource), *amount));
        }
    }

    /// Adds `other`, resource by resource.
    pub fn add(&mut self, other: &Self) {
        self.combine(other, |mine, theirs| mine + theirs);
    }

    /// Subtracts `other`, resource by resource. Amounts may become negative.
    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, |mine, theirs| mine - theirs);
    }

    /// Raises each amount to at least `other`'s.
    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, Quantity::max);
    }

    /// Removes the entries that are zero.
    pub fn drop_zeros(&mut self) {
        self.retain(|_, amount| !amount.is_zero());
    }

    /// Whether no amount exceeds what `available` has.
    pub fn fits_in(&self, available: &Self) -> bool {
        self.entries().all(|(resource, amount)| *amount <= available.amount(resource))
    }

    /// The same amounts in one notation per resource, so that a total prints the same whatever
    /// it was summed from: binary for bytes, decimal for the rest.
    pub fn normalized(&self) -> Self {
        let is_bytes = |resource: &str| {
            matches!(resource, "memory" | "storage" | "ephemeral-storage")
                || resource.starts_with("hugepages-")
        };
        self.entries()
            .map(|(name, amount)| {
                (name, if is_bytes(name) { amount.binary() } else { amount.decimal() })
            })
            .collect()
    }
}
