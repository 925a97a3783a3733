//! The conditions of the IAM policy that Karpenter's getting-started guide creates.

use super::{
    ACCESS_KEY, Account, CLUSTER, REGION, Tags,
    refusal::{Answer, Refusal},
};

/// A tag's key, and its value unless any will do.
type Condition = (&'static str, Option<&'static str>);

const OWNED: Condition = ("kubernetes.io/cluster/sandbox", Some("owned"));
const EKS: Condition = ("eks:eks-cluster-name", Some(CLUSTER));
const POOL: Condition = ("karpenter.sh/nodepool", None);
const CLASS: Condition = ("karpenter.k8s.aws/ec2nodeclass", None);
const IN_REGION: Condition = ("topology.kubernetes.io/region", Some(REGION));

/// The simulation has exactly the actions that the policy grants.
pub(super) fn not_granted(service: &str, action: &str) -> Refusal {
    Refusal::denied(service, &format!("the policy does not grant {service}:{action}"))
        .into_mistake()
}

pub(super) fn may_call(key: &str, service: &str, action: &str) -> Answer<()> {
    let only_reads =
        service != "sqs" && ["Describe", "Get", "List"].iter().any(|it| action.starts_with(it));
    if key == ACCESS_KEY || only_reads { Ok(()) } else { Err(not_granted(service, action)) }
}

fn require(service: &str, what: &str, tags: &Tags, conditions: &[Condition]) -> Answer<()> {
    let holds = |(key, wanted): &&Condition| {
        tags.get(*key).is_some_and(|it| wanted.is_none_or(|wanted| it == wanted))
    };
    let Some((key, value)) = conditions.iter().find(|it| !holds(it)) else { return Ok(()) };
    let why = format!("{what} must have the tag {key}={}", value.unwrap_or("*"));
    Err(Refusal::denied(service, &why).into_mistake())
}

pub(super) fn may_create(resource: &str, tags: &Tags) -> Answer<()> {
    require("ec2", &format!("a new {resource}"), tags, &[OWNED, EKS, POOL])
}

/// To launch from a template, or to delete it, or to terminate an instance.
pub(super) fn may_use(id: &str, tags: &Tags) -> Answer<()> {
    require("ec2", id, tags, &[OWNED, POOL])
}

pub(super) fn may_tag(id: &str, tags: &Tags, added: &Tags) -> Answer<()> {
    may_use(id, tags)?;
    let is_allowed = |(key, value): &(&String, &String)| match key.as_str() {
        "Name" | "karpenter.sh/nodeclaim" => true,
        key => key == EKS.0 && *value == CLUSTER,
    };
    match added.iter().find(|it| !is_allowed(it)) {
        Some((key, _)) => {
            Err(Refusal::denied("ec2", &format!("{key} cannot be added later")).into_mistake())
        }
        None => Ok(()),
    }
}

pub(super) fn may_tag_profile(added: &Tags) -> Answer<()> {
    require("iam", "the request", added, &[OWNED, EKS, IN_REGION, CLASS])
}

pub(super) fn may_change_profile(name: &str, tags: &Tags) -> Answer<()> {
    require("iam", name, tags, &[OWNED, IN_REGION, CLASS])
}

/// The role is the user's choice, so a wrong one is no mistake of the client.
pub(super) fn may_pass(account: &Account, service: &str, role: &str) -> Answer<()> {
    if account.passable_roles.contains(role) {
        return Ok(());
    }
    Err(Refusal::denied(service, &format!("the policy does not grant iam:PassRole on {role}")))
}

/// The parameter is the user's choice too.
pub(super) fn may_read_parameter(account: &Account, name: &str) -> Answer<()> {
    if name.starts_with("/aws/service/") || account.parameters.contains_key(name) {
        return Ok(());
    }
    Err(Refusal::denied("ssm", &format!("the policy does not grant ssm:GetParameter on {name}")))
}
