//! What `joiner history` shows: the pools' records, and the launches of the claims that exist.

use std::{fmt, time::Duration};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::Pool;
use serde::Serialize;

use super::status::aligned;
use crate::{
    clock,
    rules::{
        bill::{StoredBill, rounded},
        history::{Action, Cause, Entry, HISTORY},
    },
    store::Stored,
};

/// Launches, removals and pauses, the oldest first. It prints as text and serializes as JSON.
#[derive(Debug, Serialize)]
pub struct History {
    since: Timestamp,
    entries: Vec<Line>,
    /// What is missing from the entries.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    gaps: Vec<String>,
    #[serde(skip)]
    has_several_pools: bool,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    pool: String,
    #[serde(flatten)]
    entry: Entry,
    /// Of all the pools that are shown, afterwards.
    price_per_hour: f64,
}

/// What is known of one pool.
pub(super) struct Known {
    pub(super) entries: Vec<Entry>,
    /// The price per hour of the nodes that stay.
    price: f64,
    start: Option<Timestamp>,
    unreadable: Option<String>,
}

impl Known {
    pub(super) fn of(view: &View, pool: &Pool) -> Self {
        let (mut stored, unreadable) = match HISTORY.of_pool(view, pool) {
            Stored::Present(it) => (it, None),
            other => (Default::default(), other.error()),
        };
        let (bill, key) = (StoredBill::of(view, pool), pool.key());
        let staying = view.claims_in(&key).filter(|it| !it.meta.is_deleting());
        let price = staying.clone().filter_map(|it| bill.price(&it.offering()?)).sum();
        let launches = staying.filter_map(|it| Entry::launch(it));
        stored.add((view, pool), launches, &[], |it| bill.price(it));
        let start = stored.start();
        Self { entries: [stored.totals, stored.entries].concat(), price, start, unreadable }
    }
}

impl Entry {
    fn change(&self) -> Option<f64> {
        self.price.map(|it| if self.action == Action::Removed { 0.0 - it } else { it })
    }

    /// For a timeline.
    pub(super) fn describe(&self) -> String {
        let offering = self.offering.as_ref().map(|it| format!(", {it}")).unwrap_or_default();
        let price = self.price.map(|it| format!(" at {it:.4} per hour")).unwrap_or_default();
        let (reason, pods) = (&self.cause.reason, self.cause.describe_pods());
        match (self.action, self.cause.pods) {
            (Action::Removed, 0) => format!("removed ({reason})"),
            (Action::Removed, _) => format!("removed ({reason}), which moved the pods {pods}"),
            (_, 0) => format!("launched ({reason}){offering}{price}"),
            _ => format!("launched ({reason}){offering}{price}, for the pods {pods}"),
        }
    }
}

impl Cause {
    /// Such as `default/web (7), 2 more`.
    fn describe_pods(&self) -> String {
        let mut largest = Vec::from_iter(&self.workloads);
        largest.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        let others = largest.iter().fold(self.pods, |left, it| left.saturating_sub(*it.1));
        let mut parts = Vec::from_iter(largest.iter().map(|(name, n)| format!("{name} ({n})")));
        let more = if parts.is_empty() { "" } else { " more" };
        parts.extend((others > 0).then(|| format!("{others}{more}")));
        parts.join(", ")
    }
}

impl History {
    /// The last `period` of the pools called `pool`, or of all. `None` if no pool has that name.
    pub fn of(view: &View, pool: Option<&str>, period: Duration) -> Option<Self> {
        Self::since(view, pool, clock::now().checked_sub(period).unwrap_or_default())
    }

    fn since(view: &View, name: Option<&str>, since: Timestamp) -> Option<Self> {
        let is_meant = |it: &Pool| name.is_none_or(|name| it.meta.name == name);
        let mut pools: Vec<_> = view.pools().filter(|it| is_meant(it)).collect();
        if pools.is_empty() && name.is_some() {
            return None;
        }
        pools.sort_by_key(|it| it.key());
        let has_several_pools = pools.len() > 1;
        let (mut entries, mut gaps, mut price) = (Vec::new(), Vec::new(), 0.0);
        for pool in pools {
            let (known, pool) = (Known::of(view, pool), &pool.meta.name);
            let start = known.start.filter(|it| *it > since);
            gaps.extend(start.map(|it| format!("The history of pool {pool} begins at {it:.0}.")));
            gaps.extend(known.unreadable.map(|why| format!("In pool {pool}, {why}.")));
            price += known.price;
            let shown = known.entries.into_iter().filter(|it| it.time >= start.unwrap_or(since));
            entries.extend(shown.map(|entry| Line {
                pool: pool.clone(),
                entry,
                price_per_hour: 0.0,
            }));
        }
        entries.sort_by_key(|it| it.entry.time);
        // Counted back from now, the recent prices are right even if older entries are lost.
        for line in entries.iter_mut().rev() {
            line.price_per_hour = rounded(price).max(0.0) + 0.0;
            price -= line.entry.change().unwrap_or(0.0);
        }
        Some(Self { since, entries, gaps, has_several_pools })
    }

