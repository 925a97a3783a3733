//! NodeClaims to Initialized, and their deletion, on one control plane for each trial.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, channel::mpsc::unbounded};
use joiner_checker::{Kind, Object};
use serde_json::Value;
use testbed::ControlPlane;
use tokio::time::{Instant, sleep};

use crate::{
    api::Api,
    bench::{
        floor, manifests,
        object_count::ObjectCount,
        program::Program,
        results::Subject,
        scenario_run::ScenarioRun,
        targets::Metric::{self, *},
        test_cluster::{IN_FLIGHT, TestCluster, for_each},
    },
};

const CLAIMS: usize = 1_000;
/// Writes within this time after the goal still count towards the job.
const TRAILING_WRITES: Duration = Duration::from_secs(1);

pub(super) async fn run(bench: &ScenarioRun<'_>) {
    for who in bench.trials(&Subject::ALL) {
        bench.attempt(who, trial(bench, who)).await;
    }
}

async fn trial(bench: &ScenarioRun<'_>, who: Subject) -> Result<()> {
    let cluster = &TestCluster::start(ControlPlane::builder().controller_manager()).await?;
    let kubelet = Program::kubelet(bench, cluster).await?;
    let worker = if who == Subject::Floor {
        Worker::Floor(cluster.subject_api().await?)
    } else {
        let program = Program::subject(bench, cluster, who)?;
        program.ready().await?;
        cluster.adopted_pool().await?;
        program.settle().await?;
        Worker::Program(program)
    };
    let trial = Trial { bench, cluster, who, worker, count: bench.size(CLAIMS) };
    kubelet.during(trial.launch()).await?;
    kubelet.during(trial.delete()).await
}

enum Worker {
    Floor(Api),
    Program(Program),
}

struct Trial<'a> {
    bench: &'a ScenarioRun<'a>,
    cluster: &'a TestCluster,
    who: Subject,
    worker: Worker,
    count: usize,
}

impl Trial<'_> {
    async fn launch(&self) -> Result<()> {
        let (api, pool) = (&self.cluster.api, self.cluster.pool().await?);
        let is_open = |node: &Value| node.is("Ready") && node.items("/spec/taints").is_empty();
        let claims =
            ObjectCount::start(api, Kind::NodeClaim, |claim| claim.is("Initialized")).await?;
        let nodes = ObjectCount::start(api, Kind::Node, is_open).await?;
        let create =
            async |index| api.create(Kind::NodeClaim.url(), &manifests::claim(&pool, index)).await;
        let job = async {
            let orders = self.order(create, floor::launch);
            tokio::try_join!(orders, claims.reach(self.count), nodes.reach(self.count)).map(drop)
        };
        self.measure(job, [LaunchTime, LaunchCpu, LaunchWrites, LaunchConflicts, LaunchReads]).await
    }

    async fn delete(&self) -> Result<()> {
        let (api, pool) = (&self.cluster.api, self.cluster.pool().await?);
        let claims = ObjectCount::start(api, Kind::NodeClaim, |_| true).await?;
        let nodes = ObjectCount::start(api, Kind::Node, |_| true).await?;
        let delete = async |index| {
            let claim = manifests::claim(&pool, index);
            api.delete(&Kind::NodeClaim.url_of(claim.name())).await.map(|()| claim)
        };
        let job = async {
            let orders = self.order(delete, floor::terminate);
            tokio::try_join!(orders, claims.reach(0), nodes.reach(0)).map(drop)
        };
        self.measure(job, [DeleteTime, DeleteCpu, DeleteWrites, DeleteConflicts, DeleteReads]).await
    }

    /// Sends the user's request for each claim. In the floor's trial, `replay` follows each.
    async fn order(
        &self,
        request: impl AsyncFn(usize) -> Result<Value>,
        replay: impl AsyncFn(&Api, &Value) -> Result<()>,
    ) -> Result<()> {
        let (sender, ordered) = unbounded();
        let user =
            for_each(
                0..self.count,
                async |index| Ok(sender.unbounded_send(request(index).await?)?),
            );
        let Worker::Floor(api) = &self.worker else { return user.await };
        let replay = &replay;
        let replays = ordered.take(self.count).map(Ok);
        let replays = replays
            .try_for_each_concurrent(IN_FLIGHT, |claim| async move { replay(api, &claim).await });
        tokio::try_join!(user, replays).map(drop)
    }

    async fn measure(
        &self,
        job: impl Future<Output = Result<()>>,
        [time, cpu, writes, conflicts, reads]: [Metric; 5],
    ) -> Result<()> {
        let note = |metric, value| self.bench.note(self.who, metric, value);
        let (log_position, began) = (self.cluster.log_position(), Instant::now());
        let job = async {
            job.await?;
            note(time, began.elapsed().as_secs_f64());
            sleep(TRAILING_WRITES).await;
            Ok(())
        };
        match &self.worker {
            Worker::Floor(_) => job.await?,
            Worker::Program(program) => note(cpu, program.cpu_for(job).await?.as_secs_f64()),
        }
        let (requests, claims) = (log_position.requests()?, self.count as f64);
        note(writes, requests.writes() / claims);
        note(conflicts, requests.conflicts() / claims);
        note(reads, requests.reads() / claims);
        self.bench.log(&format!("{} sent:{requests}", self.who));
        Ok(())
    }
}
