//! Draws the pools and their node classes.

use fastrand::Rng;
use joiner_checker::{
    Object,
    keys::{
        CAPACITY_TYPE, GENERATION, HEALTHY_POOL, INSTANCE_TYPE, POOL_LABEL, STARTUP_TAINT, ZONE,
    },
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use super::{Ingredient::*, Recipe, USER, World};
use crate::{
    api::Refusal,
    cloud::{CLASS_GROUP, CLASS_KIND, Defect, catalogue::ZONES},
};

pub(super) const STATIC_POOL: &str = "static";
pub(super) const SHARED_CLASS: &str = "shared";
/// The taint of a pool that serves only its own workload.
pub(super) const DEDICATED: &str = "example.test/dedicated";

/// Joiner's CRDs, the optional ones and that of the simulated cloud's node class.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let lax = [
        ("karpenter.sh", "v1alpha1", "NodeOverlay", "nodeoverlays", "Cluster"),
        ("autoscaling.x-k8s.io", "v1beta1", "CapacityBuffer", "capacitybuffers", "Namespaced"),
        (CLASS_GROUP, "v1alpha1", CLASS_KIND, "simnodeclasses", "Cluster"),
    ];
    let lax = lax.into_iter().filter_map(|(group, version, kind, plural, scope)| {
        let version = json!({"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": {}}});
        let spec = json!({"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]});
        serde_json::from_value(json!({"metadata": {}, "spec": spec})).ok()
    });
    lifecycle_api::all_crds().into_iter().chain(lax).collect()
}

/// Why a pool can never run its pods. It lasts for the whole run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Flaw {
    Unbootable,
    Undersized,
    Tainted,
    Uncatalogued,
    Refused,
    Hostile,
    Crowded,
}

impl Flaw {
    pub(super) fn pool(self) -> &'static str {
        match self {
            Self::Hostile => "hostile",
            Self::Crowded => "crowded",
            _ => "flawed",
        }
    }

    pub(super) fn pods(self) -> u64 {
        if self == Self::Crowded { 25 } else { 1 }
    }

    pub(super) fn defect(self) -> Option<Defect> {
        match self {
            Self::Unbootable | Self::Crowded => Some(Defect::NeverBoots),
            Self::Undersized => Some(Defect::HalfItsCpus),
            Self::Tainted => Some(Defect::Tainted),
            Self::Hostile => Some(Defect::ThrowsPodsOut),
            Self::Uncatalogued | Self::Refused => None,
        }
    }
}

pub(super) fn draw_flaws(recipe: &Recipe, rng: &mut Rng) -> Vec<Flaw> {
    let any =
        [Flaw::Unbootable, Flaw::Undersized, Flaw::Tainted, Flaw::Uncatalogued, Flaw::Refused];
    let flaws = [
        (FlawedPool, any[rng.usize(..any.len())]),
        (HostilePool, Flaw::Hostile),
        (CrowdedFlawedPool, Flaw::Crowded),
    ];
    flaws.into_iter().filter(|it| recipe.has(it.0)).map(|it| it.1).collect()
}

pub(super) fn one_of(key: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": "In", "values": values})
}

pub(super) fn class_ref(name: &str) -> Value {
    json!({"group": CLASS_GROUP, "kind": CLASS_KIND, "name": name})
}

pub(super) fn plural_of(pool: &Value) -> &'static str {
    if pool["kind"] == "NodePool" { "nodepools" } else { "provisioners" }
}

/// The part of a pool that has its nodes' requirements and taints.
pub(super) fn template_mut(pool: &mut Value) -> &mut Value {
    if pool["kind"] == "NodePool" {
        &mut pool["spec"]["template"]["spec"]
    } else {
        &mut pool["spec"]
    }
}

