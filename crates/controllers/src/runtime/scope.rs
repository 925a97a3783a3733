//! Decides which claims, pools and Nodes this process manages.

use cloudprovider::ProviderInfo;
use cluster_state::View;
use lifecycle_api::{ApiVersion, Claim, ClassKind, ClassRef, Node, NodeClass, Pool, keys};

type ClaimFilter = Box<dyn Fn(&Claim) -> bool + Send + Sync>;

#[derive(Default)]
pub(crate) struct Scope {
    /// `None` includes every claim and pool.
    pub(crate) class: Option<ClassKind>,
    pub(crate) provider: Option<ProviderInfo>,
    pub(crate) filter: Option<ClaimFilter>,
}

impl Scope {
    /// Whether `claim` is ours and can be acted on.
    pub(crate) fn owns_claim(&self, view: &View, claim: &Claim) -> bool {
        let by_template = || {
            let is_inline = claim.meta.annotations.contains(keys::INLINE_PROVIDER);
            self.owns_template(view, claim.spec.class.as_ref(), is_inline)
        };
        let is_ours = match (claim.version, &self.provider, claim.provider_id()) {
            (ApiVersion::V1Alpha5, Some(provider), Some(id)) => provider.owns(id),
            _ => by_template(),
        };
        is_ours
            && claim.meta.unreadable.is_none()
            && self.filter.as_ref().is_none_or(|accepts| accepts(claim))
    }

    pub(crate) fn owns_pool(&self, view: &View, pool: &Pool) -> bool {
        // The class of an unreadable NodePool is unknown, so it is left alone.
        let is_nameless = pool.meta.unreadable.is_some() && pool.template.class.is_none();
        let is_unknown = is_nameless && pool.version == ApiVersion::V1;
        !is_unknown
            && self.owns_template(view, pool.template.class.as_ref(), pool.has_inline_provider)
    }

    pub(crate) fn owns_node(&self, node: &Node) -> bool {
        self.provider.as_ref().is_some_and(|provider| provider.owns(&node.provider_id))
    }

    fn owns_template(&self, view: &View, class: Option<&ClassRef>, is_inline: bool) -> bool {
        let Some(ours) = &self.class else { return true };
        match class {
            None => !is_inline,
            // v1alpha5 lets a reference be a bare name, which is ours if we have such a class.
            Some(ClassRef { kind, name, .. }) if kind.kind.is_empty() => {
                self.provider.is_none() || view.get::<NodeClass>("", name).is_some()
            }
            Some(ClassRef { kind, .. }) => {
                kind.kind == ours.kind && (kind.group.is_empty() || kind.group == ours.group)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_machine_is_ours_by_its_id_else_by_its_template() {
        let class = ClassKind::new("example.com", "Class");
        let provider = Some(ProviderInfo::new("ours", "ours:", class.clone()));
        let scope = Scope { class: Some(class), provider, filter: None };
        let template = |kind: &str| json!({"machineTemplateRef": {"apiVersion": "example.com/v1", "kind": kind, "name": "a"}});
        for (annotations, spec, id, expected) in [
            (json!({}), json!({}), "", true),
            (json!({}), template("Class"), "", true),
            (json!({}), template("Other"), "", false),
            (json!({}), json!({"machineTemplateRef": {"name": "unknown"}}), "", false),
            (json!({keys::INLINE_PROVIDER: "{}"}), json!({}), "", false),
            (json!({keys::LINKED: "ours:1"}), template("Other"), "", true),
            (json!({keys::LINKED: "theirs:1"}), template("Class"), "", false),
            (json!({}), template("Class"), "theirs:1", false),
            (json!({keys::INLINE_PROVIDER: "{}"}), json!({}), "ours:1", true),
        ] {
            let stored = json!({
                "apiVersion": "karpenter.sh/v1alpha5",
                "metadata": {"annotations": annotations}, "spec": spec, "status": {"providerID": id},
            });
            let claim = Claim::deserialize(&stored).unwrap();
            assert_eq!(scope.owns_claim(&View::default(), &claim), expected, "{stored}");
        }
    }
}
