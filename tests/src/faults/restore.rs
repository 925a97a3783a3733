//! etcd is restored from a snapshot, or objects from a backup.

use futures::future::join_all;
use serde_json::{Value, json};

use crate::harness::{site::*, *};

/// An owner reference to `pool`, with the UID that it had before a restore.
fn former_owner(pool: &Value) -> Value {
    let name = &pool["metadata"]["name"];
    json!({"apiVersion": pool["apiVersion"], "kind": pool["kind"], "name": name, "uid": "former"})
}

#[tokio::test]
async fn work_goes_on_after_etcd_is_restored_from_a_snapshot() {
    let world = bare_world().await;
    let mut sites = join_all(VERSIONS.map(|it| Site::new(&world, it, it.name))).await;
    sites.iter_mut().for_each(|site| site.settings.request_timeout = NEVER);
    let _joiners = join_all(sites.iter().map(Site::start)).await;
    let kept = join_all(sites.iter().map(|site| site.machine("kept", json!({})))).await;
    world.plane.snapshot_etcd().await.unwrap();

    // The restored cluster must not reach these versions again during the test.
    world.create(&config_map("clock", "time", "start")).await;
    for time in 0..500 {
        world.patch("configmaps", "clock", &json!({"data": {"time": time.to_string()}})).await;
    }
    for site in &sites {
        site.machine("lost", json!({})).await;
        site.wait_total(2).await;
    }
    // One process sees the outage. The other's requests wait until it is over, so that only the
    // versions tell it of the restore.
    let hidden = sites[0].proxy.on(|_| true).hold();
    world.plane.restore_etcd().await.unwrap();
    hidden.release();

    let check = async |(site, (_, kept)): (&Site, (String, String))| {
        assert_eq!(site.try_get(site.version.claims, &site.named("lost")).await, None);
        let (_, new) = site.machine("new", json!({})).await;
        let expected = [kept, new];
        until("the lost claim's instance to go", async || site.instance_ids() == expected).await;
        site.wait_total(2).await;
    };
    join_all(sites.iter().zip(kept).map(check)).await;
}

/// `object` as a backup restores it: with a new UID, and with its owner references.
fn from_backup(object: &Value) -> Value {
    let identity = json!({"uid": null, "resourceVersion": null, "managedFields": null});
    with(object.clone(), json!({"metadata": identity}))
}

