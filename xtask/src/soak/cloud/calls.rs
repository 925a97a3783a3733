//! The verbs of the exec protocol.

use std::time::Instant;

use fastrand::Rng;
use joiner_checker::{
    Fact, Object,
    keys::{LASTING_TAINT, STARTUP_TAINT},
};
use serde_json::{Value, json};

use super::{
    Answer, Cloud, Refusal, State,
    machine::{Boot, Machine},
};
use crate::soak::{flaw::Flaw, world::RngExt};

impl Cloud {
    pub(super) fn answer(&self, verb: &str, input: &Value) -> Answer {
        let state = &mut *self.state.lock();
        match verb {
            "info" => Ok(
                json!({"name": "soak", "providerIDPrefix": "soak://", "idempotent": self.is_idempotent}),
            ),
            "instance-types" => Ok(self.catalogue(&mut state.rng)),
            "create" => self.create(state, input),
            "get" => self.get(state, input),
            "list" => Ok(self.list(state)),
            "delete" => self.delete(state, input),
            _ => Err(Refusal::Internal),
        }
    }

    fn create(&self, state: &mut State, request: &Value) -> Answer {
        let State { rng, machines, made, freed_id, .. } = state;
        let earlier =
            machines.values_mut().find(|it| it.request["claimUID"] == request["claimUID"]);
        if let Some(earlier) = earlier.filter(|it| self.is_idempotent || it.is_resumable) {
            if earlier.boot == Boot::Unfinished {
                earlier.boot = self.plan_boot(rng, earlier);
            }
            return Ok(earlier.instance());
        }
        // Joiner avoids such an offering for minutes, so one zone must never fail or no pool would
        // grow.
        if request["zone"] == "a" && self.injects(rng, 10, "insufficient capacity") {
            return Err(Refusal::InsufficientCapacity);
        }

        *made += 1;
        let mut machine = Machine::new(format!("m{made:05}"), request.clone());
        if let Some(id) = freed_id.take().filter(|_| self.injects(rng, 30, "reused ID")) {
            (machine.provider_id, machine.has_reused_id) = (id, true);
        }
        if self.injects(rng, 15, "new machine not visible") {
            machine.visible_from += rng.millis(100..1000);
        }
        machine.boots_ready = rng.percent(80);
        machine.is_resumable = self.injects(rng, 5, "create in two steps");
        machine.boot =
            if machine.is_resumable { Boot::Unfinished } else { self.plan_boot(rng, &machine) };
        self.deviate(rng, &mut machine);
        self.world.cause(Fact::Launched {
            machine: machine.name.clone(),
            pool: machine.pool().into(),
            claim_uid: request.text("/claimUID").into(),
            provider_id: machine.provider_id.clone(),
            image: request["nodeClass"]["spec"]["image"].as_u64().unwrap_or_default(),
        });
        let instance = machine.instance();
        machines.insert(machine.name.clone(), machine);
        Ok(instance)
    }

    /// Makes the machine differ from what the catalogue and the request promise.
    fn deviate(&self, rng: &mut Rng, machine: &mut Machine) {
        match Flaw::of(machine.pool()) {
            Some(Flaw::Undersized) => machine.allocatable_percent = 30,
            Some(Flaw::Tainted) => machine.extra_taint = Some(LASTING_TAINT),
            Some(Flaw::Mislabelled) => machine.has_slow_disk = true,
            Some(Flaw::Misplaced) => machine.request["zone"] = "a".into(),
            Some(Flaw::Unbootable | Flaw::Refused | Flaw::Uncatalogued) => {}
            None if machine.is_reliable() => {}
            None => self.deviate_at_random(rng, machine),
        }
    }

    fn deviate_at_random(&self, rng: &mut Rng, machine: &mut Machine) {
        if self.injects(rng, 10, "smaller machine") {
            machine.allocatable_percent = 90;
        }
        machine.has_slow_disk = self.injects(rng, 10, "extra label");
        if self.injects(rng, 5, "extra taint that passes") {
            machine.extra_taint = Some(STARTUP_TAINT);
        } else if self.injects(rng, 2, "extra taint that stays") {
            machine.extra_taint = Some(LASTING_TAINT);
        }
        let request = &mut machine.request;
        if self.injects(rng, 3, "another zone") {
            request["zone"] = if request["zone"] == "a" { "b" } else { "a" }.into();
        } else if request["instanceType"] == "large" && self.injects(rng, 3, "another type") {
            request["instanceType"] = "small".into();
        }
    }

    fn plan_boot(&self, rng: &mut Rng, machine: &Machine) -> Boot {
        if Flaw::of(machine.pool()) == Some(Flaw::Unbootable)
            || !machine.is_reliable() && self.injects(rng, 2, "no boot")
        {
            return Boot::Never;
        }
        let delay = if self.injects(rng, 15, "late boot") { 1000..6000 } else { 0..400 };
        Boot::At(machine.visible_from.max(Instant::now()) + rng.millis(delay))
    }

    /// A get by ID returns whichever machine has that ID now. Joiner must compare the claim's UID.
    fn get(&self, state: &mut State, input: &Value) -> Answer {
        let id = input["providerID"].as_str();
        let is_meant = |it: &&Machine| match id {
            Some(id) => it.provider_id == id && it.boot != Boot::Unfinished,
            None => it.request["claimUID"] == input["claimUID"],
        };
        let found = state.machines.values().filter(|it| it.is_visible()).find(is_meant);
        let found = found.ok_or(Refusal::NotFound)?;
        let has_ready_node = found.boot == Boot::Done && found.boots_ready && !found.has_reused_id;
        if id.is_some() && has_ready_node && self.injects(&mut state.rng, 4, "false not found") {
            self.world.cause(Fact::FalselyNotFound { machine: found.name.clone() });
            return Err(Refusal::NotFound);
        }
        Ok(found.instance())
    }

    fn delete(&self, State { rng, machines, .. }: &mut State, input: &Value) -> Answer {
        let is_meant = |it: &&mut Machine| {
            input["providerID"].as_str().is_none_or(|id| id.is_empty() || it.provider_id == id)
                && input["claimUID"].as_str().is_none_or(|uid| it.request["claimUID"] == uid)
        };
        let machine = machines.values_mut().find(is_meant).ok_or(Refusal::NotFound)?;
        if machine.ends_at.is_none() {
            self.world.record_action(Fact::MachineDeleted { machine: machine.name.clone() });
            if !self.injects(rng, 8, "ignored delete") {
                let delay = if self.injects(rng, 15, "slow delete") { 1000..5000 } else { 0..100 };
                machine.ends_at = Some(Instant::now() + rng.millis(delay));
            }
        }
        Ok(json!({}))
    }
}
