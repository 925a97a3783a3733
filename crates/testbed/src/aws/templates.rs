//! Launch templates.

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Account, Template,
    exchange::stop_dry_run,
    policy,
    refusal::{Answer, Refusal},
    search::{Search, tag_set, time},
    shape::Input,
};

const NAME_NOT_FOUND: &str = "InvalidLaunchTemplateName.NotFoundException";
const MAX_USER_DATA: usize = 16 * 1024;

fn render(it: &Template) -> Value {
    json!({
        "launchTemplateId": it.id, "launchTemplateName": it.name, "createTime": time(it.created),
        "defaultVersionNumber": 1, "latestVersionNumber": 1, "tagSet": tag_set(&it.tags),
    })
}

/// The template that `reference` names, if the policy allows its use.
pub(super) fn find<'a>(account: &'a Account, reference: &Value) -> Answer<&'a Template> {
    let (id, name) =
        (reference["LaunchTemplateId"].as_str(), reference["LaunchTemplateName"].as_str());
    if id.is_some() == name.is_some() {
        return Err(Refusal::mistake(
            "InvalidParameterCombination",
            "Give either a template's ID or its name",
        ));
    }
    let found = account.templates.iter().find(|it| id == Some(&it.id) || name == Some(&it.name));
    let code = if id.is_some() { "InvalidLaunchTemplateId.NotFound" } else { NAME_NOT_FOUND };
    let template = found
        .ok_or_else(|| Refusal::new(400, code, "The specified launch template does not exist."))?;
    policy::may_use(&template.name, &template.tags)?;
    Ok(template)
}

pub(super) fn create(account: &mut Account, input: &Value) -> Answer {
    let (name, data) = (input["LaunchTemplateName"].text(), &input["LaunchTemplateData"]);
    let tags = input["TagSpecification"].tags_of("launch-template")?;
    policy::may_create("launch template", &tags)?;
    stop_dry_run(input)?;
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "().-/_".contains(it);
    if !(3..=128).contains(&name.len()) || !name.chars().all(is_allowed) {
        return Err(Refusal::mistake("InvalidLaunchTemplateName.MalformedException", name));
    }
    let user_data = BASE64_STANDARD.decode(data["UserData"].text());
    let user_data = user_data.map_err(|_| {
        Refusal::mistake("InvalidUserData.Malformed", "Invalid BASE64 encoding of user data.")
    })?;
    if user_data.len() > MAX_USER_DATA {
        return Err(Refusal::new(
            400,
            "InvalidUserData.Malformed",
            "User data is limited to 16384 bytes.",
        ));
    }
    if !data["SecurityGroupId"].is_null() && !data["NetworkInterface"].is_null() {
        let message = "With a network interface, the security groups must be a part of it.";
        return Err(Refusal::mistake("InvalidParameterCombination", message));
    }
    account.once(input, |account| {
        if account.templates.iter().any(|it| it.name == name) {
            let code = "InvalidLaunchTemplateName.AlreadyExistsException";
            return Err(Refusal::new(400, code, "Launch template name already in use."));
        }
        let id = account.new_id("lt");
        let template =
            Template { id, name: name.into(), data: data.clone(), created: Timestamp::now(), tags };
        let answer = json!({"launchTemplate": render(&template)});
        account.templates.push(template);
        Ok(answer)
    })
}

pub(super) fn delete(account: &mut Account, input: &Value) -> Answer {
    let template = find(account, input)?.clone();
    stop_dry_run(input)?;
    account.templates.retain(|it| it.id != template.id);
    Ok(json!({"launchTemplate": render(&template)}))
}

pub(super) fn describe(account: &Account, input: &Value) -> Answer {
    let search = Search {
        set: "launchTemplates",
        ids: ("LaunchTemplateName", "launch-template-name", NAME_NOT_FOUND),
        filters: &[],
        has_tags: true,
        most: 200,
    };
    search.run(account, input, &account.templates, |it| Some((&it.name, &it.tags)), render)
}
