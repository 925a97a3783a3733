//! The nodes of a fleet with their use, as the report lists them.

use controllers::inspect::{Size, SurveyedNode};
use lifecycle_api::{OfferingId, keys};
use lifecycle_core::{Resources, names};
use scheduling::{ExistingNode, NewNode, consolidate::Move};
use serde::{Serialize, Serializer, ser::SerializeMap};

use super::HOURS_PER_MONTH;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Fleet {
    #[serde(flatten)]
    pub(super) size: Size,
    pub(super) price_per_month: Option<f64>,
    pub(super) nodes: Vec<NodeUse>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NodeUse {
    /// `None` for a node that a move launches.
    pub(super) name: Option<String>,
    /// Its pool or its node group.
    pub(super) pool: String,
    #[serde(flatten)]
    pub(super) offering: OfferingId,
    pub(super) price_per_hour: Option<f64>,
    /// The number of pods, without DaemonSet pods.
    pub(super) pods: usize,
    /// The pods' summed requests, with those of DaemonSet pods.
    pub(super) requests: Resources,
    pub(super) allocatable: Resources,
}

impl Fleet {
    /// `current` has only the size, as `edit.before` does.
    pub(super) fn as_current<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("current", &self.size)?;
        map.serialize_entry("currentPricePerMonth", &self.price_per_month)?;
        map.serialize_entry("currentNodes", &self.nodes)?;
        map.end()
    }

    pub(super) fn new(mut nodes: Vec<NodeUse>, has_prices: bool) -> Self {
        let mut size = Size { price_per_hour: has_prices.then_some(0.0), ..Size::default() };
        for node in &mut nodes {
            node.price_per_hour = node.price_per_hour.filter(|_| has_prices);
            size.add(&node.allocatable, node.price_per_hour.unwrap_or(0.0));
        }
        Self { price_per_month: size.price_per_hour.map(|it| it * HOURS_PER_MONTH), size, nodes }
    }
}

impl NodeUse {
    fn new(node: &ExistingNode, pool: &str, offering: OfferingId, mut requests: Resources) -> Self {
        node.pods.iter().for_each(|pod| requests.add(&pod.spec.requests));
        Self {
            name: None,
            pool: pool.into(),
            offering,
            price_per_hour: None,
            pods: node.pods.iter().filter(|it| it.is_reschedulable()).count(),
            requests: requests.normalized(),
            allocatable: node.allocatable.normalized(),
        }
    }

    /// A Node of today, with the pods that `node` has.
    pub(super) fn running(node: &ExistingNode, pool: &str, it: &SurveyedNode) -> Self {
        let [instance_type, zone, capacity_type] =
            [names::INSTANCE_TYPE, names::ZONE, keys::CAPACITY_TYPE]
                .map(|key| it.node.meta.labels.get(key).unwrap_or_default());
        let offering = OfferingId::new(instance_type, zone, capacity_type);
        let name = Some(it.node.meta.name.clone());
        Self { name, price_per_hour: it.price, ..Self::new(node, pool, offering, Resources::new()) }
    }

    /// The node `new` of a move, with the pods that `node` has in the end.
    pub(super) fn launched(node: &ExistingNode, pool: &str, new: &NewNode, by: &Move) -> Self {
        let mut daemons = new.requests.clone();
        for &pod in &new.pods {
            let pod = by.pods.get(pod).or_else(|| by.spare.get(pod - by.pods.len()));
            pod.inspect(|it| daemons.subtract(&it.spec.requests));
        }
        Self {
            price_per_hour: Some(new.price),
            ..Self::new(node, pool, new.offering.clone(), daemons)
        }
    }
}

/// The percentage of these nodes' `resource` that pods request.
pub(super) fn requested<'a>(nodes: impl IntoIterator<Item = &'a NodeUse>, resource: &str) -> f64 {
    let (requests, room) = nodes.into_iter().fold((0.0, 0.0), |(requests, room), it| {
        let [more, space] = [&it.requests, &it.allocatable].map(|it| it.amount(resource).as_f64());
        (requests + more, room + space)
    });
    if room > 0.0 { 100.0 * requests / room } else { 0.0 }
}
