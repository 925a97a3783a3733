//! Creates, updates and deletes objects.

use std::sync::Arc;

use joiner_checker::Object;
use serde_json::{Value, json};

use super::{
    Refusal, Store, Verb,
    admission::{admit, admit_new},
    resource::Resource,
    store::key_of,
};
use crate::time::{now, stamp};

type Written = Result<Arc<Value>, Refusal>;

/// What an update may change.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Part {
    AllButStatus,
    Status,
    /// A stand-in saves the second request.
    All,
}

#[derive(Debug, Default)]
pub(crate) struct DeleteOptions {
    pub(super) preconditions: Value,
    pub(super) grace: Option<i64>,
}

impl DeleteOptions {
    pub(crate) const AT_ONCE: Self = Self { preconditions: Value::Null, grace: Some(0) };

    pub(super) fn of(body: &Value) -> Result<Self, Refusal> {
        if !matches!(body.text("/propagationPolicy"), "" | "Background") {
            return Err(Refusal::not_modelled("propagation policy but Background"));
        }
        let grace = body["gracePeriodSeconds"].as_i64();
        Ok(Self { preconditions: body["preconditions"].clone(), grace })
    }
}

/// Fails if `expected` has a `uid` or a `resourceVersion` that the stored object has not.
pub(super) fn check_preconditions(expected: &Value, stored: &Value) -> Result<(), Refusal> {
    let differs = |key: &&str| !expected[key].is_null() && expected[key] != stored["metadata"][key];
    match ["uid", "resourceVersion"].into_iter().find(differs) {
        Some(key) => {
            Err(Refusal::new(409, format!("the object has been modified: its {key} differs")))
        }
        None => Ok(()),
    }
}

fn set_field(object: &mut Value, key: &str, value: Option<&Value>) {
    match (value, object.as_object_mut()) {
        (Some(value), Some(fields)) => fields.insert(key.into(), value.clone()),
        (None, Some(fields)) => fields.remove(key),
        (_, None) => None,
    };
}

fn raise_generation(object: &mut Value) {
    if let Some(generation) = object["metadata"]["generation"].as_u64() {
        object["metadata"]["generation"] = (generation + 1).into();
    }
}

/// Whether a deleting object has nothing left to wait for.
fn is_released(object: &Value) -> bool {
    object.items("/metadata/finalizers").is_empty()
        && object.at("/metadata/deletionGracePeriodSeconds") == 0
}

impl Store {
    pub(super) fn find(
        &self,
        plural: &str,
        key: &str,
    ) -> Result<(Arc<Resource>, Arc<Value>), Refusal> {
        let stored = self.get(plural, key).ok_or_else(|| Refusal::not_found(plural, key))?;
        Ok((self.table(plural)?.resource.clone(), stored))
    }

    pub(super) fn create(&mut self, by: &'static str, plural: &str, mut object: Value) -> Written {
        let resource = self.table(plural)?.resource.clone();
        if !object["metadata"].is_object() {
            return Err(Refusal::new(400, "the body is not an object with metadata"));
        }
        self.webhook.iter().try_for_each(|webhook| webhook(&object))?;
        (object["apiVersion"], object["kind"]) =
            (json!(resource.api_version), json!(resource.kind));
        let metadata = &mut object["metadata"];
        if metadata["name"].is_null() {
            let suffix: String = (0..5).map(|_| fastrand::digit(36)).collect();
            metadata["name"] = format!("{}{suffix}", metadata.text("/generateName")).into();
        }
        metadata["namespace"] = match metadata["namespace"].as_str() {
            _ if !resource.is_namespaced => Value::Null,
            given => given.unwrap_or("default").into(),
        };
        let [a, b, c, d] = [(); 4].map(|()| fastrand::u32(..));
        let uid = format!(
            "{a:08x}-{:04x}-{:04x}-{:04x}-{:04x}{d:08x}",
            b >> 16,
            b as u16,
            c >> 16,
            c as u16
        );
        (metadata["uid"], metadata["creationTimestamp"]) = (uid.into(), stamp(0));
        (metadata["deletionTimestamp"], metadata["deletionGracePeriodSeconds"]) =
            Default::default();
        admit_new(&mut object, &resource, self.taints_new_nodes);
        admit(&mut object, &resource)?;
        if self.get(plural, &key_of(&object)).is_some() {
            return Err(Refusal::exists(plural, object.name()));
        }
        Ok(self.commit((by, Verb::Create), resource, object, false))
    }

