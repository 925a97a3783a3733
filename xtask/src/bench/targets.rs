//! The metrics, their targets, and whether each target is met.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::results::{Record, Results, Subject, Summary};

/// How much more an event may cost at ten times the size and still count as constant.
const FLAT: f64 = 1.5;

/// What users ask about first. These rows start the table, and are in the chart.
pub(super) const HEADLINE: [Metric; 6] = [
    Metric::PeakRss,
    Metric::StartTime,
    Metric::ClaimDelay,
    Metric::LaunchTime,
    Metric::PendingTime,
    Metric::FleetPrice,
];

/// What Joiner's median is divided by before it is compared with a bound.
#[derive(Clone, Copy)]
enum Base {
    One,
    Floor,
    Peer,
    /// Joiner's own figure at a tenth of the size.
    Tenth(Metric),
}

#[derive(Clone, Copy)]
enum Bound {
    AtMost(f64),
    Under(f64),
    AtLeast(f64),
}

macro_rules! metrics {
    ($($name:ident: $title:literal, $unit:literal, $goals:expr;)*) => {
        /// In the order of the table.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub(super) enum Metric { $($name),* }

        impl Metric {
            fn definition(self) -> (&'static str, &'static str, &'static [(Bound, Base)]) {
                use self::{Base::*, Bound::*};
                match self { $(Self::$name => ($title, $unit, &$goals)),* }
            }
        }
    };
}

