//! When inputs stop changing, purchases and evictions stop, or slow down exponentially.
//!
//! After an input Joiner may rebuild the whole fleet a few times over. Beyond that it may only
//! retry, with machines that run no pod, at the pace of its documented back-off.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{Checked, Checker, Kind, Object, Rule::Quiet, broken, runaway::pause_after};

/// What a cluster of any size may do, such as buying room for a buffer.
const SLACK: u64 = 10;
const PURCHASES_PER_POD_OR_NODE: u64 = 2;
const EVICTIONS_PER_POD: u64 = 6;

/// What has happened since the last input.
#[derive(Default)]
pub(crate) struct SinceInput {
    began: Timestamp,
    /// The claims at the input, and those that static pools ask for.
    nodes: u64,
    /// The most workload pods that were seen at one time.
    pods: u64,
    purchases: u64,
    /// Of the machines that were bought since, those on which a pod has started.
    used: u64,
    evictions: u64,
}

/// How many tries a back-off allows within `period`.
fn tries(mut period: SignedDuration) -> u64 {
    let is_covered = |count: &u32| {
        period -= pause_after(*count);
        !period.is_negative()
    };
    1 + (1..).take_while(is_covered).count() as u64
}

impl Checker {
    pub(crate) fn note_input(&mut self) {
        let replicas = self.objects.pools().filter_map(|it| it["spec"]["replicas"].as_u64());
        let nodes = self.objects.claims().count() as u64 + replicas.sum::<u64>();
        let pods = self.count_pods();
        self.since_input = Some(SinceInput { began: self.now, nodes, pods, ..Default::default() });
    }

    fn count_pods(&self) -> u64 {
        self.objects.all(Kind::Pod).filter(|it| it.is_workload() && !it.is_deleting()).count()
            as u64
    }

    pub(crate) fn count_purchase(&mut self, pool: &str) -> Checked {
        self.count(pool, |it| it.purchases += 1)
    }

    /// A pod has started on a machine that was launched at `launched`, and had run none before.
    pub(crate) fn count_use(&mut self, pool: &str, launched: Timestamp) -> Checked {
        self.count(pool, |it| it.used += u64::from(launched >= it.began))
    }

    pub(crate) fn count_eviction(&mut self, name: &str) -> Checked {
        let pod = self.placed.get(name).cloned().filter(|pod| pod.is_workload());
        let app = |pod: &Value| pod.label("app").unwrap_or_default().to_owned();
        pod.map_or(Ok(()), |pod| self.count(&app(&pod), |it| it.evictions += 1))
    }

    fn count(&mut self, subject: &str, add: impl FnOnce(&mut SinceInput)) -> Checked {
        let Some(mut since) = self.since_input.take() else { return Ok(()) };
        add(&mut since);
        since.pods = since.pods.max(self.count_pods());
        let period = self.now.duration_since(since.began);
        let rebuilds = SLACK + PURCHASES_PER_POD_OR_NODE * (since.pods + since.nodes);
        let retries = tries(period) * self.objects.pools().count() as u64;
        let bounds = [
            ("machines were bought", since.purchases, rebuilds + retries),
            ("new machines were used", since.used, rebuilds),
            ("pods were evicted", since.evictions, SLACK + EVICTIONS_PER_POD * since.pods),
        ];
        let pods = self.since_input.insert(since).pods;
        match bounds.into_iter().find(|(_, count, most)| count > most) {
            Some((what, count, _)) => {
                let detail =
                    format!("{count} {what} for {pods} pods, in {period:#} without an input");
                broken(Quiet, subject, detail)
            }
            None => Ok(()),
        }
    }
}
