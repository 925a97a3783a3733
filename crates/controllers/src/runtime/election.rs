//! Leader election on Leases, in the format and with the timing of client-go's.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::future::join_all;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::api::{ObjectMeta, PostParams};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Leadership, leadership::HeldUntil, published, within};
use crate::{Error, clock};

pub(crate) struct Election {
    pub(super) api: kube::Api<Lease>,
    pub(super) identity: String,
    duration: Duration,
    /// In the order of their names, so that competing processes conflict on the first and one gets all.
    leases: Vec<LeaseState>,
    held_until: Arc<HeldUntil>,
    has_led: AtomicBool,
    /// As [`published::encode`] gives them.
    settings: String,
}

struct LeaseState {
    name: String,
    /// The Lease as last read or written, and since when its spec has looked like that. Expiry
    /// is judged from that instant, so the holder's clock plays no part.
    seen: Mutex<Option<(Lease, Instant)>>,
}

impl LeaseState {
    fn record(&self, lease: Option<Lease>) {
        let mut seen = self.seen.lock();
        *seen = lease.map(|lease| {
            let unchanged = seen.as_ref().filter(|(old, _)| old.spec == lease.spec);
            let since = unchanged.map_or_else(Instant::now, |(_, since)| *since);
            (lease, since)
        });
    }

    fn holder(&self) -> Option<String> {
        self.seen
            .lock()
            .as_ref()?
            .0
            .spec
            .as_ref()?
            .holder_identity
            .clone()
            .filter(|id| !id.is_empty())
    }

    fn has_expired(&self) -> bool {
        self.seen.lock().as_ref().is_none_or(|(lease, since)| {
            let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
            since.elapsed() >= Duration::from_secs(seconds.unwrap_or(0).try_into().unwrap_or(0))
        })
    }
}

impl Election {
    pub(crate) fn new(
        client: kube::Client,
        namespace: &str,
        mut names: Vec<String>,
        duration: Duration,
        settings: String,
    ) -> Self {
        names.sort();
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "joiner".into());
        Self {
            api: kube::Api::namespaced(client, namespace),
            identity: format!("{host}_{:016x}", fastrand::u64(..)),
            duration,
            leases: names
                .into_iter()
                .map(|name| LeaseState { name, seen: Mutex::default() })
                .collect(),
            held_until: Arc::default(),
            has_led: false.into(),
            settings,
        }
    }

    pub(crate) fn leadership(&self) -> Leadership {
        Leadership::Leased(self.held_until.clone())
    }

    fn request_timeout(&self) -> Duration {
        self.duration / 3
    }

    fn holds(&self, state: &LeaseState) -> bool {
        state.holder().as_ref() == Some(&self.identity)
    }

    fn may_take(&self, state: &LeaseState) -> bool {
        self.holds(state) || state.holder().is_none() || state.has_expired()
    }

    /// Takes and renews the Leases for ever. It returns only if the API server refuses before
    /// they were ever held, which no retry would fix.
    pub(crate) async fn campaign(&self) -> Error {
        loop {
            let (began, has_led) = (Instant::now(), self.has_led.load(Ordering::Relaxed));
            match self.try_acquire().await {
                // The margin of a third lets calls in flight end before a standby starts.
                Ok(true) => {
                    self.has_led.store(true, Ordering::Relaxed);
                    self.held_until.set(began.checked_add(self.duration * 2 / 3));
                }
                Ok(false) => self.held_until.set(None),
                Err(error) if !has_led && matches!(error.code(), Some(401 | 403 | 404 | 422)) => {
                    return error;
                }
                Err(error) if error.code() == Some(409) => tracing::debug!("{error}"),
                Err(error) => tracing::warn!("{error}"),
            }
            sleep(self.duration.mul_f64((2.0 + fastrand::f64() / 5.0) / 15.0)).await;
        }
    }

    /// Returns whether all the Leases are now held.
    async fn try_acquire(&self) -> Result<bool, Error> {
        if self.leases.iter().all(|state| self.holds(state)) {
            let renewals = join_all(self.leases.iter().map(|state| self.write(state, true))).await;
            if renewals.iter().all(Result::is_ok) {
                return Ok(true);
            }
        }
        join_all(self.leases.iter().map(|state| self.read(state)))
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        if !self.leases.iter().all(|state| self.may_take(state)) {
            // Keeping only some Leases would stop their controllers from running in any process.
            self.release().await;
            return Ok(false);
        }
        for state in &self.leases {
            self.write(state, true).await?;
        }
        Ok(true)
    }

    /// Stops leading, and frees the Leases so that a standby need not wait for them to expire.
    pub(crate) async fn release(&self) {
        self.held_until.set(None);
        let release = async |state| {
            // A renewal that was cancelled on its way may have changed the version.
            self.read(state).await?;
            if self.holds(state) { self.write(state, false).await } else { Ok(()) }
        };
        for outcome in
            join_all(self.leases.iter().filter(|state| self.holds(state)).map(release)).await
        {
            if let Err(error) = outcome {
                tracing::warn!("{error}");
            }
        }
    }

    async fn read(&self, state: &LeaseState) -> Result<(), Error> {
        let action = || format!("get leases.coordination.k8s.io {}", state.name);
        state.record(within(self.request_timeout(), action, self.api.get_opt(&state.name)).await?);
        Ok(())
    }

    /// Takes, renews or frees a Lease. The version that was read makes competing writes conflict.
    async fn write(&self, state: &LeaseState, is_held: bool) -> Result<(), Error> {
        let stored = state.seen.lock().as_ref().map(|(lease, _)| lease.clone());
        let exists = stored.is_some();
        let mut lease = stored.unwrap_or_else(|| Lease {
            metadata: ObjectMeta { name: Some(state.name.clone()), ..ObjectMeta::default() },
            spec: None,
        });
        let (old, now) = (lease.spec.take().unwrap_or_default(), MicroTime(clock::now()));
        let is_new_holder = !self.holds(state);
        let transitions =
            old.lease_transitions.unwrap_or(0).saturating_add((exists && is_new_holder).into());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(if is_held { self.identity.clone() } else { String::new() }),
            lease_duration_seconds: Some(if is_held {
                self.duration.as_secs_f64().ceil() as i32
            } else {
                1
            }),
            acquire_time: if is_new_holder { Some(now.clone()) } else { old.acquire_time },
            renew_time: Some(now),
            lease_transitions: Some(transitions),
            ..old
        });
        published::note(&mut lease, &self.settings);
        let params = PostParams { field_manager: Some("joiner".into()), ..PostParams::default() };
        let call = async {
            if exists {
                self.api.replace(&state.name, &params, &lease).await
            } else {
                self.api.create(&params, &lease).await
            }
        };
        let verb = if exists { "update" } else { "create" };
        let action = || format!("{verb} leases.coordination.k8s.io {}", state.name);
        state.record(Some(within(self.request_timeout(), action, call).await?));
        Ok(())
    }
}
