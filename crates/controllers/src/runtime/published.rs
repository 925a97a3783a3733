//! The settings that a leader notes on its Leases, so that `joiner explain` can decide as it does.

use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Scope;
use crate::Settings;

/// The annotation with the settings, and the label by which such Leases are listed.
pub(crate) const KEY: &str = "joiner/settings";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Published {
    /// The kind of node class that the process serves, if not all.
    class: Option<String>,
    /// Only what is not the default, because each binary has only its own controller's flags.
    settings: Map<String, Value>,
}

pub(crate) fn encode(settings: &Settings, scope: &Scope) -> String {
    let defaults = json!(Settings::default());
    let mut settings = json!(settings).as_object().cloned().unwrap_or_default();
    settings.retain(|name, value| defaults[name] != *value);
    let class = scope.class.as_ref().map(|it| it.kind.to_string());
    json!(Published { class, settings }).to_string()
}

/// The settings of the processes that serve the kind `class`, or of all if that is unknown.
#[cfg(feature = "cli")]
pub(crate) fn decode(leases: &[Lease], class: Option<&str>) -> Settings {
    /// A Lease that has lagged behind the others for this long is left from an earlier installation.
    const STALE_AFTER: std::time::Duration = std::time::Duration::from_mins(1);
    let read = |lease: &Lease| {
        let text = lease.metadata.annotations.as_ref()?.get(KEY)?;
        let published: Published = serde_json::from_str(text).ok()?;
        let serves = published.class.as_deref().zip(class).is_none_or(|(own, asked)| own == asked);
        serves.then_some((lease.spec.as_ref()?.renew_time.as_ref()?.0, published.settings))
    };
    let mut found: Vec<_> = leases.iter().filter_map(read).collect();
    found.sort_by_key(|(renewed, _)| *renewed);
    let newest = found.last().map(|(renewed, _)| *renewed).unwrap_or_default();
    found.retain(|(renewed, _)| super::age(*renewed, newest) < STALE_AFTER);
    let merged = found.into_iter().flat_map(|(_, settings)| settings).collect();
    serde_json::from_value(Value::Object(merged)).unwrap_or_default()
}

pub(super) fn note(lease: &mut Lease, encoded: &str) {
    lease.metadata.labels.get_or_insert_default().insert(KEY.into(), "true".into());
    lease.metadata.annotations.get_or_insert_default().insert(KEY.into(), encoded.into());
}

#[cfg(all(test, feature = "cli"))]
mod tests {
    use std::time::Duration;

    use cloudprovider::ClassKind;

    use super::*;
    use crate::testing::ago;

    #[test]
    fn the_settings_of_a_classes_current_leaders_are_merged() {
        let lease = |class: Option<&str>, seconds, change: fn(&mut Settings)| {
            let (mut settings, mut scope) = (Settings::default(), Scope::default());
            scope.class = class.map(|it| ClassKind::new("example.com", it));
            change(&mut settings);
            let mut lease: Lease =
                serde_json::from_value(json!({"spec": {"renewTime": ago(seconds)}})).unwrap();
            note(&mut lease, &encode(&settings, &scope));
            lease
        };
        let leases = [
            lease(Some("A"), 3, |it| it.launch_timeout = Duration::from_mins(20)),
            lease(None, 2, |it| it.max_nodes = Some(7)),
            lease(Some("B"), 1, |it| it.launch_timeout = Duration::from_mins(9)),
            lease(Some("A"), 600, |it| it.min_saving = 0.5),
        ];
        for (class, minutes) in [("A", 20), ("B", 9), ("C", 5)] {
            let found = decode(&leases, Some(class));
            let found = (found.launch_timeout, found.max_nodes, found.min_saving);
            assert_eq!(found, (Duration::from_mins(minutes), Some(7), 0.1), "{class}");
        }
    }
}
