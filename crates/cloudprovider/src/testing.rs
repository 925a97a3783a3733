//! What the unit tests of providers share.
#![allow(clippy::panic, clippy::unwrap_used, reason = "only tests call it")]

use lifecycle_api::{ApiVersion, Claim, ClaimSpec};
use lifecycle_core::Meta;

use crate::{Catalogue, CreateRequest, Error, InstanceType, LaunchContext, Offering};

/// Asks for the fake cloud's `small` type, for the claim UID `u` in the cluster `c`.
pub fn request() -> CreateRequest {
    let offerings = vec![Offering::new("zone-a", "spot", 1.0)];
    let catalogue = Catalogue::new(vec![InstanceType::new("small", Default::default(), offerings)]);
    let mut meta = Meta::named("web");
    meta.uid = "u".into();
    let claim = Claim::new(ApiVersion::V1, meta, ClaimSpec::default());
    let choice = catalogue.choices().next().unwrap();
    CreateRequest::new(LaunchContext::new("c", None, None), claim, choice)
}

/// Fails unless `result` is an untyped error that has all `words` and fits into an event.
#[track_caller]
pub fn assert_untyped<T>(result: Result<T, Error>, words: &[&str]) {
    let Err(Error::Other(error)) = result else { panic!("no untyped error for {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
    assert!(message.len() <= 1000 && !message.contains(char::is_control), "{message:?}");
}
