//! Instances after their launch.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    ACCOUNT, Account, Instance, State,
    account::{has_passed, zone_id},
    describe::VPC,
    exchange::stop_dry_run,
    policy,
    refusal::{Answer, Refusal},
    search::{Search, require_all, tag_set, time},
    shape::Input,
};

const NOT_FOUND: &str = "InvalidInstanceID.NotFound";
/// How long a terminated instance is still listed.
const LINGER: Duration = Duration::from_hours(1);

impl State {
    fn render(self) -> Value {
        let (code, name) = match self {
            Self::Pending => (0, "pending"),
            Self::Running => (16, "running"),
            Self::ShuttingDown => (32, "shutting-down"),
            Self::Terminated => (48, "terminated"),
            Self::Stopping => (64, "stopping"),
            Self::Stopped => (80, "stopped"),
        };
        json!({"code": code, "name": name})
    }
}

impl Account {
    /// Changes an instance's state as EC2 or a user would, and tells the queue.
    pub fn set_state(&mut self, id: &str, state: State) {
        let Some(instance) = self.instance(id).filter(|it| it.is_alive()) else { return };
        (instance.state, instance.changed) = (state, Timestamp::now());
        if state == State::Terminated {
            let subnet = instance.subnet.clone();
            self.subnets
                .iter_mut()
                .filter(|it| it.id == subnet)
                .for_each(|it| it.free_addresses += 1);
        }
        let detail = json!({"instance-id": id, "state": state.render()["name"]});
        self.emit("aws.ec2", "EC2 Instance State-change Notification", id, &detail);
    }

    /// Makes the changes that are due by now.
    pub(super) fn advance(&mut self) {
        let next = |it: &Instance| {
            let (period, state) = match it.state {
                State::Pending => (self.boot_time, State::Running),
                State::ShuttingDown => (self.shutdown_time, State::Terminated),
                State::Stopping => (self.shutdown_time, State::Stopped),
                _ => return None,
            };
            has_passed(it.changed, period).then(|| (it.id.clone(), state))
        };
        for (id, state) in self.instances.iter().filter_map(next).collect::<Vec<_>>() {
            self.set_state(&id, state);
        }
        for instance in &mut self.instances {
            instance
                .reservation
                .take_if(|id| !self.reservations.iter().any(|it| it.id == *id && it.is_active()));
        }
    }

    fn shows(&self, it: &Instance) -> bool {
        (self.visibility_delay.is_zero() || has_passed(it.launched, self.visibility_delay))
            && (it.is_alive() || !has_passed(it.changed, LINGER))
    }

    /// The instances with these IDs, if all are visible.
    fn named(&self, ids: &[&str]) -> Answer<Vec<&Instance>> {
        if let Some(id) = ids.iter().find(|id| !id.starts_with("i-")) {
            return Err(Refusal::new(
                400,
                "InvalidInstanceID.Malformed",
                format!("Invalid id: \"{id}\""),
            ));
        }
        if ids.len() > 1000 {
            return Err(Refusal::invalid("A call can name at most 1000 instances"));
        }
        let found: Vec<_> = self
            .instances
            .iter()
            .filter(|it| ids.contains(&it.id.as_str()) && self.shows(it))
            .collect();
        let exists = |id: &str| found.iter().any(|it| it.id == id);
        require_all(NOT_FOUND, ids, exists).map_err(|it| Refusal {
            message: it.message.replacen("The", "The instance", 1),
            ..it
        })?;
        Ok(found)
    }
}

pub(super) fn terminate(account: &mut Account, input: &Value) -> Answer {
    let named = account.named(&input["InstanceId"].texts())?;
    named.iter().try_for_each(|it| policy::may_use(&it.id, &it.tags))?;
    stop_dry_run(input)?;
    let before: Vec<_> = named.iter().map(|it| (it.id.clone(), it.state)).collect();
    let change = |(id, state): (String, State)| {
        let is_leaving = matches!(state, State::ShuttingDown | State::Terminated);
        if !is_leaving {
            account.set_state(&id, State::ShuttingDown);
        }
        let current = if is_leaving { state } else { State::ShuttingDown };
        json!({"instanceId": id, "previousState": state.render(), "currentState": current.render()})
    };
    Ok(json!({"instancesSet": before.into_iter().map(change).collect::<Vec<_>>()}))
}

pub(super) fn tag(account: &mut Account, input: &Value) -> Answer {
    let (ids, added) = (input["ResourceId"].texts(), input["Tag"].tags()?);
    if !ids.iter().all(|id| id.starts_with("i-")) {
        return Err(Refusal::denied("ec2", "only instances can be tagged later").into_mistake());
    }
    account.named(&ids)?.iter().try_for_each(|it| policy::may_tag(&it.id, &it.tags, &added))?;
    stop_dry_run(input)?;
    let named = account.instances.iter_mut().filter(|it| ids.contains(&it.id.as_str()));
    named.for_each(|it| it.tags.extend(added.clone()));
    Ok(json!({"return": true}))
}

