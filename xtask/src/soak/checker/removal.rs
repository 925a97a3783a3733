//! Nothing healthy is removed without a reason that can be seen from outside.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::{Checker, Life, Machine, Rule::NoUnaskedRemoval, Verdict, broken};
use crate::soak::objects::{DISRUPTION_MARK, EDITION, Kind, Object};

pub(in crate::soak) const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(20);
/// How old the knowledge may be that Joiner acts on. The faults stall a watch for less.
const STALENESS: SignedDuration = SignedDuration::from_secs(10);

fn created(claim: &Value) -> Timestamp {
    claim.text("/metadata/creationTimestamp").parse().unwrap_or_default()
}

/// Whether the pool's template has been edited since the claim was made from it.
pub(super) fn is_outdated(claim: &Value, pool: &Value) -> bool {
    pool["spec"]["template"].label(EDITION).is_some_and(|now| claim.label(EDITION) != Some(now))
}

pub(super) fn removes_empty_nodes(pool: &Value) -> bool {
    let spec = &pool["spec"];
    let after = spec["disruption"]["consolidateAfter"].as_str();
    spec["replicas"].is_null() && after.is_some_and(|after| after != "Never")
        || !spec["ttlSecondsAfterEmpty"].is_null()
}

impl Checker {
    pub(super) fn check_claim_deletion(&mut self, uid: &str) -> Verdict {
        let Some(life) = self.lives.get(uid) else { return Ok(()) };
        let Some(reason) = self.reason_to_go(life) else {
            let detail = format!("the claim {} was deleted for no reason", life.claim.name());
            return broken(NoUnaskedRemoval, uid, detail);
        };
        *self.endings.entry(reason).or_default() += 1;
        self.lives.entry(uid.into()).or_default().condemned = Some(self.revision);
        Ok(())
    }

    fn reason_to_go(&self, life: &Life) -> Option<&'static str> {
        if life.is_asked_for {
            return Some("user");
        }
        let living = self.living_machine(life.claim.uid());
        let Some((name, machine)) = living else {
            return Some(if life.machines.is_empty() { "never launched" } else { "machine lost" });
        };
        let is_ready = self.objects.get(Kind::Node, name).is_some_and(|node| node.is("Ready"));
        let is_overdue = created(&life.claim) + REGISTRATION_TIMEOUT <= self.now;
        self.policy(life, machine).or((!is_ready && is_overdue).then_some("never came up"))
    }

    fn policy(&self, life: &Life, machine: &Machine) -> Option<&'static str> {
        let (claim, pool) = (&life.claim, self.objects.pool_of(&life.claim)?);
        let class =
            [claim.text("/spec/nodeClassRef/name"), claim.text("/spec/machineTemplateRef/name")];
        // After two attempts, Joiner cannot know which one made the machine, and from which class.
        let has_old_image = self.images.get(&class.concat()).is_some_and(|(image, edited)| {
            *image != machine.image || life.was_retried && created(claim) <= *edited + STALENESS
        });
        // An unmarked disruption would escape the budgets.
        let is_marked = claim.annotation(DISRUPTION_MARK).is_some();
        let surplus = self.surplus.get(pool.name());
        if is_marked && (has_old_image || is_outdated(claim, pool)) {
            Some("drift")
        } else if is_marked && life.was_empty && removes_empty_nodes(pool) {
            Some("emptiness")
        } else {
            surplus
                .filter(|at| self.now.duration_since(**at) <= STALENESS)
                .map(|_| "static scale-down")
        }
    }

    pub(super) fn check_node_deletion(&self, node: &Value) -> Verdict {
        match self.life_of(node.name()) {
            Some((machine, life)) if machine.is_alive && !life.is_going() => {
                let detail = format!("the Node {} was deleted for no reason", node.name());
                broken(NoUnaskedRemoval, &machine.claim_uid, detail)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn check_machine_deletion(&self, name: &str) -> Verdict {
        let Some((machine, life)) = self.life_of(name) else {
            return broken(
                NoUnaskedRemoval,
                name,
                format!("{name}, which is not Joiner's, was deleted"),
            );
        };
        if life.is_going() {
            return Ok(());
        }
        broken(NoUnaskedRemoval, &machine.claim_uid, format!("{name} was deleted for no reason"))
    }

    pub(super) fn note_emptiness(&mut self, claim_uid: &str) {
        let Some(life) = self.lives.get_mut(claim_uid) else { return };
        let is_empty =
            || life.machines.iter().all(|node| self.objects.pods_on(node).next().is_none());
        life.was_empty =
            life.claim.annotation(DISRUPTION_MARK).is_some() && (life.was_empty || is_empty());
    }

    /// A claim that is being replaced and its replacement count as one.
    pub(super) fn note_surplus(&mut self) {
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

impl Life {
    fn is_going(&self) -> bool {
        self.is_asked_for || self.condemned.is_some()
    }
}
