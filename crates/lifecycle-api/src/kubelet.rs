//! Works out how a Provisioner's kubelet settings change the capacity and overhead of a type.

use lifecycle_core::Quantity;
use serde::Deserialize;
use serde_json::Value;

use crate::{Catalogue, InstanceType, v1alpha5::FreeForm};

/// Each resource that a kubelet reserves, with its eviction signal and that signal's default.
const RESERVABLE: [(&str, Option<(&str, &str)>); 3] = [
    ("cpu", None),
    ("memory", Some(("memory.available", "100Mi"))),
    ("ephemeral-storage", Some(("nodefs.available", "10%"))),
];

impl Catalogue {
    /// The types as they are when their kubelets run with these settings. Applying the same
    /// settings again changes nothing.
    pub fn with_kubelet(&self, kubelet: &FreeForm) -> Self {
        self.map_types(|instance_type| apply(kubelet, instance_type))
    }
}

/// Ignores a value that cannot be read, because the kubelet is the one to refuse it.
fn apply(settings: &FreeForm, instance_type: &mut InstanceType) {
    let InstanceType { capacity, overhead, .. } = instance_type;
    let count = |field| settings.0.get(field)?.as_i64().filter(|count| *count > 0);
    if let Some(most) = count("maxPods") {
        capacity.set("pods", Quantity::whole(most));
    }
    if let Some(per_core) = count("podsPerCore") {
        let most = Quantity::whole(per_core.saturating_mul(capacity.amount("cpu").units()));
        capacity.set("pods", capacity.value("pods").map_or(most, |&pods| pods.min(most)));
    }
    for (resource, signal) in RESERVABLE {
        let Some(&whole) = capacity.value(resource) else { continue };
        if let Some(reserved) = reserved(settings, resource, signal, whole) {
            // The provider's overhead stands for the same reservations, so the two are not added.
            overhead.set(resource, reserved.min(whole).max(overhead.amount(resource)));
        }
    }
}

/// What the kubelet keeps back of `resource`, if the settings mention it. Soft eviction thresholds
/// do not count, because the kubelet subtracts only the hard ones from allocatable.
fn reserved(
    settings: &FreeForm,
    resource: &str,
    signal: Option<(&str, &str)>,
    capacity: Quantity,
) -> Option<Quantity> {
    let of = |field| Quantity::deserialize(settings.0.get(field)?.get(resource)?).ok();
    let hard = settings.0.get("evictionHard").filter(|hard| hard.is_object());
    let threshold = signal.and_then(|(signal, _)| threshold_of(hard?.get(signal)?, capacity));
    let stated = [of("kubeReserved"), of("systemReserved"), threshold];
    let sum = stated.into_iter().flatten().reduce(|sum, amount| sum + amount)?;
    // The kubelet uses its default thresholds only while `evictionHard` is absent altogether.
    let default = signal.filter(|_| hard.is_none());
    let default = default.and_then(|(_, default)| threshold_of(&default.into(), capacity));
    Some(sum + default.unwrap_or_default())
}

/// An eviction threshold, which is a quantity or a percentage of `capacity`.
fn threshold_of(value: &Value, capacity: Quantity) -> Option<Quantity> {
    let Some(percent) = value.as_str().and_then(|text| text.strip_suffix('%')) else {
        return Quantity::deserialize(value).ok();
    };
    // The kubelet reads 100% as turning the threshold off.
    let percent = percent.parse::<f64>().ok().filter(|percent| (0.0..100.0).contains(percent))?;
    Some(Quantity::whole((capacity.as_f64() * percent / 100.0).round() as i64))
}

#[cfg(test)]
mod tests {
    use lifecycle_core::Quantity;
    use serde_json::{from_value, json};

    use crate::{Catalogue, InstanceType};

    #[test]
    fn kubelet_settings_shape_allocatable() {
        let capacity =
            json!({"cpu": 4, "memory": "1000Mi", "ephemeral-storage": 1000, "pods": 110});
        let mut stated = InstanceType::new("t", from_value(capacity).unwrap(), Vec::new());
        stated.overhead = from_value(json!({"cpu": "100m"})).unwrap();
        let catalogue = Catalogue::new(vec![stated]).with_zone_keys(["example.com/zone"]);
        let cpu = |amount| json!({"cpu": amount});
        let memory = json!({"memory": "200Mi"});
        for (settings, expected) in [
            (json!({}), "3900m 1000Mi 1000 110"),
            (json!({"maxPods": 4}), "3900m 1000Mi 1000 4"),
            (json!({"maxPods": 250, "podsPerCore": 0}), "3900m 1000Mi 1000 250"),
            (json!({"maxPods": 20, "podsPerCore": 3}), "3900m 1000Mi 1000 12"),
            (json!({"podsPerCore": 50}), "3900m 1000Mi 1000 110"),
            (json!({"kubeReserved": cpu("50m")}), "3900m 1000Mi 1000 110"),
            (
                json!({"kubeReserved": cpu("1"), "systemReserved": cpu("500m")}),
                "2500m 1000Mi 1000 110",
            ),
            (json!({"kubeReserved": cpu("9")}), "0 1000Mi 1000 110"),
            (json!({"kubeReserved": memory}), "3900m 700Mi 1000 110"),
            (
                json!({"kubeReserved": memory, "evictionHard": {"nodefs.available": "15%"}}),
                "3900m 800Mi 850 110",
            ),
            (json!({"evictionHard": {"memory.available": "5%"}}), "3900m 950Mi 1000 110"),
            (json!({"evictionHard": {"memory.available": "100%"}}), "3900m 1000Mi 1000 110"),
            (json!({"evictionSoft": {"memory.available": "500Mi"}}), "3900m 1000Mi 1000 110"),
            (json!({"maxPods": "many", "kubeReserved": cpu("a core")}), "3900m 1000Mi 1000 110"),
        ] {
            let kubelet = from_value(settings.clone()).unwrap();
            let shaped = catalogue.with_kubelet(&kubelet);
            let left = shaped.types()[0].allocatable();
            let left = ["cpu", "memory", "ephemeral-storage", "pods"].map(|name| left.amount(name));
            let expected: Vec<Quantity> =
                expected.split(' ').map(|it| it.parse().unwrap()).collect();
            assert_eq!(left.to_vec(), expected, "{settings}");
            assert_eq!(shaped.with_kubelet(&kubelet), shaped, "{settings}");
            assert_eq!(shaped.zone_keys(), ["example.com/zone"]);
        }
    }
}