pub(super) fn describe(account: &Account, input: &Value) -> Answer {
    let search = Search {
        set: "reservationSet",
        ids: ("InstanceId", "instance-id", NOT_FOUND),
        filters: &[
            ("availability-zone", "instancesSet/placement/availabilityZone"),
            ("capacity-reservation-id", "instancesSet/capacityReservationId"),
            ("iam-instance-profile.arn", "instancesSet/iamInstanceProfile/arn"),
            ("image-id", "instancesSet/imageId"),
            ("instance-lifecycle", "instancesSet/instanceLifecycle"),
            ("instance-state-name", "instancesSet/instanceState/name"),
            ("instance-type", "instancesSet/instanceType"),
            ("subnet-id", "instancesSet/subnetId"),
        ],
        has_tags: true,
        most: 1000,
    };
    account.named(&input["InstanceId"].texts())?;
    let reservation = |it: &Instance| json!({"reservationId": it.id.replacen('i', "r", 1), "ownerId": ACCOUNT, "groupSet": [], "instancesSet": [render(account, it)]});
    search.run(
        account,
        input,
        &account.instances,
        |it| account.shows(it).then_some((&it.id, &it.tags)),
        reservation,
    )
}

/// A terminated instance has lost its network and its profile.
fn render(account: &Account, it: &Instance) -> Value {
    let alive = |value: Value| if it.is_alive() { value } else { Value::Null };
    let group = |id: &String| {
        let name = account.security_groups.iter().find(|it| it.id == *id).map(|it| &it.name);
        json!({"groupId": id, "groupName": name})
    };
    let groups: Vec<_> = it.security_groups.iter().filter(|_| it.is_alive()).map(group).collect();
    let profile = account
        .profiles
        .iter()
        .find(|profile| it.template["IamInstanceProfile"]["Name"] == profile.name);
    let preference =
        it.template["CapacityReservationSpecification"]["CapacityReservationPreference"].as_str();
    let interface =
        json!({"interfaceType": "interface", "subnetId": it.subnet, "groupSet": groups});
    json!({
        "instanceId": it.id, "imageId": it.image, "instanceType": it.instance_type,
        "instanceState": it.state.render(), "launchTime": time(it.launched),
        "architecture": account.instance_type(&it.instance_type).map(|it| &it.architecture),
        "privateDnsName": if it.is_alive() { it.name.as_str() } else { "" }, "dnsName": "",
        "placement": {
            "availabilityZone": it.zone, "availabilityZoneId": zone_id(&it.zone), "groupName": "",
            "tenancy": it.template["Placement"]["Tenancy"].as_str().unwrap_or("default"),
        },
        "subnetId": alive(json!(it.subnet)), "vpcId": alive(json!(VPC)), "groupSet": groups,
        "networkInterfaceSet": alive(json!([interface])),
        "iamInstanceProfile": alive(json!(profile.map(|it| json!({"arn": it.arn()})))),
        "instanceLifecycle": it.is_spot.then_some("spot"),
        "spotInstanceRequestId": it.is_spot.then(|| it.id.replacen('i', "sir", 1)),
        "capacityReservationId": it.reservation,
        "capacityReservationSpecification": {"capacityReservationPreference": preference.unwrap_or("open")},
        "tagSet": tag_set(&it.tags),
    })
}

pub(super) fn statuses(account: &Account, input: &Value) -> Answer {
    let search = Search {
        set: "instanceStatusSet",
        ids: ("", "", ""),
        filters: &[
            ("attached-ebs-status.status", "attachedEbsStatus/status"),
            ("availability-zone", "availabilityZone"),
            ("event.code", "eventsSet/code"),
            ("instance-state-name", "instanceState/name"),
            ("instance-status.reachability", "instanceStatus/details/status"),
            ("instance-status.status", "instanceStatus/status"),
            ("system-status.reachability", "systemStatus/details/status"),
            ("system-status.status", "systemStatus/status"),
        ],
        has_tags: false,
        most: 1000,
    };
    let ids = input["InstanceId"].texts();
    if ids.len() > 100 || !ids.is_empty() && !input["MaxResults"].is_null() {
        return Err(Refusal::mistake(
            "InvalidParameterCombination",
            "Name at most 100 instances, without MaxResults",
        ));
    }
    account.named(&ids)?;
    let is_shown = |it: &Instance| {
        (it.state == State::Running || input["IncludeAllInstances"] == true)
            && (ids.is_empty() || ids.contains(&it.id.as_str()))
            && account.shows(it)
    };
    let render = |it: &Instance| {
        let check = |name: &str| {
            let since = it.failed_check.as_ref().filter(|it| it.0 == name).map(|it| time(it.1));
            let (summary, status) =
                if since.is_some() { ("impaired", "failed") } else { ("ok", "passed") };
            json!({"status": summary, "details": [{"name": "reachability", "status": status, "impairedSince": since}]})
        };
        let event = it.scheduled_event.as_ref().map(|(code, start)| {
            json!([{
                "instanceEventId": it.id.replacen('i', "instance-event", 1), "code": code,
                "description": "The instance is running on degraded hardware", "notBefore": time(*start),
            }])
        });
        json!({
            "instanceId": it.id, "availabilityZone": it.zone, "instanceState": it.state.render(),
            "instanceStatus": check("instance"), "systemStatus": check("system"),
            "attachedEbsStatus": check("ebs"), "eventsSet": event,
        })
    };
    search.run(
        account,
        input,
        &account.instances,
        |it| is_shown(it).then_some((&it.id, &it.tags)),
        render,
    )
}