/// A pool with default policies.
pub(super) fn plain_pool(name: &str, class: &str, is_provisioner: bool) -> Value {
    let labels = json!({POOL_LABEL: name});
    let (kind, spec) = if is_provisioner {
        let class = json!({"apiVersion": format!("{CLASS_GROUP}/v1alpha1"), "kind": CLASS_KIND, "name": class});
        (
            "Provisioner",
            json!({"labels": labels, "providerRef": class, "consolidation": {"enabled": true}}),
        )
    } else {
        let mut template =
            json!({"metadata": {"labels": labels}, "spec": {"nodeClassRef": class_ref(class)}});
        template["metadata"]["labels"][GENERATION] = "0".into();
        ("NodePool", json!({"template": template}))
    };
    let mut pool = json!({"kind": kind, "metadata": {"name": name}, "spec": spec});
    template_mut(&mut pool)["requirements"] = json!([one_of(CAPACITY_TYPE, &["on-demand"])]);
    pool
}

impl World {
    pub(super) fn create_class(&self, name: &str) {
        self.api.store().add(
            USER,
            json!({"kind": CLASS_KIND, "metadata": {"name": name}, "spec": {"image": 0}}),
        );
    }

    pub(super) fn create_pools(&mut self) {
        self.create_class(SHARED_CLASS);
        for name in &["one", "two", "three"][..self.rng.usize(1..=3)] {
            let pool = self.draw_pool(name);
            self.files.insert((*name).into(), pool);
        }
        if self.has(StaticPool) {
            let mut pool = self.draw_node_pool(STATIC_POOL, SHARED_CLASS);
            pool["spec"]["replicas"] = self.rng.u32(1..5).into();
            pool["spec"]["limits"] = json!({"nodes": self.rng.u32(4..9)});
            self.files.insert(STATIC_POOL.into(), pool);
        }
        for pool in self.files.values() {
            self.api.store().add(USER, pool.clone());
        }

        let dedicated: Vec<_> =
            self.flaws.iter().map(|it| it.pool()).chain([HEALTHY_POOL]).collect();
        for name in dedicated {
            // The healthy pool shares its class with the others, so that it meets what they learn.
            let class = if name == HEALTHY_POOL { SHARED_CLASS } else { name };
            self.create_class(class);
            let mut pool = plain_pool(name, class, self.gets(Provisioners));
            let template = template_mut(&mut pool);
            template["requirements"] =
                json!([one_of(CAPACITY_TYPE, &["on-demand"]), one_of(INSTANCE_TYPE, &["c2"])]);
            template["taints"] = json!([{"key": DEDICATED, "effect": "NoSchedule"}]);
            self.api.store().add(USER, pool);
        }
        if self.flaws.contains(&Flaw::Refused) {
            self.api.store().webhook =
                Some(Box::new(|object| match object.pool() == Some(Flaw::Refused.pool()) {
                    true => Err(Refusal::new(500, "failed calling a webhook")),
                    false => Ok(()),
                }));
        }
    }

    fn draw_pool(&mut self, name: &str) -> Value {
        let class = if self.percent(70) { SHARED_CLASS } else { name };
        self.create_class(class);
        let mut pool = if self.gets(Provisioners) {
            self.draw_provisioner(name, class)
        } else {
            self.draw_node_pool(name, class)
        };
        if self.percent(50) {
            pool["spec"]["weight"] = self.rng.u32(1..100).into();
        }
        if self.gets(Limits) || self.has(EnforcedLimits) {
            self.draw_limits(&mut pool);
        }
        if self.gets(EnforcedLimits) {
            pool["metadata"]["annotations"]["joiner/enforce-limits"] = "true".into();
        }
        if self.gets(Policies) {
            pool["metadata"]["annotations"]["joiner/min-saving"] =
                self.pick(&["0%", "5%", "30%"]).into();
        }
        pool
    }

    fn draw_provisioner(&mut self, name: &str, class: &str) -> Value {
        let mut pool = plain_pool(name, class, true);
        if self.gets(Policies) {
            json_patch::merge(
                &mut pool["spec"],
                &json!({"consolidation": null, "ttlSecondsAfterEmpty": self.pick(&[0, 30, 600])}),
            );
        }
        if self.gets(ShortExpiry) {
            pool["spec"]["ttlSecondsUntilExpired"] = (self.rng.u32(2..8) * 3600).into();
        }
        self.draw_common(&mut pool);
        pool
    }

