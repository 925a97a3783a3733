//! Both programs on the simulated EC2, with its rate limits: a launch, and an idle hour.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use futures::future::join_all;
use joiner_checker::{Kind, Object};
use serde_json::json;
use testbed::{
    Component, ControlPlane,
    aws::{Aws, Kubelets},
    eventually,
};
use tokio::time::Instant;

use crate::bench::{
    ec2, manifests,
    object_count::ObjectCount,
    program::{Program, rest},
    results::Subject,
    scenario_run::ScenarioRun,
    targets::Metric::*,
    test_cluster::{TestCluster, for_each},
};

const CLAIMS: usize = 1_000;
const IDLE_NODES: usize = 20;
/// Lets the launch's last calls pass before the idle ones are counted.
const QUIET: Duration = Duration::from_mins(1);
const CLASS_AND_POOL: &str = "
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {name: default}
spec:
  role: KarpenterNodeRole-sandbox
  amiSelectorTerms: [{alias: al2023@latest}]
  subnetSelectorTerms: [{tags: {karpenter.sh/discovery: sandbox}}]
  securityGroupSelectorTerms: [{tags: {karpenter.sh/discovery: sandbox}}]
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: default}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      expireAfter: Never
      requirements:
        - {key: kubernetes.io/os, operator: In, values: [linux]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: karpenter.k8s.aws/instance-category, operator: In, values: [c, m, r]}
  disruption: {consolidationPolicy: WhenEmpty, consolidateAfter: Never}
";

fn subjects(bench: &ScenarioRun) -> Vec<Subject> {
    let mut all = bench.trials(&[Subject::Joiner, Subject::Peer]);
    all.retain(|who| bench.args.aws_subject.is_none_or(|it| it == *who));
    all
}

pub(super) async fn launch(bench: &ScenarioRun<'_>) {
    let trial = async |who| {
        let trial = Trial::start(bench, who).await?;
        let (first, began) = (trial.aws.account().calls.len(), Instant::now());
        trial.launch(bench.size(CLAIMS)).await?;
        bench.note(who, AwsLaunchTime, began.elapsed().as_secs_f64());
        bench.note(who, AwsEarlyCalls, trial.calls_since(first)?);
        trial.finish_launch().await?;
        bench.note(who, AwsLaunchCalls, trial.calls_since(first)?);
        bench.note(who, AwsRss, trial.program.peak_rss()?);
        Ok(())
    };
    for who in subjects(bench) {
        bench.attempt(who, trial(who)).await;
    }
}

/// The count does not depend on the machine, so each subject runs once, and both at the same time.
pub(super) async fn idle(bench: &ScenarioRun<'_>) {
    let trial = async |who| {
        let (trial, period) = (Trial::start(bench, who).await?, bench.args.aws_idle);
        trial.launch(bench.size(IDLE_NODES)).await?;
        trial.finish_launch().await?;
        trial.program.during(rest(bench.period(QUIET))).await?;
        let first = trial.aws.account().calls.len();
        bench.log(&format!("{who} idles for {period:?}"));
        trial.program.during(rest(period)).await?;
        bench.note(who, AwsIdleCalls, trial.calls_since(first)? * 3600.0 / period.as_secs_f64());
        Ok(())
    };
    let mut subjects = subjects(bench);
    subjects.sort();
    subjects.dedup();
    join_all(subjects.into_iter().map(|who| bench.attempt(who, trial(who)))).await;
}

struct Trial<'a> {
    bench: &'a ScenarioRun<'a>,
    who: Subject,
    program: Program,
    _kubelets: Kubelets,
    aws: Aws,
    cluster: TestCluster,
}

impl<'a> Trial<'a> {
    async fn start(bench: &'a ScenarioRun<'a>, who: Subject) -> Result<Self> {
        // Without heartbeats, which would only take CPU from the subject.
        let plane = ControlPlane::builder().controller_manager();
        let plane = plane.flag(Component::ControllerManager, "--node-monitor-grace-period=720h");
        let (cluster, aws) =
            (TestCluster::start_with(plane, CLASS_AND_POOL).await?, Aws::start().await?);
        {
            let mut account = aws.account();
            (account.heartbeat, account.page_size) = (None, usize::MAX);
            if let Some(table) = &bench.args.ec2_types {
                account.instance_types = ec2::simulated_types(table)?;
            }
        }
        let _kubelets = aws.join(&cluster.plane)?;
        let program = Program::on_aws(bench, &cluster, &aws, who)?;
        program.ready().await?;
        cluster.adopted_pool().await?;
        program.settle().await?;
        Ok(Self { bench, who, program, _kubelets, aws, cluster })
    }

    /// Creates claims that leave the type open, and waits until all are Initialized.
    async fn launch(&self, count: usize) -> Result<()> {
        let (api, pool) = (&self.cluster.api, self.cluster.pool().await?);
        let claims = ObjectCount::start(api, Kind::NodeClaim, |it| it.is("Initialized")).await?;
        let create = async |index| {
            let mut claim = manifests::claim(&pool, index);
            claim["spec"]["requirements"] =
                pool["spec"]["template"]["spec"]["requirements"].clone();
            claim["metadata"]["labels"] = json!({"karpenter.sh/nodepool": manifests::POOL, "karpenter.k8s.aws/ec2nodeclass": "default"});
            api.create(Kind::NodeClaim.url(), &claim).await.map(drop)
        };
        self.program
            .during(async { tokio::try_join!(for_each(0..count, create), claims.reach(count)) })
            .await?;
        let launched = self.aws.account().instances.len();
        ensure!(launched == count, "{count} claims got {launched} instances");
        Ok(())
    }

    /// Waits until each instance has its claim's and its Node's name, and the queue is empty.
    async fn finish_launch(&self) -> Result<()> {
        let is_done = async || {
            let account = self.aws.account();
            let has_tag = |key: &str| account.instances.iter().all(|it| it.tags.contains_key(key));
            has_tag("karpenter.sh/nodeclaim") && has_tag("Name") && account.queued().is_empty()
        };
        let wait = eventually("the instances to be tagged", Duration::MAX, is_done);
        self.program.during(async { Ok(wait.await?) }).await
    }

    /// Counts the calls from this index on, refused ones too, and logs each action's share.
    fn calls_since(&self, first: usize) -> Result<f64> {
        let mistakes = self.aws.mistakes();
        ensure!(mistakes.is_empty(), "AWS would refuse {:?}", mistakes[0]);
        let mut counts = BTreeMap::<_, usize>::new();
        for call in &self.aws.account().calls[first..] {
            let is_throttled = call.error.as_ref().is_some_and(|it| it.0 == "RequestLimitExceeded");
            *counts
                .entry(call.action.clone() + if is_throttled { " (throttled)" } else { "" })
                .or_default() += 1;
        }
        self.bench.log(&format!("{} sent {counts:?}", self.who));
        Ok(counts.values().sum::<usize>() as f64)
    }
}
