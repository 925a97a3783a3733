//! Rehearses a scenario to find its crash points, and then runs it once for each of them. Each run
//! is simulated, and so repeats the rehearsal exactly until it reaches its point.

use controllers::Controller;

use super::crash::{Action, Crash, Point};
use crate::harness::{interceptor::Side, site::*, *};

pub(super) trait Scenario {
    /// The controllers whose actions are the crash points.
    const CONTROLLERS: &[Controller];
    /// The other controllers that the scenario needs. They crash at the same time.
    const OTHERS: &[Controller];

    /// Actions that must be among the points, so that the sweep cannot pass by missing them.
    fn required(version: Version) -> Vec<Action>;

    /// False for a point that another scenario covers.
    fn stops_at(point: &Point, version: Version) -> bool;

    /// Sets up what the controllers find when they first start.
    async fn prepare(site: &mut Site) -> Self;

    /// Acts as the user and the rest of the cluster until the scenario ends, and checks the rules.
    async fn drive(&self, site: &Site, crash: &Crash<'_>);

    /// What happens between the crash and the restart.
    async fn while_stopped(&self, _: &Site) {}
}

/// Runs the scenario once. Returns what the controllers did, and whether they crashed at `point`.
fn run<S: Scenario>(version: Version, point: Option<&Point>) -> (Vec<Action>, bool) {
    println!("{}: {point:?}", version.name);
    let run = async || {
        let mut site = Site::new(&simulated_world(), version, version.name).await;
        // Garbage collection would hide a leaked instance.
        site.settings.gc_interval = NEVER;
        let scenario = S::prepare(&mut site).await;
        let crash = Crash::at(&site, point);
        tokio::select! {
            biased;
            () = scenario.drive(&site, &crash) => {}
            () = crash.run(S::CONTROLLERS, S::OTHERS, scenario.while_stopped(&site)) => {}
        }
        let answered = site.requests(|request| request.server_code.is_some());
        let calls = site.provider.calls().into_iter().map(|(method, _)| Action::Call(method));
        (answered.iter().filter_map(Action::of).chain(calls).collect(), crash.is_reached())
    };
    joiner_sim::simulate(1, run).unwrap()
}

pub(super) fn crash_at_every_point<S: Scenario>(version: Version) {
    let (actions, _) = run::<S>(version, None);
    let mut points = Vec::new();
    for (index, action) in actions.iter().enumerate() {
        let earlier = actions[..index].iter().filter(|it| *it == action).count();
        let at = |side| Point { action: action.clone(), earlier, side };
        points.extend([Side::Before, Side::After].map(at));
    }
    points.retain(|point| S::stops_at(point, version));
    for action in S::required(version) {
        assert!(points.iter().any(|it| it.action == action), "no {action:?} in {points:?}");
    }
    for point in &points {
        assert!(run::<S>(version, Some(point)).1, "{point:?} never came");
    }
}

pub(super) fn crash_in_both_versions<S: Scenario>() {
    VERSIONS.into_iter().for_each(crash_at_every_point::<S>);
}
