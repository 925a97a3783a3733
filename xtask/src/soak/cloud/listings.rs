//! The listings of instance types and of instances, with their omissions and odd entries.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{
    Cloud, State,
    machine::{Machine, capacity},
};
use crate::soak::{
    terms::{SIZES, ZONES},
    world::RngExt,
};

impl Cloud {
    /// A short catalogue lacks one type or one zone. The cloud still sells them.
    pub(super) fn catalogue(&self, rng: &mut Rng) -> Value {
        let (mut sizes, mut zones) = (SIZES.to_vec(), ZONES.to_vec());
        if self.injects(rng, 8, "catalogue without a type") {
            sizes.remove(rng.usize(..sizes.len()));
        } else if self.injects(rng, 4, "catalogue without a zone") {
            zones.remove(rng.usize(..zones.len()));
        }
        let instance_type = |(name, cpus): (&str, u64)| {
            let offering = |zone| json!({"zone": zone, "capacityType": "on-demand", "price": cpus});
            let offerings: Value = zones.iter().map(offering).collect();
            json!({"name": name, "capacity": capacity(cpus), "offerings": offerings})
        };
        sizes.into_iter().map(instance_type).collect()
    }

    pub(super) fn list(&self, State { rng, machines, .. }: &mut State) -> Value {
        let share = if self.injects(rng, 15, "empty listing") {
            0
        } else if self.injects(rng, 20, "partial listing") {
            50
        } else {
            100
        };
        let shown = machines.values().filter(|it| it.is_visible() && rng.percent(share));
        let mut entries: Vec<_> = shown.map(Machine::instance).collect();
        if !entries.is_empty() && self.injects(rng, 30, "odd listing entry") {
            let (index, oddities) = (rng.usize(..entries.len()), oddities());
            let (key, value) = &oddities[rng.usize(..oddities.len())];
            entries[index][key] = value.clone();
        }
        // These stay after the faults have stopped, so garbage collection must work around them.
        entries.extend(oddities().map(|(key, value)| {
            let mut entry = json!({
                "providerID": format!("soak://odd-{key}"),
                "instanceType": "small", "zone": "a", "capacityType": "on-demand",
            });
            entry[key] = value;
            entry
        }));
        rng.shuffle(&mut entries);
        entries.into()
    }
}

/// Fields of a listing's entry, each with a value that the protocol does not allow.
fn oddities() -> [(&'static str, Value); 3] {
    [("providerID", json!("elsewhere://1")), ("state", json!("stopped")), ("zone", Value::Null)]
}
