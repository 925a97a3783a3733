//! Joins each Node to its claim, and marks it initialized once it is ready for workloads.

mod decide;
mod hooks;
pub(crate) mod initialization;
#[cfg(test)]
mod tests;

use std::time::Duration;

use async_trait::async_trait;
use cluster_state::Kind;
use lifecycle_api::Key;

use self::decide::{Action, Hooks};
use crate::{
    Controller, Error,
    runtime::{Backoff, ClaimStep, ClaimUpdate, definition::*},
};

pub(crate) static DEF: ControllerDef = ControllerDef {
    id: Controller::Registration,
    watches: &[CLAIMS, Kind::Node],
    keys: None,
    rbac: &[
        ("claims/finalizers", &["update"]),
        ("claims/status", &["patch"]),
        ("nodes", &["patch"]),
    ],
    calls: &[],
    flags: &[],
    gauges: |_, _, _| (),
    run: Run::Step(|| {
        Box::new(Registration(Backoff::new(Duration::from_secs(1), Duration::from_mins(1))))
    }),
};

/// Holds the back-off of each claim's registration hooks.
struct Registration(Backoff<Key>);

#[async_trait]
impl ClaimStep for Registration {
    async fn run(&self, update: &mut ClaimUpdate<'_>) -> Result<(), Error> {
        let context = update.context;
        let missing = crate::rules::hooks::missing(&update.claim, &context.hooks);
        if !missing.is_empty() {
            update.decide(|at, claim| decide::without_hooks(at, claim, &missing));
            return Ok(());
        }
        let mut hooks = if context.hooks.is_empty() { Hooks::Done } else { Hooks::NotRun };
        while let Some(action) = update.decide(|at, claim| decide::decide(at, claim, &hooks)) {
            match action {
                Action::RunHooks(node) => hooks = hooks::run(update, &node, &self.0).await,
                Action::UpdateNode(patch) => {
                    context.api.update_node(&patch.stored, &patch.node).await?;
                    patch.warning.into_iter().for_each(|event| context.events.publish(event));
                    update.claim = patch.claim;
                    break;
                }
            }
        }
        Ok(())
    }

    fn forget(&self, key: &Key) {
        self.0.forget(key);
    }
}