metrics! {
    LaunchTime: "1,000 claims to Initialized", "s", [(AtMost(1.1), Floor)];
    LaunchCpu: "CPU for launching 1,000 claims", "s", [(AtMost(0.2), Peer)];
    LaunchWrites: "Writes in the launch", "per claim", [(AtMost(8.0), One)];
    LaunchConflicts: "Conflicts in the launch", "per claim", [(AtMost(0.2), One)];
    // A periodic listing may fall into the run; a read for each claim would give 1.
    LaunchReads: "GETs and LISTs in the launch", "per claim", [(AtMost(0.01), One)];
    DeleteTime: "Deleting 1,000 claims", "s", [(AtMost(1.1), Floor)];
    DeleteCpu: "CPU for the deletion", "s", [];
    DeleteWrites: "Writes in the deletion", "per claim", [];
    DeleteConflicts: "Conflicts in the deletion", "per claim", [];
    DeleteReads: "GETs and LISTs in the deletion", "per claim", [];
    PendingTime: "2,000 pending pods to Running", "s", [(Under(1.0), Peer)];
    FleetPrice: "Price of their fleet", "per hour", [(Under(1.0), Peer)];
    FleetSize: "Size of the pending pods' fleet", "nodes", [];
    Outage: "Five services without a Ready pod, in a shrink and a roll", "s", [(AtMost(0.0), One)];
    FailedJobs: "Jobs that failed meanwhile", "of 4", [(AtMost(0.0), One)];
    RollEvictions: "Evictions in the roll", "per pod", [(AtMost(1.1), One)];
    PriceBefore: "Price before a shrink", "× the plan's", [(AtMost(1.03), One)];
    PriceAfter: "Price after it", "× a fresh plan's", [(AtMost(1.04), One), (AtMost(1.0), Peer)];
    Evictions: "Evictions in it", "per remaining pod", [(AtMost(0.8), Peer)];
    RestTime: "Time until it rests", "s", [(AtMost(0.5), Peer)];
    Ec2PriceBefore: "EC2: price before a shrink", "× the plan's", [(AtMost(1.03), One)];
    Ec2PriceAfter: "EC2: price after it", "× a fresh plan's", [(AtMost(1.04), One), (AtMost(1.0), Peer)];
    Ec2Evictions: "EC2: evictions in it", "per remaining pod", [(AtMost(0.8), Peer)];
    Ec2RestTime: "EC2: time until it rests", "s", [(AtMost(0.5), Peer)];
    WavePrice: "Mean price while a load rises and falls", "× fresh plans'", [];
    WaveEvictions: "Evictions meanwhile", "per pod of the full load", [];
    SmallPassTime: "One search for moves at 500 nodes", "s", [];
    PassTime: "One search for moves at 5,000 nodes", "s", [(AtMost(2.0), One), (AtMost(10.0 * FLAT), Tenth(Metric::SmallPassTime))];
    SmallEc2PassTime: "EC2: one search at 500 nodes", "s", [];
    Ec2PassTime: "EC2: one search at 5,000 nodes", "s", [(AtMost(2.0), One), (AtMost(10.0 * FLAT), Tenth(Metric::SmallEc2PassTime))];
    SolveRate: "Solving 10,000 mixed pods", "pods/s", [(AtLeast(20.0), Peer)];
    Ec2SolveRate: "EC2: solving 10,000 mixed pods", "pods/s", [];
    SolveNodes: "Size of the solved fleet", "nodes", [];
    PeakRss: "Peak RSS at 5,000 nodes", "MiB", [(AtMost(95.0), One), (AtMost(0.1), Peer)];
    DenseRss: "Peak RSS at 5,000 nodes and 150,000 pods", "MiB", [(AtMost(160.0), One)];
    StartTime: "Start-up at 5,000 nodes", "s", [(AtMost(1.25), Floor), (AtMost(0.8), Peer)];
    FirstClaimDelay: "The first pending pod after a start to its claim", "ms", [];
    ClaimDelay: "A pending pod to its claim at 5,000 nodes", "ms", [(AtMost(100.0), One), (AtMost(0.1), Peer)];
    HeldByPdbsCpu: "CPU while 2,000 PDBs hold 5,000 drifted nodes", "% of a core", [(AtMost(5.0), One)];
    HeldByPoolCpu: "CPU while their pool's budget holds them", "% of a core", [(AtMost(5.0), One)];
    IdleWrites: "Idle writes, Leases apart", "requests", [(AtMost(0.0), One)];
    IdleCpu: "Idle CPU", "% of a core", [(AtMost(0.5), One)];
    CounterRss: "Peak RSS of the counter alone", "MiB", [(AtMost(30.0), One)];
    CounterDelay: "A Node's change to its pool", "s", [(AtMost(1.0), One)];
    CounterBurst: "Pool writes in a burst's busiest second", "requests", [(AtMost(2.0), One)];
    SmallEventCpu: "CPU per event at 500 nodes", "µs", [];
    EventCpu: "CPU per event at 5,000 nodes", "µs", [(AtMost(FLAT), Tenth(Metric::SmallEventCpu))];
    SmallRss: "Peak RSS without a relist at 500 nodes", "MiB", [];
    Rss: "Peak RSS without a relist at 5,000 nodes", "MiB", [(AtMost(10.0), Tenth(Metric::SmallRss))];
    SmallCacheCpu: "Cache alone: CPU per event at 5,000 nodes", "µs", [];
    CacheCpu: "Cache alone: CPU per event at 50,000 nodes", "µs", [(AtMost(FLAT), Tenth(Metric::SmallCacheCpu))];
    SmallCacheRss: "Cache alone: peak RSS at 5,000 nodes", "MiB", [];
    CacheRss: "Cache alone: peak RSS at 50,000 nodes", "MiB", [(AtMost(10.0), Tenth(Metric::SmallCacheRss))];
    AwsLaunchTime: "Simulated AWS: 1,000 claims to Initialized", "s", [];
    AwsEarlyCalls: "Simulated AWS: calls until then", "requests", [];
    AwsLaunchCalls: "Simulated AWS: calls until the instances are also tagged", "requests", [(AtMost(1.0), Peer)];
    AwsRss: "Simulated AWS: peak RSS", "MiB", [(AtMost(0.1), Peer)];
    AwsIdleCalls: "Simulated AWS: idle calls", "per hour", [(AtMost(1.0), Peer)];
}

#[derive(Debug, Serialize)]
pub(super) struct Row {
    pub(super) metric: Metric,
    pub(super) title: &'static str,
    pub(super) unit: &'static str,
    pub(super) figures: BTreeMap<Subject, Summary>,
    /// Joiner's median over each other subject's.
    pub(super) ratios: BTreeMap<Subject, f64>,
    /// Those with a failed trial in the row's scenario.
    pub(super) failed: Vec<Subject>,
    pub(super) verdicts: Vec<Verdict>,
}

