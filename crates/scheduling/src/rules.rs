//! Reads spread constraints, pod affinity and anti-affinity as rules over tallies of pods.

use std::{cmp::Reverse, collections::HashMap};

use lifecycle_api::{
    InclusionPolicy, Pod, PodAffinityTerm, PreferredPodTerm, SpreadConstraint, WhenUnsatisfiable,
};
use lifecycle_core::{Operator, RequirementSpec};

use crate::{
    Problem,
    mask::{Mask, Masks},
    matcher::Matcher,
    selector::{PodSelector, PodSets},
};

/// A condition on the tally of a node's domain.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    pub(crate) tally: usize,
    pub(crate) test: Test,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Test {
    /// It is at most `slack` above the emptiest domain's.
    Spread { slack: usize, min_domains: usize },
    /// It is not zero. A pod that its own terms select may go anywhere while all of `first_of` are
    /// empty.
    Near { first_of: Option<Vec<usize>> },
    /// It is zero.
    Away,
}

/// What a tally counts.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Subject<'a> {
    pub(crate) key: &'a str,
    set: usize,
    /// Whether it counts the pods that refuse to be near the set, instead of the set itself.
    counts_avoiders: bool,
    /// The nodes that count for a spread constraint.
    pub(crate) nodes: Option<Mask>,
}

/// The rules that a pod states. Preferences are in the order in which they are given up.
#[derive(Default)]
pub(crate) struct OwnRules {
    pub(crate) required: Vec<Rule>,
    pub(crate) preferred_terms: Vec<Rule>,
    pub(crate) preferred_spread: Vec<Rule>,
}

/// All tallies that some rule needs.
pub(crate) struct Rulebook<'a> {
    sets: PodSets<'a>,
    pub(crate) subjects: Vec<Subject<'a>>,
    ids: HashMap<Subject<'a>, usize>,
    by_set: HashMap<usize, Vec<usize>>,
}

fn heaviest_first(terms: &[PreferredPodTerm]) -> Vec<&PodAffinityTerm> {
    let mut terms: Vec<_> = terms.iter().collect();
    terms.sort_by_key(|term| Reverse(term.weight));
    terms.into_iter().map(|preferred| &preferred.term).collect()
}

impl<'a> Rulebook<'a> {
    pub(crate) fn new(problem: &'a Problem) -> Self {
        let sets = PodSets::new(problem);
        Self { sets, subjects: Vec::new(), ids: HashMap::new(), by_set: HashMap::new() }
    }

    fn tally(&mut self, subject: Subject<'a>) -> usize {
        *self.ids.entry(subject).or_insert_with_key(|subject| {
            self.by_set.entry(subject.set).or_default().push(self.subjects.len());
            self.subjects.push(subject.clone());
            self.subjects.len() - 1
        })
    }

    fn tally_of_term(&mut self, pod: &'a Pod, term: &'a PodAffinityTerm, avoiders: bool) -> usize {
        let set = self.sets.intern(vec![PodSelector::of_term(pod, term)]);
        self.tally(Subject { key: &term.topology_key, set, counts_avoiders: avoiders, nodes: None })
    }

    /// The tallies through which the pod's required anti-affinity keeps others away.
    pub(crate) fn avoidances(&mut self, pod: &'a Pod) -> Vec<usize> {
        let terms = pod.spec.affinity.iter().flat_map(|all| &all.pod_anti_affinity.required);
        terms.map(|term| self.tally_of_term(pod, term, true)).collect()
    }

    /// The tallies that count `pod` for its labels, and the rules that others' anti-affinity puts
    /// on it. It is complete only when all pods' rules have been read.
    pub(crate) fn memberships(&self, pod: &'a Pod) -> (Vec<usize>, Vec<Rule>) {
        let (mut counted_in, mut imposed) = (Vec::new(), Vec::new());
        for &tally in self.sets.holding(pod).iter().filter_map(|set| self.by_set.get(set)).flatten()
        {
            if self.subjects[tally].counts_avoiders {
                imposed.push(Rule { tally, test: Test::Away });
            } else {
                counted_in.push(tally);
            }
        }
        (counted_in, imposed)
    }

