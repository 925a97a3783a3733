//! The whole fleet on one screen.

use std::{collections::BTreeMap, fmt, io::Write, time::Duration};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, Pod, Stage, keys};
use lifecycle_core::{
    Quantity, Resources,
    text::{first_few, one_line},
};
use serde::Serialize;

use super::{Blocker, claim, optional, pool};
use crate::{
    clock,
    rules::{
        bill::{Bill, Removals},
        controls,
        limits::Usage,
    },
    runtime::{Scope, age},
};

pub(super) const WIDTH: usize = 100;
const MAX_ROWS: usize = 15;
const MAX_MESSAGE_LINES: usize = 3;
/// Every claim passes through these while it starts or terminates, so they are reported only if they last.
const ORDINARY: [&str; 10] = [
    "NotTaken",
    "InstanceCreating",
    "NodeNotFound",
    "NodeNotReady",
    "StartupTaintsExist",
    "KnownEphemeralTaintsExist",
    "AwaitingReplacement",
    "Draining",
    "InstanceTerminating",
    "Finalizers",
];
const REPORT_AFTER: Duration = Duration::from_secs(20);

/// Pools, claims, pods and what is blocked. It prints as text and serializes as JSON.
#[derive(Debug, Serialize)]
pub struct Status {
    pools: Vec<PoolUse>,
    claims: Stages,
    pods: Pods,
    #[serde(flatten)]
    optional: optional::Summary,
    blocked: Vec<Blocked>,
}

#[derive(Debug, Serialize)]
struct PoolUse {
    kind: &'static str,
    name: String,
    ready: bool,
    used: Resources,
    limits: Resources,
    controls: Vec<&'static str>,
    #[serde(flatten)]
    bill: Bill,
}

#[derive(Debug, Default, Serialize)]
struct Stages {
    launching: usize,
    registering: usize,
    initializing: usize,
    initialized: usize,
    leaving: usize,
}

#[derive(Debug, Serialize)]
struct Pods {
    running: usize,
    unschedulable: usize,
}

/// The objects that are blocked for one reason, with the first by name as an example.
#[derive(Debug, Serialize)]
struct Blocked {
    count: usize,
    example: String,
    #[serde(flatten)]
    blocker: Blocker,
}

impl Stages {
    fn add(&mut self, claim: &Claim) {
        *match () {
            () if claim.is_leaving() => &mut self.leaving,
            () if claim.has_reached(Stage::Initialized) => &mut self.initialized,
            () if claim.has_reached(Stage::Registered) => &mut self.initializing,
            () if claim.has_reached(Stage::Launched) => &mut self.registering,
            () => &mut self.launching,
        } += 1;
    }
}

fn has_lasted(claim: &Claim, now: Timestamp) -> bool {
    let began = [claim.meta.created, claim.meta.deleted, claim.disruption().map(|it| it.since)];
    began.into_iter().flatten().max().is_none_or(|since| age(since, now) >= REPORT_AFTER)
}

impl Status {
    /// Sums up `view`.
    pub fn of(view: &View) -> Self {
        let (now, usage) = (clock::now(), Usage::count(view, &Scope::default(), |_| None));
        let mut groups: BTreeMap<_, Blocked> = BTreeMap::new();
        let mut note = |name: String, blocker: Blocker| {
            let count = groups.get(blocker.reason).map_or(0, |group| group.count) + 1;
            match groups.get_mut(blocker.reason).filter(|group| group.example < name) {
                Some(group) => group.count = count,
                None => {
                    drop(groups.insert(blocker.reason, Blocked { count, example: name, blocker }))
                }
            }
        };
        let (mut pools, mut claims) = (Vec::new(), Stages::default());
        for it in view.pools() {
            for blocker in pool::blockers(view, it, &usage, now) {
                note(format!("pool/{}", it.meta.name), blocker);
            }
            pools.push(PoolUse {
                kind: it.version.pool_kind(),
                name: it.meta.name.clone(),
                ready: it.status.conditions.is_true("Ready"),
                used: usage.of(&it.key()).normalized(),
                limits: it.limits.normalized(),
                controls: controls::of(view, it),
                bill: Bill::of(view, it),
            });
        }
        for it in view.claims() {
            claims.add(it);
            let mut blockers = claim::blockers(view, it, now);
            blockers.retain(|blocker| !ORDINARY.contains(&blocker.reason) || has_lasted(it, now));
            blockers.into_iter().take(1).for_each(|blocker| note(it.meta.name.clone(), blocker));
        }
        let unschedulable: Vec<_> = crate::rules::workloads::pending(view).collect();
        for pod in unschedulable
            .iter()
            .filter(|pod| pod.meta.created.is_none_or(|at| age(at, now) >= REPORT_AFTER))
        {
            let message = format!("no node yet; namespace {}", pod.meta.namespace);
            note(
                format!("pod/{}", pod.meta.name),
                Blocker::new("Unschedulable", message, "Explain the pod."),
            );
        }
        optional::blocked(view).for_each(|(name, blocker)| note(name, blocker));
        let running = view.all::<Pod>().filter(|pod| pod.status.is_ready).count();
        // The largest come first, since a screen may not hold them all.
        pools.sort_by(|a, b| {
            (b.used.amount(keys::NODES), &a.name, a.kind).cmp(&(
                a.used.amount(keys::NODES),
                &b.name,
                b.kind,
            ))
        });
        let mut blocked: Vec<_> = groups.into_values().collect();
        blocked.sort_by_key(|group| std::cmp::Reverse(group.count));
        let pods = Pods { running, unschedulable: unschedulable.len() };
        Self { pools, claims, pods, optional: optional::Summary::of(view), blocked }
    }
}

