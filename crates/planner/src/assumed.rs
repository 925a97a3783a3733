//! The pools that a plan assumes for manifests that come without any.

use std::{collections::BTreeMap, fmt::Write};

use anyhow::Result;
use cloudprovider::manifests::{self, Object};
use lifecycle_api::{Catalogue, Choice, PodSpec, keys};
use lifecycle_core::{Operator, Quantity, RequirementSpec, Resources, names};
use scheduling::Problem;

use crate::family::{Family, GENERAL, accelerator, has_accelerator};

const CATEGORY: &str = "karpenter.k8s.aws/instance-category";
const GENERATION: &str = "karpenter.k8s.aws/instance-generation";
const CPUS: &str = "karpenter.k8s.aws/instance-cpu";
/// On a smaller node the system takes much of the room, and a larger one takes many pods with it.
const SIZES: (i64, i64) = (2, 32);

/// What some pods insist on. The default is on-demand x86 without accelerators.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Needs {
    arm: bool,
    spot: bool,
    accelerator: bool,
}

/// The pools as YAML that can be applied, and as the objects in it.
#[derive(Default)]
pub(crate) struct Assumed {
    pub(crate) yaml: String,
    pub(crate) pools: Vec<Object>,
}

/// Whether the pod runs with `other` as the value of the label `key`, and not with `usual`.
fn insists(spec: &PodSpec, key: &str, [usual, other]: [&str; 2]) -> bool {
    let is_it = |name: &str| names::current_key(name) == key;
    let allows = |value| {
        let mut required = spec.affinity.iter().flat_map(|it| &it.node_affinity.required);
        spec.node_selector.iter().all(|(name, wanted)| !is_it(name) || wanted == value)
            && required.all(|required| {
                required.terms.iter().any(|term| {
                    term.match_expressions
                        .iter()
                        .all(|it| !is_it(&it.key) || it.matches(Some(value)))
                })
            })
    };
    !allows(usual) && allows(other)
}

/// One pool for most pods, and one more for each kind of pod that insists on something else.
pub(crate) fn pools(problem: &Problem, catalogue: &Catalogue) -> Result<Assumed> {
    let mut largest = BTreeMap::<_, Resources>::new();
    for replicas in problem.pods.chunk_by(|a, b| std::sync::Arc::ptr_eq(&a.pod.spec, &b.pod.spec)) {
        let spec = &replicas[0].pod.spec;
        let needs = Needs {
            arm: insists(spec, names::ARCH, ["amd64", "arm64"]),
            spot: insists(spec, keys::CAPACITY_TYPE, ["on-demand", "spot"]),
            accelerator: has_accelerator(&spec.requests),
        };
        largest.entry(needs).or_default().raise_to(&spec.requests);
    }
    if largest.is_empty() {
        largest.insert(Needs::default(), Resources::new());
    }
    let class = match catalogue.defines(CATEGORY) {
        true => "group: karpenter.k8s.aws, kind: EC2NodeClass",
        false => "group: joiner.internal, kind: ExecNodeClass",
    };
    let mut yaml = String::new();
    for (needs, mut requests) in largest {
        let mut daemons = Resources::new();
        problem.daemons.iter().for_each(|it| daemons.add(&it.spec.requests));
        daemons.retain(|name, _| ["cpu", "memory"].contains(&name));
        requests.add(&daemons);
        let special = [(needs.arm, "-arm64"), (needs.spot, "-spot"), (needs.accelerator, "-gpu")];
        let suffixes: Vec<_> = special.iter().filter(|it| it.0).map(|it| it.1).collect();
        let (name, weight) = (suffixes.concat(), 40 - 10 * suffixes.len());
        write!(
            yaml,
            "---\napiVersion: karpenter.sh/v1\nkind: NodePool\nmetadata: {{name: assumed{name}}}\n\
             spec:\n  weight: {weight}\n  template:\n    spec:\n      \
             nodeClassRef: {{{class}, name: default}}\n      requirements:\n"
        )?;
        for it in requirements(needs, &requests, catalogue) {
            let values = serde_json::to_string(&it.values)?.replace("\",\"", "\", \"");
            writeln!(
                yaml,
                "        - {{key: {}, operator: {:?}, values: {values}}}",
                it.key, it.operator
            )?;
        }
    }
    Ok(Assumed { pools: manifests::parse(yaml.as_bytes())?, yaml })
}

