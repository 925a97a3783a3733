//! Handles one request: decodes it, applies any fault, performs it, and encodes the answer.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::{Response, request::Parts};
use http_body_util::BodyExt;
use kube::client::Body;
use parking_lot::Mutex;
use quick_xml::escape::escape;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    ACCOUNT, Account, CLUSTER, Call, Fault, REGION, VERSION, describe, fleet, iam, instances,
    policy, prices, queue,
    refusal::{Answer, Refusal},
    shape::{self, Form, Input},
    signature::{Claim, header},
    templates,
};
use crate::{error::BoxError, server::Incoming};

const REQUEST_ID: &str = "00000000-0000-4000-8000-000000000000";
const QUEUE_POLL: Duration = Duration::from_millis(25);

/// An error makes hyper close the connection without a reply.
pub(super) async fn serve(
    request: Incoming,
    account: Arc<Mutex<Account>>,
) -> Result<Response<Body>, BoxError> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let claim = Claim::of(&head).unwrap_or_default();
    let service = claim.service;
    let (action, input) = decode(service, &head, &body);
    let call = Call {
        action: action.clone(),
        input: input.as_ref().ok().cloned().unwrap_or_default(),
        error: None,
        is_mistake: false,
    };
    let input =
        claim.verify(&head, &body).and(policy::may_call(claim.key, service, &action)).and(input);

    let (fault, mut answer) = {
        let mut account = account.lock();
        account.advance();
        let fault = input.as_ref().ok().and_then(|_| account.take_fault(&action));
        let answer = match &input {
            Ok(input) => perform(&mut account, service, &action, input, fault.as_ref()),
            Err(refusal) => Err(refusal.clone()),
        };
        let refusal = answer.as_ref().err();
        let error = refusal.map(|it| (it.code.to_owned(), it.message.clone()));
        account.calls.push(Call {
            error,
            is_mistake: refusal.is_some_and(|it| it.is_mistake),
            ..call
        });
        (fault, answer)
    };
    match fault {
        Some(Fault::LostRequest | Fault::LostReply) => return Err("an injected fault".into()),
        Some(Fault::SlowReply(delay)) => sleep(delay).await,
        _ => {}
    }
    if let Ok(input) = &input {
        let end =
            Instant::now() + Duration::from_secs(input["WaitTimeSeconds"].as_u64().unwrap_or(0));
        while Instant::now() < end && answer.as_ref().is_ok_and(|it| it["Messages"].is_null()) {
            sleep(QUEUE_POLL).await;
            let mut account = account.lock();
            account.advance();
            answer = queue::receive(&mut account, input);
        }
    }
    Ok(encode(service, &action, answer)?)
}

fn decode(service: &str, head: &Parts, body: &[u8]) -> (String, Answer) {
    let (mut form, content_type) = (Form::new(), header(head, "content-type"));
    let (action, is_valid) = match service {
        "ec2" | "iam" => {
            let is_unique = form_urlencoded::parse(body)
                .all(|(key, value)| form.insert(key.into(), value.into()).is_none());
            let version = if service == "ec2" { "2016-11-15" } else { "2010-05-08" };
            let has_version = form.remove("Version").is_some_and(|it| it == version);
            let is_form = content_type.starts_with("application/x-www-form-urlencoded");
            (form.remove("Action").unwrap_or_default(), is_unique && has_version && is_form)
        }
        "eks" => {
            let name = head.uri.path().strip_prefix("/clusters/").filter(|it| !it.contains('/'));
            form.extend(name.map(|name| ("name".into(), name.into())));
            ("DescribeCluster".into(), name.is_some() && head.method == "GET")
        }
        _ => {
            let (prefix, action) = header(head, "x-amz-target").split_once('.').unwrap_or_default();
            let input = serde_json::from_slice::<Value>(body).unwrap_or_default();
            shape::flatten("", &input, &mut form);
            let wanted = match service {
                "sqs" => "AmazonSQS",
                "ssm" => "AmazonSSM",
                _ => "AWSPriceListService",
            };
            (
                action.into(),
                prefix == wanted && content_type == json_type(service) && input.is_object(),
            )
        }
    };
    if !is_valid || service != "eks" && (head.method != "POST" || head.uri.path() != "/") {
        let message = format!(
            "The method, path, content type, target, version or body is not that of {service}"
        );
        return (action, Err(Refusal::mistake("MalformedRequest", message)));
    }
    let input = shape::decode(service, &action, form)
        .unwrap_or_else(|| Err(policy::not_granted(service, &action)));
    (action, input)
}

fn json_type(service: &str) -> &'static str {
    match service {
        "sqs" => "application/x-amz-json-1.0",
        "eks" => "application/json",
        _ => "application/x-amz-json-1.1",
    }
}

impl Account {
    fn take_fault(&mut self, action: &str) -> Option<Fault> {
        let (_, times, fault) = self.faults.iter_mut().find(|it| it.0 == action && it.1 > 0)?;
        *times -= 1;
        Some(fault.clone())
    }
}

