//! Joiner's processes: building them, running them, and killing them.

use std::{
    env,
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use joiner_checker::{Fact, Object};
use testbed::{ControlPlane, Process, Proxy, Request, Rule, Verb};
use tokio::time::{Instant, sleep, timeout};

use super::{
    cloud::{CALL_TIMEOUT, CLUSTER_ID},
    flaw::Flaw,
    relay::SOCKET_VARIABLE,
    terms::REGISTRATION_TIMEOUT,
    world::{RngExt, World},
};

pub(super) const KILLS: &str = "kills";
pub(super) const API_FAULTS: &str = "API faults";
const QUIET: &str = "--bind-address=127.0.0.1 --metrics-port=0 --health-probe-port=0";
const TIMERS: &str = "--leader-election-lease-duration=3s --request-timeout=5s --watch-timeout=20s \
    --gc-interval=1s --gc-grace=4s --min-drain-time=1s --batch-idle-duration=200ms \
    --batch-max-duration=1s --min-empty-time=1s --min-consolidate-after=1s --scheduling-timeout=5s \
    --instance-type-grace=0s";
/// Rust's exit code for a panic.
const PANICKED: i32 = 101;

/// The programs, held open so that a rebuild cannot change them.
pub(super) struct Programs([(&'static str, File); 3]);

impl Programs {
    /// Builds Joiner, unless `JOINER_BIN_DIR` names the folder that has it.
    pub(super) fn build() -> Result<Self> {
        let own = env::current_exe()?;
        let relay = File::open(&own)?;
        let folder = match env::var_os("JOINER_BIN_DIR") {
            Some(folder) => PathBuf::from(folder),
            None => {
                crate::cargo::build_all()?;
                own.with_file_name("")
            }
        };
        let open = |name| {
            let path = folder.join(name);
            File::open(&path).map(|file| (name, file)).context(format!("open {}", path.display()))
        };
        Ok(Self([("relay", relay), open("joiner")?, open("joiner-kwok")?]))
    }

    pub(super) fn copy_to(self, folder: &Path) -> Result<()> {
        for (name, mut program) in self.0 {
            let path = folder.join(name);
            io::copy(
                &mut program,
                &mut File::options().write(true).create_new(true).mode(0o700).open(path)?,
            )?;
        }
        Ok(())
    }
}

fn command(folder: &Path, line: &str, kubeconfig: &Path) -> Command {
    let mut words = line.split_whitespace().chain(QUIET.split(' '));
    let mut command = Command::new(folder.join(words.next().unwrap_or_default()));
    command.args(words).arg("--kubeconfig").arg(kubeconfig).env_clear();
    command
}

/// The simulated kubelet, into which no faults are injected.
pub(super) fn start_kubelet(plane: &ControlPlane) -> Result<Process> {
    let mut command =
        command(plane.dir(), "joiner-kwok --disable-leader-election", plane.kubeconfig());
    Ok(Process::spawn(&mut command, plane.dir().join("kubelet.log"))?)
}

/// Two replicas of `joiner run`, each behind its own proxy.
pub(super) struct Replicas {
    pub(super) proxies: [Proxy; 2],
    folder: PathBuf,
    socket: PathBuf,
    has_one_lease: bool,
    last_writer: Arc<AtomicUsize>,
    _taps: [Rule; 2],
    _refusals: [Rule; 2],
}

/// Whether only a leader would send this.
pub(super) fn is_action(request: &Request) -> bool {
    request.is_write() && !matches!(&*request.resource, "leases" | "events")
}

impl Replicas {
    pub(super) async fn new(
        plane: &ControlPlane,
        world: &Arc<World>,
        socket: PathBuf,
        has_one_lease: bool,
    ) -> Result<Self> {
        let proxies = [plane.proxy().await?, plane.proxy().await?];
        let last_writer = Arc::new(AtomicUsize::new(0));
        // The oldest rule sees every request, and this one catches none.
        let _taps = [0, 1].map(|index| {
            let (world, last_writer) = (world.clone(), last_writer.clone());
            let tap = move |request: &Request| {
                if is_action(request) {
                    last_writer.store(index, Ordering::Relaxed);
                }
                if request.is(Verb::Delete, "pods") {
                    world.record_action(Fact::PodDeleted { pod: request.name.clone() });
                }
                false
            };
            proxies[index].on(tap).disconnect()
        });
        let _refusals = proxies.each_ref().map(|proxy| {
            let world = world.clone();
            let refuse = move |request: &Request| {
                let is_refused = request.is(Verb::Create, "nodeclaims")
                    && request.body.pool() == Some(Flaw::Refused.pool());
                world.add(API_FAULTS, "claim refused", is_refused.into());
                is_refused
            };
            proxy.on(refuse).fail(500)
        });
        let folder = plane.dir().into();
        Ok(Self { proxies, folder, socket, has_one_lease, last_writer, _taps, _refusals })
    }

    /// The replica that acted last.
    pub(super) fn leader(&self) -> usize {
        self.last_writer.load(Ordering::Relaxed)
    }

    fn log(&self, index: usize) -> PathBuf {
        self.folder.join(format!("replica-{index}.log"))
    }

    /// Both replicas' log lines that mention one of `names`, in order of time.
    pub(super) fn logged(&self, names: &[String]) -> Vec<String> {
        let logs = [0, 1].map(|index| fs::read_to_string(self.log(index)).unwrap_or_default());
        let lines = logs.iter().flat_map(|log| log.lines());
        let is_wanted = |line: &&str| names.iter().any(|name| line.contains(name));
        let mut lines: Vec<_> = lines.filter(is_wanted).map(str::to_owned).collect();
        lines.sort();
        lines
    }

    fn start(&self, index: usize) -> Result<Process> {
        let line = format!(
            "joiner run --provider=exec --cluster-id={CLUSTER_ID} --exec-timeout={CALL_TIMEOUT:?} \
             --registration-timeout={REGISTRATION_TIMEOUT:?} {TIMERS}"
        );
        let mut command = command(&self.folder, &line, self.proxies[index].kubeconfig());
        command.args(self.has_one_lease.then_some("--leader-election-name=joiner"));
        command.arg("--exec-command").arg(self.folder.join("relay"));
        Ok(Process::spawn(command.env(SOCKET_VARIABLE, &self.socket), self.log(index))?)
    }

    /// Keeps both replicas running as a Deployment would, and kills them while faults are on.
    pub(super) async fn run(&self, world: &World, mut rng: Rng) -> Result<()> {
        let mut processes = [self.start(0)?, self.start(1)?];
        let mut next_kill = Instant::now() + rng.millis(5000..9000);
        loop {
            sleep(Duration::from_millis(250)).await;
            if world.has_faults() && Instant::now() >= next_kill {
                let victim = self.kill(&mut processes, world, &mut rng).await?;
                processes[victim] = self.start(victim)?;
                next_kill = Instant::now() + rng.millis(2000..9000);
            }
            for (index, process) in processes.iter_mut().enumerate() {
                self.proxies[index].clear_requests();
                let Some(status) = process.try_wait()? else { continue };
                let log = process.log();
                let last: Vec<_> = log.lines().rev().take(10).collect();
                // A replica may exit only because of a fault, such as one that makes it lose the
                // Lease.
                let has_started = status.code() != Some(2);
                let is_excused = has_started && status.code().is_some_and(|code| code != PANICKED);
                ensure!(
                    is_excused,
                    "a replica ended with {status}; last lines first:\n{}",
                    last.join("\n")
                );
                world.count("restarts", "after ending by itself");
                *process = self.start(index)?;
            }
        }
    }

    async fn kill(
        &self,
        processes: &mut [Process; 2],
        world: &World,
        rng: &mut Rng,
    ) -> Result<usize> {
        let leader = self.leader();
        if rng.percent(35) {
            processes[1 - leader].kill()?;
            world.count(KILLS, "standby");
            return Ok(1 - leader);
        }
        // Most kills are aimed at the moment just before or just after a write.
        let aim = self.proxies[leader].on(is_action).once();
        let hold = if rng.bool() { aim.after_forwarding() } else { aim }.hold();
        let patience = Duration::from_millis(if rng.percent(70) { 1000 } else { 0 });
        let is_caught = timeout(patience, hold.reached()).await.is_ok();
        processes[leader].kill()?;
        hold.discard();
        world.count(KILLS, if is_caught { "last leader at a write" } else { "last leader" });
        Ok(leader)
    }
}
