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
