//! One round: look at the cluster, decide, write.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use cluster_state::{Kind, View};
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, Key, Pool, Replacement, Stage, keys};
use lifecycle_core::Resources;
use scheduling::{PoolSupply, Problem, Reason};
use tokio::time::Instant;

use super::{
    demand::{self, Demand, Solution},
    fixed, fleet,
    history::History,
    limits::Usage,
    orders::{Order, Orders},
    pools::Pools,
};
use crate::{
    Error,
    runtime::{Context, Event, metrics},
};

pub(super) struct Rounds<'a> {
    context: &'a Context,
    pools: &'a Pools<'a>,
    history: &'a History,
    /// Where the last round put each pod, by UID.
    hints: HashMap<String, String>,
    /// Claims that may or may not have been created.
    unconfirmed: Vec<Order>,
    /// Whether the cache is known to have every claim that an earlier leader made.
    has_all_claims: bool,
}

/// What a plan's indices and keys stand for.
struct Legend {
    /// The ID and the claim of each existing node.
    nodes: Vec<(String, Option<Arc<Claim>>)>,
    pools: HashMap<Key, Arc<Pool>>,
    /// Why each pool that was left out was.
    left_out: Vec<String>,
}

impl<'a> Rounds<'a> {
    pub(super) fn new(context: &'a Context, pools: &'a Pools<'a>, history: &'a History) -> Self {
        Self {
            context,
            pools,
            history,
            hints: HashMap::new(),
            unconfirmed: Vec::new(),
            has_all_claims: false,
        }
    }

    /// Returns whether something still waits for a node.
    pub(super) async fn run(&mut self) -> Result<bool, Error> {
        let unconfirmed = std::mem::take(&mut self.unconfirmed);
        self.create(unconfirmed).await?;
        let is_short = self.resize_static_pools().await?;
        Ok(self.place_pods().await? || is_short)
    }

    /// A claim that might exist would escape the limits, so nothing goes on until all are certain.
    async fn create(&mut self, orders: Vec<Order>) -> Result<(), Error> {
        self.unconfirmed = Orders::create_claims(orders, self.context, self.history).await;
        match self.unconfirmed.first() {
            Some(order) => Err(Error::TimedOut {
                action: format!("confirm the claim {}", order.claim.meta.name),
            }),
            None => Ok(()),
        }
    }

    async fn catch_up(&mut self) -> Result<(), Error> {
        for version in self.context.versions.iter().filter(|_| !self.has_all_claims) {
            self.context.feeds.refresh(Kind::Claim(*version)).await?;
        }
        self.has_all_claims = true;
        Ok(())
    }

    fn usage(&self, view: &View) -> Usage {
        Usage::count(view, &self.context.scope, |key| self.pools.last_catalogue(key))
    }

    fn our_pools(&self, view: &View) -> Vec<Arc<Pool>> {
        let mut pools: Vec<_> =
            view.pools().filter(|pool| self.context.scope.owns_pool(view, pool)).cloned().collect();
        pools.sort_by_key(|pool| pool.key());
        pools
    }

    fn static_changes(&self) -> Vec<(Arc<Pool>, fixed::Resize)> {
        let (view, scope) = (self.context.cluster.view(), &self.context.scope);
        let resize = |pool: Arc<Pool>| {
            let replicas = pool
                .replicas
                .filter(|_| !pool.meta.is_deleting() && pool.meta.unreadable.is_none())?;
            let resize = fixed::resize(&view, scope, &pool, replicas, Timestamp::now());
            (resize.missing + resize.surplus.len() + resize.asking.len() > 0)
                .then_some((pool, resize))
        };
        self.our_pools(&view).into_iter().filter_map(resize).collect()
    }

