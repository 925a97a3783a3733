//! The registration hooks that a claim needs. The process that launches it names them, so that one
//! without them does not register its Node.

use std::sync::Arc;

use cloudprovider::RegistrationHook;
use lifecycle_api::{Claim, keys};

use crate::store::Record;

const HOOKS: Record<Vec<String>> = Record::new(keys::REGISTRATION_HOOKS);

pub(crate) fn require(claim: &mut Claim, hooks: &[Arc<dyn RegistrationHook>]) {
    let names: Vec<_> = hooks.iter().map(|it| it.name().to_owned()).collect();
    HOOKS.set(&mut claim.meta, Some(&names).filter(|it| !it.is_empty()));
}

/// The names of those that the claim needs and that are not among `hooks`.
pub(crate) fn missing(claim: &Claim, hooks: &[Arc<dyn RegistrationHook>]) -> Vec<String> {
    let mut names = HOOKS.on(&claim.meta).ok().unwrap_or_default();
    names.retain(|name| hooks.iter().all(|it| it.name() != name));
    names
}
