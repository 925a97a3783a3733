//! Shows the sandbox's cluster as `joiner status --watch` would.

use std::time::Duration;

use cluster_state::{Cluster, View};
use controllers::inspect::{Screen, Status};
use lifecycle_api::{Node, Stage};
use testbed::aws::Aws;
use tokio::time::sleep;

pub(crate) struct Reporter<'a> {
    /// The account that has the prices, if the Nodes do not.
    aws: Option<&'a Aws>,
    cluster: Cluster,
    screen: Screen,
    /// The price that was printed last.
    price: f64,
}

impl<'a> Reporter<'a> {
    pub(crate) fn new(cluster: Cluster, aws: Option<&'a Aws>) -> Self {
        Self { aws, cluster, screen: Screen::default(), price: 0.0 }
    }

    /// Reports for ever. Redirected output gets a table each time that the price has changed.
    pub(crate) async fn follow(&mut self) -> std::io::Result<()> {
        loop {
            let (last, aws) = (self.price, self.aws);
            self.until(|view| price(view, aws).is_some_and(|it| differs(it, last))).await?;
        }
    }

    /// Reports until `is_done` holds. Redirected output gets only the last table.
    pub(crate) async fn until(&mut self, is_done: impl Fn(&View) -> bool) -> std::io::Result<()> {
        loop {
            let (status, price, is_done) = {
                let view = self.cluster.view();
                (Status::of(&view), price(&view, self.aws), is_done(&view))
            };
            let is_shown = is_done || Screen::is_in_place();
            if is_shown {
                self.screen.show(&status)?;
            }
            if let Some(price) = price.filter(|it| is_shown && differs(*it, self.price)) {
                self.screen.keep();
                println!("Price per hour: {price:.4} (was {:.4})\n", self.price);
                self.price = price;
            }
            if is_done {
                self.screen.keep();
                return Ok(());
            }
            sleep(Duration::from_millis(500)).await;
        }
    }
}

fn price(view: &View, aws: Option<&Aws>) -> Option<f64> {
    settled_price(view).map(|it| aws.map_or(it, |aws| aws.account().price_per_hour()))
}

fn differs(price: f64, other: f64) -> bool {
    (price - other).abs() > 1e-9
}

/// How many nodes the pools' statuses count.
pub(crate) fn counted(view: &View) -> usize {
    view.pools().map(|pool| pool.status.nodes as usize).sum()
}

/// The price per hour of all Nodes, unless a claim is starting or leaving.
pub(crate) fn settled_price(view: &View) -> Option<f64> {
    let labels =
        view.all::<Node>().filter_map(|it| it.meta.labels.get("eks-node-viewer/instance-price"));
    let price = labels.filter_map(|it| it.parse::<f64>().ok()).fold(0.0, |sum, it| sum + it);
    view.claims().all(|it| it.has_reached(Stage::Initialized) && !it.is_leaving()).then_some(price)
}
