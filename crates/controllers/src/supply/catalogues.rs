//! Keeps the provider's last answer for each pool, and corrects it again only when an input changes.

use std::{collections::BTreeSet, time::Duration};

use cloudprovider::LaunchContext;
use cluster_state::{Cluster, View};
use futures::future::join_all;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Key, NodeClass, OfferingId, Pool, Stage};
use lifecycle_core::SeededState;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{
    corrections::{Corrected, fingerprint},
    current::{Supply, UNKNOWN},
    problems::{Problem, not_ready, unusable},
    stock::subtract_pending_launches,
    unavailable::{Purpose, Unavailable},
};
use crate::{
    Error, clock,
    hash::HashMap,
    rules::{
        buffers::outcome_period,
        launch_backoff::LaunchBackoff,
        planned_pods::{is_ending, outcome_pending},
    },
    runtime::{Cloud, Snapshot, age},
};

/// One pool whose catalogue hangs must not hold up the prices of the others.
const PRICES_WAIT: Duration = Duration::from_secs(15);

/// The UIDs and generations of a pool and of its node class.
type Revisions = [Option<(String, i64)>; 2];

fn revisions(pool: &Pool, class: Option<&NodeClass>) -> Revisions {
    [Some(&pool.meta), class.map(|it| &it.meta)]
        .map(|it| it.map(|it| (it.uid.clone(), it.generation)))
}

/// The last good answer, which sizes the pool's claims even while the provider fails.
#[derive(Clone)]
pub(crate) struct Listing {
    pub(crate) listed: Catalogue,
    pub(crate) corrected: Corrected,
    /// The [`fingerprint`] of what it was corrected by.
    inputs: u64,
    /// When the call for it began.
    began: Timestamp,
}

#[derive(Default)]
struct Entry {
    listing: Option<Listing>,
    /// What the last answer was about, and when its call began.
    answered: Option<(Revisions, Instant)>,
    /// Why that answer is of no use.
    problem: Option<Problem<'static>>,
    /// When a wait for prices ended without an answer, unless one has come since.
    timed_out: Option<Instant>,
}

impl Entry {
    /// `None` if the pool or its node class has been edited since the last answer.
    fn answered_at(&self, view: &View, pool: &Pool) -> Option<Instant> {
        let class = pool.template.class.as_ref().and_then(|it| view.get("", &it.name));
        let (about, at) = self.answered.as_ref()?;
        (*about == revisions(pool, class.map(|it| &**it))).then_some(*at)
    }
}

#[derive(Default)]
struct Entries {
    by_pool: HashMap<Key, Entry>,
    revision: u64,
}

pub(crate) struct Catalogues {
    cluster: Cluster,
    /// Whoever also needs the cache takes that lock first.
    entries: Mutex<Entries>,
    hasher: SeededState,
    pub(crate) unavailable: Unavailable,
}

impl Catalogues {
    pub(crate) fn new(cluster: &Cluster) -> Self {
        let (entries, hasher) = Default::default();
        Self {
            cluster: cluster.clone(),
            entries,
            hasher,
            unavailable: Unavailable::follow(cluster),
        }
    }

    /// A process that stops leading stops refreshing its answers.
    pub(crate) fn forget(&self) {
        self.entries.lock().by_pool.clear();
    }

    /// Grows whenever the provider answers differently for a pool.
    pub(crate) fn revision(&self) -> u64 {
        self.entries.lock().revision
    }

