//! The checks on a pool that a CRD's schema does not make.

use lifecycle_core::{Operator, RequirementSpec, merge, names};

use crate::{ApiVersion, Invalid, Pool, keys};

const CAPACITY_TYPES: [&str; 3] = ["spot", "on-demand", "reserved"];

fn ensure(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}

fn check_pair<'a>(key: &str, values: impl IntoIterator<Item = &'a str>) -> Result<(), String> {
    ensure(names::is_label_key(key), || format!("{key:?} is not a valid key"))?;
    values.into_iter().try_for_each(|value| {
        ensure(names::is_label_value(value), || format!("{value:?} is not a valid value"))
    })
}

/// Says what is wrong with the form of a requirement, if anything.
pub fn validate_requirement(spec: &RequirementSpec) -> Result<(), String> {
    check_pair(&spec.key, spec.values.iter().map(String::as_str))?;
    let least = spec.min_values.unwrap_or(1) as usize;
    match spec.operator {
        Operator::In => ensure(spec.values.len() >= least, || {
            format!("{} In needs {least} or more values", spec.key)
        }),
        Operator::Gt | Operator::Lt | Operator::Gte | Operator::Lte => {
            let is_number = matches!(&spec.values[..], [only] if only.parse::<i64>().is_ok());
            ensure(is_number, || format!("{spec} needs one integer that is not negative"))
        }
        Operator::NotIn | Operator::Exists | Operator::DoesNotExist => Ok(()),
    }
}

fn check_settable(version: ApiVersion, key: &str) -> Result<(), String> {
    let is_ours = version.is_restricted(key) || key == keys::NODE_POOL || key == keys::PROVISIONER;
    ensure(!is_ours, || format!("the label {key} is restricted"))
}

fn check_requirement(version: ApiVersion, spec: &RequirementSpec) -> Result<(), String> {
    validate_requirement(spec)?;
    check_settable(version, &spec.key)?;
    let known = spec.values.iter().filter(|value| CAPACITY_TYPES.contains(&value.as_str())).count();
    let picks_capacity = spec.key == keys::CAPACITY_TYPE && spec.operator == Operator::In;
    ensure(!picks_capacity || known >= spec.min_values.unwrap_or(1) as usize, || {
        format!("{spec} names too few of {}", CAPACITY_TYPES.join(", "))
    })
}

impl Pool {
    /// Finds the first field that is wrong. An invalid pool launches nothing.
    pub fn validate(&self) -> Result<(), Invalid> {
        if let Some(why) = &self.meta.unreadable {
            return Err(Invalid::new("the object cannot be read", why));
        }
        if let Some(unparsed) = &self.unparsed {
            return Err(unparsed.clone());
        }
        let version = self.version;
        let (metadata, spec) =
            version.pick(("spec.template.metadata", "spec.template.spec"), ("spec", "spec"));
        if version == ApiVersion::V1 && self.template.class.is_none() {
            return Err(Invalid::new("spec.template.spec.nodeClassRef", "is missing"));
        }
        // The name becomes the value of the pool label.
        check_pair(version.pool_label(), [self.meta.name.as_str()])
            .map_err(|why| Invalid::new("metadata.name", why))?;
        for (key, value) in self.template_labels.iter() {
            check_pair(key, [value])
                .and_then(|()| check_settable(version, key))
                .map_err(|why| Invalid::new(format!("{metadata}.labels"), why))?;
        }
        for (index, requirement) in self.template.requirements.iter().enumerate() {
            check_requirement(version, requirement)
                .map_err(|why| Invalid::new(format!("{spec}.requirements[{index}]"), why))?;
        }
        let mut seen = Vec::new();
        let lists =
            [("taints", &self.template.taints), ("startupTaints", &self.template.startup_taints)];
        for (list, taints) in lists {
            for (index, taint) in taints.iter().enumerate() {
                check_pair(&taint.key, [taint.value.as_str()])
                    .and(ensure(!merge::contains(&seen, taint), || format!("{taint} is repeated")))
                    .map_err(|why| Invalid::new(format!("{spec}.{list}[{index}]"), why))?;
                seen.push(taint.clone());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[test]
    fn an_invalid_pool_names_its_field() {
        let requirement = |key: &str, operator: &str, values: &[&str]| json!({"requirements": [{"key": key, "operator": operator, "values": values}]});
        let taint = json!({"key": "a", "effect": "NoSchedule"});
        for (spec, expected) in [
            (requirement("beta.kubernetes.io/arch", "In", &["amd64"]), ""),
            (json!({"labels": {"node.kubernetes.io/x": "y"}}), ""),
            (json!({"labels": {"a": "b c"}}), r#"spec.labels: "b c" is not a valid value"#),
            (json!({"labels": {"k8s.io/x": "y"}}), "spec.labels: the label k8s.io/x is restricted"),
            (requirement("a", "In", &[]), "spec.requirements[0]: a In needs 1 or more values"),
            (requirement("a", "Gt", &["x"]), "spec.requirements[0]: a Gt [x] needs one integer"),
            (requirement(keys::PROVISIONER, "Exists", &[]), "spec.requirements[0]: the label"),
            (requirement(keys::CAPACITY_TYPE, "In", &["cheap"]), "spec.requirements[0]: karpenter"),
            (json!({"taints": [taint], "startupTaints": [taint]}), "spec.startupTaints[0]: a:No"),
            (json!({"ttlSecondsAfterEmpty": -1}), "spec.ttlSecondsAfterEmpty: is negative"),
        ] {
            let stored = json!({"apiVersion": "karpenter.sh/v1alpha5", "metadata": {"name": "p"}, "spec": spec});
            let verdict = Pool::deserialize(&stored).unwrap().validate();
            let message = verdict.err().map(|invalid| invalid.to_string()).unwrap_or_default();
            assert!(message.starts_with(expected), "{spec}: {message}");
            assert_eq!(message.is_empty(), expected.is_empty(), "{spec}: {message}");
        }
    }
}
