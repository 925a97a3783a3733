//! What a user does, with kubectl or through GitOps.

use std::sync::Arc;

use joiner_checker::{
    Fact, Object,
    keys::{DO_NOT_DISRUPT, GENERATION, HEALTHY_POOL, INSTANCE_TYPE},
};
use lifecycle_api::{ApiVersion, Key, PoolState};
use serde_json::{Value, json};

use super::{
    Ingredient::{self, *},
    USER, World,
    pools::{SHARED_CLASS, STATIC_POOL, class_ref, one_of, plural_of, template_mut},
};
use crate::{
    api::{DeleteOptions, Part},
    journal::difference,
    kubernetes::names,
};

fn annotation(key: &str, value: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

impl World {
    /// Does what `ingredient` has a user do, and names its object. `None` if there is nothing.
    pub(super) fn act_as_user(&mut self, ingredient: Ingredient) -> Option<String> {
        match ingredient {
            Jobs | BarePods => Some(self.submit(ingredient == Jobs)),
            Rollouts => self.roll_out(),
            TemplateEdits | InPlaceLabels => self.edit_pool(None, |world, pool| {
                if pool["kind"] == "NodePool" && world.percent(70) {
                    pool["spec"]["template"]["metadata"]["labels"][GENERATION] =
                        world.next_serial().to_string().into();
                } else {
                    template_mut(pool)["requirements"] = world.draw_requirements();
                }
            }),
            StaticPool => self.edit_pool(Some(STATIC_POOL), |world, pool| {
                pool["spec"]["replicas"] = world.rng.u32(..6).into();
            }),
            Limits | EnforcedLimits => self.edit_pool(None, |world, pool| {
                if pool.name() != STATIC_POOL {
                    world.draw_limits(pool);
                }
            }),
            Budgets => self.edit_pool(None, |world, pool| {
                if pool["kind"] == "NodePool" {
                    pool["spec"]["disruption"]["budgets"] = world.draw_budgets();
                }
            }),
            ImageEdits => {
                let (class, image) = (SHARED_CLASS.to_owned(), self.next_serial());
                self.journal.record(Fact::NewImage { class: class.clone(), image });
                self.api.store().merge(
                    USER,
                    "simnodeclasses",
                    &class,
                    &json!({"spec": {"image": image}}),
                );
                Some(class)
            }
            Pauses => {
                let (file, is_paused) = (self.pick_file(), self.percent(50));
                self.set_paused(&file, is_paused);
                Some(format!("{} {is_paused}", file.name()))
            }
            ReplacedFiles => {
                let file = self.pick_file();
                let replace = |it: &mut Value| {
                    (it["metadata"], it["spec"]) = (file["metadata"].clone(), file["spec"].clone());
                };
                self.api
                    .store()
                    .update(USER, (plural_of(&file), file.name()), Part::AllButStatus, replace)
                    .ok()?;
                Some(file.name().into())
            }
            RecreatedPools => self.recreate_pool(),
            Deletions => self.delete_a_node(),
            ReplaceRequests | DoNotDisrupt => {
                let key =
                    if ingredient == DoNotDisrupt { DO_NOT_DISRUPT } else { "joiner/replace" };
                let node = self.pick_machine()?;
                self.api.store().merge(USER, "nodes", &node, &annotation(key, Some("true")));
                Some(node)
            }
            HandMadeClaims => {
                let name = format!("manual{}", self.next_serial());
                let spec = json!({"nodeClassRef": class_ref(SHARED_CLASS), "requirements": [], "expireAfter": "Never"});
                self.api.store().add(
                    USER,
                    json!({"kind": "NodeClaim", "metadata": {"name": name}, "spec": spec}),
                );
                Some(name)
            }
            Overlays => {
                let (size, change) =
                    (self.pick(&["c2", "c4", "c8"]), self.pick(&["-40%", "-5%", "+50%"]));
                let spec = json!({"requirements": [one_of(INSTANCE_TYPE, &[size])], "priceAdjustment": change});
                Some(self.apply("NodeOverlay", "nodeoverlays", size, spec))
            }
            Buffers => {
                let (plural, name) = self.workloads.first()?.clone();
                let kind = self.api.store().get(plural, &name)?["kind"].clone();
                let spec = json!({"scalableRef": {"apiGroup": "apps", "kind": kind, "name": name}, "replicas": self.rng.u32(..6)});
                Some(self.apply("CapacityBuffer", "capacitybuffers", "spare", spec))
            }
            _ => None,
        }
    }

    fn apply(&self, kind: &str, plural: &str, name: &str, spec: Value) -> String {
        let (store, object) = (
            &mut *self.api.store(),
            json!({"kind": kind, "metadata": {"name": name}, "spec": spec}),
        );
        store.merge(USER, plural, name, &object);
        store.add(USER, object);
        format!("{name} {spec}")
    }

    fn pick_file(&mut self) -> Value {
        self.pick(&self.files.values().cloned().collect::<Vec<_>>())
    }

    /// Edits a pool's file, and applies the difference.
    fn edit_pool(
        &mut self,
        name: Option<&str>,
        change: impl FnOnce(&mut Self, &mut Value),
    ) -> Option<String> {
        let before = match name {
            Some(name) => self.files.get(name)?.clone(),
            None => self.pick_file(),
        };
        let mut file = before.clone();
        change(self, &mut file);
        let patch = difference(&before, &file);
        self.api.store().merge(USER, plural_of(&file), file.name(), &patch);
        self.files.insert(before.name().into(), file);
        Some(format!("{} {patch}", before.name()))
    }

    /// What `joiner pause` and `joiner resume` do.
    fn set_paused(&self, pool: &Value, is_paused: bool) {
        self.journal.record(Fact::Paused { pool: pool.name().into(), is_paused });
        let (store, plural) = (&mut *self.api.store(), plural_of(pool));
        let Some(stored) = store.get(plural, pool.name()) else { return };
        let version = if plural == "nodepools" { ApiVersion::V1 } else { ApiVersion::V1Alpha5 };
        let key = Key::new(version, pool.name());
        let name = PoolState::name_for(&key);
        let state = store.get("poolstates", &name);
        let state = state.and_then(|it| serde_json::from_value(Value::clone(&it)).ok());
        let body =
            PoolState::request(state.as_ref(), &key, stored.uid(), json!({"paused": is_paused}));
        match state {
            Some(_) => store.merge(USER, "poolstates", &name, &body),
            None => drop(store.add(USER, body)),
        }
    }

    pub(super) fn resume_most_pools(&mut self) {
        for pool in self.files.clone().values() {
            if self.has(Pauses) && self.percent(80) {
                self.set_paused(pool, false);
            }
        }
        self.journal.input("the inputs stop");
    }

    fn recreate_pool(&mut self) -> Option<String> {
        let file = self.pick_file();
        self.set_paused(&file, false);
        let store = &mut *self.api.store();
        store.delete(USER, plural_of(&file), file.name(), &DeleteOptions::default());
        Some(store.add(USER, file)?.name().into())
    }

    /// The name of a machine that is up, and not the healthy pool's.
    pub(super) fn pick_machine(&mut self) -> Option<String> {
        self.rng.choice(self.machines_that_are_up())
    }

    pub(super) fn machines_that_are_up(&self) -> Vec<String> {
        let machines = &self.cloud.state.lock().machines;
        let up = machines.iter().filter(|(_, it)| it.is_up && it.pool != HEALTHY_POOL);
        up.map(|(name, _)| name.clone()).collect()
    }

    fn delete_a_node(&mut self) -> Option<String> {
        let (node, deletes_node) = (self.pick_machine()?, self.percent(50));
        let claim_uid = self.cloud.state.lock().machines.get(&node)?.instance.claim_uid.clone()?;
        let store = &mut *self.api.store();
        let find = |plural| {
            Some((plural, Arc::clone(store.all(plural).find(|it| it.uid() == claim_uid)?)))
        };
        let (plural, claim) = ["nodeclaims", "machines"].into_iter().find_map(find)?;
        self.journal.record(Fact::UserDeleting { claim_uid });
        let (plural, name) = if deletes_node { ("nodes", &*node) } else { (plural, claim.name()) };
        store.delete(USER, plural, name, &DeleteOptions::default());
        Some(name.into())
    }

    pub(super) fn remove_pools(&mut self) {
        self.journal.input("the pools are deleted");
        let store = &mut *self.api.store();
        let by_hand: Vec<_> =
            store.all("nodeclaims").filter(|it| it.pool().is_none()).cloned().collect();
        for claim in by_hand {
            self.journal.record(Fact::UserDeleting { claim_uid: claim.uid().into() });
            store.delete(USER, "nodeclaims", claim.name(), &DeleteOptions::default());
        }
        for plural in ["nodepools", "provisioners"] {
            for name in names(store.all(plural)) {
                store.delete(USER, plural, &name, &DeleteOptions::default());
            }
        }
    }
}
