//! Runs two replicas of Joiner through churn, kills and faults, and checks its rules from outside.
//!
//! Faults and churn come first. Then they stop and everything must converge, once with the
//! workloads running and once with nothing left.

mod api_faults;
mod churn;
mod cloud;
mod flaw;
mod journal;
mod observer;
pub(crate) mod relay;
mod replicas;
mod terms;
mod world;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use futures::future::try_join_all;
use joiner_checker::{Checker, EndState, Kind, Violation};
use parking_lot::Mutex;
use testbed::ControlPlane;
use tokio::{
    net::UnixListener,
    sync::mpsc::unbounded_channel,
    time::{Instant, sleep},
};

use self::{
    churn::{claims, fleet, healthy, other_writer::OtherWriter},
    cloud::Cloud,
    replicas::{KILLS, Programs, Replicas},
    world::World,
};
use crate::api::Api;

const POLL: Duration = Duration::from_millis(250);
/// Generous for a busy machine; a run that converges does not wait for it.
const CONVERGENCE_TIMEOUT: Duration = Duration::from_mins(4);
/// How long a state must last to count as converged.
const STABLE_FOR: Duration = Duration::from_secs(3);
/// The soak has stalled if no claim ends for this long during the faults.
const STALL: Duration = Duration::from_mins(3);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Drives every random choice, though not the timing. With an even one the cloud's create is
    /// idempotent, and the replicas share one Lease instead of one for each controller
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How long the faults and the churn last at least
    #[arg(long, default_value = "1", value_parser = minutes)]
    minutes: Duration,
    /// Go on until so many claims have come and gone
    #[arg(long, default_value_t = 0)]
    lives: u64,
    /// Go on until the replicas have been killed so often
    #[arg(long, default_value_t = 0)]
    kills: u64,
}

fn minutes(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse::<f64>()? * 60.0)?)
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let programs = Programs::build()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime
        .block_on(soak(args, programs))
        .context(format!("the soak failed with --seed {}", args.seed))
}

async fn soak(args: &Args, programs: Programs) -> Result<()> {
    let crds = lifecycle_api::all_crds().into_iter();
    let plane = ControlPlane::builder().controller_manager().scheduler();
    let plane = plane
        .crds(crds.chain(controllers::cli::class_crds(controllers::cli::BUILT_IN)))
        .start()
        .await?;
    programs.copy_to(plane.dir())?;
    println!("seed {}; the logs are in {} while it runs", args.seed, plane.dir().display());

    let (mut rng, is_even) = (Rng::with_seed(args.seed), args.seed.is_multiple_of(2));
    let (actions, unrecorded) = unbounded_channel();
    let world = Arc::new(World::new(Api(plane.client()), actions));
    let cloud = Cloud::new(world.clone(), rng.fork(), is_even);
    let socket = plane.dir().join("cloud.sock");
    let listener = UnixListener::bind(&socket)?;
    let _kubelet = replicas::start_kubelet(&plane)?;
    let soak = Soak {
        args,
        world: &world,
        replicas: Replicas::new(&plane, &world, socket, is_even).await?,
        other_writer: OtherWriter::new(&world).await?,
        checker: Mutex::new(Checker::new(terms::terms())),
    };

    let start = world.api.revision().await?;
    let (for_replicas, for_writer) = (rng.fork(), rng.fork());
    let surroundings = async {
        tokio::try_join!(
            try_join_all(Kind::ALL.map(|kind| observer::watch(&world, kind, start))),
            observer::record_actions(&world, unrecorded),
            cloud.serve(listener),
            cloud.run_machines(),
            cloud.clean_up_ended(),
            soak.replicas.run(&world, for_replicas),
            soak.other_writer.run(for_writer),
        )
    };
    let outcome = tokio::select! {
        ended = surroundings => ended.map(drop),
        outcome = soak.run(rng) => outcome,
    };
    soak.report(outcome.as_ref().err().and_then(|error| error.downcast_ref()));
    outcome.inspect(|()| println!("no rule was broken"))
}

struct Soak<'a> {
    args: &'a Args,
    world: &'a World,
    replicas: Replicas,
    other_writer: OtherWriter<'a>,
    checker: Mutex<Checker>,
}

