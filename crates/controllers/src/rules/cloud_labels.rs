//! Finds the requirements of a pool that its catalogue cannot judge.
//!
//! A requirement on a label that no instance type defines rules out no type, and its claims set the
//! label themselves. That is what a label such as `team` is for. For a cloud's own label, such as
//! `karpenter.k8s.aws/instance-cpu`, it would mean a machine that is not what its label says, so
//! such a pool launches nothing.

use lifecycle_api::{Catalogue, Pool};
use lifecycle_core::text::{first_few, one_line};

/// How the clouds' labels of machines begin, besides those of Karpenter's providers.
const PREFIXES: [&str; 6] = [
    "eks.amazonaws.com/instance-",
    "topology.k8s.aws/",
    "kubernetes.azure.com/sku-",
    "kubernetes.azure.com/accelerator",
    "cloud.google.com/machine-family",
    "cloud.google.com/gke-accelerator",
];

fn is_clouds(key: &str) -> bool {
    let is_providers = key.split_once('/').is_some_and(|(domain, name)| {
        domain.starts_with("karpenter.") && domain != "karpenter.sh" && !name.ends_with("nodeclass")
    });
    is_providers || PREFIXES.iter().any(|prefix| key.starts_with(prefix))
}

/// Says which of the clouds' labels the pool requires although no instance type defines them.
pub(crate) fn undefined(pool: &Pool, catalogue: &Catalogue) -> Option<String> {
    // A catalogue without GPUs rightly meets a requirement that rules out some or all of them.
    let required = pool.template.requirements.iter().filter(|it| !it.matches(None));
    let mut keys: Vec<_> = required.map(|it| it.key.as_str()).collect();
    keys.retain(|key| {
        is_clouds(key) && !catalogue.defines(key) && !pool.template_labels.contains(key)
    });
    keys.sort_unstable();
    keys.dedup();
    (!keys.is_empty()).then(|| {
        let keys = one_line(&first_few(&keys, 5), 600);
        format!("no instance type defines {keys}, which the pool requires, so it launches nothing")
    })
}

#[cfg(test)]
mod tests {
    use lifecycle_api::ApiVersion;
    use lifecycle_core::{Meta, Operator::*, RequirementSpec};

    use super::*;

    #[test]
    fn only_a_clouds_label_that_nothing_defines_is_reported() {
        let catalogue = crate::testing::catalogue()
            .map_types(|it| it.labels.set("karpenter.k8s.aws/instance-family", "m5"));
        for (key, operator, expected) in [
            ("karpenter.k8s.aws/instance-cpu", In, true),
            ("karpenter.k8s.aws/instance-size", NotIn, false),
            ("karpenter.azure.com/sku-gpu-count", Exists, true),
            ("eks.amazonaws.com/instance-category", In, true),
            ("karpenter.k8s.aws/instance-gpu-count", DoesNotExist, false),
            ("karpenter.k8s.aws/instance-family", In, false),
            ("karpenter.k8s.aws/ec2nodeclass", In, false),
            ("karpenter.k8s.aws/set-by-the-pool", In, false),
            ("karpenter.sh/capacity-type", In, false),
            ("example.com/instance-cpu", In, false),
        ] {
            let mut pool = Pool::new(ApiVersion::V1, Meta::default());
            pool.template_labels.set("karpenter.k8s.aws/set-by-the-pool", "16");
            pool.template.requirements = vec![RequirementSpec::new(key, operator, ["16"])];
            let found = undefined(&pool, &catalogue);
            assert_eq!(found.is_some_and(|it| it.contains(key)), expected, "{key}");
        }
    }
}