    fn count(&self, action: Action) -> usize {
        let entries = self.entries.iter().filter(|it| it.entry.action == action);
        entries.fold(0, |sum, it| it.entry.nodes.saturating_add(sum))
    }
}

impl Line {
    fn row(&self) -> Vec<String> {
        let Entry { time, action, claim, node, nodes, offering, cause, .. } = &self.entry;
        let total = format!("{nodes} in that hour");
        let name = [node, claim, &total].into_iter().find(|it| !it.is_empty() && *nodes > 0);
        let change = self.entry.change().map_or("?".into(), |it| format!("{it:+.4}"));
        let machine =
            offering.as_ref().map(|it| format!("{} {}", it.instance_type, it.capacity_type));
        vec![
            time.strftime("%m-%d %H:%M:%S").to_string(),
            self.pool.clone(),
            format!("{action:?}").to_lowercase(),
            name.cloned().unwrap_or_default(),
            machine.unwrap_or_default(),
            cause.reason.clone(),
            if *nodes > 0 { change } else { String::new() },
            format!("{:.4}", self.price_per_hour),
            cause.describe_pods(),
        ]
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let since = self.since;
        if let Some((first, last)) = self.entries.first().zip(self.entries.last()) {
            let header = "TIME (UTC)\tPOOL\tEVENT\tNODE\tMACHINE\tREASON\tCHANGE\tPRICE/H\tPODS";
            let mut rows: Vec<_> = self.entries.iter().map(Line::row).collect();
            let mut header = header.to_owned();
            if !self.has_several_pools {
                header = header.replace("POOL\t", "");
                rows.iter_mut().for_each(|row| drop(row.remove(1)));
            }
            aligned(&header, &rows)?.iter().try_for_each(|line| writeln!(f, "{line}"))?;
            let (launched, removed) = (self.count(Action::Launched), self.count(Action::Removed));
            let before = rounded(first.price_per_hour - first.entry.change().unwrap_or(0.0));
            writeln!(f, "\nNodes  {launched} launched and {removed} removed since {since:.0}")?;
            writeln!(
                f,
                "Price  from {:.4} to {:.4} per hour",
                before.max(0.0) + 0.0,
                last.price_per_hour
            )?;
        } else {
            writeln!(f, "Nothing was launched, removed or paused since {since:.0}.")?;
        }
        self.gaps.iter().try_for_each(|gap| writeln!(f, "{gap}"))
    }
}

#[cfg(test)]
mod tests {
    use lifecycle_api::{Stage, keys};
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn stored_entries_and_living_claims_are_listed_with_the_price_after_each() {
        let old = |seconds, action, rest| {
            let it = json!({"time": ago(seconds), "action": action, "claim": "old", "nodes": 1, "price": 0.5});
            with(it, rest)
        };
        let moved = json!({"reason": "Drifted", "pods": 4, "workloads": {"default/a": 1, "default/\u{1b}[2Jb": 2}});
        let history = json!({
            "totals": [{"time": ago(3600), "action": "removed", "nodes": 3, "price": 1, "reason": "Empty"}],
            "entries": [old(9000, "launched", json!({})), old(30, "removed", moved), {"time": ago(5), "action": "paused"}],
        });
        let bill = recorded(keys::BILL, json!({"prices": {"spot small in zone-a": 0.04}}));
        let fixture = Fixture::new([
            pool("default", json!({})),
            state(with(bill, recorded(keys::HISTORY, history))),
            claim_at(Stage::Initialized, "new", json!({})),
        ]);
        let shown = |pool| History::since(&fixture.cluster.view(), pool, ago(7200));
        let expected = "\
TIME (UTC)      EVENT     NODE            MACHINE     REASON   CHANGE   PRICE/H  PODS
01-15 07:00:00  removed   3 in that hour              Empty    -1.0000  0.5000
01-15 07:59:00  launched  new             small spot  Unknown  +0.0400  0.5400
01-15 07:59:30  removed   old                         Drifted  -0.5000  0.0400   default/ [2Jb (2), default/a (1), 1 more
01-15 07:59:55  paused                                                  0.0400

Nodes  1 launched and 4 removed since 2027-01-15T06:00:00Z
Price  from 1.5000 to 0.0400 per hour
";
        assert_eq!(shown(Some("default")).unwrap().to_string(), expected);
        assert!(shown(Some("other")).is_none());

        let broken =
            Fixture::new([pool("default", json!({})), state(recorded(keys::HISTORY, "{"))]);
        let text = History::since(&broken.cluster.view(), None, NOW).unwrap().to_string();
        assert!(
            text.contains("In pool default, the record joiner/history cannot be read"),
            "{text}"
        );
    }
}