impl Soak<'_> {
    async fn run(&self, mut rng: Rng) -> Result<()> {
        let world = self.world;
        fleet::create(world).await?;
        world.set_faults(true);
        tokio::try_join!(
            self.inject_faults(),
            claims::run(world, rng.fork()),
            fleet::run(world, rng.fork()),
            healthy::run(world, rng.fork()),
            api_faults::run(world, &self.replicas, &self.other_writer, rng.fork()),
        )?;
        // So few pods leave room under the limits for every replacement.
        fleet::scale_all(world, 3).await?;
        self.converge(EndState::Working(&|_| true)).await?;
        fleet::scale_all(world, 0).await?;
        claims::delete_all(world).await?;
        self.converge(EndState::Empty).await
    }

    /// Checks the entries whose order is final, and returns how many claims have come and gone.
    fn check(&self) -> Result<u64, Violation> {
        let (mut checker, mut entries) =
            (self.checker.lock(), self.world.journal.lock().take_final());
        entries.try_for_each(|entry| checker.check(entry))?;
        Ok(checker.lives_ended)
    }

    async fn inject_faults(&self) -> Result<()> {
        let (args, began) = (self.args, Instant::now());
        let (mut progress, mut reported) = ((0, began), began);
        loop {
            sleep(POLL).await;
            let (lives, kills) = (self.check()?, self.world.total(KILLS));
            if lives > progress.0 {
                progress = (lives, Instant::now());
            }
            ensure!(progress.1.elapsed() < STALL, "no claim has ended for {STALL:?}");
            let is_over =
                began.elapsed() >= args.minutes && lives >= args.lives && kills >= args.kills;
            if is_over || reported.elapsed() >= Duration::from_mins(1) {
                reported = Instant::now();
                println!("{} s: {lives} claim lives, {kills} kills", began.elapsed().as_secs());
            }
            if is_over {
                self.world.set_faults(false);
                return Ok(());
            }
        }
    }

    async fn converge(&self, end_state: EndState<'_>) -> Result<()> {
        let began = Instant::now();
        let (mut disturbed, mut reported) = (began, began);
        while disturbed.elapsed() < STABLE_FOR {
            self.catch_up().await?;
            if let Err(violation) = self.checker.lock().check_converged(end_state) {
                disturbed = Instant::now();
                if began.elapsed() >= CONVERGENCE_TIMEOUT {
                    bail!(violation);
                }
                if reported.elapsed() >= Duration::from_secs(20) {
                    reported = disturbed;
                    println!("not converged yet: {}", violation.detail);
                }
            }
        }
        println!("converged after {} s", (disturbed - began).as_secs());
        Ok(())
    }

    /// Checks everything up to now. An idle watch does not report its progress, so each is compared
    /// with a fresh list.
    async fn catch_up(&self) -> Result<()> {
        sleep(POLL * 2).await;
        try_join_all(Kind::ALL.map(|kind| observer::confirm(self.world, kind))).await?;
        Ok(self.check().map(drop)?)
    }

    fn report(&self, violation: Option<&Violation>) {
        let checker = self.checker.lock();
        if let Some(Violation { subject, .. }) = violation {
            println!(
                "--- the history of {subject} ---\n{}",
                checker.history_of(subject).join("\n")
            );
            let log = self.replicas.logged(&checker.names_of(subject));
            println!(
                "--- in Joiner's logs ---\n{}\n---",
                log[log.len().saturating_sub(40)..].join("\n")
            );
        }
        for (reason, claims) in &checker.endings {
            self.world.add("claim lives", reason, *claims);
        }
        self.world.add("pods deleted at a deadline", "requests", checker.forced_pods);
        for (pool, machines) in &checker.bought_in_vain {
            self.world.add("machines of flawed pools", pool, *machines);
        }
        print!("{}", self.world.summary());
        if let Some(longest) = checker.healthy_waits.iter().max() {
            let (pods, seconds) = (checker.healthy_waits.len(), longest.as_secs());
            println!("pods of the healthy pool: {pods} (the longest wait was {seconds} s)");
        }
    }
}
