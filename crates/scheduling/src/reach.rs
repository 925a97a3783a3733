//! Finds the rows from which a pod reaches its volumes, by the rules of kube-scheduler's
//! VolumeBinding, VolumeZone and VolumeRestrictions plugins.

use std::collections::{BTreeMap, HashMap};

use fixedbitset::FixedBitSet;
use lifecycle_api::{
    NodeSelector, Pod,
    storage::{StorageClass, Volume, VolumeClaim},
};
use lifecycle_core::{Operator, RequirementSpec, names};

use crate::{
    Problem, Unsupported,
    mask::{Mask, Masks},
    matcher::Matcher,
    row_table::RowTable,
    volumes::Storage,
};

/// The sets of rows that a pod's node must be in, all of them, or why no node will do.
pub(crate) type Reach = Result<Vec<Mask>, Unsupported>;

/// The labels of a PersistentVolume that restrict it to a zone or a region.
const TOPOLOGY_LABELS: [&str; 4] = [
    names::ZONE,
    names::REGION,
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
];

/// The reach of each pending pod.
pub(crate) fn of_pods<'a>(
    problem: &'a Problem,
    bound_pods: &[Vec<&Pod>],
    storage: &'a Storage<'a>,
    (table, matcher, masks): (&'a RowTable<'a>, &'a Matcher<'a>, &'a Masks),
) -> Vec<Reach> {
    let mut finder = Finder { problem, table, matcher, classes: HashMap::new() };
    let (users, mut known) = (sole_users(problem, bound_pods, storage), HashMap::new());
    let mut of_claim = |index: usize, pod: &Pod, name: &String| {
        let (at, claim) = (storage.claim(pod, name))
            .filter(|(_, claim)| !claim.meta.is_deleting() && !claim.is_lost())
            .ok_or_else(|| Unsupported::MissingVolumeClaim(name.clone()))?;
        let suffix = name.strip_prefix(&pod.meta.name).and_then(|rest| rest.strip_prefix('-'));
        let is_ephemeral = pod.spec.ephemeral_volumes.iter().any(|it| Some(&**it) == suffix);
        if is_ephemeral && !claim.meta.owners.iter().any(|owner| owner.uid == pod.meta.uid) {
            return Err(Unsupported::ForeignVolumeClaim(name.clone()));
        }
        if users.get(&at).is_some_and(|&user| user != Some(index)) {
            return Err(Unsupported::VolumeClaimInUse(name.clone()));
        }
        // The successor of an evicted pod gets a new ephemeral volume, wherever the old one is.
        let is_remade = is_ephemeral && !pod.node_name.is_empty();
        let find = || {
            let rows = match (storage.class_of(claim), claim.volume_name()) {
                (Some(class), _) if is_remade => finder.of_unbound(claim, class),
                (_, Some(_)) => match storage.volume_of(claim) {
                    None => return Err(Unsupported::MissingVolume(name.clone())),
                    Some(volume) if claim.is_bound() => finder.of_bound(volume),
                    Some(_) => return Err(Unsupported::UnboundVolumeClaim(name.clone())),
                },
                (None, None) => return Err(Unsupported::MissingStorageClass(name.clone())),
                (Some(class), None) if class.waits_for_pod() => match claim.selected_node() {
                    Some(node) => table.rows_where(|row| table.name(row) == node),
                    None => finder.of_unbound(claim, class),
                },
                (Some(_), None) => return Err(Unsupported::UnboundVolumeClaim(name.clone())),
            };
            Ok(masks.intern(rows))
        };
        known.entry((at, is_remade)).or_insert_with(find).clone()
    };
    let pods = problem.pods.iter().map(|pending| &*pending.pod).enumerate();
    pods.map(|(at, pod)| pod.volume_claims.iter().map(|name| of_claim(at, pod, name)).collect())
        .collect()
}

