//! The steps of a solve, in order.

use std::collections::HashSet;

use lifecycle_api::Pod;

use crate::{
    Placement, Plan, Problem, Reason, Unplaced,
    amounts::Dimensions,
    claim,
    demand::{Class, Demand, Turn},
    explain::Explainer,
    fleet::Fleet,
    mask::Masks,
    matcher::Matcher,
    place::Placer,
    rules::Rulebook,
    sites::Sites,
    topology::{Horizon, Topology},
    volumes::Storage,
};

/// The problem and the tables made from it, none of which placing changes.
pub(crate) struct Setting<'a> {
    pub(crate) problem: &'a Problem,
    pub(crate) dimensions: &'a Dimensions<'a>,
    pub(crate) sites: &'a Sites<'a>,
    pub(crate) matcher: &'a Matcher<'a>,
    pub(crate) masks: &'a Masks,
    pub(crate) storage: &'a Storage<'a>,
    /// The pods that stay on each existing node.
    pub(crate) residents: &'a [Vec<&'a Pod>],
}

/// A class and those of its pods that have no node yet.
type Waiting<'a> = (&'a Class, Vec<usize>);

/// Places the problem's pods: on existing nodes where they fit, otherwise on cheap new ones.
pub fn solve(problem: &Problem) -> Plan {
    if problem.pods.is_empty() {
        return Plan::default();
    }
    let dimensions = &Dimensions::new(problem);
    let sites = &Sites::new(problem, dimensions);
    let for_sale = sites.rows_where(|row| sites.offers.get(row).is_some_and(|o| o.is_for_sale()));
    let setting = Setting {
        problem,
        dimensions,
        sites,
        matcher: &Matcher::new(sites),
        masks: &Masks::new(for_sale),
        storage: &Storage::new(problem),
        residents: &residents(problem),
    };

    // A pod that is on its way out holds its resources, but is not worth a node to stay away from.
    let lasting = || {
        let by_node = setting.residents.iter().enumerate();
        let all = by_node.flat_map(|(node, pods)| pods.iter().map(move |&pod| (node, pod)));
        all.filter(|(_, pod)| !pod.meta.is_deleting())
    };
    let mut rulebook = Rulebook::new(problem);
    let avoidances: Vec<_> = lasting().map(|(_, pod)| rulebook.avoidances(pod)).collect();
    let demand = Demand::new(&setting, &mut rulebook);
    let topology = Topology::new(&rulebook.subjects, sites, setting.masks);
    let mut fleet = Fleet::new(&setting, &demand, topology);
    for ((node, pod), avoidances) in lasting().zip(avoidances) {
        fleet.topology.count(node, &avoidances);
        fleet.topology.count(node, &rulebook.memberships(pod).0);
    }

    let mut placer = Placer::new(fleet);
    let waiting = place_all(&mut placer);
    report(placer.fleet, &waiting)
}

fn residents(problem: &Problem) -> Vec<Vec<&Pod>> {
    fn path(pod: &Pod) -> (&str, &str) {
        (&pod.meta.namespace, &pod.meta.name)
    }
    let may_be_bound = problem.nodes.iter().any(|node| !node.takes_pods && !node.pods.is_empty());
    let pending = problem.pods.iter().map(|pending| &*pending.pod);
    let moving: HashSet<_> = pending
        .filter(|pod| !pod.meta.name.is_empty() && (may_be_bound || !pod.node_name.is_empty()))
        .map(path)
        .collect();
    let stays = |pod: &&Pod| !pod.is_finished() && !moving.contains(&path(pod));
    problem
        .nodes
        .iter()
        .map(|node| node.pods.iter().map(|pod| &**pod).filter(stays).collect())
        .collect()
}

/// Returns the pods that fit nowhere.
fn place_all<'a>(placer: &mut Placer<'a>) -> Vec<Waiting<'a>> {
    let demand = placer.fleet.demand;
    let turn = |class: &Class| demand.families[class.family].turn;
    let in_reverse = |class: &'a Class| (class, class.pods.iter().rev().copied().collect());
    let mut waiting: Vec<Waiting> = demand.classes.iter().map(in_reverse).collect();
    if placer.fleet.setting.problem.pods.iter().any(|pending| pending.hint.is_some()) {
        repeat(placer, &mut waiting, |placer, waiting| {
            waiting.iter_mut().for_each(|(class, pods)| placer.follow_hints(class, pods));
        });
    }

    let (free, mut waiting): (Vec<_>, Vec<_>) =
        waiting.into_iter().partition(|(class, _)| turn(class) == Turn::Free);
    repeat(placer, &mut waiting, place_each);
    let items =
        free.into_iter().flat_map(|(class, pods)| pods.into_iter().map(move |pod| (pod, class)));
    let left = placer.pack(items.collect());
    let by_class = left.chunk_by(|a, b| std::ptr::eq(a.1, b.1));
    let mut left: Vec<_> =
        by_class.map(|run| (run[0].1, run.iter().map(|item| item.0).collect())).collect();
    place_each(placer, &mut left);

    for horizon in [Horizon::Possible, Horizon::Present, Horizon::Final] {
        placer.fleet.topology.horizon = horizon;
        repeat(placer, &mut waiting, |placer, waiting| {
            if horizon == Horizon::Final {
                let rules = waiting
                    .iter()
                    .flat_map(|(class, _)| &demand.families[class.family].required.rules);
                placer.fleet.topology.survey_hosts(rules);
            }
            place_each(placer, waiting);
        });
    }
    waiting.extend(left);
    waiting
}

fn place_each(placer: &mut Placer, waiting: &mut [Waiting]) {
    placer.start_pass();
    for (class, pods) in waiting {
        placer.drain(pods, |placer, pod| placer.place(pod, class));
    }
}

/// Runs `pass` until it places nothing, since one pod can open the way for another.
fn repeat<'a>(
    placer: &mut Placer<'a>,
    waiting: &mut Vec<Waiting<'a>>,
    pass: impl Fn(&mut Placer<'a>, &mut [Waiting<'a>]),
) {
    loop {
        let placed = placer.fleet.order.len();
        pass(placer, waiting);
        waiting.retain(|(_, pods)| !pods.is_empty());
        if placer.fleet.order.len() == placed {
            return;
        }
    }
}

fn report(fleet: Fleet, waiting: &[Waiting]) -> Plan {
    let unsupported = fleet.demand.unsupported.iter().cloned();
    let mut unplaced: Vec<_> =
        unsupported.map(|(pod, why)| Unplaced { pod, reason: Reason::Unsupported(why) }).collect();
    let explainer = Explainer::new(&fleet);
    for (class, pods) in waiting.iter().filter(|(_, pods)| !pods.is_empty()) {
        let reasons = pods.iter().zip(explainer.reasons(class, pods));
        unplaced.extend(reasons.map(|(&pod, reason)| Unplaced { pod, reason }));
    }
    unplaced.sort_by_key(|unplaced| unplaced.pod);

    let existing = fleet.nodes.iter().enumerate().filter(|(_, node)| node.purchase.is_none());
    let mut placements: Vec<_> = existing
        .flat_map(|(node, taker)| taker.pods.iter().map(move |&pod| Placement { pod, node }))
        .collect();
    placements.sort_by_key(|placement| placement.pod);

    let is_starved = unplaced.iter().any(|unplaced| unplaced.reason.is_limit_reached());
    let new_nodes = claim::new_nodes(&fleet, !is_starved);
    Plan { new_nodes, placements, unplaced, order: fleet.order }
}
