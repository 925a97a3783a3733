//! Nothing healthy is removed without a reason that can be seen from outside.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{
    Checked, Checker, Kind, Machine, Object,
    Rule::{NoUnaskedRemoval, ShortCatalogue},
    TrackedClaim, broken,
    convergence::is_initialized,
    keys::{CAPACITY_TYPE, DISRUPTION_MARK, INSTANCE_TYPE, LASTING_TAINT, STARTUP_TAINT},
    pods::NEAR,
    pool_spec::{class_of, is_expired, is_outdated, removes_empty_nodes, repacks},
    thousandths,
};

const EXPIRY: &str = "expiry";
const INITIALIZATION_TIMEOUT: SignedDuration = SignedDuration::from_mins(30);
const DAEMON_PATIENCE: SignedDuration = SignedDuration::from_mins(2);
/// No run repairs a node sooner.
const REPAIR_TOLERATION: SignedDuration = SignedDuration::from_mins(8);

fn created(claim: &Value) -> Timestamp {
    claim.text("/metadata/creationTimestamp").parse().unwrap_or_default()
}

/// The cloud never stops selling a type, so only a short catalogue can give this reason. The
/// condition comes before the replacement, which costs a machine even if it is undone.
pub(crate) fn check_drift_reason(claim: &Value) -> Checked {
    let mut conditions = claim.items("/status/conditions").iter();
    if conditions.any(|it| it["status"] == "True" && it["reason"] == "InstanceTypeNotFound") {
        let detail = format!("{} counts as drifted, though its type is still sold", claim.name());
        return broken(ShortCatalogue, claim.uid(), detail);
    }
    Ok(())
}

impl Checker {
    pub(crate) fn check_claim_deletion(&mut self, uid: &str) -> Checked {
        let Some(tracked) = self.tracked_claims.get(uid) else { return Ok(()) };
        let Some(reason) = self.deletion_reason(tracked) else {
            let detail = format!("the claim {} was deleted for no reason", tracked.claim.name());
            return broken(NoUnaskedRemoval, uid, detail);
        };
        // The clock has given Joiner something new to do.
        if reason == EXPIRY && self.since_input.is_some() {
            self.note_input();
        }
        *self.endings.entry(reason).or_default() += 1;
        let tracked = self.tracked_claims.entry(uid.into()).or_default();
        (tracked.deleted_at, tracked.has_expired) = (Some(self.revision), reason == EXPIRY);
        Ok(())
    }

