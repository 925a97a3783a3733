//! Explains one object: what happened to it, what blocks it, and which timeouts apply.

use std::fmt;

use cluster_state::{Object, View};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;
use lifecycle_api::{ApiVersion, Claim, Key, Node, Pod, keys};
use lifecycle_core::{
    Condition,
    text::{first_few, one_line},
};
use serde::Serialize;

use super::{
    Blocker, Inspector, claim, consolidation, disruption,
    history::Known,
    leases::paragraph,
    nodes::{Row, is_shown_as},
    optional, pod, pool, span,
};
use crate::{
    Error, Settings, clock,
    reconcilers::launch::liveness,
    rules::{controls, history, limits::Usage, planned_pods},
    runtime::{Scope, Snapshot, age, published, within},
};

const MAX_BLOCKERS: usize = 10;
const MAX_ENTRIES: usize = 25;

/// Why an object is as it is. It prints as text and serializes as JSON.
#[derive(Debug, Default, Serialize)]
pub struct Explanation {
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
    kind: String,
    name: String,
    /// Whether only the history knows it.
    #[serde(rename = "gone", skip_serializing_if = "std::ops::Not::not")]
    is_gone: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<Row>,
    /// The switches that are on for its pool, and a request for its replacement.
    controls: Vec<&'static str>,
    timeline: Vec<Entry>,
    blockers: Vec<Blocker>,
    /// Why a node that nothing is wrong with is not removed.
    stays: Vec<Blocker>,
    timeouts: Vec<Entry>,
    #[serde(skip)]
    now: Timestamp,
}

#[derive(Debug, Serialize)]
struct Entry {
    time: Timestamp,
    what: String,
}

fn entry(time: Option<Timestamp>, what: impl AsRef<str>) -> Option<Entry> {
    Some(Entry { time: time?, what: one_line(what.as_ref(), 500) })
}

/// Reads `NAME`, or `KIND/NAME` with a kind as kubectl takes it.
fn kind_and_name(text: &str) -> (String, &str) {
    let (kind, name) = text.split_once('/').unwrap_or(("", text));
    (kind.split('.').next().unwrap_or_default().to_lowercase(), name)
}

/// The objects that `name` may mean.
fn find(view: &View, namespace: &str, name: &str) -> Vec<Object> {
    let (kind, name) = kind_and_name(name);
    let keys = ApiVersion::ALL.iter().map(|version| Key::new(*version, name));
    let claims = keys.clone().filter_map(|key| view.claim(&key).cloned().map(Object::Claim));
    let pools = keys.filter_map(|key| view.pool(&key).cloned().map(Object::Pool));
    let mut nodes = Vec::from_iter(view.node(name));
    if nodes.is_empty() {
        nodes.extend(
            view.all::<Node>().filter(|it| is_shown_as(&it.meta.name, name)).take(MAX_BLOCKERS),
        );
    }
    let node = nodes.into_iter().cloned().map(Object::Node);
    let pod = view.get::<Pod>(namespace, name).cloned().map(Object::Pod);
    let is_meant = |object: &Object| {
        let own = object.kind().resource_type();
        let general = match object {
            Object::Claim(_) => "claim",
            Object::Pool(_) => "pool",
            Object::NodeOverlay(_) => "overlay",
            Object::CapacityBuffer(_) => "buffer",
            _ => &own.plural,
        };
        ["", general, &own.plural, &own.kind.to_lowercase()].contains(&kind.as_str())
    };
    let optional = optional::find(view, namespace, name);
    claims.chain(node).chain(pools).chain(pod).chain(optional).filter(is_meant).collect()
}

impl Inspector {
    /// The settings of the controllers that serve `name`, as their Leases show them.
    pub async fn running_settings(&self, namespace: &str, name: &str) -> Result<Settings, Error> {
        let class = {
            let view = self.cluster.view();
            find(&view, namespace, name).iter().find_map(|object| match object {
                Object::Claim(claim) => claim.spec.class.clone(),
                Object::Node(node) => view.claim_of(node)?.spec.class.clone(),
                Object::Pool(pool) => pool.template.class.clone(),
                _ => None,
            })
        };
        let leases = self.leases().await?.unwrap_or_default();
        Ok(published::decode(&leases, class.as_ref().map(|it| &*it.kind.kind)))
    }