/// The pending pod that gets each `ReadWriteOncePod` claim; `None` if a bound pod keeps it.
fn sole_users(
    problem: &Problem,
    bound_pods: &[Vec<&Pod>],
    storage: &Storage,
) -> HashMap<usize, Option<usize>> {
    let mut users = HashMap::new();
    if !problem.volume_claims.iter().any(|claim| claim.is_for_one_pod()) {
        return users;
    }
    let staying = bound_pods.iter().flatten().filter(|pod| !pod.meta.is_deleting());
    let pending = problem.pods.iter().enumerate().map(|(at, pending)| (Some(at), &*pending.pod));
    // A pod that is moving off a node has the claim already, so it comes before those that wait.
    let (waiting, moving): (Vec<_>, Vec<_>) = pending.partition(|it| it.1.node_name.is_empty());
    for (user, pod) in staying.map(|&pod| (None, pod)).chain(moving).chain(waiting) {
        let claims = pod.volume_claims.iter().filter_map(|name| storage.claim(pod, name));
        for (at, _) in claims.filter(|(_, claim)| claim.is_for_one_pod()) {
            users.entry(at).or_insert(user);
        }
    }
    users
}

/// What a StorageClass offers to an unbound claim.
struct ClassSupply<'a> {
    /// The rows on which a new volume of the class can appear.
    new_volumes: FixedBitSet,
    available: Vec<&'a Volume>,
    /// The available volumes that earlier claims are expected to get.
    taken: FixedBitSet,
    /// The rows that reach any of some available volumes, by their indices.
    known: HashMap<Vec<usize>, FixedBitSet>,
    searches: Vec<Search<'a>>,
}

/// The search for a volume that all claims which ask for the same share.
struct Search<'a> {
    claim: &'a VolumeClaim,
    /// The available volumes before this one are taken or do not suit.
    next: usize,
    /// The rows that reach a suitable volume.
    rows: FixedBitSet,
}

struct Finder<'a> {
    problem: &'a Problem,
    table: &'a RowTable<'a>,
    matcher: &'a Matcher<'a>,
    classes: HashMap<&'a str, ClassSupply<'a>>,
}

fn absent(key: &str) -> RequirementSpec {
    RequirementSpec::new(key, Operator::DoesNotExist, [""; 0])
}

fn rewritten(selector: &NodeSelector, change: impl Fn(&mut RequirementSpec)) -> NodeSelector {
    let mut selector = selector.clone();
    selector.terms.iter_mut().flat_map(|term| &mut term.match_expressions).for_each(change);
    selector
}

impl<'a> Finder<'a> {
    fn meeting(&self, specs: impl IntoIterator<Item = RequirementSpec>) -> FixedBitSet {
        let mut rows = self.matcher.all();
        specs.into_iter().for_each(|spec| self.matcher.narrow(&mut rows, &spec));
        rows
    }

    /// The rows that `selector` picks. Catalogues often leave out the region, so a starting node
    /// without one is taken to be in the volume's.
    fn selected_by(&self, selector: Option<&NodeSelector>) -> FixedBitSet {
        let Some(selector) = selector else { return self.matcher.all() };
        let without_region = rewritten(selector, |spec| {
            if names::current_key(&spec.key) == names::REGION {
                *spec = absent(&spec.key);
            }
        });
        let assumed = &self.matcher.any_term(&without_region) & &self.table.starting;
        &self.matcher.any_term(selector) | &assumed
    }

    fn of_bound(&self, volume: &Volume) -> FixedBitSet {
        // The scheduler translates an in-tree disk's deprecated keys, so no node needs to have them.
        let translate =
            |spec: &mut RequirementSpec| spec.key = names::current_key(&spec.key).into();
        let translated = volume.reachable_from().filter(|_| volume.is_migrated());
        let translated = translated.map(|selector| rewritten(selector, translate));
        let mut rows = self.selected_by(translated.as_ref().or(volume.reachable_from()));
        for key in TOPOLOGY_LABELS {
            let Some(listed) = volume.meta.labels.get(key) else { continue };
            let one_of = |key| RequirementSpec::new(key, Operator::In, listed.split("__"));
            let mut allowed = self.meeting([one_of(key)]);
            allowed |= self.meeting([absent(key), one_of(names::current_key(key))]);
            // VolumeZone passes a node that has no topology label at all.
            allowed |= self.meeting(TOPOLOGY_LABELS.map(absent));
            if names::current_key(key) == names::REGION {
                allowed |= &self.meeting([absent(key)]) & &self.table.starting;
            }
            rows &= allowed;
        }
        rows
    }

