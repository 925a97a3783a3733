//! Instance profiles.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    ACCOUNT, Account, Profile, policy,
    refusal::{Answer, Refusal},
    search::{page, time},
    shape::Input,
};

impl Profile {
    pub(super) fn arn(&self) -> String {
        format!("arn:aws:iam::{ACCOUNT}:instance-profile{}{}", self.path, self.name)
    }

    fn render(&self, with_tags: bool) -> Value {
        let created = time(self.created);
        let role = |name| {
            json!({
                "RoleName": name, "Path": "/", "RoleId": "AROASIMULATEDROLE", "CreateDate": created,
                "Arn": format!("arn:aws:iam::{ACCOUNT}:role/{name}"),
            })
        };
        let tags: Vec<_> =
            self.tags.iter().map(|(key, value)| json!({"Key": key, "Value": value})).collect();
        json!({
            "InstanceProfileName": self.name, "InstanceProfileId": "AIPASIMULATEDPROFILE", "Path": self.path,
            "Arn": self.arn(), "CreateDate": created, "Roles": self.role.iter().map(role).collect::<Vec<_>>(),
            "Tags": with_tags.then_some(tags),
        })
    }
}

fn check_name(name: &str, most: usize) -> Answer<()> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "_+=,.@-".contains(it);
    if (1..=most).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err(Refusal::mistake("ValidationError", format!("The name {name:?} is not valid")))
}

pub(super) fn perform(account: &mut Account, action: &str, input: &Value) -> Answer {
    if action == "ListInstanceProfiles" {
        return list(account, input);
    }
    let (name, role) = (input["InstanceProfileName"].text(), input["RoleName"].text());
    check_name(name, 128)?;
    if action == "CreateInstanceProfile" {
        return create(account, name, input);
    }
    let missing =
        |what: String| Refusal::new(404, "NoSuchEntity", format!("{what} cannot be found."));
    let index = account.profiles.iter().position(|it| it.name == name);
    let index = index.ok_or_else(|| missing(format!("Instance Profile {name}")))?;
    if action == "GetInstanceProfile" {
        return Ok(json!({"InstanceProfile": account.profiles[index].render(true)}));
    }
    policy::may_change_profile(name, &account.profiles[index].tags)?;
    if action == "AddRoleToInstanceProfile" {
        check_name(role, 64)?;
        policy::may_pass(account, "iam", role)?;
    }
    let profile = &mut account.profiles[index];
    match action {
        "TagInstanceProfile" => {
            let added = input["Tags"].tags()?;
            policy::may_tag_profile(&added)?;
            profile.tags.extend(added);
        }
        "DeleteInstanceProfile" if profile.role.is_some() => {
            let message = "Cannot delete entity, must remove roles from instance profile first.";
            return Err(Refusal::new(409, "DeleteConflict", message));
        }
        "DeleteInstanceProfile" => drop(account.profiles.remove(index)),
        "AddRoleToInstanceProfile" if profile.role.is_some() => {
            return Err(Refusal::new(
                409,
                "LimitExceeded",
                "An instance profile can have one role.",
            ));
        }
        "AddRoleToInstanceProfile" if account.roles.contains(role) => {
            profile.role = Some(role.into())
        }
        "RemoveRoleFromInstanceProfile" if profile.role.as_deref() == Some(role) => {
            profile.role = None
        }
        _ => return Err(missing(format!("The role with name {role}"))),
    }
    Ok(Value::Null)
}

fn create(account: &mut Account, name: &str, input: &Value) -> Answer {
    let (path, tags) = (input["Path"].as_str().unwrap_or("/"), input["Tags"].tags()?);
    policy::may_tag_profile(&tags)?;
    if !path.starts_with('/') || !path.ends_with('/') || path.len() > 512 {
        return Err(Refusal::mistake("ValidationError", "A path begins and ends with a slash"));
    }
    if account.profiles.iter().any(|it| it.name == name) {
        return Err(Refusal::new(
            409,
            "EntityAlreadyExists",
            format!("Instance Profile {name} already exists."),
        ));
    }
    let profile = Profile {
        name: name.into(),
        path: path.into(),
        role: None,
        created: Timestamp::now(),
        tags,
    };
    let answer = json!({"InstanceProfile": profile.render(true)});
    account.profiles.push(profile);
    Ok(answer)
}

/// IAM's listings leave tags out.
fn list(account: &Account, input: &Value) -> Answer {
    let select =
        |it: &Profile| it.path.starts_with(input["PathPrefix"].text()).then(|| it.render(false));
    let most = account.page_size.min(if input["MaxItems"].is_null() { 100 } else { 1000 });
    let (found, next) = page(
        "InstanceProfiles",
        &input["Marker"],
        &input["MaxItems"],
        most,
        &account.profiles,
        select,
    )?;
    Ok(json!({"InstanceProfiles": found, "IsTruncated": next.is_some(), "Marker": next}))
}
