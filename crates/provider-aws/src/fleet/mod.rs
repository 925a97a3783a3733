//! Launches one instance with CreateFleet.
//!
//! Three things keep a claim from getting two. A request whose reply is lost is repeated with its
//! token. After a call of unknown outcome, the controllers look for the claim's tag until the
//! instance must be visible. And a token is given up only when EC2 has said that it launched nothing.

mod reply;
mod request;

use std::{collections::HashMap, iter::repeat, time::Duration};

use cloudprovider::{CreateRequest, Error, Instance, OfferingId};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::reply::{ACTION, Outcome, Reply};
use crate::{
    Aws,
    client::{AwsError, Tags},
    instances::Ec2Instance,
    launch_template::LaunchPlan,
};

/// A missing template and a full subnet are each worth another request at once.
const REQUESTS: usize = 3;
/// Longer than a claim waits for its launch.
const KEEP_ROUNDS: Duration = Duration::from_hours(1);

/// How often each claim's request has failed, by UID, because a token may replay its failure. After
/// a restart the count begins again, and so comes to the same tokens in the same order.
#[derive(Default)]
pub(crate) struct Rounds(Mutex<HashMap<String, (u32, Instant)>>);

impl Rounds {
    fn of(&self, uid: &str) -> u32 {
        self.0.lock().get(uid).map_or(0, |it| it.0)
    }

    fn failed(&self, uid: &str, round: u32) {
        let mut all = self.0.lock();
        all.retain(|_, it| it.1.elapsed() < KEEP_ROUNDS);
        all.insert(uid.into(), (round.saturating_add(1), Instant::now()));
    }
}

/// For a failure before CreateFleet, which need not be waited out.
fn nothing_launched(error: Error) -> Error {
    match error {
        Error::Other(cause) => Error::Refused(cause.to_string()),
        error => error,
    }
}

impl Aws {
    pub(crate) async fn launch(&self, request: &CreateRequest) -> Result<Instance, Error> {
        if request.previous_attempt.is_some() {
            match self.instances.get(&request.earlier_instance()).await {
                Err(Error::NotFound) => {}
                found => return Ok(found.map_err(nothing_launched)?.to_instance()),
            }
        }
        let (offerings, mut requests) = (request::offerings(request), 1..REQUESTS);
        loop {
            let plan = self.classes.launch_plan(request, &offerings).await;
            let plan = plan.map_err(nothing_launched)?;
            let outcome = self.create_fleet(request, &plan).await?;
            let mut may_work_now = outcome.lacks_template;
            if outcome.lacks_template {
                self.classes.forget_templates(&plan);
            }
            // A full zone leaves only this class's catalogue, because others may have room there.
            for subnet in &outcome.full_subnets {
                may_work_now |= self.classes.subnet_is_full(&plan, subnet);
            }
            let sold_out = Vec::from_iter(outcome.sold_out);
            return Err(match (outcome.launched, outcome.error) {
                (Some((id, offering)), _) => {
                    let mut instance = self.launched(request, &plan, &id, offering).await?;
                    (instance.sold_out, instance.annotations) = (sold_out, plan.annotations);
                    return Ok(instance);
                }
                (None, None) => AwsError::unknown(ACTION, "no instance and no error").into(),
                _ if may_work_now && requests.next().is_some() => continue,
                (None, Some(error)) if !sold_out.is_empty() => {
                    Error::SoldOut(sold_out, error.to_string())
                }
                (None, Some(error)) => nothing_launched(error.into()),
            });
        }
    }

    async fn create_fleet(
        &self,
        request: &CreateRequest,
        plan: &LaunchPlan,
    ) -> Result<Outcome, Error> {
        let uid = &request.claim.meta.uid;
        let round = self.rounds.of(uid);
        let input = request::input(request, plan, round);
        let reply = match self.client.ec2(ACTION, &input).await {
            Ok(reply) => reply,
            Err(AwsError::Refused { code, message, .. }) => Reply::refusal(&code, &message),
            Err(error) if error.is_refusal() => return Err(nothing_launched(error.into())),
            Err(error) => return Err(error.into()),
        };
        let overrides = plan.templates.iter().flat_map(|it| &it.overrides);
        let asked: Vec<_> = overrides.map(|it| (&it.offering, it.subnet_id.as_str())).collect();
        let outcome = reply.outcome(&asked);
        if outcome.launched.is_none() && outcome.error.is_some() {
            self.rounds.failed(uid, round);
        }
        Ok(outcome)
    }

    /// Describes the new instance from the request, because EC2 may not show it yet.
    async fn launched(
        &self,
        request: &CreateRequest,
        plan: &LaunchPlan,
        id: &str,
        offering: Option<OfferingId>,
    ) -> Result<Instance, Error> {
        let mut all = plan.templates.iter().flat_map(|it| it.overrides.iter().zip(repeat(it)));
        let Some((from, template)) = all.find(|it| Some(&it.0.offering) == offering.as_ref())
        else {
            // Any error must leave the outcome unknown, so that the controllers look again.
            let found = self.instances.read("", id).await.map_err(Error::other)?;
            let unseen = || Error::other(format!("{id} was launched, and is not visible yet"));
            return Ok(found.ok_or_else(unseen)?.to_instance());
        };
        self.classes.launched(plan, &from.offering);
        let tags = Tags(request::all_tags(request, plan));
        let made = Ec2Instance::launched(id, from, &template.image_id, tags);
        let instance = made.to_instance();
        self.instances.remember(made);
        Ok(instance)
    }
}
