//! Groups pending pods by their scheduling constraints, and then by their requests into classes.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    hash::Hash,
};

use fixedbitset::FixedBitSet;
use lifecycle_api::{HostPort, Pod};
use lifecycle_core::names;

use crate::{
    Unsupported,
    amounts::{self, Amounts},
    mask::Mask,
    rules::{OwnRules, Rule, RuleKind, RuleSet},
    tables::SolverTables,
    volumes::{self, Attachment},
};

/// A pod's constraints with zero or more of its preferences dropped.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Relaxation {
    pub(crate) rows: Mask,
    pub(crate) rules: Vec<Rule>,
    /// The same with further preferences, which are followed where that needs no further node.
    pub(crate) free: Vec<Relaxation>,
}

impl Relaxation {
    pub(crate) fn keeps_apart(&self) -> bool {
        self.rules.iter().any(Rule::is_apart)
    }
}

/// All of a pod's scheduling constraints, apart from its resource requests.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct PodConstraints<'a> {
    /// The constraints without any preference.
    pub(crate) required: Relaxation,
    /// The relaxations to try on existing nodes, strictest first.
    pub(crate) on_existing: Vec<Relaxation>,
    /// The relaxations to try on new nodes, strictest first.
    pub(crate) on_new: Vec<Relaxation>,
    /// Whether it runs already, and gets a new node before it shares a host or a zone with its
    /// replicas. The scheduler would not wait for that node with a pod that is pending.
    pub(crate) stays_apart: bool,
    pub(crate) counted_in: Vec<usize>,
    pub(crate) ports: &'a [HostPort],
    /// Volumes that other pods use too, which a node attaches only once.
    pub(crate) shared_volumes: Vec<Attachment>,
    /// Whether its node must stay in its domain group, because a rule that involves the pod is not
    /// on the hostname, or counts daemon pods.
    pub(crate) pins_group: bool,
    /// Whether another pod has hostname affinity to this one.
    pub(crate) is_host_target: bool,
    pub(crate) phase: Phase,
}

/// The order in which pods are placed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Phase {
    /// Host ports or hostname anti-affinity. These go first, so other pods can share their nodes.
    OnePerNode,
    /// A topology spread constraint on the hostname.
    HostSpread,
    /// Any other topology rule, a shared volume, or being selected by another pod's affinity.
    Dependent,
    /// Pod affinity to other pods, which must be placed first.
    Affinity,
    /// No dependency on other pods, so these pods can be bin-packed for the lowest price.
    Independent,
}

/// Pods that are interchangeable.
pub(crate) struct Class {
    pub(crate) constraints: usize,
    pub(crate) need: Amounts,
    pub(crate) pods: Vec<usize>,
}

pub(crate) struct Demand<'a> {
    pub(crate) constraints: Vec<PodConstraints<'a>>,
    /// The minimum and the mean requests of the pods of each entry in `constraints`.
    pub(crate) sizes: Vec<(Amounts, Vec<f64>)>,
    /// Sorted in the order in which they are placed.
    pub(crate) classes: Vec<Class>,
    pub(crate) unsupported: Vec<(usize, Unsupported)>,
    /// For each daemon, the counters of pending pods' rules that count its pod.
    pub(crate) daemon_counters: Vec<Vec<usize>>,
}

/// Pods with the same namespace, labels and scheduling fields. Their requests may differ.
struct Profile<'a> {
    pod: &'a Pod,
    reach: &'a [Mask],
    shared_volumes: Vec<Attachment>,
}

/// The rows that a pod may use. Each list has an entry for each preferred node affinity term,
/// highest weight first, and a last entry for no preference.
struct NodeChoices {
    allowed: Vec<Mask>,
    /// Split by required term: first without, then with untolerated `PreferNoSchedule` taints.
    by_term: [Vec<Vec<Mask>>; 2],
}

fn without_repeats<T: Clone + Eq + Hash>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = HashSet::new();
    items.filter(|item| seen.insert(item.clone())).collect()
}