    /// Explains each cached claim, Node, pool and pod that `name` means, or else a node that has gone.
    /// `settings` should be the [`running_settings`](Self::running_settings).
    pub async fn explain(
        &self,
        namespace: &str,
        name: &str,
        settings: &Settings,
    ) -> Result<Vec<Explanation>, Error> {
        let objects = find(&self.cluster.view(), namespace, name);
        let mut explanations = Vec::new();
        for object in objects {
            let meta = object.meta();
            let namespace = if meta.namespace.is_empty() { "default" } else { &meta.namespace };
            let api = kube::Api::<Event>::namespaced(self.client.clone(), namespace);
            let about = ListParams::default().fields(&format!("involvedObject.uid={}", meta.uid));
            let mut events =
                within(settings.request_timeout, || "list events".into(), api.list(&about))
                    .await?
                    .items;
            events.sort_by_key(last_seen);
            if needs_simulation(&self.cluster.view(), &object, settings) {
                self.load_for_simulation().await?;
            }
            let (view, scope) = (&*self.cluster.view(), &Scope::default());
            let at = Snapshot { view, settings, scope, now: clock::now() };
            explanations.push(Explanation::of(at, &object, &events));
        }
        if explanations.is_empty() {
            explanations.extend(Explanation::of_gone(&self.cluster.view(), name));
        }
        Ok(explanations)
    }
}

fn needs_simulation(view: &View, object: &Object, settings: &Settings) -> bool {
    let claim = match object {
        Object::Pod(pod) => return pod.is_provisionable(),
        Object::Claim(claim) => Some(claim),
        Object::Node(node) => view.claim_of(node),
        _ => None,
    };
    let at = Snapshot { view, settings, scope: &Scope::default(), now: clock::now() };
    claim.is_some_and(|claim| consolidation::subject(at, claim).is_some())
}

/// The blocker of a claim that came up, but that its pods could not use.
fn unused(view: &View, claim: &Claim) -> Option<Blocker> {
    let taints: Vec<_> = planned_pods::undeclared_taints(view, claim, None).collect();
    let mut message = "the pods that it was launched for could not run on it".to_owned();
    if !taints.is_empty() {
        message += &format!("; its pool does not declare {}", first_few(&taints, 3));
    }
    let advice = "Explain its pool. Delete the claim if you do not need the node.";
    planned_pods::is_unused(view, claim).then(|| Blocker::new("Unused", message, advice))
}

fn last_seen(event: &Event) -> Option<Timestamp> {
    event.last_timestamp.as_ref().map(|it| it.0).or(event.event_time.as_ref().map(|it| it.0))
}

impl Explanation {
    /// Puts what [`Inspector::warning`] has said before the rest.
    pub fn warn(&mut self, warning: Option<String>) {
        self.warning = warning;
    }

    fn of_gone(view: &View, name: &str) -> Option<Self> {
        let (kind, name) = kind_and_name(name);
        let kinds = ["", "node", "claim", "nodeclaim", "machine"];
        let is_meant = |it: &history::Entry| {
            !it.claim.is_empty()
                && (it.claim == name || !it.node.is_empty() && is_shown_as(&it.node, name))
        };
        let pools = view.pools().filter(|_| kinds.contains(&kind.trim_end_matches('s')));
        let mut found: Vec<_> =
            pools.flat_map(|it| Known::of(view, it).entries).filter(is_meant).collect();
        found.sort_by_key(|it| it.time);
        let last = found.last()?;
        let (kind, name) =
            if last.node.is_empty() { ("Claim", &last.claim) } else { ("Node", &last.node) };
        let timeline = found.iter().filter_map(|it| entry(Some(it.time), it.describe())).collect();
        let (kind, name, now) = (kind.into(), name.clone(), clock::now());
        Some(Self { kind, name, is_gone: true, timeline, now, ..Self::default() })
    }

