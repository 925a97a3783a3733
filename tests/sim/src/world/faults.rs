//! What goes wrong: in the cloud, on the machines, in the API server and in Joiner's processes.

use std::{sync::Arc, time::Duration};

use cloudprovider::InterruptionKind;
use jiff::SignedDuration;
use joiner_checker::{
    Fact, Object,
    keys::{OTHER_FINALIZER, OTHER_PREFIX},
};
use serde_json::json;
use tokio::time::sleep;

use super::{
    Ingredient::{self, *},
    World,
};
use crate::{
    api::{ApiFault, ApiServer, Change, Notice, Store},
    cloud::{CallFault, Defect, catalogue::TYPES},
    journal::Journal,
    kubernetes::{
        names,
        pod::{set_condition, set_taint},
    },
    time::now,
};

const OTHER_WRITER: &str = "other-writer";

/// Has the other writer take its finalizer off each Node that is being deleted.
pub(super) fn start_releasing(api: &ApiServer, journal: &Arc<Journal>) {
    let held = |_: &Store, change: &Change| {
        names(
            Some(&change.object).filter(|it| it.is_deleting() && it.has_finalizer(OTHER_FINALIZER)),
        )
    };
    let journal = journal.clone();
    api.control(&["nodes"], held, move |store, name| {
        journal.record(Fact::Released { node: name.into() });
        store.edit(OTHER_WRITER, "nodes", name, |node| {
            let others =
                node.items("/metadata/finalizers").iter().filter(|it| *it != OTHER_FINALIZER);
            node["metadata"]["finalizers"] = others.cloned().collect();
        });
        None
    });
}

impl World {
    /// Causes the fault of `ingredient`, and describes it. `None` if it has none or finds no victim.
    pub(super) fn inject(&mut self, ingredient: Ingredient) -> Option<String> {
        match ingredient {
            Kills | ApiErrors | WatchFaults | ApiOutages => {
                Some(self.disturb_a_process(ingredient))
            }
            CloudErrors | ShortAnswers => {
                let fault = match ingredient {
                    CloudErrors => self.pick(&[
                        CallFault::Fails,
                        CallFault::LosesReply,
                        CallFault::Throttled,
                        CallFault::Slow,
                    ]),
                    _ => self.pick(&[CallFault::OmitsMachines, CallFault::OmitsTypes]),
                };
                let length = self.seconds(30..400);
                self.cloud.state.lock().fault.begin(fault, length);
                Some(format!("{fault:?} for {length:.0?}"))
            }
            SoldOutZones => {
                let (zone, length) = (self.pick(&["a", "b"]), self.seconds(60..600));
                self.cloud.state.lock().sold_out.begin(zone, length);
                Some(format!("{zone} for {length:.0?}"))
            }
            PriceChanges => {
                let (index, factor) =
                    (self.rng.usize(..TYPES.len()), self.pick(&[0.6, 0.97, 1.0, 1.03, 1.8]));
                self.cloud.state.lock().price_factors[index] = factor;
                Some(format!("{} by {factor}", TYPES[index].0))
            }
            FailedBoots => self.spoil_next_machine(&[Defect::NeverBoots]),
            UndeclaredTaints => self.spoil_next_machine(&[Defect::Tainted]),
            StuckStartupTaints => self.spoil_next_machine(&[Defect::KeepsStartupTaint]),
            OutlierNodes => self.spoil_next_machine(&[Defect::HalfItsCpus, Defect::RoomForOnePod]),
            HostileNodes => self.spoil_next_machine(&[Defect::ThrowsPodsOut]),
            MaintenanceOnNewMachines => self.spoil_next_machine(&[Defect::DueForMaintenance]),
            UnreadyNodes | StaleNotices if self.percent(30) => {
                let all = self.machines_that_are_up();
                all.iter().for_each(|name| _ = self.harm(ingredient, name));
                Some("all machines".into())
            }
            _ => {
                let name = self.pick_machine()?;
                self.harm(ingredient, &name).map(|how| format!("{name} {how}"))
            }
        }
    }

