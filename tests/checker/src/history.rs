//! The recent past of a claim, a pool or a workload, to explain a violation.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use crate::{
    Checker, Entry, Fact, Kind, Object,
    keys::{DISRUPTION_MARK, GENERATION, INSTANCE_TYPE},
};

/// Entries are kept as they are, and turned into text only after a violation.
const MAX_ENTRIES: usize = 30_000;
const MAX_LINES: usize = 120;

impl Checker {
    /// The UID of the claim that a machine was made for.
    pub(crate) fn subject_of<'a>(&'a self, machine: &'a str) -> &'a str {
        self.machines.get(machine).map_or(machine, |machine| &machine.claim_uid)
    }

    pub(crate) fn record(&mut self, entry: &Entry) {
        if self.history.len() == MAX_ENTRIES {
            self.history.pop_front();
        }
        self.history.push_back(entry.clone());
    }

    /// The end of a subject's history. A claim's includes that of the claims that shared its ID.
    pub fn history_of(&self, subject: &str) -> Vec<String> {
        let own = self.machines.values().filter(|it| it.claim_uid == subject);
        let sharing = own
            .flat_map(|own| self.machines.values().filter(|it| it.provider_id == own.provider_id));
        let subjects: BTreeSet<_> = sharing.map(|it| &*it.claim_uid).chain([subject]).collect();
        let pool = self.tracked_claims.get(subject).and_then(|it| it.claim.pool());
        let (mut lines, mut latest) = (Vec::new(), HashMap::new());
        for entry in &self.history {
            let is_meant = |it: &str| subjects.contains(it);
            let (about, text) = match &entry.fact {
                Fact::Changed { kind, object, is_gone } => {
                    let text = self.describe_change(*kind, object, *is_gone, &is_meant, pool);
                    (Some((*kind, object.name())), text)
                }
                Fact::Input { what } => (None, Some(format!("input: {what}"))),
                fact => {
                    let is_shown = self.subjects_of(fact).into_iter().any(|it| {
                        is_meant(it) || Some(it) == pool && matches!(fact, Fact::Paused { .. })
                    });
                    (None, is_shown.then(|| format!("{fact:?}")))
                }
            };
            let Some(text) = text else { continue };
            if latest.insert(about, text.clone()).as_ref() != Some(&text) {
                lines.push(format!("{:.3} #{} {text}", entry.at, entry.revision));
            }
        }
        lines.split_off(lines.len().saturating_sub(MAX_LINES))
    }

    fn subjects_of<'a>(&'a self, fact: &'a Fact) -> Vec<&'a str> {
        match fact {
            Fact::Changed { .. } | Fact::Input { .. } => Vec::new(),
            Fact::Launched { pool, claim_uid, .. } => vec![pool, claim_uid],
            Fact::UserDeleting { claim_uid } => vec![claim_uid],
            Fact::Ended { machine, .. }
            | Fact::Notice { machine, .. }
            | Fact::FalselyNotFound { machine }
            | Fact::MachineDeleted { machine }
            | Fact::Released { node: machine } => vec![self.subject_of(machine)],
            Fact::PodDeleted { pod } | Fact::PodEvicted { pod } => {
                let pod = self.placed.get(pod).into_iter();
                pod.flat_map(|it| it.label("app").into_iter().chain([self.subject_of(it.host())]))
                    .collect()
            }
            Fact::ScaledToZero { app } => vec![app],
            Fact::NewImage { class, .. } => vec![class],
            Fact::PoolEdited { pool } | Fact::Paused { pool, .. } => vec![pool],
        }
    }

    /// A line about the change, if it concerns a subject. `pool` is that of a subject's claim.
    fn describe_change(
        &self,
        kind: Kind,
        object: &Value,
        is_gone: bool,
        is_meant: &dyn Fn(&str) -> bool,
        pool: Option<&str>,
    ) -> Option<String> {
        let name = object.name();
        let details = match kind {
            Kind::Node if is_meant(self.subject_of(name)) => describe(object),
            Kind::Pod
                if object.label("app").is_some_and(is_meant)
                    || is_meant(self.subject_of(object.host())) =>
            {
                format!("{} on [{}]", object.text("/status/phase"), object.host())
            }
            Kind::NodeClaim | Kind::Machine if is_meant(object.uid()) => describe(object),
            Kind::NodeClaim | Kind::Machine if object.pool().is_some_and(is_meant) => {
                let [size, generation] =
                    [INSTANCE_TYPE, GENERATION].map(|key| object.label(key).unwrap_or("-"));
                let mark = object.annotation(DISRUPTION_MARK).unwrap_or("-");
                format!("size={size} generation={generation} mark={mark}")
            }
            Kind::NodePool | Kind::Provisioner if is_meant(name) => {
                let conditions = object.items("/status/conditions").iter();
                let failing = conditions.filter(|it| it["status"] == "False");
                let note: Vec<_> = failing.map(|it| it.text("/message")).collect();
                let generation = object.at("/metadata/generation");
                format!("generation={generation} {} {note:?}", object.at("/status/resources"))
            }
            Kind::NodePool | Kind::Provisioner if Some(name) == pool => object["spec"].to_string(),
            _ => return None,
        };
        let stage = match (is_gone, object.is_deleting()) {
            (true, _) => " gone",
            (false, true) => " deleting",
            (false, false) => "",
        };
        Some(format!("{kind:?} {name}{stage} {details}"))
    }

    /// What Joiner's log calls the subject.
    pub fn names_of(&self, subject: &str) -> Vec<String> {
        match self.tracked_claims.get(subject) {
            Some(tracked) => {
                tracked.machines.iter().cloned().chain([tracked.claim.name().into()]).collect()
            }
            None => vec![subject.into()],
        }
    }
}

/// The parts of a claim or a Node that the rules are about.
fn describe(object: &Value) -> String {
    let list = |pointer, key| {
        object.items(pointer).iter().map(|item| item.text(key).to_owned()).collect::<Vec<_>>()
    };
    let annotations = object["metadata"]["annotations"].as_object().into_iter().flatten();
    let notes = annotations
        .filter_map(|(key, value)| Some(format!("{}={value}", key.strip_prefix("joiner/")?)));
    let conditions = object
        .items("/status/conditions")
        .iter()
        .filter(|it| !it.text("/type").ends_with("Pressure"));
    let parts = [
        ("id", vec![[object.text("/spec/providerID"), object.text("/status/providerID")].concat()]),
        ("finalizers", list("/metadata/finalizers", "")),
        ("owners", list("/metadata/ownerReferences", "/name")),
        ("taints", list("/spec/taints", "/key")),
        (
            "conditions",
            conditions.map(|it| format!("{}={}", it.text("/type"), it.text("/status"))).collect(),
        ),
        ("notes", notes.collect()),
    ];
    let parts = parts.into_iter().map(|(name, items)| (name, items.join(" ")));
    let shown = parts.filter(|(_, items)| !items.is_empty());
    shown.map(|(name, items)| format!("{name}[{items}]")).collect::<Vec<_>>().join(" ")
}