impl PoolUse {
    /// `used/limit`, rounded for reading.
    fn amount(&self, resource: &str) -> String {
        let rounded = |amount: Quantity| match resource {
            "memory" => format!("{:.0}Gi", amount.as_f64() / f64::from(1 << 30)),
            "cpu" | keys::NODES => amount.as_f64().to_string(),
            _ => amount.to_string(),
        };
        let limit = self.limits.value(resource).map(|limit| format!("/{}", rounded(*limit)));
        rounded(self.used.amount(resource)) + &limit.unwrap_or_default()
    }

    fn row(&self) -> Vec<String> {
        let shown = [keys::NODES, "cpu", "memory"];
        let others = self.limits.keys().filter(|resource| !shown.contains(resource));
        let others: Vec<_> =
            others.map(|resource| format!("{resource} {}", self.amount(resource))).collect();
        let mut row = vec![
            cut(&self.name, 28),
            self.kind.into(),
            if self.ready { "yes" } else { "no" }.into(),
        ];
        row.extend(shown.map(|resource| self.amount(resource)));
        let shares: Vec<_> =
            self.bill.requested.values().map(|it| format!("{:.0}%", it * 100.0)).collect();
        row.extend([
            price(self.bill.price_per_hour, self.bill.unpriced_nodes),
            shares.join("/"),
            others.join(", "),
        ]);
        row
    }
}

/// A plus sign says that some nodes have no known price.
pub(super) fn price(sum: f64, unpriced_nodes: usize) -> String {
    format!("{sum:.4}{}", if unpriced_nodes > 0 { "+" } else { "" })
}

impl Status {
    /// The lines about all pools together: their price, their removed nodes, and their switches.
    fn summary(&self) -> Vec<String> {
        let (mut sum, mut unpriced, mut removed) = (0.0, 0, Removals::new());
        let mut switches = BTreeMap::<_, Vec<_>>::new();
        for PoolUse { name, controls, bill, .. } in &self.pools {
            (sum, unpriced) = (sum + bill.price_per_hour, unpriced + bill.unpriced_nodes);
            for (reason, count) in &bill.removed {
                let total = removed.entry(reason.clone()).or_default();
                *total = total.saturating_add(*count);
            }
            controls.iter().for_each(|it| switches.entry(it).or_default().push(name));
        }
        let mut lines = Vec::from_iter(
            (self.pools.len() > 1).then(|| format!("Price   {} per hour", price(sum, unpriced))),
        );
        let counts: Vec<_> =
            removed.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
        lines.extend((!counts.is_empty()).then(|| format!("Removed {}", counts.join(", "))));
        lines.extend(
            switches.iter().map(|(name, pools)| format!("Control {name}: {}", first_few(pools, 5))),
        );
        lines
    }
}

pub(super) fn cut(text: &str, columns: usize) -> String {
    console::truncate_str(&one_line(text, 1000), columns, "...").into()
}

/// The header, whose cells are parted by tabs, and the rows, in columns.
pub(super) fn aligned(header: &str, rows: &[Vec<String>]) -> Result<Vec<String>, fmt::Error> {
    let mut aligned = tabwriter::TabWriter::new(Vec::new()).padding(2);
    let cells =
        |row: &Vec<String>| row.iter().map(|it| one_line(it, 1000)).collect::<Vec<_>>().join("\t");
    let lines: Vec<_> = rows.iter().map(cells).collect();
    write!(aligned, "{header}\n{}", lines.join("\n")).map_err(|_| fmt::Error)?;
    let text = aligned.into_inner().map_err(|_| fmt::Error)?;
    Ok(String::from_utf8_lossy(&text).lines().map(|it| it.trim_end().into()).collect())
}

