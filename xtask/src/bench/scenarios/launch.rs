//! NodeClaims to Initialized, and their deletion, on one control plane for each turn.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, channel::mpsc::unbounded};
use serde_json::Value;
use testbed::ControlPlane;
use tokio::time::{Instant, sleep};

use crate::{
    api::Api,
    bench::{
        floor, manifests,
        program::Program,
        results::Contender,
        session::Session,
        stage::{IN_FLIGHT, Stage, for_each},
        tally::Tally,
        targets::Metric::{self, *},
    },
    object::{Kind, Object},
};

const CLAIMS: usize = 1_000;
/// Writes that follow the goal so closely still belong to the job.
const AFTERMATH: Duration = Duration::from_secs(1);

pub(super) async fn run(session: &Session<'_>) {
    for who in session.turns(&Contender::ALL) {
        session.attempt(who, turn(session, who)).await;
    }
}

async fn turn(session: &Session<'_>, who: Contender) -> Result<()> {
    let stage = &Stage::start(ControlPlane::builder().controller_manager()).await?;
    let kubelet = Program::kubelet(session, stage).await?;
    let worker = if who == Contender::Floor {
        Worker::Floor(stage.contender_api().await?)
    } else {
        let program = Program::contender(session, stage, who)?;
        program.ready().await?;
        stage.adopted_pool().await?;
        program.settle().await?;
        Worker::Program(program)
    };
    let turn = Turn { session, stage, who, worker, count: session.size(CLAIMS) };
    kubelet.during(turn.launch()).await?;
    kubelet.during(turn.delete()).await
}

enum Worker {
    Floor(Api),
    Program(Program),
}

struct Turn<'a> {
    session: &'a Session<'a>,
    stage: &'a Stage,
    who: Contender,
    worker: Worker,
    count: usize,
}

impl Turn<'_> {
    async fn launch(&self) -> Result<()> {
        let (api, pool) = (&self.stage.api, self.stage.pool().await?);
        let is_open = |node: &Value| node.is("Ready") && node.items("/spec/taints").is_empty();
        let claims = Tally::start(api, Kind::NodeClaim, |claim| claim.is("Initialized")).await?;
        let nodes = Tally::start(api, Kind::Node, is_open).await?;
        let create =
            async |index| api.create(Kind::NodeClaim.url(), &manifests::claim(&pool, index)).await;
        let job = async {
            let orders = self.order(create, floor::launch);
            tokio::try_join!(orders, claims.reach(self.count), nodes.reach(self.count)).map(drop)
        };
        self.measure(job, [LaunchTime, LaunchCpu, LaunchWrites, LaunchConflicts, LaunchReads]).await
    }

    async fn delete(&self) -> Result<()> {
        let (api, pool) = (&self.stage.api, self.stage.pool().await?);
        let claims = Tally::start(api, Kind::NodeClaim, |_| true).await?;
        let nodes = Tally::start(api, Kind::Node, |_| true).await?;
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

    /// Sends the user's request for each claim. In the floor's turn, `replay` follows each.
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
        let note = |metric, value| self.session.note(self.who, metric, value);
        let (mark, began) = (self.stage.mark(), Instant::now());
        let job = async {
            job.await?;
            note(time, began.elapsed().as_secs_f64());
            sleep(AFTERMATH).await;
            Ok(())
        };
        match &self.worker {
            Worker::Floor(_) => job.await?,
            Worker::Program(program) => note(cpu, program.cpu_for(job).await?.as_secs_f64()),
        }
        let (requests, claims) = (mark.requests()?, self.count as f64);
        note(writes, requests.writes() / claims);
        note(conflicts, requests.conflicts() / claims);
        note(reads, requests.reads() / claims);
        self.session.say(&format!("{} sent:{requests}", self.who));
        Ok(())
    }
}
