//! Sorts pending pods into families, which obey the same rules, and classes, which are also the
//! same size.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    hash::Hash,
};

use fixedbitset::FixedBitSet;
use lifecycle_api::{HostPort, NodeSelector, Pod};
use lifecycle_core::names;

use crate::{
    Unsupported,
    amounts::{self, Amounts},
    mask::Mask,
    rules::{OwnRules, Rule, Rulebook, Test},
    solve::Setting,
    volumes::Attachment,
};

/// What a pod asks with some of its preferences given up.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Level {
    pub(crate) rows: Mask,
    pub(crate) rules: Vec<Rule>,
}

/// All that a pod asks, apart from its size.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Family<'a> {
    /// What is strictly required.
    pub(crate) required: Level,
    /// What to try on existing nodes, most demanding first.
    pub(crate) on_existing: Vec<Level>,
    /// What to try on new nodes, most demanding first.
    pub(crate) on_new: Vec<Level>,
    pub(crate) counted_in: Vec<usize>,
    pub(crate) ports: &'a [HostPort],
    /// Volumes that other pods use too, which a node attaches only once.
    pub(crate) shared_volumes: Vec<Attachment>,
    /// Whether a node's domains matter to it or to those that count it.
    pub(crate) pins_cell: bool,
    /// Whether some pod wants to be on its very node.
    pub(crate) expects_guests: bool,
    pub(crate) turn: Turn,
}

/// When a family is placed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Turn {
    /// It may need a node for each pod, so it opens the nodes that the others can join.
    Solitary,
    /// It is spread over nodes.
    Sparse,
    /// It depends on other pods, or others depend on it.
    Entangled,
    /// It waits for the pods that it wants to be near.
    Follower,
    /// Only its size and its node matter, so it can be packed for price.
    Free,
}

/// Pods that are interchangeable.
pub(crate) struct Class {
    pub(crate) family: usize,
    pub(crate) need: Amounts,
    pub(crate) pods: Vec<usize>,
}

pub(crate) struct Demand<'a> {
    pub(crate) families: Vec<Family<'a>>,
    /// For each family, the least and the mean that its pods need.
    pub(crate) sizes: Vec<(Amounts, Vec<f64>)>,
    /// In the order of placing.
    pub(crate) classes: Vec<Class>,
    pub(crate) unsupported: Vec<(usize, Unsupported)>,
}

/// Pods that are written alike, apart from their requests.
struct Profile<'a> {
    pod: &'a Pod,
    reach: Vec<&'a NodeSelector>,
    shared_volumes: Vec<Attachment>,
}

/// The rows that a pod may use. Each list has an entry for each preferred node affinity term,
/// heaviest first, and a last one for none.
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
    /// `rulebook` must already know the anti-affinity of the bound pods.
    pub(crate) fn new(setting: &Setting<'a>, rulebook: &mut Rulebook<'a>) -> Self {
        let (profiles, sized, unsupported) = profiles(setting);
        let (families, family_of) = families(setting, rulebook, &profiles);

        let mut classes: Vec<Class> = Vec::new();
        let mut ids = HashMap::new();
        for (pod, profile, need) in sized {
            let at = *ids.entry((family_of[profile], need)).or_insert_with_key(|(family, need)| {
                classes.push(Class { family: *family, need: need.clone(), pods: Vec::new() });
                classes.len() - 1
            });
            classes[at].pods.push(pod);
        }
        let breadth: Vec<_> = families.iter().map(|f| f.required.rows.offers().len()).collect();
        classes.sort_by_cached_key(|class| {
            (families[class.family].turn, breadth[class.family], Reverse(class.need.clone()))
        });

        let width = setting.dimensions.len();
        let mut sizes = vec![(vec![i64::MAX; width], vec![0.0; width]); families.len()];
        let mut counts = vec![0; families.len()];
        classes.iter().for_each(|class| counts[class.family] += class.pods.len());
        for class in &classes {
            let (least, mean) = &mut sizes[class.family];
            amounts::combine(least, &class.need, i64::min);
            let share = class.pods.len() as f64 / counts[class.family] as f64;
            mean.iter_mut().zip(&class.need).for_each(|(mean, &need)| *mean += need as f64 * share);
        }
        Self { families, sizes, classes, unsupported }
    }
}

/// A pod, its profile and its size.
type SizedPod = (usize, usize, Amounts);