    /// Returns whether some pool is still not at its size.
    async fn resize_static_pools(&mut self) -> Result<bool, Error> {
        let (context, changes) = (self.context, self.static_changes());
        if changes.is_empty() {
            return Ok(false);
        }
        if changes.iter().any(|(_, resize)| !resize.surplus.is_empty()) {
            context.feeds.refresh(Kind::Pool(ApiVersion::V1)).await?;
            self.has_all_claims = false;
        }
        self.catch_up().await?;
        let (mut orders, mut surplus) = (Orders::default(), Vec::new());
        for (pool, resize) in self.static_changes() {
            self.order_for_static_pool(&pool, &resize, &mut orders);
            surplus.extend(resize.surplus);
        }
        self.create(std::mem::take(&mut orders.create)).await?;
        orders.annotate_claims(context).await?;
        for claim in surplus {
            context.api.delete_claim(&claim).await?;
            tracing::info!(
                claim = claim.meta.name,
                "deleted a claim that its pool's replicas no longer call for"
            );
        }
        Ok(!self.static_changes().is_empty())
    }

    fn order_for_static_pool(&self, pool: &Pool, resize: &fixed::Resize, orders: &mut Orders) {
        let view = self.context.cluster.view();
        let usage = self.usage(&view);
        let by_limit =
            usage.headroom(pool).value(keys::NODES).map(|left| (left.millis() / 1000) as usize);
        let by_cap = self
            .context
            .settings
            .max_nodes
            .map(|most| most.saturating_sub(usage.nodes + orders.create.len()));
        let (mut room, obstacle) = match self.pools.usable(&view, pool) {
            // A typing slip in `replicas` should meet the API server, not the memory limit.
            Ok(_) => (
                by_limit.into_iter().chain(by_cap).fold(1000, usize::min),
                "limit reached for nodes".into(),
            ),
            Err(obstacle) => (0, obstacle),
        };
        let requirements = pool.template.requirements.iter().collect();
        let order = |name| Order::new(pool, name, &requirements, Resources::new());
        let missing = resize.missing.min(room);
        orders.create.extend((0..missing).map(|_| order(None)));
        room -= missing;
        for (claim, successor) in &resize.asking {
            let mut answer = fixed::answer(successor.as_ref());
            match successor.as_ref().filter(|key| view.claim(key).is_none()) {
                Some(key) if room > 0 => {
                    room -= 1;
                    orders.create.push(Order {
                        replaces: Some(claim.clone()),
                        ..order(Some(key.name.clone()))
                    });
                }
                Some(_) => {
                    answer = Replacement::default();
                    answer.blocked = Some(format!("pool {}: {obstacle}", pool.meta.name));
                }
                None => {}
            }
            orders.answer.push((claim.clone(), answer));
        }
    }

    fn demand(&self, view: &View) -> Option<Demand> {
        let demand = Demand::gather(view, &self.context.scope, &self.hints, Timestamp::now());
        (!demand.pods.is_empty() || !demand.asking.is_empty()).then_some(demand)
    }

    fn problem(&self, view: &View) -> (Problem, Legend) {
        let (mut problem, usage) = (Problem::default(), self.usage(view));
        let mut members = fleet::members(view, |key| self.pools.last_catalogue(key));
        let attach_limits = fleet::share_attach_limits(&mut members);
        let mut legend = Legend { nodes: Vec::new(), pools: HashMap::new(), left_out: Vec::new() };
        for fleet::Member { node, claim } in members {
            legend.nodes.push((node.id.clone(), claim));
            problem.nodes.push(node);
        }
        for pool in self.our_pools(view).into_iter().filter(|pool| pool.replicas.is_none()) {
            match self.pools.usable(view, &pool) {
                Ok(catalogue) => {
                    let mut supply = PoolSupply::new(pool.clone(), catalogue);
                    (supply.headroom, supply.attach_limits) =
                        (usage.headroom(&pool), attach_limits.clone());
                    problem.pools.push(supply);
                    legend.pools.insert(pool.key(), pool);
                }
                Err(why) => legend.left_out.push(format!("pool {}: {why}", pool.meta.name)),
            }
        }
        problem.set_aside = self.history.set_aside();
        problem.max_new_nodes =
            self.context.settings.max_nodes.map(|most| most.saturating_sub(usage.nodes));
        demand::add_surroundings(&mut problem, view);
        (problem, legend)
    }