    pub(super) fn of(at: Snapshot<'_>, object: &Object, events: &[Event]) -> Self {
        let (Snapshot { view, settings, now, .. }, meta) = (at, object.meta());
        let mut this = Self {
            kind: object.kind().resource_type().kind,
            name: meta.name.clone(),
            timeline: entry(meta.created, "created").into_iter().collect(),
            now,
            ..Self::default()
        };
        let usage = || Usage::count(view, &Scope::default(), |_| None);
        match object {
            Object::Claim(claim) => {
                this.node = Row::of(at, Some(claim), view.nodes_of(claim).next().map(|it| &**it));
                this.add_claim(view, claim, settings);
            }
            Object::Node(node) => {
                this.node = Row::of(at, view.claim_of(node).map(|it| &**it), Some(node));
                this.add_node(view, node, settings);
            }
            Object::Pool(pool) => {
                this.add_conditions(pool.status.conditions.as_slice());
                this.controls = controls::of(view, pool);
                this.blockers = pool::blockers(view, pool, &usage(), now);
            }
            Object::Pod(pod) => this.blockers = pod::blockers(at, pod, events),
            _ => {
                this.add_conditions(optional::conditions(object));
                this.blockers.extend(optional::blocker(object));
            }
        }
        this.timeline.extend(entry(meta.deleted.filter(|at| *at <= now), "deleted"));
        this.timeline.extend(events.iter().filter_map(|event| {
            let [reason, message] =
                [&event.reason, &event.message].map(|it| it.as_deref().unwrap_or_default());
            entry(last_seen(event), format!("event {reason}: {message}"))
        }));
        this.timeline.sort_by_key(|entry| entry.time);
        this.timeline.drain(..this.timeline.len().saturating_sub(MAX_ENTRIES));
        this
    }

    fn add_conditions(&mut self, conditions: &[Condition]) {
        let reached = conditions.iter().filter(|it| it.is_true() && it.kind != "Ready");
        self.timeline.extend(reached.filter_map(|it| {
            match it.reason.as_ref().filter(|reason| **reason != it.kind) {
                Some(reason) => entry(it.since, format!("{} ({reason})", it.kind)),
                None => entry(it.since, &it.kind),
            }
        }));
    }

    fn add_claim(&mut self, view: &View, claim: &Claim, settings: &Settings) {
        let launch = history::Entry::launch(claim)
            .filter(|_| claim.meta.annotations.contains(keys::LAUNCH_REASON));
        self.timeline.extend(launch.and_then(|it| entry(Some(it.time), it.describe())));
        self.add_conditions(claim.status.conditions.as_slice());
        let id_mismatch =
            claim::id_mismatch(view, claim).filter(|_| view.nodes_of(claim).next().is_none());
        self.blockers =
            id_mismatch.map_or_else(|| claim::blockers(view, claim, self.now), |it| vec![it]);
        if claim.meta.is_deleting() {
            let deadline = crate::rules::deadline::of(claim);
            return self
                .timeouts
                .extend(entry(deadline, "its pods are deleted, whatever protects them"));
        }
        let pool = claim.pool_key().and_then(|key| view.pool(&key));
        self.controls.extend(pool.into_iter().flat_map(|pool| controls::of(view, pool)));
        self.controls.extend(
            controls::is_requested(claim, view.nodes_of(claim).next().map(|it| &**it))
                .then_some("replace"),
        );
        self.blockers.extend(unused(view, claim));
        self.stays.extend(optional::kept_empty(view, claim));
        disruption::add_pool_blockers(view, claim, self.now, &mut self.blockers);
        if disruption::due(view, claim).is_none() {
            self.stays.extend(self.blockers.extract_if(.., |it| it.reason == "Paused"));
        }
        if self.blockers.is_empty() && self.stays.is_empty() {
            let at = Snapshot { view, settings, scope: &Scope::default(), now: self.now };
            self.stays = consolidation::blockers(at, claim);
        }
        let after = |start: Option<Timestamp>, period| start?.checked_add(period).ok();
        if let Some(liveness::Timeout { stage, started, limit }) =
            liveness::timeout(claim, settings)
        {
            let outcome =
                if liveness::is_kept(view, claim, stage) { "reported" } else { "deleted" };
            self.timeouts.extend(entry(
                after(Some(started), limit),
                format!("it is {outcome} unless it is {stage:?}"),
            ));
        }
        let life = claim.spec.expire_after.as_ref().and_then(|life| life.get());
        if let Some(life) = life.or(pool.and_then(|pool| pool.expire_after)) {
            self.timeouts.extend(entry(after(claim.meta.created, life), "it expires"));
        }
        if let Some(delay) = pool.and_then(|pool| pool.empty_after) {
            let due =
                after(claim.annotated_time(keys::EMPTY_SINCE), delay.max(settings.min_empty_time));
            self.timeouts.extend(entry(due, "it may be removed for being empty"));
        }
    }