    /// Asks the provider about the pool, and returns why its answer is of no use.
    pub(crate) async fn refresh(&self, cloud: &Cloud, key: &Key) -> Option<Problem<'static>> {
        let launch = {
            let view = self.cluster.view();
            let pool = view.pool(key)?;
            cloud.info.launch_context(&view, Some(pool), pool.template.class.as_ref())
        };
        let began = (Instant::now(), clock::now());
        let answer = cloud.catalogue(&launch).await;
        self.store(&launch, began, answer.as_ref())?.1
    }

    /// Refreshes the answers for `pools` that are older than `max_age`.
    pub(crate) async fn refresh_prices(&self, cloud: &Cloud, pools: Vec<Key>, max_age: Duration) {
        let is_fresh = |key: &Key| {
            let (view, entries) = (self.cluster.view(), self.entries.lock());
            let entry = entries.by_pool.get(key)?;
            let at = entry.timed_out.or_else(|| entry.answered_at(&view, view.pool(key)?))?;
            Some(at.elapsed() < max_age)
        };
        let due = pools.into_iter().filter(|key| is_fresh(key) != Some(true));
        let calls =
            due.map(async |key| match timeout(PRICES_WAIT, self.refresh(cloud, &key)).await {
                Ok(None) => {}
                Ok(Some((_, problem))) => tracing::warn!(pool = key.name, "{problem}"),
                Err(_) => {
                    self.entries.lock().by_pool.entry(key).or_default().timed_out =
                        Some(Instant::now());
                }
            });
        join_all(calls).await;
    }

    /// The corrected catalogue for one launch, which needs the stock as it is now. A failure is
    /// that launch's alone.
    pub(crate) async fn fetch(
        &self,
        cloud: &Cloud,
        launch: &LaunchContext,
    ) -> Result<Catalogue, Error> {
        let began = (Instant::now(), clock::now());
        let listed = cloud.catalogue(launch).await?;
        let Some(pool) = &launch.pool else { return Ok(listed) };
        // A claim may have another node class than its pool, or another cluster ID.
        let own = cloud.info.launch_context(
            &self.cluster.view(),
            Some(pool),
            pool.template.class.as_ref(),
        );
        let is_pools = (&own.class, &own.cluster_id) == (&launch.class, &launch.cluster_id);
        let stored = is_pools.then(|| self.store(launch, began, Ok(&listed))?.0).flatten();
        Ok(stored.unwrap_or_else(|| Corrected::new(&self.cluster.view(), pool, &listed).real))
    }

    /// The provider's last answer about `launch`, if it was good and is younger than `max_age`.
    pub(crate) fn recent(&self, launch: &LaunchContext, max_age: Duration) -> Option<Catalogue> {
        let (pool, entries) = (launch.pool.as_ref()?, self.entries.lock());
        let entry = entries.by_pool.get(&pool.key()).filter(|it| it.problem.is_none())?;
        let (about, at) = entry.answered.as_ref()?;
        let is_current =
            *about == revisions(pool, launch.class.as_deref()) && at.elapsed() < max_age;
        entry.listing.as_ref().filter(|_| is_current).map(|it| it.listed.clone())
    }

    /// Returns the corrected answer, and why it is of no use.
    fn store(
        &self,
        launch: &LaunchContext,
        (asked, began): (Instant, Timestamp),
        answer: Result<&Catalogue, &Error>,
    ) -> Option<(Option<Catalogue>, Option<Problem<'static>>)> {
        let about = revisions(launch.pool.as_ref()?, launch.class.as_deref());
        let view = &*self.cluster.view();
        let pool = view.pool(&launch.pool.as_ref()?.key())?;
        let Entries { by_pool, revision } = &mut *self.entries.lock();
        by_pool.retain(|key, _| view.pool(key).is_some());
        let entry = by_pool.entry(pool.key()).or_default();
        let known = entry.listing.as_ref().filter(|it| answer.is_ok_and(|new| *new == it.listed));
        let listing =
            answer.map(|listed| Listing { began, ..self.correct(view, pool, listed, known) });
        let real = listing.as_ref().map(|it| &it.corrected.real);
        let problem = unusable(pool, real.map_err(ToString::to_string));
        let outcome = (real.ok().cloned(), problem.clone());
        // Calls may overtake each other.
        if entry.answered.as_ref().is_none_or(|(_, at)| *at <= asked) {
            let is_same = (known.is_some() || problem.is_some())
                && entry.problem == problem
                && entry.answered.as_ref().is_some_and(|(last, _)| *last == about);
            *revision += u64::from(!is_same || entry.timed_out.is_some());
            let listing = listing.ok().filter(|_| problem.is_none()).or(entry.listing.take());
            *entry = Entry { listing, answered: Some((about, asked)), problem, timed_out: None };
        }
        Some(outcome)
    }

    /// `known` is an earlier listing of the same types.
    fn correct(
        &self,
        view: &View,
        pool: &Pool,
        listed: &Catalogue,
        known: Option<&Listing>,
    ) -> Listing {
        let inputs = fingerprint(view, pool, &self.hasher);
        known.filter(|it| it.inputs == inputs).cloned().unwrap_or_else(|| Listing {
            listed: listed.clone(),
            corrected: Corrected::new(view, pool, listed),
            inputs,
            began: known.map(|it| it.began).unwrap_or_default(),
        })
    }

    pub(crate) fn listing(&self, view: &View, pool: &Pool) -> Option<Listing> {
        let mut entries = self.entries.lock();
        let known = entries.by_pool.get_mut(&pool.key())?.listing.as_mut()?;
        *known = self.correct(view, pool, &known.listed, Some(known));
        Some(known.clone())
    }

    /// Whether it is known if the pool, as it is now, can launch.
    pub(crate) fn is_known(&self, at: Snapshot<'_>, pool: &Pool) -> bool {
        self.problem(at, pool).as_deref() != Some(UNKNOWN)
    }

    fn problem(&self, at: Snapshot<'_>, pool: &Pool) -> Option<String> {
        not_ready(at, pool).or_else(|| {
            let entries = self.entries.lock();
            let entry = entries.by_pool.get(&pool.key());
            match entry.filter(|it| it.answered_at(at.view, pool).is_some()) {
                Some(entry) => entry.problem.as_ref().map(|(_, message)| message.clone()),
                None => Some(UNKNOWN.into()),
            }
        })
    }

    /// What the pools can launch now.
    pub(crate) fn supply(&self, at: Snapshot<'_>, purpose: Purpose) -> Supply {
        let mut supply = Supply::default();
        let (sold_out, avoided) = (
            self.unavailable.offerings(purpose),
            self.unavailable.avoided(at.scope.provider.as_ref(), purpose),
        );
        for pool in at.our_pools() {
            let backoff = LaunchBackoff::current(at.view, pool, at.now);
            supply.on_trial.extend(backoff.is_on_trial(at.now).then(|| pool.key()));
            let why = self.problem(at, pool).or_else(|| wait(at, pool, &backoff));
            supply.excluded.extend(why.map(|why| (pool.key(), why)));
            let is_stale = |it: &Entry| it.problem.is_some() || it.timed_out.is_some();
            // Old prices show no saving.
            if matches!(purpose, Purpose::Saving)
                && self.entries.lock().by_pool.get(&pool.key()).is_some_and(is_stale)
            {
                continue;
            }
            if let Some(Listing { corrected, began, .. }) = self.listing(at.view, pool) {
                let left = subtract_pending_launches(at, corrected.real, began);
                supply.set_aside.extend(covered(&left, &sold_out));
                supply.avoided.extend(covered(&left, &avoided));
                supply.catalogues.insert(pool.key(), left);
            }
        }
        supply
    }
}

