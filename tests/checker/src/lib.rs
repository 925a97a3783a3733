//! Checks a record of what happened, entry by entry, against rules that do not depend on Joiner's
//! implementation. The soak and the simulation both use it.

mod availability;
mod convergence;
mod fact;
mod history;
mod instances;
mod isolation;
pub mod keys;
mod object;
mod objects;
mod other_writer;
mod pods;
pub mod pool_spec;
mod pools;
mod quiet;
mod removal;
mod rule;
mod runaway;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

pub use self::{
    convergence::EndState,
    fact::{Entry, Fact, Terms},
    object::{Kind, Object, amount, count_or_share, thousandths},
    objects::Objects,
    rule::{Rule, Violation},
};
use self::{
    keys::FINALIZER,
    quiet::SinceInput,
    rule::{Checked, broken},
    runaway::Purchases,
};

/// What is known of one claim, also after it is gone.
#[derive(Default)]
struct TrackedClaim {
    claim: Arc<Value>,
    machines: Vec<String>,
    is_asked_for: bool,
    /// Whether a launch followed one whose outcome Joiner did not learn.
    was_retried: bool,
    /// The revision at which its deletion began.
    deleted_at: Option<u64>,
    /// Whether its Node has been empty at any point since it was marked for disruption.
    was_empty: bool,
    /// Whether it was deleted because it had expired.
    has_expired: bool,
}

#[derive(Default)]
struct Machine {
    launched: Timestamp,
    claim_uid: String,
    provider_id: String,
    image: u64,
    is_alive: bool,
    was_reclaimed: bool,
    was_falsely_not_found: bool,
    /// Whether its Node has had a taint that keeps the pods off.
    was_tainted: bool,
    /// Whether its Node has less room than its type lists.
    is_short: bool,
    /// When its Node last got a pod while it was empty.
    in_use_since: Timestamp,
    has_run_a_pod: bool,
    /// When its Node last became Ready, or `None` while it is not.
    ready_since: Option<Timestamp>,
    /// The deadline of the cloud's last notice.
    notice: Option<Timestamp>,
    notice_withdrawn: Option<Timestamp>,
    /// The deadline before the last change, and the time of that change.
    changed_notice: Option<(Timestamp, Timestamp)>,
}

impl Machine {
    fn was_unhealthy_since(&self, time: Timestamp) -> bool {
        self.ready_since.is_none_or(|it| it >= time)
    }
}

/// Follows one run.
#[derive(Default)]
pub struct Checker {
    terms: Terms,
    objects: Objects,
    revision: u64,
    now: Timestamp,
    /// By claim UID.
    tracked_claims: HashMap<String, TrackedClaim>,
    machines: BTreeMap<String, Machine>,
    /// Each pod as it was when it got its Node.
    placed: HashMap<String, Arc<Value>>,
    /// The Nodes from which the other writer is removing its finalizer.
    released: HashSet<String>,
    /// The generation of each class that was edited, and when.
    images: HashMap<String, (u64, Timestamp)>,
    /// When each static pool last had more claims than it asks for.
    surplus: HashMap<String, Timestamp>,
    /// By the name of a flawed pool.
    purchases: HashMap<String, Purchases>,
    /// When each flawed pool was last edited.
    edits: HashMap<String, Timestamp>,
    /// Since when each of the healthy pool's pods has been pending.
    waiting: BTreeMap<String, Timestamp>,
    /// Since when each paused pool has been so.
    pauses: HashMap<String, Timestamp>,
    /// The versions of pools that have been edited since, and when that was.
    former_pools: Vec<(Timestamp, Arc<Value>)>,
    /// When each claim went, and its pool.
    ended_claims: Vec<(Timestamp, String)>,
    /// When each workload last lost a Ready pod other than by an eviction.
    losses: HashMap<String, Timestamp>,
    /// The UID of the pod that was evicted last.
    last_evicted: String,
    /// When room for pods last went, with a claim or a Node's readiness, or to a pod.
    room_lost: Option<Timestamp>,
    last_input: Timestamp,
    since_input: Option<SinceInput>,
    history: VecDeque<Entry>,
    /// How many claims have come and gone, by why they went.
    pub endings: BTreeMap<&'static str, usize>,
    /// How many claims have come and gone.
    pub lives_ended: u64,
    /// How many pods were deleted at a deadline.
    pub forced_pods: usize,
    /// How many machines each flawed pool has bought.
    pub bought_in_vain: BTreeMap<&'static str, usize>,
    /// How long each of the healthy pool's pods was pending.
    pub healthy_waits: Vec<SignedDuration>,
}

