//! What consolidation would save in a cluster: like for like, and then with each further step.

mod assumptions;
mod fleet;
mod groups;
pub(crate) mod page;
mod search;
mod steps;
pub(crate) mod text;

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result};
use controllers::inspect::{Launch, Standing, Survey, SurveyedNode};
use lifecycle_api::Key;
use lifecycle_core::text::first_few;
use scheduling::consolidate::Stay;
use serde::Serialize;

use self::{
    fleet::{Fleet, NodeUse},
    groups::Group,
    search::{Search, TOO_LARGE, Terms},
    steps::{Cost, Pricer, Step},
};
use crate::requests::{self, WithoutRequests};

/// A twelfth of a year, as the clouds count it.
pub(crate) const HOURS_PER_MONTH: f64 = 730.0;

/// It serializes as `joiner plan -o json` prints it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Savings {
    #[serde(flatten, serialize_with = "Fleet::as_current")]
    current: Fleet,
    #[serde(flatten)]
    after: Fleet,
    saving_per_month: Option<f64>,
    moves: Vec<PlannedMove>,
    /// The nodes that stay, the protected ones first.
    held: Vec<Held>,
    /// How many Nodes the prices leave out, because the catalogue lacks them.
    unpriced_nodes: usize,
    steps: Vec<Step>,
    protections: Vec<Cost>,
    without_requests: Vec<WithoutRequests>,
    assumptions: Vec<String>,
    /// Whether only nodes that no pool describes are removed.
    #[serde(skip)]
    is_like_for_like: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PlannedMove {
    remove: Vec<String>,
    launch: Vec<Launch>,
    /// How many pods it evicts.
    pods: usize,
    saving_per_hour: Option<f64>,
}

#[derive(Serialize)]
struct Held {
    node: String,
    reason: String,
}

impl PlannedMove {
    /// Its new nodes, such as `2 spot m5.large in us-east-1a`.
    fn launched(&self) -> String {
        let mut counts = BTreeMap::<_, usize>::new();
        self.launch.iter().for_each(|it| *counts.entry(&it.offering).or_default() += 1);
        let parts: Vec<_> = counts.iter().map(|(it, count)| format!("{count} {it}")).collect();
        if parts.is_empty() { "-".into() } else { first_few(&parts, 3) }
    }
}

impl Savings {
    /// `prices` says where the prices are from. Without it they only stand for sizes, and are not
    /// reported.
    pub(crate) fn of(survey: &Survey, prices: Option<&str>) -> Result<Self> {
        let (groups, has_prices) = (Group::all_of(survey), prices.is_some());
        let search = Search::new(survey, &groups, Terms::default()).context(TOO_LARGE)?;
        let offerings = search.offerings();
        let search = search.run();
        let (current, after) = fleets(survey, &groups, &search);
        let unpriced_nodes = current.iter().filter(|it| it.price_per_hour.is_none()).count();
        let [current, after] = [current, after].map(|it| Fleet::new(it, has_prices));
        let (steps, protections) = match after.size.price_per_hour {
            Some(price) => {
                let saving = search.saving();
                let pricer = Pricer { survey, groups: &groups, price, saving, offerings };
                (pricer.steps(), pricer.protections())
            }
            None => Default::default(),
        };
        let moves = search.moves.iter().map(|it| PlannedMove {
            remove: it.removed.iter().map(|&at| survey.nodes[at].node.meta.name.clone()).collect(),
            launch: (it.plan.new_nodes.iter())
                .map(|it| Launch {
                    pool: shown(&search, &it.pool).into(),
                    offering: it.offering.clone(),
                })
                .collect(),
            pods: it.pods.len(),
            saving_per_hour: has_prices.then(|| it.saving()),
        });
        let pods = survey.fleet.problem.nodes.iter().flat_map(|it| &it.pods);
        let mut removed = search.moves.iter().flat_map(|it| &it.removed);
        Ok(Self {
            saving_per_month: has_prices.then(|| search.saving() * HOURS_PER_MONTH),
            moves: moves.collect(),
            held: held(survey, &search, has_prices),
            without_requests: requests::lacking(pods.filter(|it| it.is_reschedulable()).map(
                |pod| {
                    let name = move || {
                        pod.workload().map_or(format!("Pod {}", pod.path()), |it| it.to_string())
                    };
                    (&**pod, name)
                },
            )),
            assumptions: assumptions::of(survey, &search.moves, prices, unpriced_nodes),
            is_like_for_like: !groups.is_empty()
                && removed.all(|&it| survey.nodes[it].standing == Standing::Undescribed),
            current,
            after,
            unpriced_nodes,
            steps,
            protections,
        })
    }

