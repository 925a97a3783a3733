//! A claim has at most one instance, and keeps it until that is gone.

use serde_json::Value;

use super::{Checker, Machine, Rule::OneInstance, Verdict, broken};
use crate::soak::objects::Object;

impl Checker {
    pub(super) fn launched(
        &mut self,
        name: String,
        claim_uid: String,
        provider_id: String,
        image: u64,
    ) -> Verdict {
        if let Some((first, _)) = self.living_machine(&claim_uid) {
            return broken(OneInstance, &claim_uid, format!("{name} was made while {first} lives"));
        }
        self.lives.entry(claim_uid.clone()).or_default().machines.push(name.clone());
        let machine = Machine {
            claim_uid,
            provider_id,
            image,
            is_alive: true,
            was_reclaimed: false,
            was_denied: false,
        };
        self.machines.insert(name, machine);
        Ok(())
    }

    pub(super) fn check_instance_of(&self, claim: &Value, is_gone: bool) -> Verdict {
        let (uid, id) = (claim.uid(), claim.text("/status/providerID"));
        let own = self.lives.get(uid).into_iter().flat_map(|life| &life.machines);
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
            // Joiner may believe a denial. The sweep must then end the machine, or nothing rests.
            Some((name, machine)) if is_gone && !machine.was_denied => {
                broken(OneInstance, uid, format!("{} is gone while {name} lives", claim.name()))
            }
            _ => Ok(()),
        }
    }
}
