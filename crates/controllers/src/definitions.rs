//! Finds a controller's definition by its name.

use crate::{Controller, reconcilers, runtime::ControllerDef};

impl Controller {
    /// Its definition. A call at run time links every controller. A call in a `const` block links one.
    pub const fn definition(self) -> &'static ControllerDef {
        match self {
            Self::Launch => &reconcilers::launch::DEF,
            Self::Registration => &reconcilers::registration::DEF,
            Self::Counter => &reconcilers::counter::DEF,
            Self::Gc => &reconcilers::gc::DEF,
            Self::Termination => &reconcilers::termination::DEF,
            Self::Provisioning => &reconcilers::provisioning::DEF,
            Self::Disruption => &reconcilers::disruption::DEF,
            #[cfg(feature = "kwok")]
            Self::Kwok => &reconcilers::kwok::DEF,
        }
    }

    /// Whether it calls the cloud.
    pub fn needs_provider(self) -> bool {
        self.definition().needs_provider()
    }
}

#[cfg(test)]
mod tests {
    use cluster_state::Kind;

    use super::reconcilers::{disruption, provisioning};

    #[test]
    fn a_process_that_only_disrupts_watches_all_that_provisioning_plans_with() {
        let is_lacked = |kind: &&Kind| !disruption::DEF.watches.contains(kind);
        let lacked: Vec<_> = provisioning::DEF.watches.iter().filter(is_lacked).collect();
        // Disruption reads a buffer's room from the claims.
        assert_eq!(lacked, [&Kind::CapacityBuffer]);
    }
}
