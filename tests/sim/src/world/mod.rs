//! One seed's world: its pools, workloads, processes and faults, and the course of its run.
//!
//! A run has periods in which users and faults are busy. After each, the inputs stop and everything
//! must converge. In the end the workloads go, and then the pools.

mod benchmark;
mod faults;
mod ingredient;
mod oracle;
mod pools;
mod processes;
mod user;
mod workloads;

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use fastrand::Rng;
use jiff::SignedDuration;
use joiner_checker::{Checker, EndState, Terms, Violation};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use self::{Ingredient::*, processes::Processes};
pub use self::{
    benchmark::Benchmark,
    ingredient::{EXCLUDED, Ingredient, Recipe},
    pools::crds,
};
use crate::{
    api::ApiServer,
    cloud::{
        Cloud, Traits,
        catalogue::{RESERVED, TYPES, prices},
    },
    journal::{Journal, Trace},
    time::now,
};

const USER: &str = "user";
/// Longer than any fault lasts.
const FAULTS_END: Duration = Duration::from_mins(10);
/// Longer than Joiner's longest pause after a failed replacement.
const CONVERGENCE_TIMEOUT: Duration = Duration::from_hours(8);
const MONTH: Duration = Duration::from_hours(725);

pub(crate) struct World {
    recipe: Recipe,
    /// Draws the world and its inputs. Delays and Joiner's own choices use the thread's generator.
    rng: Rng,
    pub(crate) api: ApiServer,
    pub(crate) journal: Arc<Journal>,
    cloud: Arc<Cloud>,
    processes: Processes,
    /// The manifests of the pools that the user edits, as they are in Git.
    files: BTreeMap<String, Value>,
    /// The plural and the name of each workload that the user scales.
    workloads: Vec<(&'static str, String)>,
    /// The flawed pool, and what is wrong with it.
    flaws: Vec<pools::Flaw>,
    /// Numbers the user's edits and objects.
    serial: u64,
}

impl World {
    /// Starts the cluster, the cloud and Joiner, with no pool yet.
    pub(crate) fn start(seed: u64, mut recipe: Recipe, trace: Option<Trace>) -> Self {
        if recipe.has(Month) {
            // Their renewals and watches would make the run take a quarter of an hour.
            recipe.0.retain(|it| ![Standbys, SeparateProcesses].contains(it));
        }
        let mut rng = Rng::with_seed(!seed);
        let flaws = pools::draw_flaws(&recipe, &mut rng);
        let has_fixed_prices =
            ![Overlays, PriceChanges, Reservation].iter().any(|it| recipe.has(*it));
        let terms = Terms {
            launch_timeout: SignedDuration::from_mins(5),
            registration_timeout: SignedDuration::from_mins(15),
            // A silent watch is noticed after 65 seconds.
            staleness: SignedDuration::from_secs(90),
            patience: SignedDuration::from_mins(30),
            repairs: true,
            flawed_pools: flaws.iter().map(|it| it.pool()).collect(),
            crowded_pools: flaws.iter().filter(|it| it.pods() > 1).map(|it| it.pool()).collect(),
            reservation: RESERVED as usize,
            cpus: TYPES.into(),
            prices: TYPES
                .iter()
                .filter(|_| has_fixed_prices)
                .map(|it| (it.0, prices(it.1)))
                .collect(),
        };
        let (api, journal) =
            (ApiServer::new(crds()), Arc::new(Journal::new(Checker::new(terms), trace)));
        api.store().observer = Some(journal.clone());
        api.start_controller_manager();
        api.start_scheduler();
        api.start_storage();
        let notices = [
            SpotNotices,
            NearMaintenance,
            DistantMaintenance,
            MaintenanceOnNewMachines,
            StaleNotices,
        ];
        let traits = Traits {
            is_idempotent: recipe.has(IdempotentCloud),
            reports_interruptions: notices.iter().any(|it| recipe.has(*it)),
            has_reservation: recipe.has(Reservation),
            shows_new_machines_late: recipe.has(LateVisibility),
            deletes_slowly: recipe.has(SlowDeletes),
            overstates_sizes: recipe.has(OverstatedSizes),
            defects: flaws.iter().filter_map(|it| Some((it.pool(), it.defect()?))).collect(),
            uncatalogued: flaws
                .iter()
                .find(|it| **it == pools::Flaw::Uncatalogued)
                .map(|it| it.pool()),
        };
        let cloud = Cloud::start(&api, &journal, traits);
        let processes = Processes::start(&recipe, &api, &cloud, &journal);
        faults::start_releasing(&api, &journal);
        let (files, workloads) = Default::default();
        Self { recipe, rng, api, journal, cloud, processes, files, workloads, flaws, serial: 0 }
    }