impl Checker {
    /// A checker that has seen nothing yet.
    pub fn new(terms: Terms) -> Self {
        Self { terms, ..Self::default() }
    }

    /// Lets time pass in which nothing happened.
    pub fn advance(&mut self, now: Timestamp) -> Checked {
        self.now = now;
        self.check_waiting()
    }

    /// Takes the next entry, and fails if that breaks a rule.
    pub fn check(&mut self, entry: Entry) -> Checked {
        self.revision = entry.revision;
        self.record(&entry);
        self.advance(entry.at)?;
        match entry.fact {
            Fact::Changed { kind, object, is_gone } => return self.changed(kind, &object, is_gone),
            Fact::Launched { machine, pool, claim_uid, provider_id, image } => {
                self.launched(machine.clone(), claim_uid.clone(), provider_id, image)?;
                self.check_purchase(&pool, &machine, &claim_uid)?;
                return self.count_purchase(&pool);
            }
            Fact::MachineDeleted { machine } => {
                self.check_machine_deletion(&machine)?;
                return self.check_drained(&machine, "its machine was deleted");
            }
            Fact::PodDeleted { pod } => return self.check_pod_deletion(&pod),
            Fact::PodEvicted { pod } => {
                self.check_eviction(&pod)?;
                return self.count_eviction(&pod);
            }
            Fact::Input { .. } => {
                self.last_input = entry.at;
                self.note_input()
            }
            Fact::Paused { pool, is_paused: true } => {
                _ = self.pauses.entry(pool).or_insert(entry.at)
            }
            Fact::Paused { pool, is_paused: false } => drop(self.pauses.remove(&pool)),
            Fact::Notice { machine, deadline } => {
                if let Some(machine) = self.machines.get_mut(&machine) {
                    let changed = deadline.and(machine.notice).map(|it| (it, entry.at));
                    machine.changed_notice = changed.or(machine.changed_notice);
                    machine.notice = deadline.or(machine.notice);
                    machine.notice_withdrawn = deadline.is_none().then_some(entry.at);
                }
            }
            Fact::Ended { machine, was_reclaimed } => {
                if let Some(machine) = self.machines.get_mut(&machine) {
                    (machine.is_alive, machine.was_reclaimed) = (false, was_reclaimed);
                }
            }
            Fact::FalselyNotFound { machine } => {
                self.machines
                    .entry(machine)
                    .and_modify(|machine| machine.was_falsely_not_found = true);
            }
            Fact::UserDeleting { claim_uid } => {
                self.tracked_claims.entry(claim_uid).or_default().is_asked_for = true
            }
            Fact::NewImage { class, image } => {
                let uses = |pool: &Value| pool_spec::class_of(pool_spec::template(pool)) == class;
                let pools = self.objects.pools().filter(|it| uses(it));
                self.edits.extend(pools.map(|it| (it.name().into(), entry.at)));
                self.images.insert(class, (image, entry.at));
            }
            Fact::PoolEdited { pool } => drop(self.edits.insert(pool, entry.at)),
            Fact::ScaledToZero { app } => drop(self.losses.insert(app, entry.at)),
            Fact::Released { node } => drop(self.released.insert(node)),
        }
        Ok(())
    }

