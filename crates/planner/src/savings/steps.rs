//! Prices each step beyond like for like, and each protection, by searching again with only that
//! changed.

use controllers::inspect::{Protection, Survey};
use serde::Serialize;

use super::{
    HOURS_PER_MONTH,
    groups::Group,
    search::{Search, TOO_LARGE, Terms},
};

/// Something more to allow.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Step {
    name: &'static str,
    #[serde(skip)]
    pub(super) title: &'static str,
    /// What must be true for it, or why it has no price.
    pub(super) assumes: &'static str,
    price_per_hour: Option<f64>,
    pub(super) price_per_month: Option<f64>,
    /// What it saves beyond like for like.
    pub(super) saving_per_month: Option<f64>,
}

/// What one kind of protection adds to the bill.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Cost {
    name: &'static str,
    #[serde(skip)]
    pub(super) title: &'static str,
    /// How many nodes it applies to.
    pub(super) nodes: usize,
    pub(super) cost_per_month: f64,
}

pub(super) struct Pricer<'a> {
    pub(super) survey: &'a Survey,
    pub(super) groups: &'a [Group],
    /// Like for like: the price per hour, what that saves, and how many offerings it could launch.
    pub(super) price: f64,
    pub(super) saving: f64,
    pub(super) offerings: usize,
}

impl Pricer<'_> {
    fn search(&self, terms: Terms) -> Result<Search<'_>, &'static str> {
        Search::new(self.survey, self.groups, terms).ok_or(TOO_LARGE)
    }

    /// The search is not exhaustive, but the moves of like for like are open under any terms.
    fn further_saving(&self, search: Search<'_>) -> f64 {
        (search.run().saving() - self.saving).max(0.0)
    }

    fn step(
        &self,
        [name, title, assumes]: [&'static str; 3],
        saving: Result<f64, &'static str>,
    ) -> Step {
        let (assumes, saving) = (saving.err().unwrap_or(assumes), saving.ok());
        let price_per_hour = saving.map(|it| self.price - it);
        let [price_per_month, saving_per_month] =
            [price_per_hour, saving].map(|it| Some(it? * HOURS_PER_MONTH));
        Step { name, title, assumes, price_per_hour, price_per_month, saving_per_month }
    }

    pub(super) fn steps(&self) -> Vec<Step> {
        if self.groups.is_empty() {
            return Vec::new();
        }
        let (mut steps, mut savings, same) = (Vec::new(), Vec::new(), Terms::default());
        let processors = match self.groups.iter().any(|it| it.is_burstable()) {
            true => {
                "Pods run as well on other current processors, and need no local disk. Burstable groups may get other burstable types, with fewer CPU credits."
            }
            false => "Pods run as well on other current processors, and need no local disk.",
        };
        for (terms, [name, title, assumes, lacking]) in [
            (
                Terms { other_families: true, ..same },
                [
                    "otherFamilies",
                    "Other families",
                    processors,
                    "The catalogue has no other comparable family.",
                ],
            ),
            (
                Terms { arm: true, ..same },
                [
                    "arm",
                    "ARM",
                    "Every image has an arm64 build, unless its pod selects an architecture.",
                    "The catalogue has no further comparable ARM type.",
                ],
            ),
            (
                Terms { spot: true, ..same },
                [
                    "spot",
                    "Spot",
                    "Every pod may be interrupted, unless it selects a capacity type. Spot prices change.",
                    "The catalogue has no further spot price for these families.",
                ],
            ),
        ] {
            let saving = self.search(terms).and_then(|it| {
                if it.offerings() > self.offerings {
                    Ok(self.further_saving(it))
                } else {
                    Err(lacking)
                }
            });
            savings.extend(saving);
            steps.push(self.step([name, title, assumes], saving));
        }
        if savings.len() > 1 {
            let all = self.search(Terms { other_families: true, arm: true, spot: true, ..same });
            let saving = all.map(|it| savings.into_iter().fold(self.further_saving(it), f64::max));
            steps.push(self.step(["all", "All together", "All of the above."], saving));
        }
        if !self.survey.fleet.problem.pools.is_empty() {
            let saving =
                self.search(Terms { uses_pools: true, ..same }).map(|it| self.further_saving(it));
            let assumes = "The node groups' pods run on whatever your pools allow, in any zone.";
            steps.push(self.step(["pools", "Your pools", assumes], saving));
        }
        steps
    }

    pub(super) fn protections(&self) -> Vec<Cost> {
        let nodes = &self.survey.nodes;
        let lifting = |kind| {
            let kept = nodes.iter().filter(|it| it.protections.contains(&kind));
            (Terms { lifted: Some(kind), ..Terms::default() }, Vec::from_iter(kept))
        };
        let spread = self.groups.iter().filter(|it| it.zones.len() > 1);
        let zones = (
            Terms { any_zone: true, ..Terms::default() },
            spread.flat_map(|it| it.zones.values().flatten()).map(|&at| &nodes[at]).collect(),
        );
        let all = [
            ("annotations", "Annotations that forbid disruption", lifting(Protection::Annotation)),
            ("podDisruptionBudgets", "PodDisruptionBudgets", lifting(Protection::DisruptionBudget)),
            (
                "availability",
                "Single replicas, pods without a controller and local data",
                lifting(Protection::Availability),
            ),
            ("jobs", "Jobs that are left to finish", lifting(Protection::Job)),
            ("zones", "Each pod stays in its zone", zones),
        ];
        let applying = all.into_iter().filter(|(.., (_, kept))| !kept.is_empty());
        let costs = applying.filter_map(|(name, title, (terms, kept))| {
            // Anything beyond these nodes' price is the luck of another search.
            let most = kept.iter().filter_map(|it| it.price).fold(0.0, |sum, it| sum + it);
            let cost = self.further_saving(self.search(terms).ok()?).min(most);
            Some(Cost { name, title, nodes: kept.len(), cost_per_month: cost * HOURS_PER_MONTH })
        });
        costs.collect()
    }
}
