//! The messages of DaemonSets and PodDisruptionBudgets.

use super::{
    message::{IntOrString, Text, TimeEntry, messages},
    meta::{LabelSelector, Meta},
    node::Condition,
    pod::Pod,
};

messages! {
    DaemonSet {
        [message, required, tag = 1] metadata: Meta,
        [message, required, tag = 2] spec: DaemonSetSpec,
    }
    DaemonSetSpec {
        [message, optional, tag = 2] template: Option<Pod>,
    }
    Budget {
        [message, required, tag = 1] metadata: Meta,
        [message, required, tag = 2] spec: BudgetSpec,
        [message, required, tag = 3] status: BudgetStatus,
    }
    BudgetSpec {
        [message, optional, tag = 1] min_available: Option<IntOrString>,
        [message, optional, tag = 2] selector: Option<LabelSelector>,
        [message, optional, tag = 3] max_unavailable: Option<IntOrString>,
        [bytes, tag = 4] unhealthy_pod_eviction_policy: Text,
    }
    BudgetStatus {
        [int64, tag = 1] observed_generation: i64,
        [message, repeated, tag = 2] disrupted_pods: Vec<TimeEntry>,
        [int32, tag = 3] disruptions_allowed: i32,
        [int32, tag = 4] current_healthy: i32,
        [int32, tag = 5] desired_healthy: i32,
        [int32, tag = 6] expected_pods: i32,
        [message, repeated, tag = 7] conditions: Vec<Condition>,
    }
}
