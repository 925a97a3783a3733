//! Describes the cluster's nodes to the solver, including claims that have no Node yet.

use std::{collections::BTreeMap, sync::Arc};

use cluster_state::View;
use lifecycle_api::{Catalogue, Claim, Key, Node, Pod, Stage, keys, storage::CsiNode};
use lifecycle_core::{Labels, Requirements, merge, names};
use scheduling::{AttachLimits, ExistingNode};

use crate::rules::{
    launch::{label_node, own_labels, suitable_offerings},
    planned_pods::outcome_pending,
    steering::{is_cordoned, is_lifted},
    workloads::surges,
};

/// What the solver calls a claim's node, before and after it has a Node.
pub(crate) fn id_of(claim: &Key) -> String {
    format!("{}/{}", claim.version, claim.name)
}

/// A node for the solver, with the claim behind it.
pub(super) struct Member {
    pub(super) node: ExistingNode,
    pub(super) claim: Option<Arc<Claim>>,
    /// Its type's name in the catalogue. The cloud may label the Node with another.
    instance_type: Option<String>,
}

impl Member {
    fn new(node: ExistingNode, claim: Option<&Arc<Claim>>) -> Self {
        let bought = claim.and_then(|it| it.meta.labels.get(names::INSTANCE_TYPE));
        let instance_type = bought.or(node.labels.get(names::INSTANCE_TYPE)).map(String::from);
        Self { node, claim: claim.cloned(), instance_type }
    }

    /// The cloud and the CSI drivers may take minutes to put their own labels on a new Node.
    fn expect_relabelling(&mut self, catalogue: &Catalogue) {
        let known = self.instance_type.as_ref().and_then(|name| catalogue.get(name));
        if let Some(label) = known.and_then(|it| it.relabelled_as.as_deref()) {
            self.node.labels.set(names::INSTANCE_TYPE, label);
        }
        let labels = &mut self.node.labels;
        let bought = self.claim.as_ref().and_then(|it| it.meta.labels.get(names::ZONE));
        let zone = bought.or(labels.get(names::ZONE));
        let offering = known.and_then(|it| it.offerings.iter().find(|it| Some(&*it.zone) == zone));
        let Some(offering) = offering else { return };
        for (key, value) in offering.node_labels.iter() {
            if labels.get(key).is_none_or(|own| key == names::ZONE && own == offering.zone) {
                labels.set(key, value);
            }
        }
    }
}

/// Every node, by ID.
pub(super) fn members(
    view: &View,
    catalogue_of: impl Fn(&Key) -> Option<Catalogue>,
) -> Vec<Member> {
    let unclaimed = view.all::<Node>().filter(|node| view.claim_of(node).is_none());
    let mut members: Vec<_> =
        unclaimed.map(|node| Member::new(current(view, node), None)).collect();
    for claim in view.claims() {
        let node = view.nodes_of(claim).find(|node| node.meta.name == claim.status.node_name);
        let node = node.or_else(|| view.nodes_of(claim).next());
        let catalogue = || catalogue_of(&claim.pool_key()?);
        let described = match node {
            Some(node) if claim.has_reached(Stage::Initialized) => Some(current(view, node)),
            Some(node) => Some(once_initialized(claim, current(view, node))),
            None if claim.meta.is_deleting() => None,
            // An open claim always stays in the plan. Otherwise its pods would get another claim,
            // and no failure would be counted.
            None if claim.has_reached(Stage::Registered) && !outcome_pending(claim) => None,
            None => Some(once_initialized(claim, expected(claim, catalogue()))),
        };
        members.extend(described.map(|mut node| {
            node.id = id_of(&claim.key());
            node.takes_pods &= !claim.is_leaving();
            let mut member = Member::new(node, Some(claim));
            if !member.node.is_initialized || outcome_pending(claim) {
                catalogue().inspect(|it| member.expect_relabelling(it));
            }
            member
        }));
    }
    members.sort_by(|a, b| a.node.id.cmp(&b.node.id));
    members
}

fn current(view: &View, node: &Node) -> ExistingNode {
    let name = &node.meta.name;
    let mut described = ExistingNode::new(name, node.meta.labels.clone(), node.allocatable.clone());
    described.name = Some(name.clone());
    described.taints = node.taints.iter().filter(|it| !is_lifted(it)).cloned().collect();
    described.is_last_resort = node.has_taint(keys::DISRUPTION_CANDIDATE);
    described.pods = view.pods_on(name).filter(|pod| !pod.is_finished()).cloned().collect();
    let beside: Vec<_> =
        described.pods.iter().filter_map(|it| beside_successor(view, it)).collect();
    described.pods.extend(beside);
    described.attach_limits = attach_limits(view, name);
    described.takes_pods =
        !is_cordoned(node) && !node.is_leaving() && node.meta.unreadable.is_none();
    described
}