    pub(crate) fn read(&mut self, pod: &'a Pod, matcher: &Matcher, masks: &Masks) -> OwnRules {
        let mut rules = OwnRules::default();
        for constraint in &pod.spec.spread {
            let rule = self.spread(pod, constraint, matcher, masks);
            match constraint.when_unsatisfiable {
                WhenUnsatisfiable::DoNotSchedule => rules.required.push(rule),
                WhenUnsatisfiable::ScheduleAnyway => rules.preferred_spread.push(rule),
            }
        }
        let Some(affinity) = &pod.spec.affinity else { return rules };
        rules.required.extend(self.near(pod, &affinity.pod_affinity.required));
        for term in &affinity.pod_anti_affinity.required {
            rules.required.push(self.away(pod, term));
        }
        for term in heaviest_first(&affinity.pod_affinity.preferred) {
            rules.preferred_terms.extend(self.near(pod, std::slice::from_ref(term)));
        }
        for term in heaviest_first(&affinity.pod_anti_affinity.preferred) {
            rules.preferred_terms.push(self.away(pod, term));
        }
        rules
    }

    fn away(&mut self, pod: &'a Pod, term: &'a PodAffinityTerm) -> Rule {
        Rule { tally: self.tally_of_term(pod, term, false), test: Test::Away }
    }

    /// kube-scheduler counts only the pods that match all the terms at once.
    fn near(&mut self, pod: &'a Pod, terms: &'a [PodAffinityTerm]) -> Vec<Rule> {
        if terms.is_empty() {
            return Vec::new();
        }
        let set = self.sets.intern(terms.iter().map(|t| PodSelector::of_term(pod, t)).collect());
        let subject = |key| Subject { key, set, counts_avoiders: false, nodes: None };
        let tallies: Vec<_> = terms.iter().map(|t| self.tally(subject(&t.topology_key))).collect();
        let first_of = self.sets.contains(set, pod).then(|| tallies.clone());
        let rule = |tally| Rule { tally, test: Test::Near { first_of: first_of.clone() } };
        tallies.into_iter().map(rule).collect()
    }

    fn spread(
        &mut self,
        pod: &'a Pod,
        constraint: &'a SpreadConstraint,
        matcher: &Matcher,
        masks: &Masks,
    ) -> Rule {
        let mut nodes = match constraint.node_affinity_policy {
            Some(InclusionPolicy::Ignore) => matcher.all(),
            _ => matcher.selected_by(&pod.spec),
        };
        if constraint.node_taints_policy == Some(InclusionPolicy::Honor) {
            nodes &= matcher.tolerated(&pod.spec.tolerations);
        }
        // kube-scheduler leaves out a node that lacks the key of any required constraint.
        let is_required = |other: &&SpreadConstraint| {
            other.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule
        };
        for other in pod.spec.spread.iter().filter(is_required).chain([constraint]) {
            let has_key = RequirementSpec::new(&other.topology_key, Operator::Exists, [""; 0]);
            matcher.narrow(&mut nodes, &has_key);
        }
        // It also counts no pod at all for an empty selector.
        let selector = PodSelector::of_spread(pod, constraint);
        let selector = if selector.is_blank() { selector.picking_none() } else { selector };
        let set = self.sets.intern(vec![selector]);
        let slack = (constraint.max_skew.max(1) - u32::from(self.sets.contains(set, pod))) as usize;
        let min_domains = constraint.min_domains.unwrap_or(1) as usize;
        let (key, nodes) = (&*constraint.topology_key, Some(masks.intern(nodes)));
        let tally = self.tally(Subject { key, set, counts_avoiders: false, nodes });
        Rule { tally, test: Test::Spread { slack, min_domains } }
    }
}
