//! What machines do by themselves: they boot, end and are reclaimed, and their Nodes show it.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use joiner_checker::{Fact, Kind, Object, keys::FINALIZER};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Cloud, State, machine::Boot};
use crate::soak::world::RngExt;

const TICK: Duration = Duration::from_millis(50);
/// How long a Node still looks Ready after its machine has ended.
const READY_AFTER_END: Duration = Duration::from_secs(2);
/// Longer than Joiner needs to remove a Node that it knows of.
const ABANDONED_AFTER: Duration = Duration::from_secs(20);

/// A machine that has ended.
pub(super) struct EndedMachine {
    name: String,
    claim_uid: String,
    ended: Instant,
}

impl Cloud {
    pub(in crate::soak) async fn run_machines(&self) -> Result<()> {
        loop {
            sleep(TICK).await;
            let nodes = self.tick(&mut self.state.lock());
            try_join_all(nodes.iter().map(|node| self.world.api.create(Kind::Node.url(), node)))
                .await?;
            for machine in self.state.lock().machines.values_mut() {
                if machine.boot == Boot::UnderWay {
                    machine.boot = Boot::Done;
                }
            }
        }
    }

    /// Returns the Nodes to register. No machine ends meanwhile, so no Node comes from a dead one.
    fn tick(&self, state: &mut State) -> Vec<Value> {
        let now = Instant::now();
        let ours = state.machines.values().filter(|it| it.is_ours() && it.ends_at.is_none());
        let ours = ours.filter(|it| !it.is_reliable());
        let victim = state.rng.choice(ours.map(|it| it.name.clone()).collect::<Vec<_>>());
        let victim = victim.filter(|_| {
            state.rng.percent(10) && self.injects(&mut state.rng, 10, "reclaimed machine")
        });
        let is_victim = |name: &String| victim.as_ref() == Some(name);
        let ended = state
            .machines
            .extract_if(.., |name, it| is_victim(name) || it.ends_at.is_some_and(|at| at <= now));
        for (name, machine) in ended {
            let was_reclaimed = is_victim(&name);
            self.world.cause(Fact::Ended { machine: name.clone(), was_reclaimed });
            let objects = self.world.objects.lock();
            if !was_reclaimed && objects.get(Kind::Node, &name).is_some_and(|it| it.is_deleting()) {
                state.freed_id = Some(machine.provider_id);
            }
            let claim_uid = machine.request.text("/claimUID").into();
            state.ended_machines.push(EndedMachine { name, claim_uid, ended: now });
        }

        let mut nodes = Vec::new();
        for machine in state.machines.values_mut().filter(|it| it.ends_at.is_none()) {
            if matches!(machine.boot, Boot::At(at) if at <= now) {
                machine.boot = Boot::UnderWay;
                nodes.push(machine.node());
            }
        }
        nodes
    }

    /// Cleans up after terminated machines as Kubernetes and a cloud's node controller would, but
    /// sooner.
    pub(in crate::soak) async fn clean_up_ended(&self) -> Result<()> {
        loop {
            sleep(TICK * 10).await;
            let is_due = |it: &mut EndedMachine| it.ended.elapsed() >= READY_AFTER_END;
            let due: Vec<_> = self.state.lock().ended_machines.extract_if(.., is_due).collect();
            for ended_machines in due {
                if !self.clear(&ended_machines).await? {
                    self.state.lock().ended_machines.push(ended_machines);
                }
            }
        }
    }

    /// Returns whether nothing is left.
    async fn clear(&self, ended_machines: &EndedMachine) -> Result<bool> {
        let (api, url) = (&self.world.api, Kind::Node.url_of(&ended_machines.name));
        let objects = self.world.objects.lock().clone();
        let Some(node) = objects.get(Kind::Node, &ended_machines.name) else {
            for pod in objects.all(Kind::Pod).filter(|pod| pod.host() == ended_machines.name) {
                api.delete(&Kind::Pod.url_of(pod.name())).await?;
            }
            return Ok(ended_machines.ended.elapsed() >= ABANDONED_AFTER);
        };
        if node.annotation("joiner/instance-state").is_none() {
            let lost = json!({"metadata": {"annotations": {"joiner/instance-state": "lost"}}});
            api.merge(&url, &lost).await?;
        } else if node.is("Ready") {
            let silent =
                json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
            api.extend(&format!("{url}/status"), &silent).await?;
        }
        // Joiner cannot find a Node that registered while its machine was garbage-collected.
        let is_abandoned = !node.has_finalizer(FINALIZER)
            && !node.is_deleting()
            && objects.claims().all(|claim| claim.uid() != ended_machines.claim_uid);
        if is_abandoned && ended_machines.ended.elapsed() >= ABANDONED_AFTER {
            self.world.count("left to the cloud's node controller", "Nodes");
            api.delete(&url).await?;
        }
        Ok(false)
    }
}