    fn changed(&mut self, kind: Kind, object: &Arc<Value>, is_gone: bool) -> Checked {
        if matches!(kind, Kind::NodeClaim | Kind::NodePool) {
            self.note_surplus();
        }
        self.note_usability(kind, object);
        let before = self.objects.apply(kind, object, is_gone);
        let was_deleting = before.as_ref().is_some_and(|it| it.is_deleting());
        let starts_to_go = !was_deleting && (is_gone || object.is_deleting());
        // The API server ignores a finalizer that is added while it serves the delete
        // (kubernetes/kubernetes#77988).
        let was_force_removed = is_gone && !was_deleting;
        match kind {
            Kind::Node => {
                let Some(before) = before else { return Ok(()) };
                if before.is("Ready") && !object.is("Ready") {
                    self.room_lost = Some(self.now);
                }
                if !was_force_removed {
                    self.check_other_entries(&before, (!is_gone).then_some(object))?;
                }
                if starts_to_go {
                    self.check_node_deletion(&before)?;
                }
                if before.has_finalizer(FINALIZER) && (is_gone || !object.has_finalizer(FINALIZER))
                {
                    self.check_drained(object.name(), "its Node was released")?;
                }
            }
            Kind::Pod => {
                self.note_waiting(object, is_gone);
                self.note_loss(before.as_deref(), object, is_gone);
                if !object.host().is_empty()
                    && before.as_ref().is_none_or(|it| it.host().is_empty())
                {
                    self.placed.insert(object.name().into(), object.clone());
                    self.room_lost = object.is_workload().then_some(self.now).or(self.room_lost);
                }
                if object["status"]["phase"] == "Running" && object.is_workload() {
                    self.note_served(object)?;
                }
                if let Some(machine) = self.machines.get(object.host()) {
                    self.note_emptiness(&machine.claim_uid.clone());
                }
            }
            Kind::NodeClaim | Kind::Machine => {
                let tracked = self.tracked_claims.entry(object.uid().into()).or_default();
                let attempts =
                    [&tracked.claim, object].map(|it| it.annotation("joiner/launch-attempt"));
                tracked.was_retried |= matches!(attempts, [Some(old), Some(new)] if old != new);
                tracked.claim = object.clone();
                self.note_emptiness(object.uid());
                if starts_to_go {
                    self.check_claim_deletion(object.uid())?;
                    self.room_lost = Some(self.now);
                }
                if is_gone {
                    self.lives_ended += 1;
                    self.ended_claims.push((self.now, object.pool().unwrap_or_default().into()));
                }
                // Only garbage collection can delete such a claim's machine. If it does not, the
                // convergence check fails.
                let is_excused = was_force_removed && object.has_finalizer(FINALIZER);
                self.check_instance_of(object, is_gone && !is_excused)?;
                self.check_pool_of(before.as_deref(), object)?;
                removal::check_drift_reason(object)?;
            }
            Kind::NodePool | Kind::Provisioner => self.note_pool(before, object),
            Kind::PodDisruptionBudget => {}
        }
        Ok(())
    }

    /// Whether Joiner may not know yet what happened at that time.
    fn is_recent(&self, time: Timestamp) -> bool {
        self.now.duration_since(time) <= self.terms.staleness
    }

    /// Whether the pool is one that can never run its pods.
    pub fn is_flawed(&self, pool: &str) -> bool {
        self.terms.flawed_pools.contains(&pool)
    }

    fn tracked_claim_of(&self, machine: &str) -> Option<(&Machine, &TrackedClaim)> {
        let machine = self.machines.get(machine)?;
        Some((machine, self.tracked_claims.get(&machine.claim_uid)?))
    }

    fn living_machine(&self, claim_uid: &str) -> Option<(&String, &Machine)> {
        let names = self.tracked_claims.get(claim_uid)?.machines.iter();
        names.filter_map(|name| self.machines.get_key_value(name)).find(|(_, it)| it.is_alive)
    }
}