/// The catalogue's offerings that one of `scopes` stands for.
fn covered(catalogue: &Catalogue, scopes: &BTreeSet<OfferingId>) -> Vec<OfferingId> {
    let all = catalogue.choices().take_while(|_| !scopes.is_empty()).map(|it| it.id());
    all.filter(|id| id.is_among(scopes)).collect()
}

/// Why the pool's failures let it launch nothing now.
fn wait(at: Snapshot<'_>, pool: &Pool, backoff: &LaunchBackoff) -> Option<String> {
    if backoff.holds_pool(at.now) {
        return Some(backoff.describe());
    }
    backoff.is_on_trial(at.now).then_some(())?;
    // A claim that is still open after this long waits for its pods, which have their own back-off.
    let is_late = |since| age(since, at.now) > outcome_period(at.settings).saturating_mul(2);
    let open = at.view.claims_in(&pool.key()).filter(|it| {
        outcome_pending(it)
            && !is_ending(it)
            && !it.reached_at(Stage::Initialized).is_some_and(is_late)
    });
    let name = open.map(|it| &it.meta.name).min()?;
    Some(format!("after a failed launch, it waits to see whether {name} succeeds"))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use cloudprovider::{
        checked::Checked,
        fake::{Fake, Method},
    };
    use lifecycle_api::keys;
    use serde_json::json;

    use super::*;
    use crate::{runtime::Leadership, testing::*};

    fn start() -> (Fixture, Fake, Cloud, Catalogues) {
        let (fixture, fake) = (Fixture::new([pool("default", json!({}))]), Fake::new());
        let checked = Arc::new(Checked::new(Arc::new(fake.clone())).unwrap());
        let catalogues = Catalogues::new(&fixture.cluster);
        (fixture, fake, Cloud::new(checked, "test".into(), Leadership::Always), catalogues)
    }

    #[tokio::test(start_paused = true)]
    async fn a_catalogue_is_corrected_again_only_when_an_input_changes() {
        let (fixture, fake, cloud, catalogues) = start();
        let overlay = |generation: u32, price: &str| {
            let metadata = json!({"name": "a", "generation": generation});
            let spec = json!({"price": price, "requirements": []});
            json!({"kind": "NodeOverlay", "metadata": metadata, "spec": spec})
        };
        fixture.put(overlay(1, "1"));
        let key = fixture.pool("default").key();
        let read = || {
            let mut supply = fixture.snapshot(|at| catalogues.supply(at, Purpose::Capacity));
            supply.catalogues.remove(&key).unwrap()
        };
        let is_shared = |a: &Catalogue, b: &Catalogue| std::ptr::eq(a.types(), b.types());
        catalogues.refresh(&cloud, &key).await;
        let (first, revision) = (read(), catalogues.revision());

        fake.set_catalogue(catalogue());
        catalogues.refresh(&cloud, &key).await;
        fixture.put(state(recorded(keys::BILL, "{}")));
        let launch = LaunchContext::new("test", Some(fixture.pool("default")), None);
        assert!(is_shared(&first, &catalogues.fetch(&cloud, &launch).await.unwrap()));
        assert!(is_shared(&first, &read()));
        assert_eq!(catalogues.revision(), revision);

        fixture.put(overlay(2, "2"));
        assert_eq!(read().types()[0].offerings[0].price, 2.0);
        let before = read();
        fixture.put(pool("default", json!({"metadata": {"generation": 1}})));
        assert!(!is_shared(&before, &read()));
        let learnt = json!({"of": "FakeNodeClass/default@0", "types": {"small": {"allocatable": {"cpu": "1"}}}});
        fixture.put(state(recorded(keys::OBSERVED_TYPES, learnt)));
        assert_eq!(read().types()[0].allocatable().amount("cpu").to_string(), "1");
        fake.set_catalogue(catalogue().filter(|it| it.name == "large"));
        catalogues.refresh(&cloud, &key).await;
        assert_eq!(read().types().len(), 1);
        assert!(catalogues.revision() > revision);
    }

    #[tokio::test(start_paused = true)]
    async fn an_old_answer_still_sizes_claims_but_shows_no_saving() {
        let (fixture, fake, cloud, catalogues) = start();
        let key = fixture.pool("default").key();
        let sizes = async |max_age| {
            catalogues.refresh_prices(&cloud, vec![key.clone()], max_age).await;
            let supply = |purpose| fixture.snapshot(|at| catalogues.supply(at, purpose));
            let [now, later] = [Purpose::Capacity, Purpose::Saving].map(supply);
            [now.catalogues.len(), now.excluded.len(), later.catalogues.len(), fake.calls().len()]
        };
        let (at_once, minute) = (Duration::ZERO, Duration::from_mins(1));
        assert_eq!([sizes(minute).await, sizes(minute).await], [[1, 0, 1, 1]; 2]);
        fake.fail(Method::InstanceTypes, cloudprovider::Error::other("down"));
        let launch = LaunchContext::new("test", Some(fixture.pool("default")), None);
        assert_eq!(sizes(at_once).await, [1, 1, 0, 2]);
        assert_eq!(catalogues.recent(&launch, minute), None);
        assert_eq!(sizes(at_once).await, [1, 0, 1, 3]);
        assert_eq!(
            [minute, at_once].map(|it| catalogues.recent(&launch, it)),
            [Some(catalogue()), None]
        );
        fake.set_delay(Method::InstanceTypes, PRICES_WAIT * 2);
        assert_eq!([sizes(at_once).await, sizes(minute).await], [[1, 0, 0, 4]; 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_failure_a_pool_tries_one_machine_until_one_succeeds() {
        let (fixture, _, cloud, catalogues) = start();
        let pool = fixture.pool("default");
        catalogues.refresh(&cloud, &pool.key()).await;
        let room = |failures, seconds| {
            let backoff = json!({"failures": failures, "until": ago(seconds)});
            fixture.put(state(recorded(keys::LAUNCH_BACKOFF, backoff)));
            fixture.snapshot(|at| {
                let supply = catalogues.supply(at, Purpose::Capacity);
                let nodes =
                    supply.usage(at).headroom(&pool).value(keys::NODES).map(|it| it.units());
                supply.usable(&pool).map_or(Some(0), |_| nodes)
            })
        };
        assert_eq!(room(1, 0), Some(1));
        fixture.put(claim("a", annotated(keys::PLANNED_PODS, "uid-web")));
        assert_eq!([room(1, 0), room(0, 0), room(1, 3600)], [Some(0), None, None]);
    }
}
