//! Runs Joiner's unchanged `Operator`, as one process or several, and starts again what ends.

use std::{sync::Arc, time::Duration};

use controllers::{Controller, Operator, Settings};
use joiner_checker::{Rule, Violation};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::sleep,
};

use super::{Ingredient::*, Recipe};
use crate::{
    api::{ApiServer, Connection},
    cloud::{Cloud, Provider},
    journal::Journal,
};

/// Each controller, with the names of its process and of that one's standby.
const SEPARATE: [(Controller, [&str; 2]); 7] = [
    (Controller::Launch, ["joiner-launch", "joiner-launch-2"]),
    (Controller::Registration, ["joiner-registration", "joiner-registration-2"]),
    (Controller::Counter, ["joiner-counter", "joiner-counter-2"]),
    (Controller::Gc, ["joiner-gc", "joiner-gc-2"]),
    (Controller::Termination, ["joiner-termination", "joiner-termination-2"]),
    (Controller::Provisioning, ["joiner-provisioning", "joiner-provisioning-2"]),
    (Controller::Disruption, ["joiner-disruption", "joiner-disruption-2"]),
];

pub(super) struct Processes(pub(super) Vec<Process>);

pub(super) struct Process {
    pub(super) name: &'static str,
    pub(super) connection: Connection,
    kills: UnboundedSender<Duration>,
}

impl Process {
    /// Ends it between any two steps, and starts it again after `pause`.
    pub(super) fn kill(&self, pause: Duration) {
        let _ = self.kills.send(pause);
    }
}

impl Processes {
    pub(super) fn start(
        recipe: &Recipe,
        api: &ApiServer,
        cloud: &Arc<Cloud>,
        journal: &Arc<Journal>,
    ) -> Self {
        let groups: Vec<(Vec<_>, _)> = match recipe.has(SeparateProcesses) {
            true => SEPARATE.map(|(controller, names)| (vec![controller], names)).into(),
            false => vec![(SEPARATE.map(|it| it.0).into(), ["joiner", "joiner-2"])],
        };
        let mut settings = Settings::default();
        settings.repair_toleration = recipe.has(EarlyRepair).then_some(Duration::from_mins(8));
        let mut all = Vec::new();
        for (controllers, names) in groups {
            let lease = recipe.has(Standbys).then_some(names[0]);
            for name in names.into_iter().take(1 + usize::from(lease.is_some())) {
                let (connection, (kills, killed)) =
                    (Connection::new(api, name), unbounded_channel());
                let (way, cloud, settings, controllers) =
                    (connection.clone(), cloud.clone(), settings.clone(), controllers.clone());
                let builder = move || {
                    let provider = Arc::new(Provider { cloud: cloud.clone(), caller: name });
                    let builder = Operator::builder(way.client()).controllers(controllers.clone());
                    let builder = builder.provider(provider).settings(settings.clone());
                    if lease.is_some() {
                        builder.leader_election(way.client(), "default", lease)
                    } else {
                        builder
                    }
                };
                tokio::spawn(supervise(name, builder, killed, journal.clone()));
                all.push(Process { name, connection, kills });
            }
        }
        Self(all)
    }
}

async fn supervise(
    name: &'static str,
    builder: impl Fn() -> controllers::Builder,
    mut kills: UnboundedReceiver<Duration>,
    journal: Arc<Journal>,
) {
    loop {
        let builder = builder();
        let mut process =
            tokio::spawn(async { builder.build().await?.run(std::future::pending()).await });
        let pause = tokio::select! {
            biased;
            ended = &mut process => match ended {
                Ok(outcome) => {
                    journal.trace(format_args!("{name} exits with {outcome:?}"));
                    Duration::ZERO
                }
                Err(panic) => {
                    let detail = format!("{name}: {panic}");
                    return journal.fail(Violation { rule: Rule::NoPanic, subject: String::new(), detail });
                }
            },
            Some(pause) = kills.recv() => pause,
        };
        process.abort();
        // A successor waits for the Lease, also where the world saves itself the renewals.
        sleep(pause.max(Settings::default().lease_duration)).await;
        while kills.try_recv().is_ok() {}
    }
}
