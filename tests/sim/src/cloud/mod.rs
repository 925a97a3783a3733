//! A cloud with its machines, their kubelets and its cloud controller.
//!
//! Like the soak's, it leaves out the wrong answers that no controller could survive. A new machine
//! is invisible for less than `--gc-grace`, only a machine with a Ready Node is falsely denied, and
//! no machine is larger than was asked for.

pub(crate) mod catalogue;
mod kubelet;
mod machine;
mod provider;

use std::{collections::BTreeMap, sync::Arc};

use cloudprovider::{Catalogue, CloudProvider};
use joiner_checker::{Checker, Terms};
use parking_lot::Mutex;

use self::catalogue::TYPES;
pub(crate) use self::{
    kubelet::{RUNS_FOR, STOPS_IN},
    machine::{Defect, Machine},
    provider::{CLASS_GROUP, CLASS_KIND, CallFault, Provider},
};
use crate::{api::ApiServer, journal::Journal, time::Lasting};

/// How this cloud differs from others, for a whole run.
#[derive(Debug, Default)]
pub(crate) struct Traits {
    pub(crate) is_idempotent: bool,
    pub(crate) reports_interruptions: bool,
    pub(crate) has_reservation: bool,
    pub(crate) shows_new_machines_late: bool,
    pub(crate) deletes_slowly: bool,
    /// Each machine has a tenth less CPU than is listed.
    pub(crate) overstates_sizes: bool,
    /// The pools whose machines all have a defect.
    pub(crate) defects: BTreeMap<&'static str, Defect>,
    /// The pool whose catalogue always fails.
    pub(crate) uncatalogued: Option<&'static str>,
}

pub(crate) struct Cloud {
    api: ApiServer,
    journal: Arc<Journal>,
    traits: Traits,
    /// Take this lock after the store's, never before.
    pub(crate) state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    /// By name, which is also that of the Node.
    pub(crate) machines: BTreeMap<String, Machine>,
    made: u64,
    pub(crate) fault: Lasting<CallFault>,
    /// A zone without capacity.
    pub(crate) sold_out: Lasting<&'static str>,
    /// What the next machine gets, unless it is the healthy pool's.
    pub(crate) next_defect: Option<Defect>,
    /// By how much each type's prices have changed.
    pub(crate) price_factors: [f64; TYPES.len()],
    /// The last catalogue, and what it was made from.
    listed: Option<(Offer, Catalogue)>,
}

/// The price factors, and what is left of the reservation.
type Offer = ([f64; TYPES.len()], Option<u32>);

impl ApiServer {
    /// Starts a cloud without faults, for a test that judges its own scenario. It sells the types
    /// `c2` to `c16` to pools whose class is a `SimNodeClass` of `example.test`.
    pub fn start_cloud(&self) -> Arc<dyn CloudProvider> {
        let unread = Arc::new(Journal::new(Checker::new(Terms::default()), None));
        Arc::new(Provider {
            cloud: Cloud::start(self, &unread, Traits::default()),
            caller: "joiner",
        })
    }
}

impl Cloud {
    pub(crate) fn start(api: &ApiServer, journal: &Arc<Journal>, traits: Traits) -> Arc<Self> {
        let state = Mutex::new(State { price_factors: [1.0; _], ..State::default() });
        let cloud = Arc::new(Self { api: api.clone(), journal: journal.clone(), traits, state });
        kubelet::start(&cloud);
        cloud
    }

    /// The truth about what is for sale.
    pub(crate) fn catalogue(&self) -> Catalogue {
        let state = &mut *self.state.lock();
        let taken = state.machines.values().filter(|it| it.instance.capacity_type == "reserved");
        let left = self
            .traits
            .has_reservation
            .then(|| catalogue::RESERVED.saturating_sub(taken.count() as u32));
        let inputs = (state.price_factors, left);
        state.listed.take_if(|(known, _)| *known != inputs);
        state
            .listed
            .get_or_insert_with(|| (inputs, catalogue::catalogue(inputs.0, inputs.1)))
            .1
            .clone()
    }
}
