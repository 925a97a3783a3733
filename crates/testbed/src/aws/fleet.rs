//! Instant fleets, and client tokens.

use std::collections::HashSet;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Account, Instance, REGION, State, Tags,
    account::has_passed,
    exchange::stop_dry_run,
    policy,
    refusal::{Answer, Refusal},
    shape::Input,
    templates,
};

/// One override, with what it inherits from its template.
struct Pool<'a> {
    given: &'a Value,
    /// The template's ID and name.
    reference: (String, String),
    template: &'a Value,
    zone: String,
    tags: &'a Tags,
    is_spot: bool,
}

impl Account {
    /// Performs a request, unless its client token has been used.
    pub(super) fn once(
        &mut self,
        input: &Value,
        perform: impl FnOnce(&mut Self) -> Answer,
    ) -> Answer {
        let Some(token) = input["ClientToken"].as_str() else { return perform(self) };
        if !token.is_ascii() || !(1..=64).contains(&token.len()) {
            return Err(Refusal::invalid("A client token has up to 64 ASCII characters"));
        }
        match self.tokens.get(token) {
            Some((first, _)) if first != input => {
                let message = "The client token was used with other parameters.";
                return Err(Refusal::mistake("IdempotentParameterMismatch", message));
            }
            Some((_, answer))
                if self.replays_failures || answer["fleetInstanceSet"] != json!([]) =>
            {
                return Ok(answer.clone());
            }
            _ => {}
        }
        let answer = perform(self)?;
        self.tokens.insert(token.into(), (input.clone(), answer.clone()));
        Ok(answer)
    }
}

/// Checks everything that a launch from `template` creates, and returns the instance's tags.
fn authorize(account: &Account, input: &Value, template: &Value, is_spot: bool) -> Answer<Tags> {
    let tags_of = |resource| {
        let mut tags = template["TagSpecification"].tags_of(resource)?;
        tags.extend(input["TagSpecification"].tags_of(resource)?);
        policy::may_create(resource, &tags).map(|()| tags)
    };
    tags_of("volume")?;
    tags_of("network-interface")?;
    if is_spot {
        tags_of("spot-instances-request")?;
    }
    let profile =
        account.profiles.iter().find(|it| template["IamInstanceProfile"]["Name"] == it.name);
    if let Some(role) = profile.and_then(|it| it.role.as_ref()) {
        policy::may_pass(account, "ec2", role)?;
    }
    tags_of("instance")
}

fn check_profile(account: &Account, template: &Value) -> Result<(), String> {
    let Some(name) = template["IamInstanceProfile"]["Name"].as_str() else { return Ok(()) };
    if account
        .profiles
        .iter()
        .any(|it| it.name == name && has_passed(it.created, account.profile_delay))
    {
        return Ok(());
    }
    Err(format!(
        "Value ({name}) for parameter iamInstanceProfile.name is invalid. Invalid IAM Instance Profile name"
    ))
}

/// Only as a dry run, with which clients check their rights.
pub(super) fn run_instances(account: &Account, input: &Value) -> Answer {
    let template = &templates::find(account, &input["LaunchTemplate"])?.data;
    check_profile(account, template)
        .map_err(|why| Refusal::new(400, "InvalidParameterValue", why))?;
    authorize(account, input, template, false)?;
    stop_dry_run(input).map(|()| json!({}))
}

pub(super) fn create(account: &mut Account, input: &Value, fault: Option<&str>) -> Answer {
    account.once(input, |account| launch_fleet(account, input, fault))
}