    fn deletion_reason(&self, tracked: &TrackedClaim) -> Option<&'static str> {
        if tracked.is_asked_for {
            return Some("user");
        }
        if self.objects.has_lost_pool(&tracked.claim) {
            return Some("pool deleted");
        }
        let pool = self.objects.pool_of(&tracked.claim);
        let living = self.living_machine(tracked.claim.uid());
        let Some((name, machine)) = living else {
            return Some(if tracked.machines.is_empty() {
                "never launched"
            } else {
                "machine lost"
            });
        };
        let is_ready = self.objects.get(Kind::Node, name).is_some_and(|node| node.is("Ready"));
        let is_overdue = created(&tracked.claim) + self.terms.registration_timeout <= self.now;
        let has_lived = |time| created(&tracked.claim) + time <= self.now;
        let is_repaired = self.terms.repairs && !is_ready && has_lived(REPAIR_TOLERATION);
        let is_stuck = !is_initialized(&tracked.claim) && has_lived(INITIALIZATION_TIMEOUT);
        // Every reply about the machine was lost, so its Node was never opened to pods.
        let is_unknown = tracked.claim.text("/status/providerID").is_empty()
            && self.objects.pods_on(name).next().is_none()
            && created(&tracked.claim) + self.terms.launch_timeout <= self.now;
        // Far from its deadline, a notice is a reason only for a replacement within the budgets.
        let is_marked = tracked.claim.annotation(DISRUPTION_MARK).is_some();
        let notice =
            self.notice(machine, self.now).filter(|it| is_marked || *it <= self.now + NEAR);
        let mut versions = pool.into_iter().flat_map(|pool| self.versions_of(pool));
        (versions.find_map(|pool| self.policy(tracked, name, machine, pool)))
            .or(notice.map(|_| "interruption"))
            .or((!is_ready && is_overdue).then_some("not Ready"))
            .or(is_repaired.then_some("repair"))
            .or(is_stuck.then_some("initialization timeout"))
            .or(is_unknown.then_some("launch timeout"))
    }

    /// The generation of the claim's class, and since when it has that, if it was ever edited.
    pub(crate) fn image_of(&self, claim: &Value) -> Option<(u64, Timestamp)> {
        self.images.get(class_of(&claim["spec"])).copied()
    }

    /// Whether a DaemonSet's pod has waited for room on the node for long enough to replace it.
    fn lacks_a_daemon(&self, node: &str) -> bool {
        self.objects.all(Kind::Pod).any(|pod| {
            let terms = pod
                .at("/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution");
            pod.host().is_empty()
                && terms.text("/nodeSelectorTerms/0/matchFields/0/values/0") == node
                && created(pod) + DAEMON_PATIENCE <= self.now
        })
    }

    fn policy(
        &self,
        tracked: &TrackedClaim,
        node: &str,
        machine: &Machine,
        pool: &Value,
    ) -> Option<&'static str> {
        let claim = &*tracked.claim;
        // After two attempts, Joiner cannot know which one made the machine, and from which class.
        let has_old_image = self.image_of(claim).is_some_and(|(image, edited)| {
            image != machine.image
                || tracked.was_retried && created(claim) <= edited + self.terms.staleness
        });
        let node_object = self.objects.get(Kind::Node, node);
        let is_requested = node_object.is_some_and(|it| it.annotation("joiner/replace").is_some());
        let has_drifted =
            has_old_image || is_requested || is_outdated(claim, pool) || self.lacks_a_daemon(node);
        let has_expired = is_expired(claim, pool, self.now);
        let is_forceful = claim["kind"] != "Machine" && pool.annotation("joiner/expiry").is_none();
        // A forceful expiry is forestalled within the budgets, in the second half of the life.
        let life = claim.duration("/spec/expireAfter").filter(|_| is_forceful);
        let expires_soon = life.is_some_and(|it| created(claim) + it / 2 <= self.now);
        let is_paused = self.pauses.get(pool.name());

        let is_unused =
            self.objects.pods_on(node).next().is_none() || self.is_recent(machine.in_use_since);
        let failure = claim.annotation("joiner/failure").filter(|_| is_unused);
        if let Some("replacement_refused" | "called_off") = failure {
            // The node that it was to replace may be another pool's.
            let mut versions = self.objects.pools().flat_map(|it| self.versions_of(it));
            let is_called_off = !self.pauses.is_empty()
                || versions.any(|it| {
                    it.items("/spec/disruption/budgets").iter().any(|it| it["nodes"] == "0")
                });
            // Its plan may have counted on that room for the old node's other pods.
            let is_overtaken =
                self.room_lost.is_some_and(|at| created(claim) <= at + self.terms.staleness);
            if has_drifted
                || is_overtaken
                || has_expired
                || expires_soon
                || machine.was_tainted
                || machine.is_short
                || is_called_off
            {
                return Some("useless replacement");
            }
            if claim.annotation("joiner/price-ceiling").is_some() {
                return Some("replacement of an undone move");
            }
        }
        if is_paused.is_some_and(|since| !self.is_recent(*since)) {
            return None;
        }
        // An unmarked disruption would escape the budgets.
        let is_marked = claim.annotation(DISRUPTION_MARK).is_some();
        let is_over_limit = || {
            pool.annotation("joiner/enforce-limits").is_some() && self.exceeded(pool, &[]).is_some()
        };
        let mark = claim.annotation(DISRUPTION_MARK).unwrap_or_default();
        if has_expired && (is_marked || is_forceful) || expires_soon && mark.contains("Expired") {
            Some(EXPIRY)
        } else if is_marked && has_drifted {
            Some("drift")
        } else if is_marked && self.is_in_sound_move(claim, pool) {
            Some("consolidation")
        } else if is_marked && tracked.was_empty && removes_empty_nodes(pool) {
            Some("emptiness")
        } else if is_marked && is_over_limit() {
            Some("enforced limit")
        } else {
            self.surplus
                .get(pool.name())
                .filter(|at| self.is_recent(**at))
                .map(|_| "static scale-down")
        }
    }

    /// Whether the claim is in a move that its pool allows. At the move's first delete, its
    /// replacements must be initialized and cheaper.
    fn is_in_sound_move(&self, claim: &Value, pool: &Value) -> bool {
        let stored =
            |claim: &Value| serde_json::from_str::<Value>(claim.annotation("joiner/move")?).ok();
        let Some(own) = stored(claim).filter(|_| repacks(pool)) else { return false };
        let all = self.objects.claims().filter_map(|it| Some((it, stored(it)?)));
        let members: Vec<_> = all.filter(|(_, it)| it["id"] == own["id"]).collect();
        let leader =
            members.iter().map(|(_, it)| it).chain([&own]).find(|it| it["isLeader"] == true);
        let Some(leader) = leader.filter(|it| it["isValidated"] == true) else { return false };
        let others = members.iter().filter(|(it, _)| it.uid() != claim.uid());
        let others: Vec<_> = others.map(|(it, _)| &***it).filter(|it| !it.is_deleting()).collect();
        if own["size"] != others.len() + 1 {
            return true;
        }
        let price = |claim: &Value| {
            let prices = self.terms.prices.get(claim.label(INSTANCE_TYPE).unwrap_or_default());
            prices.map_or(0.0, |it| it[usize::from(claim.label(CAPACITY_TYPE) == Some("spot"))])
        };
        let new = leader.items("/replacements").iter().map(|planned| {
            let new = self.objects.claims().find(|it| it.name() == planned.text("/name"));
            new.filter(|it| is_initialized(it)).map(|it| price(it))
        });
        let before: f64 = others.into_iter().chain([claim]).map(price).sum();
        new.sum::<Option<f64>>().is_some_and(|after| after < before || self.terms.prices.is_empty())
    }

    pub(crate) fn check_node_deletion(&self, node: &Value) -> Checked {
        match self.tracked_claim_of(node.name()) {
            Some((machine, tracked)) if machine.is_alive && !tracked.is_going() => {
                let detail = format!("the Node {} was deleted for no reason", node.name());
                broken(NoUnaskedRemoval, &machine.claim_uid, detail)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_machine_deletion(&self, name: &str) -> Checked {
        let Some((machine, tracked)) = self.tracked_claim_of(name) else {
            return broken(
                NoUnaskedRemoval,
                name,
                format!("{name}, which is not Joiner's, was deleted"),
            );
        };
        if tracked.is_going() {
            return Ok(());
        }
        broken(NoUnaskedRemoval, &machine.claim_uid, format!("{name} was deleted for no reason"))
    }

    /// Must be called before the change of `object` is applied.
    pub(crate) fn note_usability(&mut self, kind: Kind, object: &Value) {
        let node = if kind == Kind::Node { object.name() } else { object.host() };
        let Some(machine) = self.machines.get_mut(node) else { return };
        if kind == Kind::Node {
            machine.was_tainted |=
                object.has_taint(LASTING_TAINT) || object.has_taint(STARTUP_TAINT);
            machine.ready_since =
                object.is("Ready").then(|| machine.ready_since.unwrap_or(self.now));
            let amounts = |part, key| thousandths(&object["status"][part][key]).unwrap_or(0);
            let is_short =
                |key| (1..amounts("capacity", key)).contains(&amounts("allocatable", key));
            machine.is_short |= is_short("cpu") || is_short("pods");
        }
        if self.objects.pods_on(node).next().is_none() {
            machine.in_use_since = self.now;
        }
    }

    pub(crate) fn note_emptiness(&mut self, claim_uid: &str) {
        let Some(tracked) = self.tracked_claims.get_mut(claim_uid) else { return };
        let is_empty =
            || tracked.machines.iter().all(|node| self.objects.pods_on(node).next().is_none());
        tracked.was_empty = tracked.claim.annotation(DISRUPTION_MARK).is_some()
            && (tracked.was_empty || is_empty());
    }

    /// A claim that is being replaced and its replacement count as one.
    pub(crate) fn note_surplus(&mut self) {
        for pool in self.objects.all(Kind::NodePool) {
            let Some(replicas) = pool["spec"]["replicas"].as_u64() else { continue };
            let is_staying = |claim: &Value| {
                let is_replaced =
                    claim.annotation(DISRUPTION_MARK).is_some() && is_outdated(claim, pool);
                !claim.is_deleting() && !is_replaced
            };
            if self.objects.claims_of(pool.name()).filter(|it| is_staying(it)).count() as u64
                > replicas
            {
                self.surplus.insert(pool.name().into(), self.now);
            }
        }
    }
}

impl TrackedClaim {
    fn is_going(&self) -> bool {
        self.is_asked_for || self.deleted_at.is_some()
    }
}
