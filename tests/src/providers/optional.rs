//! The parts of the provider's trait that a provider must ask for.

use std::time::Duration;

use cloudprovider::{
    Catalogue, CloudProvider, Error, Interruption, InterruptionKind, InterruptionMessage, Leader,
    Offering, OfferingId, fake::Method,
};
use futures::FutureExt;
use serde_json::{Value, json};
use testbed::{Request, Verb};
use tokio::{sync::watch, time::sleep};

use crate::harness::{site::*, *};

const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
const ZONE: &str = "topology.kubernetes.io/zone";

fn annotation<'a>(object: &'a Value, key: &str) -> &'a str {
    object["metadata"]["annotations"][key].as_str().unwrap_or_default()
}

async fn listed(site: &Site) -> Catalogue {
    site.cloud.instance_types(&Default::default()).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_claim_becomes_the_alternative_that_was_launched_and_the_next_avoids_what_ran_out() {
    simulate_both_versions(async |site| {
        site.describe_cloud(|info| info.max_types_per_create = 60);
        site.cloud.set_sold_out(vec![OfferingId::new("small", "*", "spot").whole_family()]);
        let _joiner = site.start().await;
        for name in ["first", "second"] {
            let spot = json!({"spec": {"requirements": [one_of(CAPACITY_TYPE, &["spot"])]}});
            let (name, _) = site.machine(name, spot).await;
            let claim = site.get_claim(&name).await;
            assert_eq!(claim["status"]["capacity"]["cpu"], "16");
            assert!(annotation(&claim, "joiner/offering").contains("large"), "{claim}");
        }
        let asked = site.cloud.calls().into_iter().filter_map(|it| it.request);
        let smalls =
            asked.map(|it| it.offerings().filter(|it| it.instance_type == "small").count());
        assert_eq!(smalls.collect::<Vec<_>>(), [2, 0]);
    })
    .await;
}

async fn stamp_claims(leader: &dyn Leader) -> Result<(), Error> {
    let stamp = [("example.com/stamp", leader.cluster_id())].into_iter().collect();
    loop {
        for claim in leader.claims() {
            leader.annotate(&claim, &stamp).await?;
        }
        leader.changed().await;
    }
}

#[tokio::test(start_paused = true)]
async fn background_work_runs_only_on_the_leader_and_outlasts_a_panic() {
    simulate_both_versions(async |mut site| {
        site.cloud.set_leader_work(|leader| stamp_claims(leader).boxed());
        let runs = |site: &Site| {
            site.cloud.calls().iter().filter(|it| it.method == Method::RunOnLeader).count()
        };
        let is_stamped = |claim: &Value| annotation(claim, "example.com/stamp") == CLUSTER_ID;
        site.settings.dry_run = true;
        let dry_run = site.start_all().await;
        let (first, _) = site.machine("first", json!({})).await;
        drop(dry_run);
        site.settings.dry_run = false;
        let (leads, is_leader) = watch::channel(false);
        let _joiner = Embedded::start(site.operator().leadership(is_leader)).await;
        sleep(Duration::from_mins(1)).await;
        assert_eq!(runs(&site), 0);

        site.cloud.panic_on(Method::RunOnLeader);
        leads.send_replace(true);
        site.wait_for(site.version.claims, &first, "to be stamped", is_stamped).await;
        assert_eq!(runs(&site), 2);
        let (second, _) = site.machine("second", json!({})).await;
        assert!(!is_stamped(&site.get_claim(&second).await));
        site.delete(site.version.claims, &first).await;
        site.wait_for(site.version.claims, &second, "to be stamped", is_stamped).await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_message_is_acknowledged_only_once_its_notice_is_stored_and_never_in_a_dry_run() {
    simulate_both_versions(async |mut site| {
        site.describe_cloud(|info| {
            (info.has_interruption_queue, info.reports_interruptions) = (true, true)
        });
        site.settings.dry_run = true;
        let dry_run = site.start_all().await;
        let (name, id) = site.machine("a", json!({})).await;
        site.run_pod("web", &name, json!({})).await;
        let deadline = now() + Duration::from_hours(20);
        for id in [&id, &format!("{}://unknown", site.tag)] {
            let notice = Interruption::new(id, InterruptionKind::Maintenance, deadline);
            site.cloud.send(InterruptionMessage::new(id, vec![notice]));
        }
        site.wait_calls(Method::Interruptions, 3).await;
        assert_eq!(site.provider.count(Method::ReceiveInterruptions), 0);
        drop(dry_run);

        site.settings.dry_run = false;
        let claims = site.version.claims;
        let outage = site.proxy.on(move |it: &Request| it.is(Verb::Patch, claims)).fail(503);
        let joiner = site.start_all().await;
        site.wait_calls(Method::ReceiveInterruptions, 4).await;
        let receipts: Vec<_> = site.cloud.queue().into_iter().map(|it| it.receipt).collect();
        assert_eq!(receipts, [id]);
        drop(outage);
        until("the message to be acknowledged", async || site.cloud.queue().is_empty()).await;

        drop(joiner);
        let _joiner = site.start_all().await;
        site.wait_calls(Method::Interruptions, 3).await;
        let claim = site.get_claim(&name).await;
        assert!(annotation(&claim, "joiner/interruption").contains("Maintenance"), "{claim}");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn each_reservation_is_stock_and_its_nodes_are_on_demand_once_it_has_ended() {
    const LABEL: &str = "example.com/reservation";
    simulate_both_versions(async |site| {
        site.describe_cloud(|info| info.reservation_labels = Some(vec![LABEL.into()]));
        let small = listed(&site).await.filter(|it| it.name == "small");
        site.cloud.set_catalogue(small.map_types(|it| {
            for id in ["first", "second"] {
                let mut reserved = Offering::new("zone-a", "reserved", 0.0);
                (reserved.reservation_id, reserved.remaining) = (Some(id.into()), Some(1));
                reserved.labels.set(LABEL, id);
                it.offerings.push(reserved);
            }
        }));
        let _joiner = site.start_all().await;
        let mut names = Vec::new();
        for name in ["a", "b", "c"] {
            let (machine, _) = site.machine(name, json!({})).await;
            site.run_pod(name, &machine, json!({})).await;
            names.push(machine);
        }
        let bought = async |resource: &str| {
            let mut found = Vec::new();
            for name in &names {
                let labels = site.get(resource, name).await["metadata"]["labels"].take();
                found.push(json!([labels[CAPACITY_TYPE], labels[LABEL]]));
            }
            json!(found)
        };
        let before = json!([["reserved", "first"], ["reserved", "second"], ["spot", null]]);
        assert_eq!(bought("nodes").await, before);

        let mut lapsed = site.cloud.instances().remove(0);
        (lapsed.capacity_type, lapsed.reservation_id) = ("on-demand".into(), None);
        site.cloud.insert(lapsed);
        let after = json!([["on-demand", null], ["reserved", "second"], ["spot", null]]);
        until("the claim to be on-demand", async || bought(site.version.claims).await == after)
            .await;
        assert_eq!(bought("nodes").await, after);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_shows_late_is_neither_bought_twice_nor_collected_nor_leaked() {
    simulate_both_versions(async |site| {
        let delay = Duration::from_secs(290);
        site.describe_cloud(|info| info.visibility_delay = delay);
        let _joiner = site.start().await;
        let (slow, deleted) = (site.claim("slow", json!({})).await, site.named("deleted"));
        site.launched(&slow).await;
        site.launched(&site.claim("deleted", json!({})).await).await;
        site.delete(site.version.claims, &deleted).await;
        // The reply is lost so late that the usual launch timeout would end before the instance shows.
        site.cloud.fail(Method::Create, Error::Throttled { retry_after: Some(delay / 10) });
        site.cloud.fail_after_effect(Method::Create, Error::other("connection reset"));
        let lost = site.claim("lost", json!({})).await;

        sleep(delay - Duration::from_secs(10)).await;
        assert_eq!((site.claims().await.len(), site.instance_ids().len()), (3, 3));
        site.wait_gone(site.version.claims, &deleted).await;
        assert_eq!(site.instance_ids(), [site.launched(&slow).await, site.launched(&lost).await]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn without_prices_a_pool_says_so_prefers_spot_and_replaces_a_node_only_by_a_smaller_one() {
    simulate_both_versions(async |mut site| {
        site.cloud.set_catalogue(listed(&site).await.without_prices("no route to the price list"));
        site.settings.min_saving = 0.0;
        site.consolidate().await;
        let _joiner = site.start_all().await;
        let said = site.wait_reason(site.version.pools, &site.tag, "PricesKnown", "PricedBySize");
        assert!(text(&said.await, "/message").ends_with("no route to the price list"));
        let small = site.on_demand_machine("small", "1500m").await;
        sleep(Duration::from_mins(10)).await;
        assert_eq!(site.claims().await.len(), 1);
        assert_eq!(
            site.record("joiner/bill").await["prices"].as_object().map_or(0, |it| it.len()),
            0
        );

        let requirements = [
            one_of(CAPACITY_TYPE, &["on-demand"]),
            one_of("node.kubernetes.io/instance-type", &["large"]),
            one_of(ZONE, &["zone-a"]),
        ];
        let (large, _) =
            site.machine("large", json!({"spec": {"requirements": requirements}})).await;
        let spec = json!({"containers": [container("1500m")]});
        site.run_pod("large", &large, json!({"spec": spec})).await;
        let new = site.wait_new_claim(&[&small, &large]).await;
        site.launched(&new).await;
        let labels = site.get_claim(&new).await["metadata"]["labels"].take();
        assert_eq!(
            [&labels["node.kubernetes.io/instance-type"], &labels[CAPACITY_TYPE]],
            ["small", "spot"]
        );
    })
    .await;
}