    fn draw_node_pool(&mut self, name: &str, class: &str) -> Value {
        let mut pool = plain_pool(name, class, false);
        pool["spec"]["disruption"] =
            json!({"consolidateAfter": "0s", "budgets": self.draw_budgets()});
        if self.gets(Policies) {
            let disruption = &mut pool["spec"]["disruption"];
            disruption["consolidationPolicy"] =
                self.pick(&["WhenEmpty", "Balanced", "WhenEmptyOrUnderutilized"]).into();
            disruption["consolidateAfter"] = self.pick(&["0s", "1m", "15m", "Never"]).into();
        }
        if self.gets(ShortExpiry) {
            template_mut(&mut pool)["expireAfter"] = format!("{}h", self.rng.u32(2..8)).into();
        }
        if self.gets(TerminationDeadline) {
            template_mut(&mut pool)["terminationGracePeriod"] =
                self.pick(&["1m", "10m", "1h"]).into();
        }
        for (ingredient, key, value) in [
            (GracefulExpiry, "joiner/expiry", "graceful"),
            (InPlaceLabels, "joiner/metadata-updates", "in-place"),
        ] {
            if self.gets(ingredient) {
                pool["metadata"]["annotations"][key] = value.into();
            }
        }
        self.draw_common(&mut pool);
        pool
    }

    fn draw_common(&mut self, pool: &mut Value) {
        template_mut(pool)["requirements"] = self.draw_requirements();
        if self.gets(StartupTaints) || self.has(StuckStartupTaints) {
            template_mut(pool)["startupTaints"] =
                json!([{"key": STARTUP_TAINT, "effect": "NoSchedule"}]);
        }
        if self.gets(DeleteFirst) {
            pool["metadata"]["annotations"]["joiner/replacement"] = "delete-first".into();
        }
    }

    pub(super) fn draw_requirements(&mut self) -> Value {
        if self.gets(Reservation) && self.percent(20) {
            return json!([one_of(CAPACITY_TYPE, &["reserved"])]);
        }
        let kinds =
            [("on-demand", true), ("spot", self.gets(Spot)), ("reserved", self.gets(Reservation))];
        let kinds: Vec<_> = kinds.into_iter().filter(|it| it.1).map(|it| it.0).collect();
        let types: [&[&str]; _] =
            [&["c2"], &["c4"], &["c2", "c4"], &["c4", "c8"], &["c2", "c4", "c8", "c16"]];
        let zones = self.pick(&[&ZONES[..], &ZONES[..], &ZONES[1..], &ZONES[..2]]);
        json!([
            one_of(CAPACITY_TYPE, &kinds),
            one_of(INSTANCE_TYPE, self.pick(&types)),
            one_of(ZONE, zones)
        ])
    }

    pub(super) fn draw_limits(&mut self, pool: &mut Value) {
        let cpu = json!({"cpu": self.pick(&[0, 8, 16, 24, 48, 100])});
        pool["spec"]["limits"] = match pool["kind"] == "NodePool" {
            true if self.percent(30) => json!({"nodes": self.rng.u32(1..12)}),
            true => cpu,
            false => json!({"resources": cpu}),
        };
    }

    pub(super) fn draw_budgets(&mut self) -> Value {
        let mut budgets = vec![json!({"nodes": "10%"})];
        if self.gets(Budgets) {
            budgets[0]["nodes"] = self.pick(&["1", "2", "30%", "100%"]).into();
            let reason = self.pick(&["Empty", "Drifted", "Underutilized"]);
            budgets.extend(self.percent(30).then(|| json!({"nodes": "0", "reasons": [reason]})));
        }
        if self.gets(ScheduledBudgets) {
            budgets.push(json!({"nodes": "0", "schedule": format!("0 {} * * *", self.rng.u32(..6)), "duration": "2h"}));
        }
        budgets.into()
    }
}
