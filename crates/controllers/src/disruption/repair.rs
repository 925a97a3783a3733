//! Replaces nodes that have been unhealthy for too long, unless too many are.

use std::time::Duration;

use cloudprovider::RepairPolicy;
use cluster_state::{Kind, View};
use jiff::Timestamp;
use lifecycle_api::{Key, Node, keys};
use lifecycle_core::Patch;

use super::{Disruptor, judge::Case};
use crate::{
    Error,
    runtime::{Event, metrics},
};

/// When more than one node in this many is unhealthy, the cause is unlikely to be the nodes.
const BREAKER_SHARE: usize = 5;
const RECHECK_BREAKER: Duration = Duration::from_secs(30);

impl Disruptor<'_> {
    /// The policies that `node` meets, each with when it began to.
    fn ailments<'a>(
        &'a self,
        node: &'a Node,
    ) -> impl Iterator<Item = (&'a RepairPolicy, Option<Timestamp>)> {
        self.cloud.info.repair_policies.iter().filter_map(|policy| {
            let condition =
                node.condition(&policy.condition).filter(|it| it.status == policy.status)?;
            Some((policy, condition.since))
        })
    }

    /// Says how many nodes are unhealthy, if that is too many.
    fn breaker(&self, view: &View, pool: Option<&Key>) -> Option<String> {
        let is_peer = |node: &&std::sync::Arc<Node>| {
            pool.is_none_or(|pool| Key::of_pool(&node.meta.labels).as_ref() == Some(pool))
        };
        let peers: Vec<_> = view.all::<Node>().filter(is_peer).collect();
        let unhealthy = peers.iter().filter(|node| self.ailments(node).next().is_some()).count();
        (unhealthy > peers.len().div_ceil(BREAKER_SHARE)).then(|| {
            format!("{unhealthy} of {} nodes are unhealthy, which is more than 20%", peers.len())
        })
    }

    /// Returns whether the claim was deleted.
    pub(super) async fn repair(&self, case: &mut Case<'_>) -> Result<bool, Error> {
        let (context, settings) = (self.context, &self.context.settings);
        let Some(node) = case.node.clone().filter(|_| settings.node_repair) else {
            return Ok(false);
        };
        let mut overdue = None;
        for (policy, since) in self.ailments(&node) {
            if since.is_some_and(|since| {
                case.has_passed(since, settings.repair_toleration.unwrap_or(policy.toleration))
            }) {
                overdue = Some(policy);
            }
        }
        let Some(policy) = overdue else { return Ok(false) };

        let pool = case.draft.claim.pool_key();
        let tripped = || self.breaker(&context.cluster.view(), pool.as_ref());
        if tripped().is_none() {
            context.feeds.refresh(Kind::Node).await?;
        }
        if let Some(why) = tripped() {
            if !settings.dry_run {
                context.events.publish(Event::warning(&node, "NodeRepairBlocked", &why));
            }
            case.next.within(RECHECK_BREAKER);
            return Ok(false);
        }
        // If it has changed, that brings another turn.
        if context
            .cluster
            .view()
            .node(&node.meta.name)
            .is_none_or(|fresh| fresh.conditions != node.conditions)
        {
            return Ok(false);
        }
        if !settings.dry_run {
            // Its kubelet may never stop a pod, so the drain must not wait.
            let claim = &mut case.draft.claim;
            let deadline = claim
                .annotated_time(keys::TERMINATION_DEADLINE)
                .map_or(case.now, |held| held.min(case.now));
            claim.meta.annotations.set(keys::TERMINATION_DEADLINE, format!("{deadline:.0}"));
            case.draft.save_metadata(Patch::new().locked()).await?;
        }
        let is_deleted = self.delete(&case.draft.claim, "unhealthy").await?;
        if is_deleted {
            metrics::claim_repaired(&case.draft.claim, &policy.condition);
        }
        Ok(is_deleted)
    }
}
