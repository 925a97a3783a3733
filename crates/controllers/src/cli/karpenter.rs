//! Karpenter's own settings: its feature gates, its policies, and the flags that do not apply.

use clap::{Arg, ArgMatches};
use lifecycle_core::text::one_line;

use super::flag::flag;
use crate::{
    Settings,
    runtime::definition::{Field, Flag},
};

pub(super) const FLAGS: [Flag; 3] = [
    Flag(
        "feature-gates",
        Field::Gates,
        "Karpenter's feature gates: SpotToSpotConsolidation is off, and CapacityBuffer, NodeOverlay, NodeRepair, ReservedCapacity and StaticCapacity are on",
    ),
    Flag(
        "preference-policy",
        Field::Policy(["Respect", "Ignore"], |s| &mut s.ignores_preferences),
        "Whether plans follow pods' preferred affinities and spread",
    ),
    Flag(
        "min-values-policy",
        Field::Policy(["Strict", "BestEffort"], |s| &mut s.relaxes_min_values),
        "Whether a pod gets a node if its pool's minValues cannot be met",
    ),
];

type Gate = fn(&mut Settings) -> &mut bool;

const GATES: [(&str, Gate); 6] = [
    ("CapacityBuffer", |s| &mut s.capacity_buffer),
    ("NodeOverlay", |s| &mut s.node_overlay),
    ("NodeRepair", |s| &mut s.node_repair),
    ("ReservedCapacity", |s| &mut s.reserved_capacity),
    ("SpotToSpotConsolidation", |s| &mut s.spot_to_spot_consolidation),
    ("StaticCapacity", |s| &mut s.static_capacity),
];

/// Each flag that has no effect, with why.
const WITHOUT_EFFECT: [(&str, &str); 9] = [
    ("karpenter-service", "Joiner has no webhook"),
    ("enable-profiling", "Joiner has no profiling endpoint"),
    ("disable-controller-warmup", "a standby always keeps its cache current"),
    (
        "disable-cluster-state-observability",
        "the series of nodes and pods need --metrics-per-node and --metrics-per-pod",
    ),
    ("memory-limit", "Joiner has no garbage collector to tune"),
    ("cpu-requests", "Joiner does not size its workers by its CPUs"),
    ("log-output-paths", "the log goes to standard error"),
    ("log-error-output-paths", "the log goes to standard error"),
    ("ignore-dra-requests", "a pod with resource claims never gets a node"),
];

/// A list such as `A=true,B=false`.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Gates(Vec<(String, bool)>);

impl Gates {
    pub(super) fn parse(list: &str) -> Result<Self, String> {
        let entry = |text: &str| {
            let (name, value) = text.split_once('=').unwrap_or((text, ""));
            match (name.trim(), &*value.trim().to_lowercase()) {
                (name, "true" | "t" | "1") => Ok((name.to_owned(), true)),
                (name, "false" | "f" | "0") => Ok((name.to_owned(), false)),
                (name, _) => Err(one_line(&format!("write {name}=true or {name}=false"), 200)),
            }
        };
        list.split(',')
            .filter(|it| !it.trim().is_empty())
            .map(entry)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    pub(super) fn apply(&self, settings: &mut Settings) {
        for (name, is_on) in &self.0 {
            GATES
                .iter()
                .filter(|(known, _)| known == name)
                .for_each(|(_, gate)| *gate(settings) = *is_on);
        }
        let is_named = self.0.iter().any(|(name, _)| name == "NodeRepair");
        settings.repair_without_proof = is_named && settings.node_repair;
    }
}

/// Lets a command line that was written for Karpenter start Joiner.
pub(super) fn args_without_effect() -> impl Iterator<Item = Arg> {
    WITHOUT_EFFECT.iter().map(|(name, why)| {
        let arg =
            flag(name).num_args(0..=1).allow_negative_numbers(true).default_missing_value("true");
        arg.hide(true).help(format!("Karpenter's flag has no effect, because {why}"))
    })
}

/// One line for each of Karpenter's settings that was given and has no effect.
pub(super) fn notes(matches: &ArgMatches) -> Vec<String> {
    let is_given = |name| matches.get_one::<String>(name).is_some_and(|it| !it.is_empty());
    let flags = WITHOUT_EFFECT.iter().filter(|(name, _)| is_given(name)).map(|(name, why)| {
        format!("--{name} ({}) has no effect, because {why}", name.to_uppercase().replace('-', "_"))
    });
    let gates = matches.get_one::<Gates>("feature-gates").into_iter().flat_map(|it| &it.0);
    let unknown = gates.filter(|(name, _)| GATES.iter().all(|(known, _)| known != name));
    let unknown = unknown.map(|(name, _)| {
        one_line(&format!("the feature gate {name:?} is unknown, and has no effect"), 200)
    });
    flags.chain(unknown).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Controller,
        cli::{Program, tuning},
    };

    fn read(line: &str) -> Result<(Settings, Vec<String>), clap::Error> {
        let def = Controller::Disruption.definition();
        let matches = Program::of(def)
            .command()
            .no_binary_name(true)
            .try_get_matches_from(line.split('|'))?;
        Ok((tuning::settings(&[def], &matches), notes(&matches)))
    }

    #[test]
    fn gates_that_are_not_named_keep_their_defaults() {
        let usual = "CapacityBuffer NodeOverlay ReservedCapacity StaticCapacity";
        for (line, expected) in [
            (
                "--feature-gates=",
                "CapacityBuffer NodeOverlay NodeRepair ReservedCapacity StaticCapacity",
            ),
            ("--node-repair=false", usual),
            ("--feature-gates=NodeRepair=true,NodeRepair=f,Other=1", usual),
            (
                "--feature-gates| NodeRepair = True,NodeOverlay=false,CapacityBuffer=0,",
                "NodeRepair ReservedCapacity StaticCapacity",
            ),
            (
                "--node-repair|--feature-gates=NodeRepair=false,ReservedCapacity=false,SpotToSpotConsolidation=true,StaticCapacity=false",
                "CapacityBuffer NodeOverlay NodeRepair SpotToSpotConsolidation",
            ),
        ] {
            let (mut settings, _) = read(line).unwrap();
            let on: Vec<_> =
                GATES.iter().filter(|(_, gate)| *gate(&mut settings)).map(|it| it.0).collect();
            assert_eq!(on.join(" "), expected, "{line}");
        }
        assert!(
            read("--feature-gates=NodeRepair")
                .unwrap_err()
                .to_string()
                .contains("write NodeRepair=true")
        );
    }

    #[test]
    fn policies_are_read_and_other_settings_get_one_line_each() {
        let (settings, lines) = read("--preference-policy=Ignore|--memory-limit|-1|--enable-profiling|--feature-gates=A=true").unwrap();
        assert_eq!((settings.ignores_preferences, settings.relaxes_min_values), (true, false));
        let starts: Vec<_> = lines.iter().filter_map(|it| it.split(" has no").next()).collect();
        assert_eq!(
            starts,
            [
                "--enable-profiling (ENABLE_PROFILING)",
                "--memory-limit (MEMORY_LIMIT)",
                "the feature gate \"A\" is unknown, and"
            ]
        );
        assert!(read("--min-values-policy=BestEffort").unwrap().0.relaxes_min_values);
        assert!(read("--min-values-policy=Loose").is_err());
    }

    #[test]
    fn repair_needs_no_proof_only_if_it_is_asked_for() {
        let lines = ["--feature-gates=", "--node-repair", "--feature-gates=NodeRepair=true"];
        assert_eq!(lines.map(|it| read(it).unwrap().0.repair_without_proof), [false, true, true]);
    }
}