#[tokio::test(start_paused = true)]
async fn a_fleet_outlasts_the_wait_for_its_claims_and_their_former_owners() {
    simulate_both_versions(async |site| {
        let (claims, joiner) = (site.version.claims, site.start().await);
        let pool = site.get(site.version.pools, &site.tag).await;
        let former = former_owner(&pool);
        let mut backup = Vec::new();
        for name in ["a", "b", "c", "d"] {
            let (name, _) = site.machine(name, json!({})).await;
            let owned = json!({"metadata": {"ownerReferences": [former]}, "status": null});
            backup.push(with(site.get_claim(&name).await, owned));
        }
        drop(joiner);
        let (ids, ownerless) =
            (site.instance_ids(), json!({"metadata": {"ownerReferences": null}}));
        for claim in &backup {
            site.patch("nodes", name(claim), &ownerless).await;
            site.purge(claims, name(claim)).await;
        }

        let joiner = site.start().await;
        site.wait_event(name(&backup[0]), "SweepStopped").await;
        site.wait_gc_passes(8).await;
        drop(joiner);
        // Kubernetes deletes them before Joiner sees them.
        for claim in &backup[..2] {
            site.create(&from_backup(claim)).await;
            site.delete(claims, name(claim)).await;
        }
        let _joiner = site.start().await;
        for claim in &backup[2..] {
            site.create(&from_backup(claim)).await;
        }
        let is_adopted = |it: &Value| {
            is_true(it, "Ready")
                && !is_deleting(it)
                && items(it, "/metadata/ownerReferences").len() == 1
                && it["metadata"]["ownerReferences"][0]["uid"] == pool["metadata"]["uid"]
        };
        until("four adopted claims", async || {
            let all = site.list(claims).await;
            all.len() == 4 && all.iter().all(is_adopted)
        })
        .await;
        site.wait_gc_passes(8).await;
        assert_eq!(site.instance_ids(), ids);
        assert!(!site.list("nodes").await.iter().any(is_deleting));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_restored_with_its_owner_keeps_its_machine() {
    simulate_both_versions(async |site| {
        let (claims, joiner) = (site.version.claims, site.start().await);
        let (name, id) = site.machine("a", json!({})).await;
        drop(joiner);
        let (claim, mut node) = (site.get_claim(&name).await, site.get("nodes", &name).await);
        node["status"]["conditions"][0]["lastTransitionTime"] = json!("2001-01-01T00:00:00Z");
        site.purge("nodes", &name).await;
        site.purge(claims, &name).await;
        site.create(&from_backup(&node)).await;
        site.delete("nodes", &name).await;

        let _joiner = site.start().await;
        site.wait_event(&name, "RestoredWithOwner").await;
        site.wait_gc_passes(8).await;
        site.create(&with(from_backup(&claim), json!({"status": null}))).await;
        site.wait_gc_passes(8).await;
        assert_eq!(site.instance_ids(), [id]);
        assert!(!is_deleting(&site.get_claim(&name).await));

        site.delete(claims, &name).await;
        site.wait_removed(&name).await;
        assert_eq!(site.cloud.instances(), []);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_karpenter_launched_is_restored_only_in_its_own_cluster() {
    simulate_both_versions(async |site| {
        let (claims, joiner) = (site.version.claims, site.start().await);
        let pool = site.get(site.version.pools, &site.tag).await;
        let former = former_owner(&pool);
        let mut machines = Vec::new();
        for name in ["plain", "owned", "copied"] {
            machines.push(site.machine(name, json!({})).await);
        }
        drop(joiner);
        let unmarked = json!({"metadata": {"annotations": null}});
        for (name, id) in &machines {
            let mut instance = site.cloud.remove(id).unwrap();
            (instance.cluster_id, instance.claim_uid) = (None, None);
            site.cloud.insert(instance);
            site.patch(claims, name, &unmarked).await;
            site.patch("nodes", name, &unmarked).await;
            site.patch("nodes", name, &json!({"metadata": {"ownerReferences": null}})).await;
        }
        let joiner = site.start().await;
        site.wait_gc_passes(2).await;
        drop(joiner);
        let mut backup = Vec::new();
        for (name, _) in &machines {
            backup.push(with(from_backup(&site.get_claim(name).await), json!({"status": null})));
            site.purge(claims, name).await;
        }
        backup[1]["metadata"]["ownerReferences"] = json!([former]);
        let note = &mut backup[2]["metadata"]["annotations"]["joiner/taken-over"];
        let own = serde_json::from_str(note.as_str().unwrap_or("{}")).unwrap();
        *note = with(own, json!({"clusterID": "another"})).to_string().into();
        for claim in &backup {
            site.create(claim).await;
        }
        site.delete(claims, &machines[1].0).await;

        let _joiner = site.start().await;
        let owners = async |id: &str| {
            let all = site.list(claims).await;
            all.iter().filter(|it| it["status"]["providerID"] == id && is_true(it, "Ready")).count()
        };
        for (_, id) in &machines[..2] {
            until("the machine to be adopted", async || owners(id).await == 1).await;
        }
        let fresh = site.launched(&machines[2].0).await;
        assert_ne!(fresh, machines[2].1);
        site.create(&booted(&site.named("fresh"), &fresh)).await;
        site.wait_gc_passes(8).await;
        site.assert_nothing_deleted();
        assert_eq!(site.cloud.instances().len(), 4);
    })
    .await;
}