    fn spoil_next_machine(&mut self, defects: &[Defect]) -> Option<String> {
        let defect = self.pick(defects);
        self.cloud.state.lock().next_defect = Some(defect);
        Some(format!("{defect:?}"))
    }

    fn harm(&mut self, ingredient: Ingredient, name: &str) -> Option<String> {
        let (cloud, machine) = (self.cloud.clone(), name.to_owned());
        let time = match ingredient {
            UnreadyNodes => self.seconds(5..400),
            SpotNotices => Duration::from_mins(2),
            NearMaintenance => self.seconds(300..3600),
            DistantMaintenance => self.seconds(2 * 3600..120 * 3600),
            _ => Duration::ZERO,
        };
        match ingredient {
            LostMachines => drop(tokio::spawn(cloud.end(machine, true))),
            DeadNodes => drop(tokio::spawn(cloud.break_down(machine, None))),
            UnreadyNodes => drop(tokio::spawn(cloud.break_down(machine, Some(time)))),
            SpotNotices => {
                drop(tokio::spawn(cloud.interrupt(machine, InterruptionKind::Spot, time)))
            }
            NearMaintenance | DistantMaintenance => {
                tokio::spawn(cloud.clone().interrupt(
                    machine.clone(),
                    InterruptionKind::Maintenance,
                    time,
                ));
                if self.percent(20) {
                    let delay = self.seconds(1..280);
                    tokio::spawn(async move {
                        sleep(delay).await;
                        cloud.announce(&machine, InterruptionKind::Maintenance, None);
                    });
                }
            }
            StaleNotices => {
                let yesterday = now() - SignedDuration::from_hours(24);
                cloud.announce(name, InterruptionKind::Maintenance, Some(yesterday));
            }
            OtherWriter => self.write_as_another(name),
            _ => return None,
        }
        Some(format!("{time:.0?}"))
    }

    fn write_as_another(&mut self, node: &str) {
        let key = format!("{OTHER_PREFIX}{}", self.next_serial());
        self.api.store().edit(OTHER_WRITER, "nodes", node, |node| {
            json_patch::merge(
                node,
                &json!({"metadata": {"labels": {&key: "here"}, "annotations": {&key: "here"}}}),
            );
            set_taint(node, &key, "PreferNoSchedule", true);
            set_condition(node, &key, "True", "");
            if !node.is_deleting() && !node.has_finalizer(OTHER_FINALIZER) {
                node["metadata"]["finalizers"] =
                    [node.items("/metadata/finalizers"), &[json!(OTHER_FINALIZER)]].concat().into();
            }
        });
    }

    fn disturb_a_process(&mut self, ingredient: Ingredient) -> String {
        let index = self.rng.usize(..self.processes.0.len());
        let length = self.seconds(5..120);
        let refusals = [409, 429, 500, 503, 504].map(ApiFault::Refuses);
        let fault =
            self.pick(&[&refusals[..], &[ApiFault::LosesReplies, ApiFault::IsSlow]].concat());
        let notice = self.pick(&[
            Notice::Cut,
            Notice::Expire,
            Notice::Stall(length),
            Notice::Stall(length / 8),
        ]);
        let (is_everywhere, process) = (self.percent(50), &self.processes.0[index]);
        match ingredient {
            Kills => process.kill(length),
            ApiErrors => process.connection.inject(fault, length * 2),
            WatchFaults => process.connection.disturb_watches(&notice, 40),
            _ if is_everywhere => self
                .processes
                .0
                .iter()
                .for_each(|it| it.connection.inject(ApiFault::IsDown, length)),
            _ => process.connection.inject(ApiFault::IsDown, length),
        }
        match ingredient {
            ApiErrors => format!("{} {fault:?} for {:.0?}", process.name, length * 2),
            WatchFaults => format!("{} {notice:.0?}", process.name),
            _ => format!("{} for {length:.0?}", process.name),
        }
    }
}