/// Narrows a catalogue down, but never so far that the largest pod loses its last instance type.
struct Narrowing<'a> {
    left: Vec<Choice<'a>>,
    largest: &'a Resources,
}

impl Narrowing<'_> {
    /// Returns whether it has kept only those.
    fn keep(&mut self, is_kept: impl Fn(&Choice<'_>) -> bool) -> bool {
        let served = |choices: &[Choice<'_>]| {
            let mut most = Resources::new();
            let types = choices.chunk_by(|a, b| std::ptr::eq(a.instance_type, b.instance_type));
            types.for_each(|it| most.raise_to(&it[0].instance_type.allocatable()));
            self.largest.entries().filter(|(name, it)| **it <= most.amount(name)).count()
        };
        let kept: Vec<_> = self.left.iter().copied().filter(is_kept).collect();
        let is_enough = !kept.is_empty() && served(&kept) == served(&self.left);
        if is_enough {
            self.left = kept;
        }
        is_enough
    }

    fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.left.iter().map(|it| it.instance_type.name.clone()).collect();
        names.dedup();
        names
    }
}

fn requirements(needs: Needs, largest: &Resources, catalogue: &Catalogue) -> Vec<RequirementSpec> {
    use Operator::{Gt, In, Lt, NotIn};
    let mut narrowing = Narrowing { left: catalogue.choices().collect(), largest };
    let mut all = vec![
        RequirementSpec::new(
            keys::CAPACITY_TYPE,
            In,
            [if needs.spot { "spot" } else { "on-demand" }],
        ),
        RequirementSpec::new(names::ARCH, In, [if needs.arm { "arm64" } else { "amd64" }]),
        RequirementSpec::new(CATEGORY, In, GENERAL),
        RequirementSpec::new(GENERATION, Gt, ["4"]),
        RequirementSpec::new(CPUS, Gt, [(SIZES.0 - 1).to_string()]),
        RequirementSpec::new(CPUS, Lt, [(SIZES.1 + 1).to_string()]),
    ];
    all.retain(|it| {
        let is_relevant = !needs.accelerator || ![CATEGORY, GENERATION].contains(&&*it.key);
        is_relevant && narrowing.keep(|choice| it.matches(choice.label(&it.key)))
    });

    // What the catalogue has no labels for is said by naming types.
    let before = narrowing.names();
    narrowing.keep(|it| accelerator(it.instance_type).is_some() == needs.accelerator);
    narrowing.keep(|it| Family::of(&it.instance_type.name).is_dependable());
    if !needs.accelerator {
        narrowing.keep(|it| {
            Family::of(&it.instance_type.name).category.is_none_or(|it| GENERAL.contains(&it))
        });
    }
    let cpu = |it: &Choice<'_>| it.instance_type.capacity.amount("cpu");
    narrowing.keep(|it| cpu(it) > Quantity::whole(SIZES.0 - 1));
    narrowing.keep(|it| cpu(it) <= Quantity::whole(SIZES.1));
    let kept = narrowing.names();
    let known: std::collections::HashSet<_> = kept.iter().collect();
    let dropped: Vec<_> = before.iter().filter(|it| !known.contains(it)).collect();
    all.extend(match dropped.len() {
        0 => None,
        count if count < kept.len() => {
            Some(RequirementSpec::new(names::INSTANCE_TYPE, NotIn, dropped))
        }
        _ => Some(RequirementSpec::new(names::INSTANCE_TYPE, In, &kept)),
    });
    if all.is_empty() {
        all.push(RequirementSpec::new(names::INSTANCE_TYPE, In, &kept));
    }
    all
}
