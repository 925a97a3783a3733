//! `joiner` with `--provider aws`, from a pending pod to the removal of its node.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
};

use serde_json::{Value, json};
use testbed::aws::{
    ACCESS_KEY, Aws, CLUSTER, Fault, Instance, Notice, SECRET_KEY, Shortage, State,
};

use super::{EC2, Eks, class};
use crate::harness::*;

/// Waits until the one pod runs on the one instance, which is not `gone`.
async fn settled(eks: &Eks, gone: Option<&Instance>) -> Instance {
    until("the pod to run on the only instance", async || {
        let (pods, claims) = (eks.world.list("pods").await, eks.world.list("nodeclaims").await);
        match (&eks.aws.instances()[..], &pods[..], &claims[..]) {
            ([instance], [pod], [claim])
                if gone.is_none_or(|it| it.id != instance.id)
                    && is_running(pod)
                    && pod["spec"]["nodeName"] == instance.name
                    && is_true(claim, "Initialized") =>
            {
                Ok(instance.clone())
            }
            (instances, ..) => Err(format!("{instances:?} {}", json!(claims))),
        }
    })
    .await
}

#[tokio::test]
async fn a_pod_gets_an_instance_and_another_after_each_interruption() {
    let eks = Eks::start().await;
    let (world, aws) = (&eks.world, &eks.aws);
    aws.account().visibility_delay = std::time::Duration::from_millis(300);
    aws.fail("CreateFleet", 1, Fault::FleetError("RequestLimitExceeded"));
    aws.fail("CreateFleet", 1, Fault::LostReply);
    let mut joiner = eks.joiner("").await;
    let any_market = one_of("karpenter.sh/capacity-type", &["spot", "on-demand"]);
    let spec = json!({
        "template": {"spec": {"requirements": [any_market]}},
        "disruption": {"consolidationPolicy": "WhenEmpty", "consolidateAfter": "0s"},
    });
    world.create(&class()).await;
    world.create(&with(V1.pool("default", EC2), json!({"spec": spec}))).await;
    world.create(&deployment("web", 1, "500m", json!({}))).await;

    let first = settled(&eks, None).await;
    assert_eq!((first.is_spot, aws.account().instances.len()), (true, 1));
    let is_tagged =
        |it: &Value| it["metadata"]["annotations"]["karpenter.k8s.aws/tagged"] == "true";
    let claim = &world.wait_all("nodeclaims", 1, is_tagged).await[0];
    let tags = aws.instances().remove(0).tags;
    assert_eq!([&tags["Name"], &tags["karpenter.sh/nodeclaim"]], [&first.name, name(claim)]);
    assert_eq!(
        [&tags["karpenter.sh/nodepool"], &tags["karpenter.k8s.aws/ec2nodeclass"]],
        ["default"; 2]
    );
    let labels = &world.get("nodes", &first.name).await["metadata"]["labels"];
    assert_eq!(labels["node.kubernetes.io/instance-type"], first.instance_type);
    assert_eq!(labels["topology.kubernetes.io/zone"], first.zone);
    assert_eq!(claim["status"]["imageID"], first.image);

    // A dry run leaves the notice to the process that acts on it.
    assert!(joiner.terminate().await.unwrap().success());
    aws.account().calls.retain(|it| it.is_mistake);
    let mut dry = eks.joiner("--controllers=disruption --dry-run").await;
    until("its poll", async || aws.calls("DescribeInstanceStatus").len() == 3).await;
    assert!(dry.terminate().await.unwrap().success());
    let actions = Vec::from_iter(aws.account().calls.iter().map(|it| it.action.clone()));
    let reads = ["Describe", "GetParameter", "GetProducts", "GetQueueUrl"];
    assert!(actions.iter().all(|it| reads.iter().any(|verb| it.starts_with(verb))), "{actions:?}");

    // The quota for spot instances is used up by now.
    let _joiner = eks.joiner("").await;
    let code = "MaxSpotInstanceCountExceeded".into();
    aws.account().shortages.push(Shortage { is_spot: Some(true), code, ..Shortage::default() });
    aws.account().notify(&first.id, Notice::SpotInterruption);
    let second = settled(&eks, Some(&first)).await;
    assert!(!second.is_spot);

    aws.account().set_state(&second.id, State::Stopped);
    settled(&eks, Some(&second)).await;

    world.delete("deployments", "web").await;
    world.wait_none("nodeclaims").await;
    world.wait_none("nodes").await;
    assert_eq!((aws.instances(), aws.account().instances.len()), (Vec::new(), 3));
    let is_handled = |it: &String| !it.contains("Spot Instance Interruption");
    until("the notice to be deleted", async || aws.account().queued().iter().all(is_handled)).await;
}

