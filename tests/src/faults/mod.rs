//! What Joiner does when processes die, clouds lie, connections stall and other writers interfere.

mod api_server;
mod collection;
mod drain;
mod election;
mod launch;
mod load;
mod registration;
mod teardown;