fn table(f: &mut fmt::Formatter<'_>, header: &str, rows: Vec<Vec<String>>) -> fmt::Result {
    for line in aligned(header, &rows[..rows.len().min(MAX_ROWS)])? {
        writeln!(f, "{}", cut(&line, WIDTH))?;
    }
    if rows.len() > MAX_ROWS {
        writeln!(f, "and {} more; -o json has them all", rows.len() - MAX_ROWS)?;
    }
    Ok(())
}

/// Breaks a message between words, so that the names in it stay whole.
pub(super) fn wrap(message: &str, columns: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in message.split(' ') {
        let (width, is_last) = (console::measure_text_width, lines.len() == MAX_MESSAGE_LINES);
        match lines.last_mut() {
            Some(line) if is_last || width(line) + width(word) < columns => {
                *line += &format!(" {word}")
            }
            _ => lines.push(word.into()),
        }
    }
    lines.iter().map(|line| cut(line, columns)).collect()
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.pools.is_empty() {
            writeln!(f, "There is no pool.")?;
        } else {
            let header = "POOL\tKIND\tREADY\tNODES\tCPU\tMEMORY\tPRICE/H\tREQUESTED\tOTHER LIMITS";
            table(f, header, self.pools.iter().map(PoolUse::row).collect())?;
        }
        let Stages { launching, registering, initializing, initialized, leaving } = self.claims;
        write!(f, "\nClaims  {launching} launching, {registering} registering, ")?;
        writeln!(f, "{initializing} initializing, {initialized} initialized, {leaving} leaving")?;
        writeln!(
            f,
            "Pods    {} running, {} waiting for a node",
            self.pods.running, self.pods.unschedulable
        )?;
        let mut lines = self.summary().into_iter().chain(self.optional.lines());
        lines.try_for_each(|line| writeln!(f, "{}", cut(&line, WIDTH)))?;
        if self.blocked.is_empty() {
            return Ok(());
        }
        writeln!(f, "\nBLOCKED  SUCH AS (see joiner explain)")?;
        for Blocked { count, example, blocker } in self.blocked.iter().take(MAX_ROWS) {
            writeln!(f, "{}", cut(&format!("{count:<8} {example} ({})", blocker.reason), WIDTH))?;
            wrap(&blocker.message, WIDTH - 9)
                .iter()
                .try_for_each(|it| writeln!(f, "{:9}{it}", ""))?;
        }
        if self.blocked.len() > MAX_ROWS {
            writeln!(f, "and {} more; -o json has them all", self.blocked.len() - MAX_ROWS)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use cluster_state::{Cluster, Kind};
    use lifecycle_api::ApiVersion::V1;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_long_message_keeps_its_names_whole() {
        let name = "payments-".repeat(7);
        let message = format!("pod default/{name}0 is held by the PodDisruptionBudget {name}pdb");
        let lines = wrap(&message, 91);
        assert_eq!((lines.len(), lines.join(" ")), (2, message));
    }

    #[test]
    fn five_thousand_stuck_claims_with_control_characters_fit_one_plain_screen() {
        let cluster = Cluster::new([]);
        let add = |kind: Kind, mut object: serde_json::Value| {
            object["apiVersion"] = V1.group_version().into();
            cluster.observe(kind.decode(&object.to_string()).unwrap());
        };
        for index in 0..5000 {
            let pool = format!("{}-{}", "long".repeat(15), index % 40);
            let message = format!("\u{1b}[2Jquota\t{index}\n{}", "超".repeat(200));
            let failed = json!({"type": "Launched", "status": "False", "reason": "LaunchFailed", "message": message});
            let meta = json!({"name": format!("claim-{index}"), "labels": {keys::NODE_POOL: pool}});
            add(Kind::Claim(V1), json!({"metadata": meta, "status": {"conditions": [failed]}}));
            add(Kind::Pool(V1), json!({"metadata": {"name": pool}}));
        }
        let text = Status::of(&cluster.view()).to_string();
        assert!(text.lines().count() < 30 && !text.contains(['\u{1b}', '\t']), "{text}");
        assert!(text.lines().all(|line| console::measure_text_width(line) <= WIDTH), "{text}");
        assert!(text.contains("5000 launching") && text.contains("and 25 more"), "{text}");
        assert!(text.contains("\n5000     claim-0 "), "{text}");
    }
}