fn perform(
    account: &mut Account,
    service: &str,
    action: &str,
    input: &Value,
    fault: Option<&Fault>,
) -> Answer {
    let fleet_error = match fault {
        Some(Fault::Error(status, code)) => {
            return Err(Refusal::new(*status, code, "An injected fault"));
        }
        Some(Fault::Throttle) => return Err(Refusal::throttled(service)),
        Some(Fault::Deny) => return Err(Refusal::denied(service, "an injected fault")),
        Some(Fault::LostRequest) => return Err(Refusal::new(500, "Lost", "An injected fault")),
        Some(Fault::FleetError(code)) => Some(*code),
        Some(Fault::LostReply | Fault::SlowReply(_)) | None => None,
    };
    if service == "ec2"
        && account.has_rate_limits
        && !account.buckets.admit(action, input, Instant::now())
    {
        return Err(Refusal::throttled(service));
    }
    match (service, action) {
        ("iam", _) => iam::perform(account, action, input),
        ("sqs", _) => queue::perform(account, action, input),
        ("ssm", _) => get_parameter(account, input["Name"].text()),
        ("eks", _) => describe_cluster(account, input["name"].text()),
        ("pricing", _) => prices::products(account, input),
        (_, "CreateFleet") => fleet::create(account, input, fleet_error),
        (_, "RunInstances") => fleet::run_instances(account, input),
        (_, "TerminateInstances") => instances::terminate(account, input),
        (_, "CreateTags") => instances::tag(account, input),
        (_, "CreateLaunchTemplate") => templates::create(account, input),
        (_, "DeleteLaunchTemplate") => templates::delete(account, input),
        _ => stop_dry_run(input).and_then(|()| describe::perform(account, action, input)),
    }
}

/// A dry run ends once the request is known to be allowed.
pub(super) fn stop_dry_run(input: &Value) -> Answer<()> {
    if shape::plain(&input["DryRun"]) != "true" {
        return Ok(());
    }
    Err(Refusal::new(
        412,
        "DryRunOperation",
        "Request would have succeeded, but DryRun flag is set.",
    ))
}

fn get_parameter(account: &Account, name: &str) -> Answer {
    policy::may_read_parameter(account, name)?;
    let value =
        account.parameters.get(name).ok_or_else(|| Refusal::new(400, "ParameterNotFound", ""))?;
    Ok(
        json!({"Parameter": {"Name": name, "Type": "String", "Value": value, "Version": 1, "DataType": "text"}}),
    )
}

fn describe_cluster(account: &Account, name: &str) -> Answer {
    if name != CLUSTER {
        return Err(Refusal::denied("eks", &format!("the policy is for the cluster {CLUSTER}")));
    }
    let cluster = &account.cluster;
    let (key, family) = if cluster.service_cidr.contains(':') {
        ("serviceIpv6Cidr", "ipv6")
    } else {
        ("serviceIpv4Cidr", "ipv4")
    };
    Ok(json!({"cluster": {
        "name": name, "arn": format!("arn:aws:eks:{REGION}:{ACCOUNT}:cluster/{name}"),
        "status": "ACTIVE", "version": VERSION, "endpoint": cluster.endpoint,
        "certificateAuthority": {"data": cluster.certificate_authority},
        "kubernetesNetworkConfig": {key: cluster.service_cidr, "ipFamily": family},
    }}))
}

fn encode(service: &str, action: &str, answer: Answer) -> http::Result<Response<Body>> {
    let status = answer.as_ref().map_or_else(|it| it.status, |_| 200);
    let mut response = Response::builder().status(status).header("x-amzn-requestid", REQUEST_ID);
    let is_xml = ["ec2", "iam", ""].contains(&service);
    response = response
        .header("content-type", if is_xml { "text/xml;charset=UTF-8" } else { json_type(service) });
    let root = format!("{action}Response");
    let body = match (service, answer) {
        ("iam", Ok(result)) => {
            let value = json!({format!("{action}Result"): result, "ResponseMetadata": {"RequestId": REQUEST_ID}});
            document(
                &root,
                " xmlns=\"https://iam.amazonaws.com/doc/2010-05-08/\"",
                "member",
                &value,
            )
        }
        ("iam", Err(it)) => {
            let error = json!({"Type": "Sender", "Code": it.code, "Message": it.message});
            document("ErrorResponse", "", "", &json!({"Error": error, "RequestId": REQUEST_ID}))
        }
        (_, Ok(mut result)) if is_xml => {
            result["requestId"] = REQUEST_ID.into();
            document(&root, " xmlns=\"http://ec2.amazonaws.com/doc/2016-11-15/\"", "item", &result)
        }
        (_, Err(it)) if is_xml => {
            let errors = json!({"Error": {"Code": it.code, "Message": it.message}});
            document("Response", "", "", &json!({"Errors": errors, "RequestID": REQUEST_ID}))
        }
        (_, Ok(result)) => result.to_string(),
        ("eks", Err(it)) => {
            response = response.header("x-amzn-errortype", it.code);
            json!({"message": it.message}).to_string()
        }
        (_, Err(it)) => {
            let namespace = if service == "sqs" { "com.amazonaws.sqs#" } else { "" };
            json!({"__type": format!("{namespace}{}", it.code), "message": it.message}).to_string()
        }
    };
    response.body(body.into_bytes().into())
}

/// `item` names the entries of lists.
fn document(root: &str, attributes: &str, item: &str, value: &Value) -> String {
    let mut xml = format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<{root}{attributes}>");
    write_content(&mut xml, item, value);
    xml + "</" + root + ">"
}

fn write_content(xml: &mut String, item: &str, value: &Value) {
    let mut element = |name: &str, value: &Value| {
        if value.as_array().is_some_and(Vec::is_empty) || value == "" {
            xml.extend(["<", name, "/>"]);
        } else if !value.is_null() {
            xml.extend(["<", name, ">"]);
            write_content(xml, item, value);
            xml.extend(["</", name, ">"]);
        }
    };
    match value {
        Value::Object(members) => members.iter().for_each(|(name, it)| element(name, it)),
        Value::Array(items) => items.iter().for_each(|it| element(item, it)),
        scalar => xml.push_str(&escape(shape::plain(scalar))),
    }
}
