//! A strict simulation of one AWS account on loopback: EC2, IAM, SQS, SSM, EKS and the price list.
//!
//! It checks signatures, applies the conditions of Karpenter's stock IAM policy, refuses parameters
//! and filters that it does not know, pages its answers, and enforces EC2's rate limits.
//!
//! ```
//! use testbed::aws::{Aws, Fault};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> testbed::Result<()> {
//! let aws = Aws::start().await?;
//! aws.account().subnets[0].free_addresses = 0;
//! aws.fail("CreateFleet", 1, Fault::LostReply);
//!
//! let mut program = std::process::Command::new("joiner");
//! program.envs(aws.env());
//! // Run the program, and then:
//! assert_eq!(aws.mistakes(), []);
//! # Ok(())
//! # }
//! ```
//!
//! It follows AWS's documents and botocore's models, and has never been compared with AWS itself.
//! Where those are silent, it does what is hardest for a client.

mod account;
mod boot;
mod describe;
mod exchange;
mod fixtures;
mod fleet;
mod iam;
mod instances;
mod karpenter;
mod kubelets;
mod policy;
mod prices;
mod queue;
mod refusal;
mod search;
mod shape;
mod signature;
mod templates;
#[cfg(test)]
mod tests;
mod throttle;

use std::{fmt, fs, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;

pub use self::{
    account::{
        Account, Cluster, Image, Instance, InstanceType, Profile, Reservation, SecurityGroup,
        Shortage, State, Subnet, Tags, Template,
    },
    boot::parse_user_data,
    karpenter::{karpenter_binary, karpenter_command},
    kubelets::Kubelets,
    queue::Notice,
};
use crate::{ControlPlane, Result, error::Context, server::Server};

/// The name of the EKS cluster.
pub const CLUSTER: &str = "sandbox";
/// Its version of Kubernetes, for which there are images.
pub const VERSION: &str = "1.34";
/// The name of the interruption queue.
pub const QUEUE: &str = "sandbox";
/// The role that the policy lets its holder pass to instances.
pub const NODE_ROLE: &str = "KarpenterNodeRole-sandbox";
/// The account's ID.
pub const ACCOUNT: &str = "111122223333";
/// The region. The price list is served from others, as on AWS.
pub const REGION: &str = "us-west-2";
/// Each zone's name and ID.
pub const ZONES: [(&str, &str); 3] =
    [("us-west-2a", "usw2-az2"), ("us-west-2b", "usw2-az1"), ("us-west-2c", "usw2-az3")];
/// The access key that has Karpenter's stock policy.
pub const ACCESS_KEY: &str = "SIMULATEDCONTROLLER";
/// An access key that has only that policy's rights to read, and none on the queue.
pub const READER_KEY: &str = "SIMULATEDREADER";
/// The secret of both.
pub const SECRET_KEY: &str = "simulated";

/// One request, and how it ended.
#[derive(Debug, Clone, PartialEq)]
pub struct Call {
    /// Such as `CreateFleet`.
    pub action: String,
    /// The parameters, nested, under their names on the wire: `TagSpecification.1.Tag.2.Key` is at
    /// `/TagSpecification/0/Tag/1/Key`. Numbers and booleans have their types.
    pub input: Value,
    /// The code and the message, if it was refused.
    pub error: Option<(String, String)>,
    /// Whether a correct client would not have sent it: it was malformed, badly signed or against
    /// the stock policy.
    pub is_mistake: bool,
}

/// What happens to a well-formed request in place of its answer.
#[derive(Debug, Clone, PartialEq)]
pub enum Fault {
    /// It has no effect, and is refused with this HTTP status and code.
    Error(u16, &'static str),
    /// It has no effect, and is refused as its service refuses a client that is too fast.
    Throttle,
    /// It has no effect, and is refused as its service refuses a client that lacks the right.
    Deny,
    /// CreateFleet launches nothing, and gives this code for each override under HTTP 200.
    FleetError(&'static str),
    /// It has no effect, and the connection is closed.
    LostRequest,
    /// It takes effect, and the connection is closed.
    LostReply,
    /// It takes effect, and the answer comes this much later.
    SlowReply(Duration),
}

/// The running simulation. Dropping it closes its port.
pub struct Aws {
    account: Arc<Mutex<Account>>,
    server: Server,
}

impl Aws {
    /// Serves [`Account::default`] from a thread of its own.
    pub async fn start() -> Result<Self> {
        let account = Arc::new(Mutex::new(Account::default()));
        let shared = account.clone();
        let handler = move || Ok(move |request| exchange::serve(request, shared.clone()));
        let aws = Self { account, server: Server::start(handler).await? };
        aws.account().url = aws.url();
        Ok(aws)
    }

    /// The endpoint of every service.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.server.port())
    }

    /// The variables that lead an AWS client here and nowhere else. To leave it only rights to
    /// read, also set `AWS_ACCESS_KEY_ID` to [`READER_KEY`].
    pub fn env(&self) -> Vec<(&'static str, String)> {
        let fixed = [
            ("AWS_REGION", REGION),
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
            ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_CONFIG_FILE", "/dev/null"),
            ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
        ];
        let fixed = fixed.map(|(name, value)| (name, value.to_owned()));
        fixed.into_iter().chain([("AWS_ENDPOINT_URL", self.url())]).collect()
    }

    /// Everything in the account, to read or change. Requests wait while it is held.
    pub fn account(&self) -> MutexGuard<'_, Account> {
        let mut account = self.account.lock();
        account.advance();
        account
    }

    /// Makes `plane` the EKS cluster, and gives each running instance a kubelet there until the
    /// result is dropped. Call it before a client describes the cluster.
    pub fn join(&self, plane: &ControlPlane) -> Result<Kubelets> {
        let certificate = fs::read(plane.dir().join("server.crt")).step("read the certificate")?;
        let cluster = &mut self.account().cluster;
        cluster.endpoint = plane.url();
        cluster.certificate_authority = BASE64_STANDARD.encode(certificate);
        Ok(self.kubelets(plane.client()))
    }

    /// The same for any client, with [`Account::cluster`] as it is.
    pub fn kubelets(&self, client: kube::Client) -> Kubelets {
        Kubelets::start(client, self.account.clone())
    }

    /// Applies `fault` to the next `times` requests of `action`, after the faults that it has already.
    pub fn fail(&self, action: &str, times: usize, fault: Fault) {
        self.account().faults.push((action.to_owned(), times, fault));
    }

    /// Removes all faults.
    pub fn heal(&self) {
        self.account().faults.clear();
    }

    /// The requests of `action` so far, in order.
    pub fn calls(&self, action: &str) -> Vec<Call> {
        self.account().calls.iter().filter(|call| call.action == action).cloned().collect()
    }

    /// The requests that a correct client would not have sent.
    pub fn mistakes(&self) -> Vec<Call> {
        self.account().calls.iter().filter(|call| call.is_mistake).cloned().collect()
    }

    /// The instances that are not terminated, visible or not, oldest first.
    pub fn instances(&self) -> Vec<Instance> {
        self.account().instances.iter().filter(|it| it.is_alive()).cloned().collect()
    }
}

impl fmt::Debug for Aws {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Aws").field("url", &self.url()).finish_non_exhaustive()
    }
}
