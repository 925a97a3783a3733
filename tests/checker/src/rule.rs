//! The rules, and the report of a broken one.

use std::fmt;

/// What must hold. Its `Display` is the rule in words.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "`Display` has the words")]
pub enum Rule {
    OneInstance,
    NoUnaskedRemoval,
    NoLostWrite,
    PodBudgets,
    Availability,
    Convergence,
    Limits,
    NodeBudgets,
    NoRunaway,
    Isolation,
    ShortCatalogue,
    Quiet,
    MachinesServe,
    PodsRun,
    NoPanic,
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OneInstance => "a claim has at most one instance, and an instance has a claim",
            Self::NoUnaskedRemoval => "no healthy node is removed unless a user or a policy asked",
            Self::NoLostWrite => "nothing that another writer put on a Node is lost",
            Self::PodBudgets => {
                "no pod loses its machine, its PDB or part of its grace without a real deadline"
            }
            Self::Availability => "a move that Joiner chooses takes no workload to zero",
            Self::Convergence => "once faults stop, everything converges",
            Self::Limits => "a pool's limits are never exceeded",
            Self::NodeBudgets => "disruptions never outnumber a pool's budget",
            Self::NoRunaway => "machines bought without a pod being served slow down exponentially",
            Self::Isolation => "a healthy pool makes progress whatever another does",
            Self::ShortCatalogue => "no node is replaced because of a short catalogue",
            Self::Quiet => "when inputs stop changing, purchases and evictions stop or slow down",
            Self::MachinesServe => "in the end each machine serves a pod or a policy, or is gone",
            Self::PodsRun => "in the end each pod that a healthy pool could serve is running",
            Self::NoPanic => "nothing panics",
        })
    }
}

/// A broken rule.
#[derive(Debug, Clone)]
pub struct Violation {
    /// Which one.
    pub rule: Rule,
    /// Whose history explains it: a claim's UID, a pool's name or a workload's.
    pub subject: String,
    /// What was seen.
    pub detail: String,
}

pub(crate) type Checked = Result<(), Violation>;

pub(crate) fn broken(rule: Rule, subject: &str, detail: String) -> Checked {
    Err(Violation { rule, subject: subject.into(), detail })
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "broken rule: {}\n{}", self.rule, self.detail)
    }
}

impl std::error::Error for Violation {}
