//! What the pools can launch: one corrected catalogue for each pool, and one table of unavailable
//! offerings. The controllers of a process share both.

mod catalogues;
pub(crate) mod corrections;
mod current;
pub(crate) mod observed;
pub(crate) mod problems;
mod stock;
mod unavailable;
pub(crate) mod zones;

pub(crate) use self::{catalogues::Catalogues, current::Supply, unavailable::Purpose};
