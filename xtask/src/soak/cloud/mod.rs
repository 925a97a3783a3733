//! A cloud that gives wrong and slow answers, and whose machines are the ground truth.
//!
//! It leaves out what no controller could survive:
//! - A new machine stays invisible for less than `--gc-grace`, and later a look-up by claim UID
//!   is truthful. Otherwise a second launch is the right answer.
//! - A look-up by ID falsely answers not found only for a machine whose Node booted Ready. For
//!   any other, nothing would show that the machine exists if the listing omitted it too.
//! - A machine with a reused ID is always found, and an ID is reused only if its old Node is being
//!   removed. Nodes are matched by ID, so otherwise two machines cannot be told apart.
//! - Delete checks the claim's UID, since an ID can be reused between Joiner's get and its delete.
//! - A machine boots well within the registration timeout or never, since a Node can always turn
//!   Ready between Joiner's last read and its delete.
//! - A machine is never of a larger type than was asked for, which could exceed a pool's limits
//!   before Joiner hears of it.

mod calls;
mod listings;
mod machine;
mod nodes;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use fastrand::Rng;
use joiner_checker::Object;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    time::sleep,
};

use self::machine::Machine;
use super::{
    flaw::Flaw,
    world::{RngExt, World},
};

pub(super) const CLUSTER_ID: &str = "soak";
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const CLOUD_FAULTS: &str = "cloud faults";

pub(super) struct Cloud {
    world: Arc<World>,
    is_idempotent: bool,
    state: Mutex<State>,
}

struct State {
    rng: Rng,
    /// By name.
    machines: BTreeMap<String, Machine>,
    /// Machines that are gone, while their Nodes may remain.
    ended_machines: Vec<nodes::EndedMachine>,
    made: u64,
    freed_id: Option<String>,
}

#[derive(Debug, Clone, Copy)]
enum Refusal {
    NotFound,
    InsufficientCapacity,
    Throttled,
    Internal,
}

type Answer = Result<Value, Refusal>;

/// A fault that is injected into a call.
#[derive(Clone, Copy)]
enum CallFault {
    Throttled,
    FailsBefore,
    FailsAfter,
    Slow(Duration),
    TimesOut,
}

impl Cloud {
    pub(super) fn new(world: Arc<World>, rng: Rng, is_idempotent: bool) -> Arc<Self> {
        let machines = Machine::foreign().map(|it| (it.name.clone(), it)).into();
        let state = State { rng, machines, ended_machines: Vec::new(), made: 0, freed_id: None };
        Arc::new(Self { world, is_idempotent, state: Mutex::new(state) })
    }

    /// Answers the relays.
    pub(super) async fn serve(self: &Arc<Self>, listener: UnixListener) -> Result<()> {
        loop {
            let (stream, _) = listener.accept().await?;
            // A call takes effect even if its caller has died, so failing to reply is not an error.
            tokio::spawn(self.clone().serve_connection(stream));
        }
    }

    async fn serve_connection(self: Arc<Self>, mut stream: UnixStream) -> Result<()> {
        let mut call = String::new();
        stream.read_to_string(&mut call).await?;
        let (verb, input) = call.split_once('\n').unwrap_or_default();
        let (code, output) = match self.call(verb, &serde_json::from_str(input)?).await {
            Ok(reply) => (0, reply),
            Err(Refusal::Throttled) => (1, json!({"error": "Throttled", "retryAfterSeconds": 1})),
            Err(refusal) => (1, json!({"error": format!("{refusal:?}")})),
        };
        Ok(stream.write_all(&[&[code], output.to_string().as_bytes()].concat()).await?)
    }

    async fn call(&self, verb: &str, input: &Value) -> Answer {
        let call_fault = match (verb, Flaw::of(input.text("/pool"))) {
            ("info", _) => None,
            ("instance-types", Some(Flaw::Uncatalogued)) => Some(CallFault::FailsBefore),
            _ => self.call_fault(),
        };
        match call_fault {
            Some(CallFault::Throttled) => {
                self.world.count(CLOUD_FAULTS, "throttled");
                return Err(Refusal::Throttled);
            }
            Some(CallFault::FailsBefore) => {
                self.world.count(CLOUD_FAULTS, "error before effect");
                return Err(Refusal::Internal);
            }
            Some(CallFault::Slow(pause)) => {
                self.world.count(CLOUD_FAULTS, "slow call");
                sleep(pause).await;
            }
            _ => {}
        }
        let answer = self.answer(verb, input);
        match call_fault {
            Some(CallFault::FailsAfter) => self.world.count(CLOUD_FAULTS, "error after effect"),
            Some(CallFault::TimesOut) => {
                self.world.count(CLOUD_FAULTS, "timeout");
                sleep(CALL_TIMEOUT).await;
            }
            _ => return answer,
        }
        Err(Refusal::Internal)
    }

    fn call_fault(&self) -> Option<CallFault> {
        let rng = &mut self.state.lock().rng;
        let call_fault = match rng.u32(..100) {
            0..3 => CallFault::FailsBefore,
            3..6 => CallFault::FailsAfter,
            6..12 => CallFault::Slow(rng.millis(100..1000)),
            12 => CallFault::TimesOut,
            13..15 => CallFault::Throttled,
            _ => return None,
        };
        self.world.has_faults().then_some(call_fault)
    }

    /// Decides whether to inject this fault, and counts it.
    fn injects(&self, rng: &mut Rng, percent: u32, fault: &'static str) -> bool {
        let does = self.world.has_faults() && rng.percent(percent);
        self.world.add(CLOUD_FAULTS, fault, does.into());
        does
    }
}