fn profiles<'a>(
    setting: &Setting<'a>,
) -> (Vec<Profile<'a>>, Vec<SizedPod>, Vec<(usize, Unsupported)>) {
    let &Setting { problem, dimensions, storage, .. } = setting;
    let pods = || problem.pods.iter().map(|pending| &*pending.pod);
    let mut users = HashMap::<_, usize>::new();
    for pod in pods().chain(setting.residents.iter().flatten().copied()) {
        storage
            .attachments(pod, dimensions)
            .into_iter()
            .for_each(|a| *users.entry(a).or_default() += 1);
    }

    let (mut profiles, mut sized, mut unsupported) = (Vec::new(), Vec::new(), Vec::new());
    let mut ids = HashMap::new();
    for (index, pod) in pods().enumerate() {
        let reach = match storage.reach(pod) {
            _ if pod.meta.unreadable.is_some() => Err(Unsupported::Unreadable),
            _ if pod.spec.has_resource_claims => Err(Unsupported::ResourceClaim),
            reach => reach,
        };
        let Ok(reach) = reach.map_err(|why| unsupported.push((index, why))) else { continue };
        let mut need = dimensions.need(&pod.spec.requests);
        let (shared_volumes, own): (Vec<_>, Vec<_>) =
            storage.attachments(pod, dimensions).into_iter().partition(|a| users.get(a) > Some(&1));
        own.iter().for_each(|attachment| need[attachment.dimension] += 1);

        let spec = &*pod.spec;
        let identity = (&pod.meta.namespace, &pod.meta.labels);
        let wishes = (&spec.node_selector, &spec.affinity, &spec.spread, &spec.tolerations);
        let key = (identity, wishes, &spec.host_ports, reach, shared_volumes);
        let profile = *ids.entry(key).or_insert_with_key(|(.., reach, shared)| {
            profiles.push(Profile { pod, reach: reach.clone(), shared_volumes: shared.clone() });
            profiles.len() - 1
        });
        sized.push((index, profile, need));
    }
    (profiles, sized, unsupported)
}

/// The distinct families, and which of them each profile belongs to.
fn families<'a>(
    setting: &Setting<'a>,
    rulebook: &mut Rulebook<'a>,
    profiles: &[Profile<'a>],
) -> (Vec<Family<'a>>, Vec<usize>) {
    let read = |&Profile { pod, .. }: &Profile<'a>| {
        (rulebook.read(pod, setting.matcher, setting.masks), rulebook.avoidances(pod))
    };
    let stated: Vec<_> = profiles.iter().map(read).collect();
    let mut sought = FixedBitSet::with_capacity(rulebook.subjects.len());
    let rules = stated.iter().flat_map(|(own, _)| own.required.iter().chain(&own.preferred_terms));
    sought.extend(rules.filter(|rule| matches!(rule.test, Test::Near { .. })).map(|r| r.tally));
    let is_host = |tally: usize| rulebook.subjects[tally].key == names::HOSTNAME;

    let (mut families, mut ids, mut choices) = (Vec::new(), HashMap::new(), HashMap::new());
    let mut family_of = Vec::with_capacity(profiles.len());
    for (profile, (mut own, avoidances)) in profiles.iter().zip(stated) {
        let spec = &*profile.pod.spec;
        let (mut counted_in, imposed) = rulebook.memberships(profile.pod);
        counted_in.extend(avoidances);
        own.required.extend(imposed);
        let node_affinity = spec.affinity.as_ref().map(|affinity| &affinity.node_affinity);
        let key = (&spec.node_selector, node_affinity, &spec.tolerations, &spec.host_ports);
        let nodes = (choices.entry((key, &profile.reach)))
            .or_insert_with(|| NodeChoices::new(setting, profile));

        let rules = || own.required.iter().chain(&own.preferred_terms).chain(&own.preferred_spread);
        let is_solitary = |r: &Rule| is_host(r.tally) && r.test == Test::Away;
        let is_sparse = |r: &Rule| is_host(r.tally) && matches!(r.test, Test::Spread { .. });
        let is_sought = counted_in.iter().any(|&tally| sought[tally]);
        let turn = if rules().any(|rule| rule.test == Test::Near { first_of: None }) {
            Turn::Follower
        } else if !spec.host_ports.is_empty() || rules().any(is_solitary) {
            Turn::Solitary
        } else if rules().any(is_sparse) {
            Turn::Sparse
        } else if is_sought || rules().next().is_some() || !profile.shared_volumes.is_empty() {
            Turn::Entangled
        } else {
            Turn::Free
        };
        let (required, on_existing, on_new) = nodes.levels(&own);
        let family = Family {
            required,
            on_existing,
            on_new,
            ports: &spec.host_ports,
            shared_volumes: profile.shared_volumes.clone(),
            pins_cell: !rules().map(|r| r.tally).chain(counted_in.iter().copied()).all(is_host),
            expects_guests: counted_in.iter().any(|&tally| sought[tally] && is_host(tally)),
            counted_in,
            turn,
        };
        family_of.push(*ids.entry(family).or_insert_with_key(|family| {
            families.push(family.clone());
            families.len() - 1
        }));
    }
    (families, family_of)
}

