//! The objects of one kind, kept current by a watch that begins when they are first asked for.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::StreamExt;
use kube::{
    ResourceExt,
    runtime::watcher::{self, Config, Event},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use crate::{ClusterApiError, api::Kind};

const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_max_delay(Duration::from_secs(15))
    .without_max_times();
const LONGEST_LISTING: Duration = Duration::from_mins(1);
/// A connection that has gone silent is noticed after this many seconds.
const WATCH_SECONDS: u32 = 60;

/// By name.
pub(crate) type Objects<T> = Arc<BTreeMap<String, Arc<T>>>;
/// `None` while the objects are being listed.
type State<T> = Option<Result<Objects<T>, ClusterApiError>>;
type Observer<T> = Arc<dyn Fn(&T) + Send + Sync>;

pub(crate) struct Watched<T> {
    pub(crate) kind: Kind,
    config: Config,
    observer: Observer<T>,
    /// Dropping the task stops the watch.
    running: OnceLock<(watch::Receiver<State<T>>, JoinSet<()>)>,
}

impl<T: DeserializeOwned + Send + Sync + 'static> Watched<T> {
    pub(crate) fn new(kind: Kind, config: Config) -> Self {
        let config = config.timeout(WATCH_SECONDS);
        Self { kind, config, observer: Arc::new(|_| ()), running: OnceLock::new() }
    }

    /// Shows `observer` every version of every object, also of one that is gone before anyone asks.
    pub(crate) fn observed_by(self, observer: impl Fn(&T) + Send + Sync + 'static) -> Self {
        Self { observer: Arc::new(observer), ..self }
    }

    /// Fails while the watch is broken, because the objects may then be of any age.
    pub(crate) async fn current(&self) -> Result<Objects<T>, ClusterApiError> {
        let (state, _) = self.running.get_or_init(|| {
            let ((sender, state), mut task) = (watch::channel(None), JoinSet::new());
            let (kind, config) = (self.kind.clone(), self.config.clone());
            task.spawn(Follower { kind, config, observer: self.observer.clone(), sender }.run());
            (state, task)
        });
        let mut state = state.clone();
        let listed = timeout(LONGEST_LISTING, state.wait_for(Option::is_some)).await;
        listed.ok().and_then(|it| it.ok()?.clone()).unwrap_or_else(|| {
            let action = format!("list {}", self.kind.resource.plural);
            Err(ClusterApiError::outage(&action, "there was no answer"))
        })
    }
}

struct Follower<T> {
    kind: Kind,
    config: Config,
    observer: Observer<T>,
    sender: watch::Sender<State<T>>,
}

impl<T: DeserializeOwned + Send + Sync> Follower<T> {
    /// Lists again after every failure, because a watcher does not say when it has recovered.
    async fn run(self) {
        let (action, mut pauses) = (format!("watch {}", self.kind.resource.plural), PAUSES.build());
        loop {
            let began = Instant::now();
            let failure = match self.follow().await {
                Some(watcher::Error::WatchError(status)) if status.code == 410 => None,
                Some(
                    watcher::Error::InitialListFailed(error)
                    | watcher::Error::WatchStartFailed(error)
                    | watcher::Error::WatchFailed(error),
                ) => Some(ClusterApiError::request(&action, &error)),
                other => other.map(|error| ClusterApiError::outage(&action, error)),
            };
            failure.iter().for_each(|error| tracing::warn!("{error}"));
            self.sender.send_replace(failure.map(Err));
            if began.elapsed() > Duration::from_mins(1) {
                pauses = PAUSES.build();
            }
            sleep(pauses.next().unwrap_or_default()).await;
        }
    }

    async fn follow(&self) -> Option<watcher::Error> {
        let mut events = watcher::watcher(self.kind.api.clone(), self.config.clone()).boxed();
        let mut listed = BTreeMap::new();
        loop {
            let (name, object) = match events.next().await? {
                Err(error) => return Some(error),
                Ok(Event::Init) => continue,
                Ok(Event::InitApply(it)) => {
                    listed.extend(self.decode(&it).map(|object| (it.name_any(), object)));
                    continue;
                }
                Ok(Event::InitDone) => {
                    self.sender.send_replace(Some(Ok(std::mem::take(&mut listed).into())));
                    continue;
                }
                Ok(Event::Apply(it)) => (it.name_any(), self.decode(&it)),
                Ok(Event::Delete(it)) => (it.name_any(), None),
            };
            self.sender.send_modify(|state| {
                let Some(Ok(objects)) = state else { return };
                match object {
                    Some(object) => Arc::make_mut(objects).insert(name, object),
                    None => Arc::make_mut(objects).remove(&name),
                };
            });
        }
    }

    /// An object that cannot be read is left out. No caller takes that as proof that it is gone.
    fn decode(&self, object: &kube::api::DynamicObject) -> Option<Arc<T>> {
        let decoded = self.kind.decode(object).inspect_err(|error| tracing::warn!("{error}"));
        decoded.ok().inspect(|it| (self.observer)(it)).map(Arc::new)
    }
}