    fn add_node(&mut self, view: &View, node: &Node, settings: &Settings) {
        let ready = node.condition("Ready");
        self.timeline
            .extend(ready.and_then(|it| entry(it.since, format!("Node Ready={:?}", it.status))));
        if let Some(claim) = view.claim_of(node) {
            self.timeline.extend(entry(
                claim.meta.created,
                format!("its claim {} created", claim.meta.name),
            ));
            self.add_claim(view, claim, settings);
        } else if node.meta.is_deleting() {
            self.blockers = claim::draining(view, node, self.now);
            self.blockers.push(claim::finalizers(&node.meta));
        } else {
            let advice = "Nothing, unless Joiner should manage it.";
            match claim::intended_for(view, node) {
                Some(it) => self.blockers.push(claim::mismatch(node, it)),
                None => {
                    self.stays.push(Blocker::new("NoClaim", "no claim has its provider ID", advice))
                }
            }
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |f: &mut fmt::Formatter<'_>, Entry { time, what }: &Entry| {
            let distance = match *time <= self.now {
                true => format!("{} ago", span(age(*time, self.now))),
                false => format!("in {}", span(age(self.now, *time))),
            };
            writeln!(f, "  {time:.0}  {distance:>10}  {what}")
        };
        f.write_str(&paragraph(self.warning.as_deref()))?;
        writeln!(f, "{} {}", self.kind, one_line(&self.name, 300))?;
        if let Some(node) = &self.node {
            f.write_str(&node.facts(self.now, self.blockers.is_empty() && self.stays.is_empty()))?;
        }
        if !self.controls.is_empty() {
            writeln!(f, "Controls: {}", self.controls.join(", "))?;
        }
        writeln!(f, "\nTimeline")?;
        self.timeline.iter().try_for_each(|entry| line(f, entry))?;
        if self.is_gone {
            writeln!(f, "\nIt is gone.")?;
        } else if self.blockers.is_empty() {
            let other = if self.warning.is_some() { " else" } else { "" };
            writeln!(f, "\nNothing{other} blocks it.")?;
        }
        let sections = [("Blocked by", &self.blockers), ("Why it stays", &self.stays)];
        for (title, all) in sections.into_iter().filter(|(_, all)| !all.is_empty()) {
            writeln!(f, "\n{title}")?;
            for Blocker { reason, message, advice } in all.iter().take(MAX_BLOCKERS) {
                writeln!(f, "  {reason}: {message}\n    What to do: {advice}")?;
            }
            if all.len() > MAX_BLOCKERS {
                writeln!(f, "  and {} more", all.len() - MAX_BLOCKERS)?;
            }
        }
        if !self.timeouts.is_empty() {
            writeln!(f, "\nTimeouts")?;
        }
        self.timeouts.iter().try_for_each(|entry| line(f, entry))
    }
}
