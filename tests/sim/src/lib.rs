//! Runs Joiner's controllers in a cluster in memory, in virtual time.
//!
//! A [`Run`] draws a world from a seed, and has `joiner-checker` judge it. Tests that script their
//! own scenario use an [`ApiServer`] inside [`simulate`].

mod api;
mod cloud;
mod journal;
mod kubernetes;
mod run;
#[cfg(test)]
mod tests;
mod time;
mod world;

pub use self::{
    api::ApiServer,
    journal::Trace,
    run::{Report, Run},
    time::{VirtualDate, begin, now, simulate},
    world::{Benchmark, EXCLUDED, Ingredient, Recipe, crds},
};
