//! The simulation as a client sees it.

use std::time::{Duration, Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    search::matches,
    shape::{Form, flatten},
    signature::signature,
    throttle::Buckets,
    *,
};

/// The status and the body of a request with this key and secret.
fn send_as(
    aws: &Aws,
    (key, secret): (&str, &str),
    service: &str,
    action: &str,
    input: &Value,
) -> Option<(u16, String)> {
    let date = Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
    let request = http::Request::post(aws.url())
        .header("host", aws.url().trim_start_matches("http://"))
        .header("x-amz-date", &date);
    let (request, signed, body) = if service == "sqs" {
        let request = request.header("content-type", "application/x-amz-json-1.0");
        (
            request.header("x-amz-target", format!("AmazonSQS.{action}")),
            "host;x-amz-date;x-amz-target",
            input.to_string(),
        )
    } else {
        let mut form =
            Form::from([("Action".into(), action.into()), ("Version".into(), "2016-11-15".into())]);
        flatten("", input, &mut form);
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        (
            request.header("content-type", "application/x-www-form-urlencoded"),
            "host;x-amz-date",
            body,
        )
    };
    let (mut head, ()) = request.body(()).unwrap().into_parts();
    let scope = format!("{}/{REGION}/{service}/aws4_request", &date[..8]);
    let signature = signature(&head, body.as_bytes(), &scope, signed, secret);
    let authorization = format!(
        "AWS4-HMAC-SHA256 Credential={key}/{scope}, SignedHeaders={signed}, Signature={signature}"
    );
    head.headers.insert("authorization", authorization.parse().unwrap());
    let agent: ureq::Agent =
        ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
    let mut response = agent.run(http::Request::from_parts(head, body)).ok()?;
    Some((response.status().as_u16(), response.body_mut().read_to_string().unwrap()))
}

fn send(aws: &Aws, service: &str, action: &str, input: &Value) -> Option<(u16, String)> {
    send_as(aws, (ACCESS_KEY, SECRET_KEY), service, action, input)
}

/// The text of each element called `name` in EC2's answer.
fn ec2(aws: &Aws, action: &str, input: &Value, name: &str) -> Vec<String> {
    elements(&send(aws, "ec2", action, input).unwrap().1, name)
}

fn elements(xml: &str, name: &str) -> Vec<String> {
    xml.split(&format!("<{name}>")).skip(1).map(|it| it.split('<').next().unwrap().into()).collect()
}

fn tagged(resources: &[&str]) -> Value {
    let tags = [
        ("kubernetes.io/cluster/sandbox", "owned"),
        ("eks:eks-cluster-name", CLUSTER),
        ("karpenter.sh/nodepool", "a"),
    ];
    let tags = tags.map(|(key, value)| json!({"Key": key, "Value": value}));
    resources.iter().map(|it| json!({"ResourceType": it, "Tag": tags})).collect()
}

/// An account with a template, and the request for a fleet of m5.large or m5.xlarge from it.
async fn with_fleet(user_data: &str) -> (Aws, Value) {
    let aws = Aws::start().await.unwrap();
    let data = json!({
        "ImageId": aws.account().images[0].id, "IamInstanceProfile": {"Name": "existing"},
        "UserData": BASE64_STANDARD.encode(user_data), "TagSpecification": tagged(&["network-interface"]),
    });
    let template = json!({"LaunchTemplateName": "one", "LaunchTemplateData": data, "TagSpecification": tagged(&["launch-template"])});
    assert_eq!(ec2(&aws, "CreateLaunchTemplate", &template, "launchTemplateName"), ["one"]);
    let overrides =
        ["m5.xlarge", "m5.large"].map(|it| json!({"InstanceType": it, "SubnetId": "subnet-0a"}));
    let fleet = json!({
        "Type": "instant", "TagSpecification": tagged(&["fleet", "instance", "volume"]),
        "TargetCapacitySpecification": {"TotalTargetCapacity": 1, "DefaultTargetCapacityType": "on-demand"},
        "LaunchTemplateConfigs": [{"LaunchTemplateSpecification": {"LaunchTemplateName": "one", "Version": "$Latest"}, "Overrides": overrides}],
    });
    (aws, fleet)
}