    /// The rows that reach any of `volumes`.
    fn of_any<'v>(&self, volumes: impl Iterator<Item = &'v Volume>) -> FixedBitSet {
        let mut rows = FixedBitSet::with_capacity(self.table.len());
        // Local volumes each name one host. Matching them all at once takes one pass over the rows.
        let mut values = BTreeMap::<_, Vec<_>>::new();
        for volume in volumes {
            let Some(selector) = volume.reachable_from() else { return self.matcher.all() };
            for term in &selector.terms {
                match &term.match_expressions[..] {
                    [only] if only.operator == Operator::In && term.match_fields.is_empty() => {
                        values.entry(&only.key).or_default().extend(&only.values);
                    }
                    _ => rows |= self.matcher.term(term),
                }
            }
        }
        for (key, values) in values {
            rows |= self.meeting([RequirementSpec::new(key, Operator::In, values)]);
        }
        rows
    }

    fn supply_of(&self, class: &StorageClass) -> ClassSupply<'a> {
        let volumes = self.problem.volumes.iter().map(|volume| &**volume);
        let volumes: Vec<_> =
            volumes.filter(|v| v.class_name() == Some(&class.meta.name)).collect();
        let mut new_volumes = self.selected_by(class.reachable_from().as_ref());
        if !class.provisions() {
            // An agent publishes the local disks of each node as it starts. Nothing adds others.
            new_volumes &= &self.table.starting;
            new_volumes.difference_with(&self.of_any(volumes.iter().copied()));
            if !volumes.is_empty() && !volumes.iter().any(|volume| volume.is_node_local()) {
                new_volumes.clear();
            }
        }
        let mut available: Vec<_> = volumes.into_iter().filter(|it| it.is_available()).collect();
        available.sort_by_key(|volume| (volume.size(), &volume.meta.name));
        let taken = FixedBitSet::with_capacity(available.len());
        ClassSupply { new_volumes, available, taken, known: HashMap::new(), searches: Vec::new() }
    }

    /// The rows that reach an available volume for `claim`, or on which one can appear.
    fn of_unbound(&mut self, claim: &'a VolumeClaim, class: &'a StorageClass) -> FixedBitSet {
        let name = &*class.meta.name;
        let mut supply = self.classes.remove(name).unwrap_or_else(|| self.supply_of(class));
        let ClassSupply { new_volumes, available, taken, known, searches } = &mut supply;
        let mut rows = new_volumes.clone();
        if !available.is_empty() {
            let suits = |at: &usize| available[*at].satisfies(claim);
            let shared = searches.iter().rposition(|it| it.claim.asks_for_the_same(claim));
            let position = shared.unwrap_or_else(|| {
                let suitable = known.entry((0..available.len()).filter(suits).collect());
                let rows = suitable.or_insert_with_key(|all: &Vec<usize>| {
                    self.of_any(all.iter().map(|&at| available[at]))
                });
                searches.push(Search { claim, next: 0, rows: rows.clone() });
                searches.len() - 1
            });
            // A volume serves one claim. The scheduler picks which, so this only keeps count.
            let search = &mut searches[position];
            let smallest = (search.next..available.len()).find(|at| !taken[*at] && suits(at));
            search.next = smallest.unwrap_or(available.len());
            if let Some(smallest) = smallest {
                taken.insert(smallest);
                rows |= &search.rows;
            }
        }
        self.classes.insert(name, supply);
        rows
    }
}