    pub(crate) async fn run(&mut self) -> Result<(), Violation> {
        self.journal.input("the cluster is set up");
        self.create_pools();
        self.create_workloads();
        for period in 0..self.rng.u32(1..=2) {
            let end = Instant::now() + self.seconds(1200..7200);
            let longest = self.pick(&[60, 240, 600]);
            while Instant::now() < end {
                sleep(self.seconds(0..longest)).await;
                self.change_something();
            }
            self.resume_most_pools();
            sleep(FAULTS_END).await;
            self.cloud.state.lock().next_defect = None;
            self.converge(false).await?;
            sleep(if self.has(Month) && period == 0 { MONTH } else { self.seconds(0..7200) }).await;
            self.converge(false).await?;
        }
        self.remove_workloads();
        self.converge(false).await?;
        self.remove_pools();
        self.converge(true).await
    }

    fn change_something(&mut self) {
        // One number is drawn whatever the recipe, so that leaving an ingredient out changes little.
        let (choice, rest) = (self.rng.u64(..), self.rng.fork());
        let kept = std::mem::replace(&mut self.rng, rest);
        let mut order: Vec<_> = self.recipe.0.iter().copied().collect();
        order.sort_by_key(|it| Rng::with_seed(choice ^ *it as u64).u64(..));
        let is_scaling = self.percent(30);
        let done = order
            .into_iter()
            .filter(|_| !is_scaling)
            .find_map(|it| Some((it, self.act_as_user(it).or_else(|| self.inject(it))?)));
        let what =
            done.map_or_else(|| self.scale_something(), |(it, what)| format!("{it:?}: {what}"));
        self.journal.input(what);
        self.rng = kept;
    }

    /// Waits until all is as it should be in the end, twice in a row.
    pub(crate) async fn converge(&self, is_empty: bool) -> Result<(), Violation> {
        let (began, mut was_converged) = (Instant::now(), false);
        loop {
            sleep(Duration::from_mins(1)).await;
            let store = &*self.api.store();
            let possible = self.possible_nodes(store);
            let could_serve = |pod: &Value| oracle::could_serve(store, &possible, pod);
            let mut checker = self.journal.checker();
            checker.advance(now())?;
            match checker.check_converged(if is_empty {
                EndState::Empty
            } else {
                EndState::Working(&could_serve)
            }) {
                Ok(()) if was_converged => return Ok(()),
                Err(violation) if began.elapsed() > CONVERGENCE_TIMEOUT => return Err(violation),
                outcome => was_converged = outcome.is_ok(),
            }
        }
    }

    fn has(&self, ingredient: Ingredient) -> bool {
        self.recipe.has(ingredient)
    }

    /// Whether one object gets an ingredient that the world has. Most do.
    fn gets(&mut self, ingredient: Ingredient) -> bool {
        self.percent(70) && self.has(ingredient)
    }

    fn percent(&mut self, chance: u32) -> bool {
        self.rng.u32(..100) < chance
    }

    fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())].clone()
    }

    fn seconds(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.rng.u64(range.start * 1000..range.end * 1000))
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}
