//! A cloud that lies and stalls, and whose machines are the ground truth.
//!
//! It leaves out what no controller could survive:
//! - A new machine stays out of sight for less than `--gc-grace`, and later a look-up by claim UID
//!   is truthful. Otherwise a second launch is the right answer.
//! - A look-up by ID denies only a machine whose Node booted Ready. For any other, a listing and a
//!   look-up that both lie leave no witness.
//! - A machine with a reused ID is never denied, and only the ID of a machine whose Node is on its
//!   way out is reused. Nodes are matched by ID, so otherwise two machines cannot be told apart.
//! - Delete heeds the claim's UID, since an ID can change hands between Joiner's get and its delete.
//! - A machine boots well within the registration timeout or never, since a Node can always turn
//!   Ready between the last look and the delete.

mod calls;
mod machine;
mod nodes;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    time::sleep,
};

use self::machine::Machine;
use super::world::{Dice, World};

pub(super) const CLUSTER_ID: &str = "soak";
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const LIES: &str = "cloud faults";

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
    remains: Vec<nodes::Remains>,
    made: u64,
    freed_id: Option<String>,
}

#[derive(Debug, Clone, Copy)]
enum Refusal {
    NotFound,
    InsufficientCapacity,
    Internal,
}

type Answer = Result<Value, Refusal>;

/// What happens to a call on its way.
#[derive(Clone, Copy)]
enum Mishap {
    FailsBefore,
    FailsAfter,
    Slow(Duration),
    TimesOut,
}

impl Cloud {
    pub(super) fn new(world: Arc<World>, rng: Rng, is_idempotent: bool) -> Arc<Self> {
        let machines = Machine::strangers().map(|it| (it.name.clone(), it)).into();
        let state = State { rng, machines, remains: Vec::new(), made: 0, freed_id: None };
        Arc::new(Self { world, is_idempotent, state: Mutex::new(state) })
    }

    /// Answers the relays.
    pub(super) async fn serve(self: &Arc<Self>, listener: UnixListener) -> Result<()> {
        loop {
            let (stream, _) = listener.accept().await?;
            // A call takes effect even if its caller has died, whose absence is no error.
            tokio::spawn(self.clone().converse(stream));
        }
    }

    async fn converse(self: Arc<Self>, mut stream: UnixStream) -> Result<()> {
        let mut call = String::new();
        stream.read_to_string(&mut call).await?;
        let (verb, input) = call.split_once('\n').unwrap_or_default();
        let (code, output) = match self.call(verb, &serde_json::from_str(input)?).await {
            Ok(reply) => (0, reply),
            Err(refusal) => (1, json!({"error": format!("{refusal:?}")})),
        };
        Ok(stream.write_all(&[&[code], output.to_string().as_bytes()].concat()).await?)
    }

    async fn call(&self, verb: &str, input: &Value) -> Answer {
        let mishap = self.mishap().filter(|_| verb != "info");
        match mishap {
            Some(Mishap::FailsBefore) => {
                self.world.count(LIES, "error before effect");
                return Err(Refusal::Internal);
            }
            Some(Mishap::Slow(pause)) => {
                self.world.count(LIES, "slow call");
                sleep(pause).await;
            }
            _ => {}
        }
        let answer = self.answer(verb, input);
        match mishap {
            Some(Mishap::FailsAfter) => self.world.count(LIES, "error after effect"),
            Some(Mishap::TimesOut) => {
                self.world.count(LIES, "timeout");
                sleep(CALL_TIMEOUT).await;
            }
            _ => return answer,
        }
        Err(Refusal::Internal)
    }

    fn mishap(&self) -> Option<Mishap> {
        let rng = &mut self.state.lock().rng;
        let mishap = match rng.u32(..100) {
            0..3 => Mishap::FailsBefore,
            3..6 => Mishap::FailsAfter,
            6..12 => Mishap::Slow(rng.millis(100..1000)),
            12 => Mishap::TimesOut,
            _ => return None,
        };
        self.world.is_stormy().then_some(mishap)
    }

    /// Decides whether to tell a lie, and counts it.
    fn lies(&self, rng: &mut Rng, percent: u32, lie: &'static str) -> bool {
        let does = self.world.is_stormy() && rng.percent(percent);
        self.world.add(LIES, lie, does.into());
        does
    }
}
