//! What `joiner status --nodes` shows of each node, and `joiner explain` of one.

mod state;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, Node, keys};
use lifecycle_core::names;
use serde::Serialize;

use self::state::{Pools, State};
pub(super) use self::table::is_shown_as;
use crate::{
    Settings, clock,
    rules::bill,
    runtime::{Scope, Snapshot},
};

/// Every Node, and every claim that has none. It prints as a table and serializes as JSON.
#[derive(Debug, Serialize)]
pub struct Nodes {
    /// Those that need attention come first.
    nodes: Vec<Row>,
    #[serde(skip)]
    now: Timestamp,
}

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Row {
    /// The claim's, until it has a Node.
    name: String,
    claim: Option<String>,
    pool: Option<String>,
    instance_type: Option<String>,
    zone: Option<String>,
    capacity_type: Option<String>,
    price_per_hour: Option<f64>,
    requested: BTreeMap<&'static str, f64>,
    pods: usize,
    created: Option<Timestamp>,
    #[serde(flatten)]
    state: State,
}

impl Nodes {
    /// Looks at each node in `view`.
    pub fn of(view: &View) -> Self {
        let (settings, scope) = (&Settings::default(), &Scope::default());
        Self::at(Snapshot { view, settings, scope, now: clock::now() })
    }

    fn at(at: Snapshot<'_>) -> Self {
        let (view, pools) = (at.view, &Pools::new(at));
        let nodes = view.all::<Node>().map(|it| (view.claim_of(it).map(|it| &**it), Some(&**it)));
        let alone = view.claims().filter(|it| view.nodes_of(it).next().is_none());
        let all = nodes.chain(alone.map(|it| (Some(&**it), None)));
        let mut nodes: Vec<_> =
            all.filter_map(|(claim, node)| Row::new(pools, claim, node)).collect();
        nodes.sort_by(|a, b| (a.state.level, &a.name).cmp(&(b.state.level, &b.name)));
        Self { nodes, now: at.now }
    }
}

impl Row {
    pub(super) fn of(at: Snapshot<'_>, claim: Option<&Claim>, node: Option<&Node>) -> Option<Self> {
        Self::new(&Pools::new(at), claim, node)
    }

    fn new(pools: &Pools<'_>, claim: Option<&Claim>, node: Option<&Node>) -> Option<Self> {
        let (view, own) = (pools.at.view, claim.map(|it| &it.meta));
        let meta = node.map(|it| &it.meta).or(own)?;
        let label = |key| meta.labels.get(key).or_else(|| own?.labels.get(key)).map(String::from);
        let pods = node.into_iter().flat_map(|it| view.pods_on(&it.meta.name));
        Some(Self {
            name: meta.name.clone(),
            claim: own.map(|it| it.name.clone()),
            pool: claim.and_then(Claim::pool_name).map(String::from),
            instance_type: label(names::INSTANCE_TYPE),
            zone: label(names::ZONE),
            capacity_type: label(keys::CAPACITY_TYPE),
            price_per_hour: claim.and_then(|it| pools.price(it)),
            requested: bill::requested(view, node),
            pods: pods.filter(|it| !it.is_finished()).count(),
            created: own.unwrap_or(meta).created,
            state: claim
                .map_or_else(|| State::unmanaged(node, pools.at.now), |it| pools.state(it, node)),
        })
    }
}