impl NodeChoices {
    fn new(setting: &Setting, profile: &Profile) -> Self {
        let (matcher, masks, spec) = (setting.matcher, setting.masks, &*profile.pod.spec);
        let mut allowed = &matcher.selected_by(spec) & &matcher.tolerated(&spec.tolerations);
        profile.reach.iter().for_each(|reach| allowed &= matcher.any_term(reach));
        for (daemon, rows) in setting.problem.daemons.iter().zip(&setting.sites.daemon_rows) {
            if clash(&daemon.spec.host_ports, &spec.host_ports) {
                allowed.difference_with(rows);
            }
        }
        let mut preferred: Vec<_> =
            spec.affinity.iter().flat_map(|affinity| &affinity.node_affinity.preferred).collect();
        preferred.sort_by_key(|term| Reverse(term.weight));
        let mut by_preference: Vec<_> =
            preferred.iter().map(|term| &allowed & &matcher.term(&term.preference)).collect();
        by_preference.push(allowed);

        let terms = match crate::matcher::required_terms(spec) {
            Some(required) => required.terms.iter().map(|term| matcher.term(term)).collect(),
            None => vec![matcher.all()],
        };
        let by_term = [matcher.welcoming(&spec.tolerations), matcher.all()].map(|by_taints| {
            let split = |rows: &FixedBitSet| {
                terms.iter().map(|term| masks.intern(&(rows & term) & &by_taints)).collect()
            };
            by_preference.iter().map(split).collect()
        });
        Self {
            allowed: by_preference.into_iter().map(|rows| masks.intern(rows)).collect(),
            by_term,
        }
    }

    /// What is required, what to try on existing nodes, and what to try on new ones. Preferences
    /// go one at a time: pod affinity, anti-affinity, node affinity, spread, `PreferNoSchedule`.
    fn levels(&self, own: &OwnRules) -> (Level, Vec<Level>, Vec<Level>) {
        let (terms, spread) = (&own.preferred_terms[..], &own.preferred_spread[..]);
        let unpreferred = self.allowed.len() - 1;
        let kept = |terms: &[Rule], spread: &[Rule]| [&own.required[..], terms, spread].concat();
        let steps: Vec<_> = ((0..terms.len()).map(|dropped| (0, kept(&terms[dropped..], spread))))
            .chain((0..unpreferred).map(|preference| (preference, kept(&[], spread))))
            .chain((0..=spread.len()).map(|dropped| (unpreferred, kept(&[], &spread[dropped..]))))
            .collect();
        let level =
            |rows: &Mask, rules: &Vec<Rule>| Level { rows: rows.clone(), rules: rules.clone() };
        let on_existing = steps.iter().map(|(at, rules)| level(&self.allowed[*at], rules));
        let on_new = self.by_term.iter().flat_map(|by_preference| {
            steps.iter().flat_map(move |(at, rules)| {
                by_preference[*at].iter().map(move |rows| level(rows, rules))
            })
        });
        (
            level(&self.allowed[unpreferred], &own.required),
            without_repeats(on_existing),
            without_repeats(on_new.filter(|level| !level.rows.offers().is_empty())),
        )
    }
}

pub(crate) fn clash<'p>(
    taken: impl IntoIterator<Item = &'p HostPort>,
    wanted: &[HostPort],
) -> bool {
    !wanted.is_empty() && taken.into_iter().any(|port| wanted.iter().any(|w| w.clashes_with(port)))
}
