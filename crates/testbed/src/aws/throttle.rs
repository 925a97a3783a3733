//! EC2's token buckets, as its guide "Request throttling for the Amazon EC2 API" gives them.

use std::{collections::HashMap, time::Instant};

use serde_json::Value;

use super::shape::Input;

/// The tokens of each bucket, and when they were counted.
#[derive(Debug, Default)]
pub(super) struct Buckets(HashMap<String, (f64, Instant)>);

impl Buckets {
    pub(super) fn admit(&mut self, action: &str, input: &Value, now: Instant) -> bool {
        let is_unfiltered = input.as_object().is_some_and(serde_json::Map::is_empty);
        let (name, limits) = match action {
            "TerminateInstances" => (action.into(), (100.0, 5.0)),
            "CreateTags" => (action.into(), (100.0, 10.0)),
            "RunInstances" => (action.into(), (5.0, 2.0)),
            _ if is_unfiltered => (format!("{action} unfiltered"), (50.0, 10.0)),
            _ if action.starts_with("Describe") => (action.into(), (100.0, 20.0)),
            _ => (action.into(), (50.0, 5.0)),
        };
        let instances = input["InstanceId"].items().len() as f64;
        self.take(name, limits, 1.0, now)
            && (action != "TerminateInstances"
                || self.take("terminated".into(), (1000.0, 20.0), instances, now))
    }

    fn take(&mut self, name: String, (size, refill): (f64, f64), cost: f64, now: Instant) -> bool {
        let (tokens, counted) = self.0.entry(name).or_insert((size, now));
        *tokens = size.min(*tokens + refill * now.duration_since(*counted).as_secs_f64());
        *counted = now;
        let has_enough = *tokens >= cost;
        if has_enough {
            *tokens -= cost;
        }
        has_enough
    }
}