impl<'a> Demand<'a> {
    /// `rule_set` must already hold the anti-affinity terms of the bound pods.
    pub(crate) fn new(tables: &SolverTables<'a>, rule_set: &mut RuleSet<'a>) -> Self {
        let (profiles, sized, unsupported) = profiles(tables);
        let (constraints, index_of, daemon_counters) =
            distinct_constraints(tables, rule_set, &profiles);

        let mut classes: Vec<Class> = Vec::new();
        let mut ids = HashMap::new();
        for ((profile, need), pods) in sized {
            let at = *ids.entry((index_of[profile], need)).or_insert_with_key(|(id, need)| {
                classes.push(Class { constraints: *id, need: need.clone(), pods: Vec::new() });
                classes.len() - 1
            });
            classes[at].pods.extend(pods);
        }
        classes.iter_mut().for_each(|class| class.pods.sort_unstable());
        classes.sort_by_cached_key(|class| {
            let PodConstraints { phase, required, .. } = &constraints[class.constraints];
            // The pods with the fewest choices go first. Without a pool, only nodes are choices.
            let choices = match tables.problem.pools.is_empty() {
                true => required.rows.rows().count_ones(..),
                false => required.rows.offerings().len(),
            };
            (*phase, choices, Reverse(class.need.clone()))
        });

        let width = tables.dimensions.len();
        let mut sizes = vec![(vec![i64::MAX; width], vec![0.0; width]); constraints.len()];
        let mut counts = vec![0; constraints.len()];
        classes.iter().for_each(|class| counts[class.constraints] += class.pods.len());
        for class in &classes {
            let (least, mean) = &mut sizes[class.constraints];
            amounts::combine(least, &class.need, i64::min);
            let share = class.pods.len() as f64 / counts[class.constraints] as f64;
            mean.iter_mut().zip(&class.need).for_each(|(mean, &need)| *mean += need as f64 * share);
        }
        Self { constraints, sizes, classes, unsupported, daemon_counters }
    }
}

/// A profile and a size, and the pods that have both.
type SizedPods = ((usize, Amounts), Vec<usize>);

fn profiles<'a>(
    tables: &SolverTables<'a>,
) -> (Vec<Profile<'a>>, Vec<SizedPods>, Vec<(usize, Unsupported)>) {
    let &SolverTables { problem, dimensions, storage, reach, .. } = tables;
    let pods = || problem.pods.iter().map(|pending| &*pending.pod);
    let mut users = HashMap::<_, usize>::new();
    for pod in pods().chain(tables.bound_pods.iter().flatten().copied()) {
        for attachment in storage.attachments(pod, dimensions) {
            *users.entry(attachment).or_default() += 1;
        }
    }

    let (mut profiles, mut sized, mut unsupported) = (Vec::new(), Vec::new(), Vec::new());
    let (mut ids, mut sizes) = (HashMap::new(), HashMap::new());
    for (index, pod) in pods().enumerate() {
        let reach = match &reach[index] {
            _ if pod.meta.unreadable.is_some() => Err(Unsupported::Unreadable),
            _ if pod.spec.has_resource_claims => Err(Unsupported::ResourceClaim),
            reach => reach.as_deref().map_err(Clone::clone),
        };
        let Ok(reach) = reach.map_err(|why| unsupported.push((index, why))) else { continue };
        let mut need = dimensions.need(&pod.spec.requests);
        let (shared_volumes, own): (Vec<_>, Vec<_>) =
            storage.attachments(pod, dimensions).into_iter().partition(|a| users.get(a) > Some(&1));
        own.iter().for_each(|attachment| need[attachment.dimension] += 1);
        volumes::inline_disks(pod, dimensions).for_each(|dimension| need[dimension] += 1);

        let spec = &*pod.spec;
        let identity = (&pod.meta.namespace, &pod.meta.labels, pod.node_name.is_empty());
        let fields = (&spec.node_selector, &spec.affinity, &spec.spread, &spec.tolerations);
        let key = (identity, fields, &spec.host_ports, reach, shared_volumes);
        let profile = *ids.entry(key).or_insert_with_key(|(.., reach, shared)| {
            profiles.push(Profile { pod, reach, shared_volumes: shared.clone() });
            profiles.len() - 1
        });
        let size = *sizes.entry((profile, need)).or_insert_with_key(|key| {
            sized.push((key.clone(), Vec::new()));
            sized.len() - 1
        });
        sized[size].1.push(index);
    }
    (profiles, sized, unsupported)
}