fn launch_fleet(account: &mut Account, input: &Value, fault: Option<&str>) -> Answer {
    let target = &input["TargetCapacitySpecification"];
    let is_spot = target["DefaultTargetCapacityType"] == "spot";
    policy::may_create("fleet", &input["TagSpecification"].tags_of("fleet")?)?;
    let mut configs = Vec::new();
    for config in input["LaunchTemplateConfigs"].items() {
        let template = templates::find(account, &config["LaunchTemplateSpecification"])?.clone();
        let tags = authorize(account, input, &template.data, is_spot)?;
        let has_spot_tags =
            !template.data["TagSpecification"].tags_of("spot-instances-request")?.is_empty();
        if has_spot_tags && !is_spot {
            return Err(Refusal::invalid(
                "An on-demand launch cannot have tags for a spot request",
            ));
        }
        configs.push((config["Overrides"].items(), template, tags));
    }
    let (mut pools, mut seen) = (Vec::new(), HashSet::new());
    for (overrides, template, tags) in &configs {
        for given in *overrides {
            if !seen.insert((given["InstanceType"].text(), given["SubnetId"].text())) {
                let message = "The fleet configuration contains duplicate instance pools.";
                return Err(Refusal::mistake("InvalidFleetConfig", message));
            }
            let subnet = account.subnets.iter().find(|it| given["SubnetId"] == it.id);
            let zone = subnet.map(|it| it.zone.clone()).unwrap_or_default();
            if subnet.is_some() && given["AvailabilityZone"].as_str().is_some_and(|it| it != zone) {
                return Err(Refusal::invalid("An override's subnet is not in its zone"));
            }
            let reference = (template.id.clone(), template.name.clone());
            pools.push(Pool { given, reference, template: &template.data, zone, tags, is_spot });
        }
    }
    stop_dry_run(input)?;

    let options = &input[if is_spot { "SpotOptions" } else { "OnDemandOptions" }];
    let is_prioritized = options["AllocationStrategy"].text().ends_with("prioritized");
    let rank = |it: &Pool| {
        if is_prioritized {
            it.given["Priority"].as_f64().unwrap_or(f64::MAX)
        } else {
            it.price(account)
        }
    };
    let mut ranked: Vec<_> = pools.into_iter().map(|it| (rank(&it), it)).collect();
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));

    let fleet = account.new_id("fleet");
    let mut wanted = target["TotalTargetCapacity"].as_u64().unwrap_or_default() as usize;
    let (mut launched, mut errors) = (Vec::new(), Vec::new());
    for (_, pool) in &ranked {
        let (mut ids, mut entry) = (Vec::new(), pool.render());
        while ids.len() < wanted {
            match fault.map_or_else(
                || pool.check(account),
                |code| Err((code.into(), "An injected fault".into())),
            ) {
                Ok(()) => ids.push(pool.launch(account, &fleet)),
                Err((code, message)) => {
                    let mut error = entry.clone();
                    (error["errorCode"], error["errorMessage"]) = (code.into(), message.into());
                    errors.push(error);
                    break;
                }
            }
        }
        wanted -= ids.len();
        if !ids.is_empty() {
            (entry["instanceIds"], entry["instanceType"]) =
                (ids.into(), pool.given["InstanceType"].clone());
            launched.push(entry);
        }
        if wanted == 0 {
            break;
        }
    }
    Ok(json!({"fleetId": fleet, "errorSet": errors, "fleetInstanceSet": launched}))
}