    /// Returns whether there were pods to place.
    async fn place_pods(&mut self) -> Result<bool, Error> {
        let context = self.context;
        if self.demand(&context.cluster.view()).is_some() {
            self.catch_up().await?;
        }
        let snapshot = {
            let view = context.cluster.view();
            self.demand(&view).map(|demand| (self.problem(&view), demand))
        };
        let Some(((problem, legend), demand)) = snapshot else {
            self.hints.clear();
            metrics::pods_unplaced(0);
            return Ok(false);
        };
        let (began, asking) = (Instant::now(), demand.asking.clone());
        let solving = tokio::task::spawn_blocking(move || demand::solve(problem, &demand));
        let solution =
            solving.await.map_err(|_| Error::TimedOut { action: "plan nodes".into() })?;
        metrics::solved(began.elapsed());

        self.report_unplaced(&solution, &legend);
        let mut orders = self.orders(&solution, &legend, &asking);
        self.create(std::mem::take(&mut orders.create)).await?;
        orders.annotate_claims(context).await?;
        Ok(true)
    }

    fn report_unplaced(&self, solution: &Solution, legend: &Legend) {
        metrics::pods_unplaced(solution.plan.unplaced.len());
        // Without any pool, the pods are not meant for Joiner.
        if legend.pools.is_empty() && legend.left_out.is_empty() {
            return;
        }
        for unplaced in &solution.plan.unplaced {
            let Some((pod, None)) = solution.pods.get(unplaced.pod) else { continue };
            let mut parts = vec![unplaced.reason.to_string()];
            if let Reason::NoFit(causes) = &unplaced.reason {
                parts.truncate(causes.len());
                parts.extend_from_slice(&legend.left_out);
            }
            self.context.events.publish(Event::warning(pod, "FailedScheduling", &parts.join("; ")));
        }
    }

    fn orders(&mut self, solution: &Solution, legend: &Legend, asking: &[Arc<Claim>]) -> Orders {
        let mut orders = Orders::default();
        let mut answers: BTreeMap<Key, Replacement> =
            asking.iter().map(|claim| (claim.key(), Replacement::default())).collect();
        let (events, old_hints) = (&self.context.events, std::mem::take(&mut self.hints));
        let mut assign = |pod: usize, id: String, starting: Option<Key>| {
            let Some((pod, from)) = solution.pods.get(pod) else { return };
            if let Some((answer, key)) =
                from.as_ref().and_then(|from| answers.get_mut(from)).zip(starting)
            {
                answer.add(&key);
            }
            if from.is_none() && old_hints.get(&pod.meta.uid) != Some(&id) {
                let name = id.rsplit('/').next().unwrap_or_default();
                events.publish(Event::normal(
                    pod,
                    "Nominated",
                    &format!("Pod should schedule on: {name}"),
                ));
            }
            if from.is_none() && !old_hints.contains_key(&pod.meta.uid) {
                metrics::pod_nominated(pod);
            }
            self.hints.insert(pod.meta.uid.clone(), id);
        };
        for node in &solution.plan.new_nodes {
            let Some(pool) = legend.pools.get(&node.pool) else { continue };
            let mut order = Order::new(pool, None, &node.requirements, node.requests.normalized());
            order.claim.meta.labels.overlay(&node.labels);
            let from = node.pods.iter().find_map(|pod| solution.pods.get(*pod)?.1.as_ref());
            order.replaces =
                from.and_then(|from| asking.iter().find(|claim| claim.key() == *from)).cloned();
            let key = order.claim.key();
            node.pods.iter().for_each(|pod| assign(*pod, fleet::id_of(&key), Some(key.clone())));
            orders.create.push(order);
        }
        let mut nominated = BTreeMap::new();
        for placement in &solution.plan.placements {
            let Some((id, claim)) = legend.nodes.get(placement.node) else { continue };
            let (ready, starting): (Vec<_>, Vec<_>) =
                claim.iter().partition(|claim| claim.has_reached(Stage::Initialized));
            assign(placement.pod, id.clone(), starting.first().map(|claim| claim.key()));
            nominated.extend(ready.into_iter().map(|claim| (placement.node, claim.clone())));
        }
        let view = self.context.cluster.view();
        orders.nominate = nominated
            .into_values()
            .filter(|claim| self.context.scope.owns_claim(&view, claim))
            .collect();
        for claim in asking {
            let mut answer = answers.remove(&claim.key()).unwrap_or_default();
            answer.blocked = solution.blocked.get(&claim.key()).cloned();
            orders.answer.push((claim.clone(), answer));
        }
        orders
    }
}
