//! The processes under measurement, and the simulated kubelet beside them.

use std::{net::Ipv4Addr, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use testbed::{
    Process,
    aws::{self, Aws},
    free_port,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, sleep},
};

use super::{
    manifests::CLUSTER_ID, results::Subject, scenario_run::ScenarioRun, test_cluster::TestCluster,
    usage,
};

/// The same for Joiner and Karpenter, and too high to be reached, because one limits each process
/// and the other each kind.
const RATE_LIMITS: &str = "--kube-client-qps=10000 --kube-client-burst=10000";
pub(super) const TYPES_VARIABLE: &str = "INSTANCE_TYPES_FILE_PATH";
const SETTLING_STEP: Duration = Duration::from_millis(500);
const SETTLING_LIMIT: Duration = Duration::from_secs(20);

pub(super) struct Program {
    process: Mutex<Process>,
    probe_port: u16,
    started: Instant,
}

impl Program {
    /// Starts all controllers of Joiner or of the peer.
    pub(super) fn subject(
        bench: &ScenarioRun,
        cluster: &TestCluster,
        who: Subject,
    ) -> Result<Self> {
        if who != Subject::Peer {
            return Self::joiner(bench, cluster, &cluster.kubeconfig);
        }
        let peer = bench.args.peer.as_ref().context("there is no --peer")?;
        // A killed leader leaves its Lease behind, and the next process would wait for it to
        // expire.
        Self::spawn(peer, "--disable-leader-election=true", cluster, &cluster.kubeconfig)
    }

    pub(super) fn joiner(
        bench: &ScenarioRun,
        cluster: &TestCluster,
        kubeconfig: &Path,
    ) -> Result<Self> {
        let flags = format!(
            "run --bind-address=127.0.0.1 --provider=kwok --kwok-kubelet=external \
             --cluster-id={CLUSTER_ID} --min-drain-time=0s"
        );
        Self::spawn(&bench.bin_dir.join("joiner"), &flags, cluster, kubeconfig)
    }

    /// Starts Joiner or the peer with the provider for AWS.
    pub(super) fn on_aws(
        bench: &ScenarioRun,
        cluster: &TestCluster,
        aws: &Aws,
        who: Subject,
    ) -> Result<Self> {
        if let Some(peer) = bench.args.peer_aws.as_ref().filter(|_| who == Subject::Peer) {
            let command = aws::karpenter_command(peer, aws, &cluster.kubeconfig)?;
            return Self::run(command, "--disable-leader-election=true", cluster);
        }
        let mut command = Command::new(bench.bin_dir.join("joiner"));
        command.env_clear().envs(aws.env()).env("KUBECONFIG", &cluster.kubeconfig);
        let (name, queue) = (aws::CLUSTER, aws::QUEUE);
        let flags = format!(
            "run --bind-address=127.0.0.1 --provider=aws --cluster-name={name} --interruption-queue={queue}"
        );
        Self::run(command, &flags, cluster)
    }

    pub(super) fn counter(bench: &ScenarioRun, cluster: &TestCluster) -> Result<Self> {
        let path = bench.bin_dir.join("joiner-counter");
        Self::spawn(&path, "--bind-address=127.0.0.1", cluster, &cluster.kubeconfig)
    }

    /// It acts as the administrator, so its requests count for no subject.
    pub(super) async fn kubelet(bench: &ScenarioRun<'_>, cluster: &TestCluster) -> Result<Self> {
        Self::slow_kubelet(bench, cluster, Duration::ZERO).await
    }

    /// One whose pods take `start` to become Ready.
    pub(super) async fn slow_kubelet(
        bench: &ScenarioRun<'_>,
        cluster: &TestCluster,
        start: Duration,
    ) -> Result<Self> {
        let (path, millis) = (bench.bin_dir.join("joiner-kwok"), start.as_millis());
        let flags = format!(
            "--bind-address=127.0.0.1 --disable-leader-election --kwok-pod-start-delay={millis}ms"
        );
        let kubelet = Self::spawn(&path, &flags, cluster, cluster.plane.kubeconfig())?;
        kubelet.ready().await.context("the simulated kubelet did not start")?;
        Ok(kubelet)
    }

    fn spawn(path: &Path, flags: &str, cluster: &TestCluster, kubeconfig: &Path) -> Result<Self> {
        let mut command = Command::new(path);
        command
            // Any variable could be a flag to either subject.
            .env_clear()
            .envs(cluster.instance_types.iter().map(|file| (TYPES_VARIABLE, file)))
            .env("KUBECONFIG", kubeconfig);
        Self::run(command, flags, cluster)
    }

    fn run(mut command: Command, flags: &str, cluster: &TestCluster) -> Result<Self> {
        let (metrics_port, probe_port) = (free_port()?, free_port()?);
        command
            .args(flags.split_whitespace().chain(RATE_LIMITS.split(' ')))
            .arg(format!("--metrics-port={metrics_port}"))
            .arg(format!("--health-probe-port={probe_port}"));
        let path = Path::new(command.get_program());
        let log =
            cluster.plane.dir().join(path.file_name().unwrap_or_default()).with_extension("log");
        let started = Instant::now();
        Ok(Self { process: Mutex::new(Process::spawn(&mut command, log)?), probe_port, started })
    }

    /// Runs `work`, unless the process exits first.
    pub(super) async fn during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            outcome = self.exit() => outcome,
        }
    }

    async fn exit<T>(&self) -> Result<T> {
        loop {
            sleep(Duration::from_millis(250)).await;
            let mut process = self.process.lock();
            if let Some(status) = process.try_wait()? {
                let log = process.log();
                let lines: Vec<_> = log.lines().collect();
                let tail = lines[lines.len().saturating_sub(10)..].join("\n");
                bail!("it ended with {status}\n{tail}");
            }
        }
    }

    /// Waits for `/readyz`, and returns the time since the start.
    pub(super) async fn ready(&self) -> Result<Duration> {
        self.during(async {
            while !self.probe().await.unwrap_or(false) {
                sleep(Duration::from_millis(20)).await;
            }
            Ok(self.started.elapsed())
        })
        .await
    }

    async fn probe(&self) -> Result<bool> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.probe_port)).await?;
        stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").await?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await?;
        Ok(reply.split(' ').nth(1) == Some("200"))
    }

    /// Waits until the process is nearly idle, or until [`SETTLING_LIMIT`] has passed.
    pub(super) async fn settle(&self) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < SETTLING_LIMIT {
            if self.cpu_for(rest(SETTLING_STEP)).await? < SETTLING_STEP / 50 {
                break;
            }
        }
        Ok(())
    }

    /// The CPU that the process uses while `work` runs.
    pub(super) async fn cpu_for(&self, work: impl Future<Output = Result<()>>) -> Result<Duration> {
        let pid = self.process.lock().pid();
        let before = usage::cpu(pid)?;
        self.during(work).await?;
        Ok(usage::cpu(pid)?.saturating_sub(before))
    }

    pub(super) fn peak_rss(&self) -> Result<f64> {
        usage::peak_rss(self.process.lock().pid())
    }

    /// Lets the process release its Leases, so that the next one leads at once.
    pub(super) async fn stop(self) -> Result<()> {
        self.process.into_inner().terminate().await?;
        Ok(())
    }
}

pub(super) async fn rest(period: Duration) -> Result<()> {
    sleep(period).await;
    Ok(())
}