/// A pod that gets its successor first still counts for that one's spread. This copy stays behind
/// when the pod itself is planned for another node.
fn beside_successor(view: &View, pod: &Pod) -> Option<Arc<Pod>> {
    let workload = pod.workload().filter(|_| !pod.spec.spread.is_empty() && surges(view, pod))?;
    let mut copy = Pod::default();
    (copy.meta.namespace, copy.meta.labels) = (pod.meta.namespace.clone(), pod.meta.labels.clone());
    copy.meta.labels.remove(keys::POD_TEMPLATE_HASH);
    copy.meta.annotations.set(keys::RELEASED_FROM, workload.name);
    Some(Arc::new(copy))
}

/// The machine of a claim that has no Node yet: the one it has, or the one launch will choose.
fn expected(claim: &Claim, catalogue: Option<Catalogue>) -> ExistingNode {
    let mut node = ExistingNode::new("", Labels::new(), claim.status.allocatable.clone());
    if claim.has_reached(Stage::Launched) {
        let instance_type = claim.meta.labels.get(names::INSTANCE_TYPE);
        let known = catalogue.as_ref().zip(instance_type).and_then(|(all, name)| all.get(name));
        node.taints = known.map(|it| it.taints.clone()).unwrap_or_default();
        return node;
    }
    let failed = claim.unavailable_offerings().into_iter().collect();
    let suitable = catalogue.as_ref().map(|it| suitable_offerings(claim, it)).unwrap_or_default();
    // A claim with no offering left keeps its pods until launch deletes it, so none is planned twice.
    let open =
        suitable.iter().find(|choice| choice.offering.available && !choice.id().is_among(&failed));
    let Some((choice, catalogue)) = open.or(suitable.first()).zip(catalogue.as_ref()) else {
        // Whatever is launched will meet the claim's requirements and hold its requests.
        let requirements: Requirements = claim.spec.requirements.iter().collect();
        node.labels =
            requirements.iter().filter_map(|(key, it)| Some((key, it.example()?))).collect();
        node.allocatable = claim.spec.requests.clone();
        return node;
    };
    node.labels = choice.labels();
    node.labels.overlay(&own_labels(claim, catalogue));
    node.allocatable = choice.instance_type.allocatable();
    node.taints.clone_from(&choice.instance_type.taints);
    node
}

/// `node` once it has finished starting.
fn once_initialized(claim: &Claim, mut node: ExistingNode) -> ExistingNode {
    if !claim.has_reached(Stage::Registered) && claim.link().is_none() {
        label_node(&mut node.labels, claim);
        merge::add_missing(&mut node.taints, &claim.spec.taints);
    }
    node.labels.set(keys::REGISTERED, "true");
    node.labels.set(keys::INITIALIZED, "true");
    node.taints.retain(|taint| {
        !keys::is_ephemeral(taint) && !merge::contains(&claim.spec.startup_taints, taint)
    });
    node.allocatable.drop_zeros();
    let reported = std::mem::replace(&mut node.allocatable, claim.status.allocatable.clone());
    node.allocatable.overlay(&reported);
    node.is_initialized = false;
    node
}

fn attach_limits(view: &View, node: &str) -> AttachLimits {
    let limits = view.get::<CsiNode>("", node).into_iter().flat_map(|csi| csi.attach_limits());
    limits.map(|(driver, count)| (driver.to_owned(), count)).collect()
}

/// Takes the attach limits of each instance type from the nodes that run it, and gives them to
/// the nodes that cannot state theirs yet.
pub(super) fn share_attach_limits(members: &mut [Member]) -> BTreeMap<String, AttachLimits> {
    let known = members.iter().filter(|it| !it.node.attach_limits.is_empty());
    let by_type: BTreeMap<_, _> = known
        .filter_map(|it| Some((it.instance_type.clone()?, it.node.attach_limits.clone())))
        .collect();
    for Member { node, instance_type, .. } in
        members.iter_mut().filter(|it| !it.node.is_initialized && it.node.attach_limits.is_empty())
    {
        node.attach_limits =
            instance_type.as_ref().and_then(|name| by_type.get(name)).cloned().unwrap_or_default();
    }
    by_type
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn attach_limits_are_learnt_under_the_type_that_was_bought() {
        let relabelled = json!({"metadata": {"labels": {names::INSTANCE_TYPE: "m5.large"}}});
        let drivers = json!([{"name": "disks", "nodeID": "a", "allocatable": {"count": 25}}]);
        let fixture = Fixture::new([
            claim_at(Stage::Initialized, "a", json!({})),
            node("a", relabelled),
            json!({"kind": "CSINode", "metadata": {"name": "a"}, "spec": {"drivers": drivers}}),
            claim("b", json!({})),
        ]);
        let listed = catalogue().map_types(|it| it.relabelled_as = Some("m5.large".into()));
        let mut members = members(&fixture.cluster.view(), |_| Some(listed.clone()));
        assert_eq!(json!(share_attach_limits(&mut members)), json!({"small": {"disks": 25}}));
        let new = &members[1].node;
        assert_eq!(json!(new.attach_limits), json!({"disks": 25}));
        assert_eq!(new.labels.get(names::INSTANCE_TYPE), Some("m5.large"));
    }
}
