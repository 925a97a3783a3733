//! The rights that a provider needs in Kubernetes.

/// The calls for which a provider needs a right. Only the controllers that make them get it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Call {
    /// Its start, and every method that is not named here.
    Any,
    /// `instance_types`.
    InstanceTypes,
    /// `create`.
    Create,
    /// `delete`.
    Delete,
    /// `drift`.
    Drift,
}

/// Where a permission holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// In the whole cluster.
    Cluster,
    /// In the namespace that Joiner runs in.
    Home,
    /// In this namespace.
    Namespace(&'static str),
    /// In the provider's namespace of a management cluster, which may be another cluster.
    Management,
}

/// Some verbs on one resource.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Grant {
    /// What needs it.
    pub call: Call,
    /// Where it holds.
    pub reach: Reach,
    /// The resource, any subresource and the group, as in `deployments/scale.apps`.
    pub resource: &'static str,
    /// The one object, if not all.
    pub name: Option<&'static str>,
    /// The verbs.
    pub verbs: &'static [&'static str],
}

impl Grant {
    /// `verbs` on every object of `resource`.
    pub const fn new(
        call: Call,
        reach: Reach,
        resource: &'static str,
        verbs: &'static [&'static str],
    ) -> Self {
        Self { call, reach, resource, name: None, verbs }
    }

    /// Limits it to the object called `name`.
    pub const fn named(self, name: &'static str) -> Self {
        Self { name: Some(name), ..self }
    }
}
