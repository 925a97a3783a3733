//! Keeps the machines of claims and Nodes that were restored from a backup.
//!
//! Their owners have new UIDs, so Kubernetes deletes them. Nobody has asked for their machines to go.

use std::time::Duration;

use cluster_state::View;
use lifecycle_api::{Claim, Node, Stage, keys};
use lifecycle_core::{Meta, OwnerRef};
use serde::{Deserialize, Serialize};

use crate::{runtime::age, store::Record};

/// How far a kubelet's clock may be behind the API server's.
const CLOCK_SKEW: Duration = Duration::from_mins(5);

const TAKEN_OVER: Record<TakenOver> = Record::new(keys::TAKEN_OVER);

/// An instance that Joiner did not launch has no cluster ID, so a copy of its claim in another
/// cluster would match it too. Its provider ID therefore counts only in the cluster that noted it.
#[derive(Serialize, Deserialize)]
struct TakenOver {
    #[serde(rename = "clusterID")]
    cluster_id: String,
    name: String,
    uid: String,
    #[serde(rename = "providerID")]
    provider_id: String,
}

/// Notes the instance of a claim that Karpenter launched, because a backup drops the status.
pub(crate) fn note_instance(claim: &mut Claim, cluster_id: &str) {
    let is_recorded = [keys::PROVIDER_ID, keys::TAKEN_OVER, keys::LINKED];
    if claim.status.provider_id.is_empty()
        || is_recorded.iter().any(|it| claim.meta.annotations.contains(it))
    {
        return;
    }
    let note = TakenOver {
        cluster_id: cluster_id.into(),
        name: claim.meta.name.clone(),
        uid: claim.meta.uid.clone(),
        provider_id: claim.status.provider_id.clone(),
    };
    TAKEN_OVER.set(&mut claim.meta, Some(&note));
}

/// Makes a restored claim name its noted instance in the way of one that Joiner launched.
pub(crate) fn recall_instance(claim: &mut Claim, cluster_id: &str) {
    if claim.provider_id().is_some() {
        return;
    }
    let note = TAKEN_OVER.on(&claim.meta).ok();
    if let Some(it) = note.filter(|it| it.cluster_id == cluster_id && it.name == claim.meta.name) {
        claim.meta.annotations.set(keys::LAUNCHED_FOR, format!("{}/{}", it.name, it.uid));
        claim.meta.annotations.set(keys::PROVIDER_ID, it.provider_id);
    }
    TAKEN_OVER.set(&mut claim.meta, None);
}

fn is_restored(claim: &Claim) -> bool {
    claim.instance_uid() != claim.meta.uid
}

pub(super) fn pool_owner(claim: &Claim) -> Option<&OwnerRef> {
    claim.meta.owner(claim.version.group_version(), claim.version.pool_kind())
}

/// The UID of the owner of a claim that is restored and not adopted yet, if no pool has that UID.
fn former_pool<'a>(view: &View, claim: &'a Claim) -> Option<&'a str> {
    let is_new = is_restored(claim) && !claim.has_reached(Stage::Launched);
    let uid = pool_owner(claim).filter(|_| is_new)?.uid.as_str();
    view.pools().all(|it| it.meta.uid != uid).then_some(uid)
}

/// Makes a restored claim's pool its owner, in place of the pool that the backup had.
pub(crate) fn reattach(view: &View, claim: &mut Claim) {
    if let Some(uid) = former_pool(view, claim).map(String::from) {
        claim.meta.owners.retain(|it| it.uid != uid);
    }
    let lacks_owner = is_restored(claim) && pool_owner(claim).is_none();
    let pool = lacks_owner.then(|| view.pool(&claim.pool_key()?)).flatten();
    if let Some(pool) = pool.filter(|it| !it.meta.is_deleting()) {
        // A blocking reference would need a right to the pool.
        let mut owner = OwnerRef::default();
        (owner.api_version, owner.kind) =
            (pool.version.group_version().into(), pool.version.pool_kind().into());
        (owner.name, owner.uid) = (pool.meta.name.clone(), pool.meta.uid.clone());
        claim.meta.set_owner(owner);
    }
}

/// The claim that takes over the machine of a restored one that Kubernetes has deleted. A deletion
/// cannot be undone. The name is always the same, so that a repeated create makes no second one.
pub(crate) fn successor(view: &View, deleted: &Claim, cluster_id: &str) -> Option<Claim> {
    if deleted.has_reached(Stage::Launched) {
        return None;
    }
    let deleted = &mut deleted.clone();
    recall_instance(deleted, cluster_id);
    former_pool(view, deleted)?;
    let mut meta = Meta::named(format!("{:.240}-{:.5}", deleted.meta.name, deleted.meta.uid));
    (meta.labels, meta.annotations) =
        (deleted.meta.labels.clone(), deleted.meta.annotations.clone());
    meta.annotations.set(keys::LAUNCHED_FOR, format!("{}/{}", meta.name, deleted.instance_uid()));
    let mut successor = Claim::new(deleted.version, meta, Default::default());
    successor.spec = deleted.spec.clone();
    Some(successor)
}

/// Whether Kubernetes has deleted the Node only because its owner has the UID from the backup.
pub(crate) fn has_former_owner(view: &View, node: &Node) -> bool {
    let Some((_, owner)) = node.owning_claim() else { return false };
    match view.claim_of(node) {
        Some(claim) => is_restored(claim) && claim.meta.uid != owner,
        // The claims may be restored later. Only a restored Node has a status from before it existed.
        None => node.meta.created.is_some_and(|created| {
            let since = node.conditions.iter().filter_map(|it| it.since);
            since.min().is_some_and(|since| age(since, created) > CLOCK_SKEW)
        }),
    }
}
