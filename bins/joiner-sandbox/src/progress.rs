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

    /// Reports until `is_done` holds.
    pub(crate) async fn until(&mut self, is_done: impl Fn(&View) -> bool) -> std::io::Result<()> {
        loop {
            let (status, price, is_done) = {
                let view = self.cluster.view();
                (Status::of(&view), settled_price(&view), is_done(&view))
            };
            self.screen.show(&status)?;
            let price = price.map(|it| self.aws.map_or(it, |aws| aws.account().price_per_hour()));
            if let Some(price) = price.filter(|it| (it - self.price).abs() > 1e-9) {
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