/// The distinct constraints, each profile's index among them, and [`Demand::daemon_counters`].
fn distinct_constraints<'a>(
    tables: &SolverTables<'a>,
    rule_set: &mut RuleSet<'a>,
    profiles: &[Profile<'a>],
) -> (Vec<PodConstraints<'a>>, Vec<usize>, Vec<Vec<usize>>) {
    let read = |&Profile { pod, .. }: &Profile<'a>| {
        (rule_set.read(pod, tables.matcher, tables.masks), rule_set.anti_counters(pod))
    };
    let stated: Vec<_> = profiles.iter().map(read).collect();
    let daemons = &tables.problem.daemons;
    let mut daemon_counters: Vec<_> = daemons.iter().map(|it| rule_set.anti_counters(it)).collect();
    for (counters, daemon) in daemon_counters.iter_mut().zip(daemons) {
        counters.extend(rule_set.memberships(daemon).0);
    }
    let counts_daemons: FixedBitSet = daemon_counters.iter().flatten().copied().collect();
    let mut used = FixedBitSet::with_capacity(rule_set.specs.len());
    let mut targeted = FixedBitSet::with_capacity(rule_set.specs.len());
    let rules = stated.iter().flat_map(|(own, _)| own.required.iter().chain(&own.preferred_terms));
    targeted.extend(rules.filter(|rule| rule.is_affinity()).map(|rule| rule.counter));
    let is_host = |counter: usize| rule_set.specs[counter].key == names::HOSTNAME;

    let (mut distinct, mut ids, mut choices) = (Vec::new(), HashMap::new(), HashMap::new());
    let mut index_of = Vec::with_capacity(profiles.len());
    for (profile, (mut own, anti_counters)) in profiles.iter().zip(stated) {
        let spec = &*profile.pod.spec;
        let (mut counted_in, imposed) = rule_set.memberships(profile.pod);
        counted_in.extend(anti_counters);
        own.required.extend(imposed);
        if tables.problem.ignores_preferences {
            (own.preferred_terms, own.preferred_spread, own.apart) = Default::default();
        }
        let node_affinity = spec.affinity.as_ref().map(|affinity| &affinity.node_affinity);
        let key = (&spec.node_selector, node_affinity, &spec.tolerations, &spec.host_ports);
        let nodes = (choices.entry((key, profile.reach, profile.pod.node_name.is_empty())))
            .or_insert_with(|| NodeChoices::new(tables, profile));

        let rules = || own.required.iter().chain(&own.preferred_terms).chain(&own.preferred_spread);
        used.extend(rules().map(|rule| rule.counter));
        let is_exclusive = |r: &Rule| is_host(r.counter) && r.kind == RuleKind::AntiAffinity;
        let is_spread = |r: &Rule| is_host(r.counter) && r.is_spread();
        let is_targeted = counted_in.iter().any(|&counter| targeted[counter]);
        let phase = if rules().any(|rule| rule.kind == RuleKind::Affinity { first_of: None }) {
            Phase::Affinity
        } else if !spec.host_ports.is_empty() || rules().any(is_exclusive) {
            Phase::OnePerNode
        } else if rules().any(is_spread) {
            Phase::HostSpread
        } else if is_targeted || rules().next().is_some() || !profile.shared_volumes.is_empty() {
            Phase::Dependent
        } else {
            Phase::Independent
        };
        let (required, mut on_existing, on_new) = nodes.relaxations(&own);
        let stays_apart = !own.apart.is_empty() && !profile.pod.node_name.is_empty();
        on_existing.retain(|it| !stays_apart || it.keeps_apart());
        let constraints = PodConstraints {
            required,
            on_existing,
            on_new,
            stays_apart,
            ports: &spec.host_ports,
            shared_volumes: profile.shared_volumes.clone(),
            pins_group: !rules().map(|r| r.counter).chain(counted_in.iter().copied()).all(is_host)
                || rules().any(|rule| counts_daemons.contains(rule.counter)),
            is_host_target: counted_in.iter().any(|&counter| targeted[counter] && is_host(counter)),
            counted_in,
            phase,
        };
        index_of.push(*ids.entry(constraints).or_insert_with_key(|constraints| {
            distinct.push(constraints.clone());
            distinct.len() - 1
        }));
    }
    daemon_counters.iter_mut().for_each(|counters| counters.retain(|&counter| used[counter]));
    (distinct, index_of, daemon_counters)
}

