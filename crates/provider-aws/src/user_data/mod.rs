//! The user data with which an instance joins the cluster.

mod al2023;
mod bottlerocket;
#[cfg(test)]
mod tests;

use cloudprovider::Error;
use lifecycle_api::{keys::DO_NOT_SYNC_TAINTS, parse_duration};
use lifecycle_core::{Labels, Taint, names::is_in_domain};
use serde_json::{Map, Value, json};

use crate::class::{Cluster, Family, Problem, Spec, keys};

/// The most bytes that EC2 takes.
const LIMIT: usize = 16 << 10;

/// What user data is made from.
pub(crate) struct Node<'a> {
    pub(crate) spec: &'a Spec,
    pub(crate) cluster: &'a Cluster,
    pub(crate) labels: &'a Labels,
    pub(crate) taints: &'a [Taint],
    /// What its instance type allows. The class's `maxPods` outranks it.
    pub(crate) max_pods: i64,
    pub(crate) image_name: &'a str,
}

#[derive(Debug)]
pub(crate) struct UserData {
    pub(crate) text: String,
    /// The user's settings that are not in it.
    pub(crate) dropped: Vec<String>,
}

/// The NodeConfig that an AL2023 node gets from the class with this `spec`, in a cluster without a
/// name or an address.
pub fn node_config(
    spec: &Value,
    labels: &Labels,
    taints: &[Taint],
    max_pods: i64,
    dns_ip: Option<&str>,
) -> Result<Value, Error> {
    let dns = dns_ip.map(str::parse).transpose().map_err(Error::other)?;
    let (spec, cluster) = (&Spec::read(spec)?, &Cluster { dns, ..Cluster::default() });
    Ok(al2023::node_config(&Node { spec, cluster, labels, taints, max_pods, image_name: "" }))
}

fn invalid(cause: impl std::fmt::Display) -> Problem {
    Problem::unusable("InvalidUserData", format!("userData is not valid: {cause}"))
}

/// A duration with every unit from its largest down to seconds, as in `1m0s`.
fn as_go_writes(duration: &str) -> String {
    let all = parse_duration(duration).unwrap_or_default().as_secs_f64();
    match ((all / 3600.0).floor(), (all % 3600.0 / 60.0).floor(), all % 60.0) {
        (0.0, 0.0, seconds) => format!("{seconds}s"),
        (0.0, minutes, seconds) => format!("{minutes}m{seconds}s"),
        (hours, minutes, seconds) => format!("{hours}h{minutes}m{seconds}s"),
    }
}

fn check_size(text: &str) -> Result<(), Problem> {
    if text.len() <= LIMIT {
        return Ok(());
    }
    let message = format!("the user data has {} bytes, and EC2 takes {LIMIT}", text.len());
    Err(Problem::unusable("UserDataSizeLimitExceeded", message))
}

impl Node<'_> {
    pub(crate) fn user_data(&self) -> Result<UserData, Problem> {
        let (own, mut dropped) = (self.spec.user_data.as_deref().unwrap_or_default(), Vec::new());
        let text = match self.spec.family() {
            Family::Al2023 => al2023::merge(self, own)?,
            Family::Bottlerocket => bottlerocket::merge(self, own, &mut dropped)?,
            Family::Custom => own.into(),
        };
        check_size(&text).map(|()| UserData { text, dropped })
    }

    /// Registration adds the labels of the type and the offering. Leaving them out here lets
    /// launches share a template.
    fn labels(&self) -> Labels {
        let of_offering = [
            keys::ZONE_ID,
            keys::RESERVATION_ID,
            keys::RESERVATION_TYPE,
            keys::RESERVATION_INTERRUPTIBLE,
        ];
        let mut labels = self.labels.clone();
        labels.retain(|key, _| {
            let is_reserved = is_in_domain(key, "kubernetes.io") || is_in_domain(key, "k8s.io");
            !is_reserved && !key.starts_with(keys::INSTANCE) && !of_offering.contains(&key)
        });
        labels.set(DO_NOT_SYNC_TAINTS, "true");
        labels
    }

    /// The settings of the kubelet that have a value, under the kubelet's own names.
    fn kubelet(&self) -> Map<String, Value> {
        let mut kubelet = self.spec.kubelet.clone().unwrap_or_default();
        if kubelet.cluster_dns.as_ref().is_none_or(Vec::is_empty) {
            kubelet.cluster_dns = self.cluster.dns.map(|it| vec![it.to_string()]);
        }
        if let Some(periods) = &mut kubelet.eviction_soft_grace_period {
            *periods = periods.iter().map(|(key, text)| (key, as_go_writes(text))).collect();
        }
        let Value::Object(mut all) = json!(kubelet) else { return Map::new() };
        all.retain(|_, value| !value.is_null() && *value != json!({}));
        all.entry("maxPods").or_insert(self.max_pods.into());
        all
    }
}
