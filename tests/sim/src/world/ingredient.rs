//! What a world can be made of.

use std::collections::BTreeSet;

use fastrand::Rng;

macro_rules! ingredients {
    ($($(#[doc = $doc:literal])+ $name:ident = $odds:literal,)*) => {
        /// A feature, a kind of workload or a kind of fault.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
        pub enum Ingredient {
            $($(#[doc = $doc])+ $name,)*
        }

        /// Each ingredient, and in how many of a hundred worlds it is.
        const ODDS: &[(Ingredient, u32)] = &[$((Ingredient::$name, $odds),)*];
    };
}

ingredients! {
    /// Some pools are Provisioners
    Provisioners = 25,
    /// A pool has replicas, which change
    StaticPool = 20,
    /// Pools have limits, which change
    Limits = 30,
    /// Pools have limits, and remove the nodes above them
    EnforcedLimits = 12,
    /// Pools have other budgets than the default, which change
    Budgets = 35,
    /// A budget of zero holds for two hours a day
    ScheduledBudgets = 12,
    /// Pools have other consolidation policies, times and minimum savings
    Policies = 40,
    /// Nodes expire within hours
    ShortExpiry = 20,
    /// Expiry is graceful
    GracefulExpiry = 20,
    /// Claims have a termination grace period
    TerminationDeadline = 20,
    /// Nodes are deleted before they are replaced
    DeleteFirst = 20,
    /// Labels change in place
    InPlaceLabels = 20,
    /// Pools declare a startup taint
    StartupTaints = 30,
    /// Pools may buy spot machines
    Spot = 35,
    /// Pools may use a reservation of four machines, and one may use nothing else
    Reservation = 15,
    /// NodeOverlays change prices
    Overlays = 15,
    /// A CapacityBuffer keeps room
    Buffers = 15,
    /// Joiner runs with --repair-toleration=8m
    EarlyRepair = 20,
    /// Each controller is a process of its own
    SeparateProcesses = 15,
    /// Each process has a standby, and they share a Lease
    Standbys = 12,
    /// The cloud's create is idempotent
    IdempotentCloud = 50,
    /// The run lasts beyond the default expireAfter
    Month = 1,

    /// StatefulSets with zonal volumes
    StatefulSets = 40,
    /// Jobs keep arriving
    Jobs = 30,
    /// Pods without a controller keep arriving
    BarePods = 15,
    /// A DaemonSet runs everywhere
    DaemonSet = 40,
    /// Workloads have PodDisruptionBudgets
    PodBudgets = 50,
    /// Workloads have a required anti-affinity or spread
    Topology = 30,
    /// A workload tolerates every taint
    TolerantPods = 15,
    /// A workload has a week's grace
    LongGrace = 25,
    /// Pods and Nodes are annotated do-not-disrupt
    DoNotDisrupt = 15,

    /// A user edits the pools' labels and requirements
    TemplateEdits = 50,
    /// A user changes the node classes' images
    ImageEdits = 25,
    /// A user rolls Deployments out
    Rollouts = 25,
    /// A user deletes claims and Nodes
    Deletions = 25,
    /// A user asks for the replacement of nodes
    ReplaceRequests = 20,
    /// A user pauses and resumes pools
    Pauses = 25,
    /// A user creates claims without a pool
    HandMadeClaims = 12,
    /// A user deletes a pool, and creates it again
    RecreatedPools = 10,
    /// GitOps replaces pools with their unchanged files
    ReplacedFiles = 15,
    /// Another controller writes to Nodes
    OtherWriter = 20,

    /// Joiner's processes are killed
    Kills = 25,
    /// The API server refuses requests, is slow, or loses replies
    ApiErrors = 20,
    /// Watches stall, break and expire
    WatchFaults = 20,
    /// The API server is down for up to two minutes
    ApiOutages = 12,
    /// The cloud's calls fail, are throttled or are slow, or their replies are lost
    CloudErrors = 20,
    /// The cloud's answers leave machines or types out
    ShortAnswers = 12,
    /// A new machine is invisible for some seconds
    LateVisibility = 20,
    /// A machine takes minutes to go
    SlowDeletes = 15,
    /// A zone has no capacity for a while
    SoldOutZones = 15,
    /// Prices change
    PriceChanges = 12,
    /// Every machine has a tenth less CPU than is listed
    OverstatedSizes = 12,
    /// Machines vanish without notice
    LostMachines = 15,
    /// Machines get two minutes' notice
    SpotNotices = 15,
    /// Machines get notice of maintenance within the hour, which may be withdrawn
    NearMaintenance = 12,
    /// Machines get notice of maintenance in hours or days
    DistantMaintenance = 15,
    /// New machines come with notice of maintenance in 30 days
    MaintenanceOnNewMachines = 6,
    /// The cloud lists yesterday's notices
    StaleNotices = 15,
    /// Nodes are not Ready for seconds or minutes, one or all at once
    UnreadyNodes = 25,
    /// Nodes are not Ready for good
    DeadNodes = 12,
    /// Some machines never boot
    FailedBoots = 12,
    /// Some Nodes keep a taint that no pool declares
    UndeclaredTaints = 10,
    /// Some Nodes keep their startup taint
    StuckStartupTaints = 10,
    /// Some Nodes report half their CPUs, or room for one pod
    OutlierNodes = 15,
    /// Some Nodes throw their pods out before those start
    HostileNodes = 8,
    /// One more pool can never run its pod, because of its machines, its catalogue or a webhook
    FlawedPool = 25,
    /// One more pool has only Nodes that throw their pods out
    HostilePool = 8,
    /// One more pool has many pods, and machines that never boot
    CrowdedFlawedPool = 6,
}

/// The ingredients that expose a fault which is not mended yet. No seed gets them unless they are
/// asked for, so that CI's seeds pass. Mending a fault removes its line.
pub const EXCLUDED: &[(Ingredient, &str)] = &[];

/// The ingredients of one world.
#[derive(Debug, Clone, Default)]
pub struct Recipe(pub BTreeSet<Ingredient>);

impl Recipe {
    /// What `seed` draws, before any exclusion.
    pub fn draw(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self(ODDS.iter().filter(|(_, odds)| rng.u32(..100) < *odds).map(|it| it.0).collect())
    }

    /// The same without the [`EXCLUDED`] ingredients.
    pub fn less_excluded(mut self) -> Self {
        self.0.retain(|it| EXCLUDED.iter().all(|(excluded, _)| excluded != it));
        self
    }

    pub(crate) fn has(&self, ingredient: Ingredient) -> bool {
        self.0.contains(&ingredient)
    }
}

impl std::fmt::Display for Recipe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let values = self.0.iter().filter_map(clap::ValueEnum::to_possible_value);
        f.write_str(&values.map(|it| it.get_name().to_owned()).collect::<Vec<_>>().join(","))
    }
}