impl NodeChoices {
    fn new(tables: &SolverTables, profile: &Profile) -> Self {
        let (matcher, masks, spec) = (tables.matcher, tables.masks, &*profile.pod.spec);
        let mut allowed = &matcher.selected_by(spec) & &matcher.tolerated(&spec.tolerations);
        profile.reach.iter().for_each(|reach| allowed &= reach.rows());
        for (daemon, rows) in tables.problem.daemons.iter().zip(&tables.rows.daemon_rows) {
            if ports_clash(&daemon.spec.host_ports, &spec.host_ports) {
                allowed.difference_with(rows);
            }
        }
        let nodes = tables.problem.nodes.iter().enumerate();
        for (node, _) in
            nodes.filter(|(_, it)| it.is_leaving_soon && !profile.pod.node_name.is_empty())
        {
            allowed.remove(tables.rows.row_of_node(node));
        }
        let mut preferred: Vec<_> =
            spec.affinity.iter().flat_map(|affinity| &affinity.node_affinity.preferred).collect();
        preferred.retain(|_| !tables.problem.ignores_preferences);
        preferred.sort_by_key(|term| Reverse(term.weight));
        let mut by_preference: Vec<_> =
            preferred.iter().map(|term| &allowed & &matcher.term(&term.preference)).collect();
        by_preference.push(allowed);

        let terms = match crate::matcher::required_terms(spec) {
            Some(required) => required.terms.iter().map(|term| matcher.term(term)).collect(),
            None => vec![matcher.all()],
        };
        let by_term =
            [matcher.fully_tolerated(&spec.tolerations), matcher.all()].map(|by_taints| {
                let split = |rows: &FixedBitSet| {
                    terms.iter().map(|term| masks.intern(&(rows & term) & &by_taints)).collect()
                };
                by_preference.iter().map(split).collect()
            });
        let allowed = by_preference.into_iter().map(|rows| masks.intern(rows)).collect();
        Self { allowed, by_term }
    }

    /// The required constraints, and the relaxations for existing and for new nodes. Preferences
    /// drop in order: pod affinity, anti-affinity, node affinity, spread, the domains that replicas
    /// keep, `PreferNoSchedule`.
    fn relaxations(&self, own: &OwnRules) -> (Relaxation, Vec<Relaxation>, Vec<Relaxation>) {
        let (terms, spread) = (&own.preferred_terms[..], &own.preferred_spread[..]);
        let unpreferred = self.allowed.len() - 1;
        let [apart, even] = [false, true].map(|is_even| {
            let rule = |&counter| Rule { counter, kind: RuleKind::Apart { is_even } };
            own.apart.iter().map(rule).collect::<Vec<_>>()
        });
        let steps = |terms: &[Rule], spread: &[Rule], last: &[Rule]| -> Vec<_> {
            let kept = |terms: &[Rule], spread: &[Rule]| {
                [&own.required[..], &apart, terms, spread].concat()
            };
            ((0..terms.len()).map(|dropped| (0, kept(&terms[dropped..], spread))))
                .chain((0..unpreferred).map(|preference| (preference, kept(&[], spread))))
                .chain(
                    (0..spread.len()).map(|dropped| (unpreferred, kept(&[], &spread[dropped..]))),
                )
                .chain([(unpreferred, kept(&[], last))])
                .chain(
                    (0..=apart.len()).map(|dropped| {
                        (unpreferred, [&own.required[..], &apart[dropped..]].concat())
                    }),
                )
                .collect()
        };
        let relaxed = |rows: &Mask, rules: &[Rule]| Relaxation {
            rows: rows.clone(),
            rules: rules.into(),
            free: Vec::new(),
        };
        let on_existing = steps(terms, spread, &even);
        let on_existing = on_existing.iter().map(|(at, rules)| relaxed(&self.allowed[*at], rules));

        let (affinities, away): (Vec<_>, Vec<_>) =
            terms.iter().cloned().partition(Rule::is_affinity);
        let away = [&away[..], spread].concat();
        let with_free = |rows: &Mask, rules: &[Rule]| {
            let further = (0..away.len()).map(|dropped| &away[dropped..]).chain([&even[..]]);
            let free =
                further.filter(|it| !it.is_empty()).map(|it| relaxed(rows, &[rules, it].concat()));
            Relaxation { free: free.collect(), ..relaxed(rows, rules) }
        };
        let (paid, with_free) = (&steps(&affinities, &[], &[]), &with_free);
        let on_new = self.by_term.iter().flat_map(|by_preference| {
            paid.iter().flat_map(move |(at, rules)| {
                by_preference[*at].iter().map(move |rows| with_free(rows, rules))
            })
        });
        (
            relaxed(&self.allowed[unpreferred], &own.required),
            without_repeats(on_existing),
            without_repeats(on_new.filter(|relaxed| !relaxed.rows.offerings().is_empty())),
        )
    }
}

pub(crate) fn ports_clash<'p>(
    taken: impl IntoIterator<Item = &'p HostPort>,
    wanted: &[HostPort],
) -> bool {
    !wanted.is_empty() && taken.into_iter().any(|port| wanted.iter().any(|w| w.clashes_with(port)))
}