/// The case `get-vanilla` of AWS's test suite for Signature Version 4.
#[test]
fn signs_as_aws_does() {
    let request = http::Request::get("/")
        .header("host", "example.amazonaws.com")
        .header("x-amz-date", "20150830T123600Z");
    let (head, ()) = request.body(()).unwrap().into_parts();
    let (scope, secret) =
        ("20150830/us-east-1/service/aws4_request", "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY");
    let wanted = "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31";
    assert_eq!(signature(&head, b"", scope, "host;x-amz-date", secret), wanted);
}

#[tokio::test]
async fn refuses_what_a_correct_client_would_not_send() {
    let (aws, fleet) = with_fleet("").await;
    let changed = |path: &str, value: Value| {
        let mut fleet = fleet.clone();
        *fleet.pointer_mut(path).unwrap() = value;
        fleet
    };
    ec2(&aws, "CreateFleet", &fleet, "Code");
    let id = aws.instances()[0].id.clone();
    let cases = [
        ("DescribeSubnets", json!({"Filters": [{"Name": "vpc-id"}]}), "UnknownParameter"),
        (
            "DescribeSubnets",
            json!({"Filter": [{"Name": "vpcid", "Value": ["a"]}]}),
            "InvalidParameterValue",
        ),
        ("DescribeSubnets", json!({"MaxResults": 1}), "InvalidParameterValue"),
        ("DescribeSubnets", json!({"NextToken": "subnetSet /=1"}), "InvalidNextToken"),
        (
            "DescribeInstances",
            json!({"InstanceId": [id], "MaxResults": 5}),
            "InvalidParameterCombination",
        ),
        ("DescribeAvailabilityZones", json!({}), "UnauthorizedOperation"),
        ("TerminateInstances", json!({}), "MissingParameter"),
        (
            "CreateTags",
            json!({"ResourceId": [id], "Tag": [{"Key": "team"}]}),
            "UnauthorizedOperation",
        ),
        (
            "CreateFleet",
            changed("/TagSpecification", tagged(&["fleet", "instance"])),
            "UnauthorizedOperation",
        ),
        (
            "CreateFleet",
            changed("/TargetCapacitySpecification/DefaultTargetCapacityType", json!("spot")),
            "UnauthorizedOperation",
        ),
        (
            "CreateFleet",
            changed("/LaunchTemplateConfigs/0/Overrides/0/InstanceType", json!("m5.large")),
            "InvalidFleetConfig",
        ),
    ];
    assert_eq!(aws.mistakes(), []);
    for (action, input, code) in &cases {
        assert_eq!(ec2(&aws, action, input, "Code"), [*code], "{action} {input}");
    }
    let status = |who, action, input| send_as(&aws, who, "ec2", action, input).unwrap().0;
    let nothing = json!({});
    assert_eq!(status((ACCESS_KEY, "mistyped"), "DescribeSubnets", &nothing), 401);
    assert_eq!(status((READER_KEY, SECRET_KEY), "DescribeSubnets", &nothing), 200);
    assert_eq!(status((READER_KEY, SECRET_KEY), "CreateFleet", &fleet), 403);
    assert_eq!((aws.mistakes().len(), aws.instances().len()), (cases.len() + 2, 1));
}

#[tokio::test]
async fn filters_and_pages() {
    let aws = Aws::start().await.unwrap();
    aws.account().page_size = 2;
    let mut input = json!({"Filter": [{"Name": "tag:karpenter.sh/discovery", "Value": ["sand*"]}]});
    assert_eq!(ec2(&aws, "DescribeSubnets", &input, "subnetId"), ["subnet-0a", "subnet-0b"]);
    input["NextToken"] = ec2(&aws, "DescribeSubnets", &input, "nextToken").concat().into();
    assert_eq!(ec2(&aws, "DescribeSubnets", &input, "subnetId"), ["subnet-0c"]);
    assert!(ec2(&aws, "DescribeSubnets", &input, "nextToken").is_empty());
    for (pattern, text, wanted) in [
        ("a*c", "abbc", true),
        ("a?", "a", true),
        ("a?", "abc", false),
        (r"a\*", "ab", false),
        (r"a\*", "a*", true),
    ] {
        assert_eq!(matches(pattern, text), wanted, "{pattern} {text}");
    }
}