    /// Replaces a part of the object by what `change` makes of it.
    pub(crate) fn update(
        &mut self,
        by: &'static str,
        (plural, key): (&str, &str),
        part: Part,
        change: impl FnOnce(&mut Value),
    ) -> Written {
        let (resource, stored) = self.find(plural, key)?;
        let mut object = Value::clone(&stored);
        change(&mut object);
        if !object["metadata"].is_object() {
            return Err(Refusal::new(400, "the body is not an object with metadata"));
        }
        check_preconditions(&object["metadata"], &stored)?;
        match part {
            Part::AllButStatus => set_field(&mut object, "status", stored.get("status")),
            Part::Status => {
                let sent = std::mem::replace(&mut object, Value::clone(&stored));
                set_field(&mut object, "status", sent.get("status"));
            }
            Part::All => {}
        }
        for key in [
            "name",
            "namespace",
            "uid",
            "resourceVersion",
            "generation",
            "creationTimestamp",
            "deletionTimestamp",
            "deletionGracePeriodSeconds",
        ] {
            set_field(&mut object["metadata"], key, stored["metadata"].get(key));
        }
        admit(&mut object, &resource)?;
        let is_new = |finalizer: &Value| !stored.items("/metadata/finalizers").contains(finalizer);
        if stored.is_deleting() && object.items("/metadata/finalizers").iter().any(is_new) {
            let message = "no new finalizers can be added if the object is being deleted";
            return Err(Refusal::new(422, message));
        }
        if object == *stored {
            return Ok(stored);
        }
        if object["spec"] != stored["spec"] {
            raise_generation(&mut object);
        }
        if is_released(&object) {
            // Watches get the last stored state, which still has its finalizer.
            self.commit((by, Verb::Update), resource, Value::clone(&stored), true);
            return Ok(object.into());
        }
        Ok(self.commit((by, Verb::Update), resource, object, false))
    }

    /// Returns the object, unless it is gone at once.
    pub(super) fn delete_as(
        &mut self,
        writer: (&'static str, Verb),
        (plural, key): (&str, &str),
        options: &DeleteOptions,
    ) -> Result<Option<Arc<Value>>, Refusal> {
        let (resource, stored) = self.find(plural, key)?;
        check_preconditions(&options.preconditions, &stored)?;
        let runs = plural == "pods" && !stored.host().is_empty() && !stored.is_finished();
        let own = stored["spec"]["terminationGracePeriodSeconds"].as_i64();
        let grace = options.grace.or(own).filter(|_| runs).unwrap_or(0);
        let mut object = Value::clone(&stored);
        let metadata = &mut object["metadata"];
        match (metadata["deletionGracePeriodSeconds"].as_i64(), metadata.time("/deletionTimestamp"))
        {
            (Some(earlier), _) if earlier <= grace || options.grace.is_none() => {
                return Ok(Some(stored));
            }
            // A shorter grace counts from the first request, but does not end in the past.
            (Some(earlier), Some(end)) => {
                let left = end.as_second() - earlier + grace - now().as_second();
                metadata["deletionTimestamp"] = stamp(left.max(0));
                metadata["deletionGracePeriodSeconds"] =
                    if left < 0 { grace.min(1) } else { grace }.into();
            }
            _ => {
                metadata["deletionTimestamp"] = stamp(grace);
                metadata["deletionGracePeriodSeconds"] = grace.into();
                raise_generation(&mut object);
            }
        }
        if is_released(&object) {
            self.commit(writer, resource, Value::clone(&stored), true);
            return Ok(None);
        }
        Ok(Some(self.commit(writer, resource, object, false)))
    }
}

/// The stand-ins and the user hold the lock, so nothing conflicts. An object that has gone or
/// exists already is what they would have found in their next round.
impl Store {
    pub(crate) fn add(&mut self, by: &'static str, object: Value) -> Option<Arc<Value>> {
        let plural = self.plural_of(object.text("/kind"))?.to_owned();
        self.create(by, &plural, object).ok()
    }

    pub(crate) fn edit(
        &mut self,
        by: &'static str,
        plural: &str,
        key: &str,
        change: impl FnOnce(&mut Value),
    ) {
        let _ = self.update(by, (plural, key), Part::All, change);
    }

    pub(crate) fn merge(&mut self, by: &'static str, plural: &str, key: &str, patch: &Value) {
        self.edit(by, plural, key, |object| json_patch::merge(object, patch));
    }

    pub(crate) fn delete(
        &mut self,
        by: &'static str,
        plural: &str,
        key: &str,
        options: &DeleteOptions,
    ) {
        let _ = self.delete_as((by, Verb::Delete), (plural, key), options);
    }
}