#[tokio::test]
async fn provider_check_passes_and_wrong_settings_are_named() {
    let (aws, folder) = (Aws::start().await.unwrap(), tempfile::tempdir().unwrap());
    let file = folder.path().join("class.json");
    fs::write(&file, class().to_string()).unwrap();
    let check = async |variable: &str, value: &str| {
        let mut check = command(&format!(
            "joiner provider check --provider=aws --yes --class={}",
            file.display()
        ));
        check.envs(aws.env()).env("CLUSTER_NAME", CLUSTER).env(variable, value);
        finish(check).await
    };
    for (variable, value, expected) in [
        ("CLUSTER_NAME", "", "pass --cluster-name"),
        ("AWS_REGION", "us west", "is not a region"),
        ("AWS_ACCESS_KEY_ID", "", "there are no AWS credentials"),
        ("AWS_ENDPOINT_URL_EC2", "/ec2", "is not a URL"),
        ("INTERRUPTION_QUEUE", "missing", r#"cannot use the queue "missing""#),
    ] {
        let printed = check(variable, value).await;
        assert!(!printed.is_success && printed.err.contains(expected), "{printed:?}");
    }
    let printed = check("INTERRUPTION_QUEUE", "off").await;
    assert!(printed.is_success, "{printed:?}");
    assert_eq!((aws.instances().len(), aws.account().instances.len()), (0, 2));
    assert_eq!(aws.mistakes(), []);
}

/// Answers one request on loopback with `body`. Returns the address, and then the request.
fn answer_once(body: String) -> (String, std::thread::JoinHandle<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serve = move || {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        let head = Vec::from_iter(
            (&mut stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty()),
        );
        let length = head.iter().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
        let mut request = head.join("\n");
        (&mut stream).take(length.unwrap_or(0)).read_to_string(&mut request).unwrap();
        write!(stream.get_mut(), "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        request
    };
    (url, std::thread::spawn(serve))
}

#[tokio::test]
async fn pod_identity_and_irsa_give_credentials() {
    let (aws, folder) = (Aws::start().await.unwrap(), tempfile::tempdir().unwrap());
    aws.account().instance_types.retain(|it| it.name == "m5.large");
    let token = folder.path().join("token");
    fs::write(&token, "projected-token").unwrap();
    let (token, expiry) = (token.to_str().unwrap(), "2999-01-01T00:00:00Z");
    let agent = json!({"AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY, "Token": "session", "Expiration": expiry});
    let sts = format!(
        "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
         <AccessKeyId>{ACCESS_KEY}</AccessKeyId><SecretAccessKey>{SECRET_KEY}</SecretAccessKey>\
         <SessionToken>session</SessionToken><Expiration>{expiry}</Expiration></Credentials>\
         </AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
    );
    for (reply, address, file) in [
        (
            agent.to_string(),
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
        ),
        (sts, "AWS_ENDPOINT_URL_STS", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    ] {
        let (url, server) = answer_once(reply);
        let mut catalogue = command("joiner catalogue --provider=aws");
        catalogue
            .envs(aws.env())
            .env_remove("AWS_ACCESS_KEY_ID")
            .env_remove("AWS_SECRET_ACCESS_KEY");
        catalogue.env("AWS_ROLE_ARN", "arn:aws:iam::111122223333:role/karpenter");
        catalogue.env(address, url).env(file, token);
        let printed = finish(catalogue).await;
        assert!(printed.is_success && printed.out.contains("m5.large"), "{printed:?}");
        assert!(server.join().unwrap().contains("projected-token"));
    }
    assert_eq!(aws.mistakes(), []);
}