    fn moved_pods(&self) -> usize {
        self.moves.iter().map(|it| it.pods).sum()
    }

    /// What the fleet after the moves is called.
    fn title(&self) -> &'static str {
        if self.is_like_for_like { "Like for like" } else { "Consolidated" }
    }
}

/// By how many percent `after` is less than `before`.
fn fall(before: f64, after: f64) -> f64 {
    100.0 * (before - after) / before.max(f64::MIN_POSITIVE)
}

/// The name of a pool, or of the group that it stands for.
fn shown<'a>(search: &Search<'a>, pool: &'a Key) -> &'a str {
    search.group_of.get(pool).copied().unwrap_or(&pool.name)
}

fn removed(search: &Search<'_>) -> HashSet<usize> {
    search.moves.iter().flat_map(|it| &it.removed).copied().collect()
}

/// The machines before and after the moves.
fn fleets(survey: &Survey, groups: &[Group], search: &Search<'_>) -> (Vec<NodeUse>, Vec<NodeUse>) {
    let members = groups
        .iter()
        .flat_map(|group| group.zones.values().flatten().map(|&position| (position, &*group.name)));
    let (group_of, removed): (HashMap<_, _>, _) = (members.collect(), removed(search));
    let (mut before, mut after, remaining) = (Vec::new(), Vec::new(), &search.fleet.problem.nodes);
    for (at, it) in survey.nodes.iter().enumerate().filter(|it| it.1.standing != Standing::Virtual)
    {
        let pool = group_of.get(&at).copied().or(it.pool.as_ref().map(|it| &*it.name));
        let pool = pool.unwrap_or("control plane");
        before.push(NodeUse::running(&survey.fleet.problem.nodes[at], pool, it));
        after.extend((!removed.contains(&at)).then(|| NodeUse::running(&remaining[at], pool, it)));
    }
    let launched =
        search.moves.iter().flat_map(|by| by.plan.new_nodes.iter().map(move |it| (it, by)));
    for ((new, by), node) in launched.zip(remaining.iter().skip(survey.nodes.len())) {
        after.push(NodeUse::launched(node, shown(search, &new.pool), new, by));
    }
    (before, after)
}

fn held(survey: &Survey, search: &Search<'_>, has_prices: bool) -> Vec<Held> {
    let removed = removed(search);
    let mut staying: Vec<_> =
        survey.nodes.iter().enumerate().filter(|(at, _)| !removed.contains(at)).collect();
    staying.sort_by_key(|(_, it)| (it.hold.is_none(), it.pool.is_none()));
    let reason = |at, it: &SurveyedNode| match (&it.hold, search.stays.get(&at)) {
        (Some(why), _) => why.clone(),
        (_, Some(Stay::SmallSaving { pod: Some(pod), .. })) if !has_prices => {
            format!("pod {pod} fits on no other node, and on no clearly smaller one")
        }
        (_, Some(Stay::SmallSaving { price, after, .. })) if after >= price => {
            "not all of its pods fit elsewhere, and no cheaper node would hold the rest".into()
        }
        (_, Some(Stay::SpotToSpot(_))) if !has_prices => {
            "the feature gate SpotToSpotConsolidation is off".into()
        }
        (_, Some(stay)) => stay.to_string(),
        _ if it.node.is_leaving() => "it is leaving already".into(),
        _ if it.standing == Standing::Virtual => "it is a virtual node".into(),
        _ if it.standing == Standing::ControlPlane => "it is in no pool".into(),
        _ => "no move that saves enough was found".into(),
    };
    let held = |(at, it): (_, &SurveyedNode)| Held {
        node: it.node.meta.name.clone(),
        reason: reason(at, it),
    };
    staying.into_iter().map(held).collect()
}
