//! A claim has at most one instance, and keeps it until that is gone.

use serde_json::Value;

use crate::{Checked, Checker, Machine, Object, Rule::OneInstance, broken};

impl Checker {
    pub(crate) fn launched(
        &mut self,
        name: String,
        claim_uid: String,
        provider_id: String,
        image: u64,
    ) -> Checked {
        if let Some((first, _)) = self.living_machine(&claim_uid) {
            return broken(OneInstance, &claim_uid, format!("{name} was made while {first} lives"));
        }
        self.tracked_claims.entry(claim_uid.clone()).or_default().machines.push(name.clone());
        let machine = Machine {
            claim_uid,
            provider_id,
            image,
            is_alive: true,
            launched: self.now,
            in_use_since: self.now,
            ..Machine::default()
        };
        self.machines.insert(name, machine);
        Ok(())
    }

    pub(crate) fn check_instance_of(&self, claim: &Value, is_gone: bool) -> Checked {
        let (uid, id) = (claim.uid(), claim.text("/status/providerID"));
        let own = self.tracked_claims.get(uid).into_iter().flat_map(|tracked| &tracked.machines);
        if !id.is_empty()
            && !own.filter_map(|it| self.machines.get(it)).any(|it| it.provider_id == id)
        {
            return broken(
                OneInstance,
                uid,
                format!("{} names {id}, which was not made for it", claim.name()),
            );
        }
        match self.living_machine(uid) {
            // Joiner may believe a false not-found. Garbage collection must then delete the
            // machine, or the convergence check fails.
            Some((name, machine)) if is_gone && !machine.was_falsely_not_found => {
                broken(OneInstance, uid, format!("{} is gone while {name} lives", claim.name()))
            }
            _ => Ok(()),
        }
    }
}