impl Pool<'_> {
    fn instance_type(&self) -> &str {
        self.given["InstanceType"].text()
    }

    fn image(&self) -> &str {
        self.given["ImageId"].as_str().unwrap_or(self.template["ImageId"].text())
    }

    fn reservation(&self) -> Option<&str> {
        self.template["CapacityReservationSpecification"]["CapacityReservationTarget"]["CapacityReservationId"].as_str()
    }

    fn security_groups(&self) -> Vec<&str> {
        [
            &self.template["SecurityGroupId"],
            &self.template["NetworkInterface"][0]["SecurityGroupId"],
        ]
        .map(Input::texts)
        .concat()
    }

    fn price(&self, account: &Account) -> f64 {
        let found = account.instance_type(self.instance_type());
        found.map_or(0.0, |it| if self.is_spot { it.spot_price(&self.zone) } else { it.price })
    }

    /// An answer repeats only what the override gave.
    fn render(&self) -> Value {
        let (given, (id, name)) = (self.given, &self.reference);
        let overrides = json!({
            "instanceType": given["InstanceType"], "subnetId": given["SubnetId"], "imageId": given["ImageId"],
            "availabilityZone": given["AvailabilityZone"], "availabilityZoneId": given["AvailabilityZoneId"],
        });
        let template = json!({"launchTemplateId": id, "launchTemplateName": name, "version": "1"});
        json!({
            "lifecycle": if self.is_spot { "spot" } else { "on-demand" },
            "launchTemplateAndOverrides": {"launchTemplateSpecification": template, "overrides": overrides},
        })
    }

    /// The code and the message, if it cannot launch one more instance.
    fn check(&self, account: &Account) -> Result<(), (String, String)> {
        let (name, zone) = (self.instance_type(), &self.zone);
        let refuse =
            |code: &str, why: &str| Err((code.into(), format!("{why} ({name} in {zone})")));
        let Some(subnet) = account.subnets.iter().find(|it| self.given["SubnetId"] == it.id) else {
            return refuse("InvalidSubnetID.NotFound", "The subnet does not exist");
        };
        let Some(instance_type) = account.instance_type(name).filter(|it| it.zones.contains(zone))
        else {
            return refuse("Unsupported", "The instance type is not supported in the zone");
        };
        let Some(image) = account.image(self.image()) else {
            return refuse("InvalidAMIID.NotFound", "The image does not exist");
        };
        if image.architecture != instance_type.architecture {
            return refuse(
                "InvalidParameterValue",
                "The architectures of the instance type and the image differ",
            );
        }
        if !self
            .security_groups()
            .iter()
            .all(|id| account.security_groups.iter().any(|it| it.id == *id))
        {
            return refuse("InvalidGroup.NotFound", "A security group does not exist");
        }
        check_profile(account, self.template)
            .map_err(|why| ("InvalidParameterValue".into(), why))?;
        if subnet.free_addresses == 0 {
            return refuse("InsufficientFreeAddressesInSubnet", "The subnet has no free address");
        }
        if let Some(id) = self.reservation() {
            let reservation = account.reservations.iter().find(|it| it.id == id && it.is_active());
            return match reservation {
                Some(it) if self.is_spot || it.instance_type != name || it.zone != *zone => refuse(
                    "InvalidParameterValue",
                    "The reservation's attributes differ from the instance's",
                ),
                Some(it) if it.available(&account.instances) > 0 => Ok(()),
                _ => refuse("ReservationCapacityExceeded", "The reservation has no room"),
            };
        }
        let ceiling = self.given["MaxPrice"].text().parse::<f64>();
        if self.is_spot && ceiling.is_ok_and(|it| it < self.price(account)) {
            return refuse("SpotMaxPriceTooLow", "The maximum price is below the spot price");
        }
        let shortage = account.shortages.iter().find(|it| {
            it.instance_type.as_ref().is_none_or(|it| it == name)
                && it.zone.as_ref().is_none_or(|it| it == zone)
                && it.is_spot.is_none_or(|it| it == self.is_spot)
        });
        shortage.map_or(Ok(()), |it| refuse(&it.code, "There is no capacity"))
    }

    fn launch(&self, account: &mut Account, fleet: &str) -> String {
        let (id, now, subnet) =
            (account.new_id("i"), Timestamp::now(), self.given["SubnetId"].text());
        account
            .subnets
            .iter_mut()
            .filter(|it| it.id == subnet)
            .for_each(|it| it.free_addresses -= 1);
        let mut tags = self.tags.clone();
        let own = [
            ("aws:ec2:fleet-id", fleet),
            ("aws:ec2launchtemplate:id", &self.reference.0),
            ("aws:ec2launchtemplate:version", "1"),
        ];
        tags.extend(own.map(|(key, value)| (key.into(), value.into())));
        let number = account.instances.len() + 4;
        account.instances.push(Instance {
            id: id.clone(),
            name: format!("ip-192-168-{}-{}.{REGION}.compute.internal", number / 256, number % 256),
            instance_type: self.instance_type().into(),
            zone: self.zone.clone(),
            subnet: subnet.into(),
            image: self.image().into(),
            security_groups: self.security_groups().into_iter().map(Into::into).collect(),
            is_spot: self.is_spot,
            reservation: self.reservation().map(Into::into),
            template: self.template.clone(),
            tags,
            state: State::Pending,
            launched: now,
            changed: now,
            scheduled_event: None,
            failed_check: None,
            boot_error: None,
        });
        account.set_state(&id, State::Pending);
        id
    }
}