#[tokio::test]
async fn a_token_launches_once_and_errors_arrive_beside_the_instance() {
    let (aws, mut fleet) = with_fleet("").await;
    fleet["ClientToken"] = "first".into();
    aws.account()
        .shortages
        .push(Shortage { instance_type: Some("m5.large".into()), ..Shortage::default() });
    aws.account().visibility_delay = Duration::from_hours(1);
    aws.fail("CreateFleet", 1, Fault::LostReply);
    assert_eq!(send(&aws, "ec2", "CreateFleet", &fleet), None);
    let (status, body) = send(&aws, "ec2", "CreateFleet", &fleet).unwrap();
    let [instance] = &aws.instances()[..] else { panic!("{:?}", aws.instances()) };
    assert_eq!((status, instance.instance_type.as_str()), (200, "m5.xlarge"));
    assert_eq!(elements(&body, "errorCode"), ["InsufficientInstanceCapacity"]);
    assert!(body.contains(&instance.id));

    let named = json!({"InstanceId": [instance.id]});
    assert_eq!(ec2(&aws, "TerminateInstances", &named, "Code"), ["InvalidInstanceID.NotFound"]);
    assert!(ec2(&aws, "DescribeInstances", &json!({}), "instanceId").is_empty());
    aws.account().visibility_delay = Duration::ZERO;
    assert_eq!(ec2(&aws, "TerminateInstances", &named, "name")[0], "shutting-down");
    fleet["Context"] = "other".into();
    assert_eq!(ec2(&aws, "CreateFleet", &fleet, "Code"), ["IdempotentParameterMismatch"]);
}

#[test]
fn fleets_come_fifty_at_once_and_then_five_a_second() {
    let (mut buckets, start, input) =
        (Buckets::default(), Instant::now(), json!({"Type": "instant"}));
    let mut admitted = |at| (0..100).filter(|_| buckets.admit("CreateFleet", &input, at)).count();
    assert_eq!([0, 2, 60].map(|it| admitted(start + Duration::from_secs(it))), [50, 10, 50]);
}

#[tokio::test]
async fn a_message_comes_back_until_it_is_deleted_with_its_last_receipt() {
    let aws = Aws::start().await.unwrap();
    let sqs = |action, input: Value| {
        serde_json::from_str::<Value>(&send(&aws, "sqs", action, &input).unwrap().1).unwrap()
    };
    let url = sqs("GetQueueUrl", json!({"QueueName": QUEUE}))["QueueUrl"].clone();
    let receive = |timeout| {
        sqs("ReceiveMessage", json!({"QueueUrl": url, "VisibilityTimeout": timeout}))["Messages"][0]
            ["ReceiptHandle"]
            .clone()
    };
    aws.account().notify("i-0a", Notice::SpotInterruption);
    let [first, second, third] = [0, 3600, 0].map(receive);
    assert_eq!(third, Value::Null);
    for (receipt, left) in [(first, 1), (second, 0)] {
        sqs("DeleteMessage", json!({"QueueUrl": url, "ReceiptHandle": receipt}));
        assert_eq!(aws.account().queued().len(), left);
    }
}

#[tokio::test]
async fn a_node_comes_from_its_user_data() {
    let user_data = "Content-Type: multipart/mixed; boundary=b\n\n--b\nContent-Type: application/node.eks.aws\n
apiVersion: node.eks.aws/v1alpha1
kind: NodeConfig
spec:
  cluster: {name: sandbox, apiServerEndpoint: 'https://127.0.0.1:1', certificateAuthority: c2ltdWxhdGVk, cidr: 10.0.0.0/24}
  kubelet:
    config: {maxPods: 20, systemReserved: {cpu: 100m}, registerWithTaints: [{key: a, effect: NoExecute}]}
    flags: ['--node-labels=\"team=web\"']
--b--";
    let boot = async |user_data: &str| {
        let (aws, fleet) = with_fleet(user_data).await;
        ec2(&aws, "CreateFleet", &fleet, "Code");
        let account = aws.account();
        boot::node(&account, &account.instances[0])
    };
    let node = boot(user_data).await.unwrap();
    assert_eq!(
        (&node["metadata"]["labels"]["team"], &node["spec"]["taints"][0]["key"]),
        (&json!("web"), &json!("a"))
    );
    assert_eq!(
        (&node["status"]["allocatable"]["cpu"], &node["status"]["allocatable"]["pods"]),
        (&json!("1830m"), &json!("20"))
    );
    for (right, wrong, why) in [
        ("name: sandbox", "name: other", "name"),
        ("team=", "kubernetes.io/role=", "label"),
        ("cidr:", "range:", "CIDR"),
    ] {
        assert!(boot(&user_data.replace(right, wrong)).await.unwrap_err().contains(why), "{wrong}");
    }
}