#[derive(Debug, Serialize)]
pub(super) struct Verdict {
    pub(super) target: String,
    /// What was compared with the target: a figure or a ratio.
    pub(super) value: Option<f64>,
    /// `None` if a figure that it needs is missing.
    pub(super) is_met: Option<bool>,
}

pub(super) fn evaluate(results: &Results) -> Vec<Row> {
    let records = results.scenarios.values();
    let mut rows: Vec<_> = records
        .flat_map(|record| record.samples.keys().map(|metric| row(record, *metric)))
        .collect();
    let rank = |row: &Row| HEADLINE.iter().take_while(|it| **it != row.metric).count();
    rows.sort_by_key(|row| (rank(row), row.metric));
    rows
}

fn row(record: &Record, metric: Metric) -> Row {
    let (title, unit, goals) = metric.definition();
    let everyone = Subject::ALL.into_iter();
    let over = |who| Some((who, relative(record, metric, record.summary(metric, who)?.median)?));
    Row {
        metric,
        title,
        unit,
        figures: everyone
            .clone()
            .filter_map(|it| Some((it, record.summary(metric, it)?)))
            .collect(),
        ratios: [Subject::Floor, Subject::Peer].into_iter().filter_map(over).collect(),
        failed: everyone.filter(|who| record.has_failed(*who)).collect(),
        verdicts: goals.iter().map(|&(bound, base)| verdict(record, metric, bound, base)).collect(),
    }
}

fn relative(record: &Record, metric: Metric, base: f64) -> Option<f64> {
    Some(record.summary(metric, Subject::Joiner)?.median / base).filter(|it| it.is_finite())
}

fn verdict(record: &Record, metric: Metric, bound: Bound, base: Base) -> Verdict {
    let median = |metric, who| record.summary(metric, who).map(|summary| summary.median);
    let (divisor, of) = match base {
        Base::One => (Some(1.0), ""),
        Base::Floor => (median(metric, Subject::Floor), " × floor"),
        Base::Peer => (median(metric, Subject::Peer), " × Karpenter"),
        Base::Tenth(small) => (median(small, Subject::Joiner), " × the row above"),
    };
    let value = divisor.and_then(|divisor| relative(record, metric, divisor));
    let (sign, limit, is_met) = match bound {
        Bound::AtMost(limit) => ("≤", limit, value.map(|value| value <= limit)),
        Bound::Under(limit) => ("<", limit, value.map(|value| value < limit)),
        Bound::AtLeast(limit) => ("≥", limit, value.map(|value| value >= limit)),
    };
    Verdict { target: format!("{sign} {limit}{of}"), value, is_met }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn verdicts(samples: Value) -> Vec<Option<bool>> {
        let conditions = json!({"hardware": "", "scale": 1, "is_optimized": true});
        let record = json!({"conditions": conditions, "samples": samples, "failures": []});
        let results = serde_json::from_value(json!({"scenarios": {"cluster": record}})).unwrap();
        evaluate(&results).iter().flat_map(|row| &row.verdicts).map(|it| it.is_met).collect()
    }

    #[test]
    fn medians_decide() {
        let against =
            |floor| verdicts(json!({"start_time": {"joiner": [90, 5, 4], "floor": floor}}));
        assert_eq!(against(json!([3, 5])), [Some(true), None]);
        assert_eq!(against(json!([3, 4])), [Some(false), None]);
    }

    #[test]
    fn a_missing_figure_meets_no_target() {
        assert_eq!(verdicts(json!({"peak_rss": {"joiner": [90]}})), [Some(true), None]);
        assert_eq!(verdicts(json!({"peak_rss": {"peer": [100]}})), [None, None]);
    }

    #[test]
    fn growth_is_judged_against_the_smaller_size() {
        let samples = json!({"small_rss": {"joiner": [10]}, "rss": {"joiner": [101]}});
        assert_eq!(verdicts(samples), [Some(false)]);
    }
}
