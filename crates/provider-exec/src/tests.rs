use std::{fs, path::Path};

use cloudprovider::{
    InstanceState, InstanceType, Offering, checked::Checked, conformance::Suite,
    testing::assert_untyped,
};
use lifecycle_api::{ApiVersion, ClaimSpec};
use lifecycle_core::{Meta, Quantity, names};
use tempfile::TempDir;

use super::*;

const TIMEOUT: Duration = Duration::from_mins(1);
const INFO: &str = r#"{"name": "test", "providerIDPrefix": "test://", "zoneKeys": ["a.io/zone"]}"#;

/// A script that logs its verbs and inputs, and whose body a test can change.
struct TestScript(TempDir);

impl TestScript {
    fn new() -> Self {
        let fixture = Self(TempDir::new().unwrap());
        let runner = Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/run-body.sh");
        std::os::unix::fs::symlink(runner, fixture.path("script")).unwrap();
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    fn run(&self, body: &str) {
        fs::write(self.path("verbs"), "").unwrap();
        let log = r#"echo "$*" >>"$here/verbs"; cat >"$here/$1.json""#;
        fs::write(self.path("body"), format!("{log}\n{body}\n")).unwrap();
    }

    fn reply(&self, reply: impl std::fmt::Display, code: u8) {
        self.run(&format!("cat <<'END'\n{reply}\nEND\nexit {code}"));
    }

    async fn connect(&self, timeout: Duration) -> Checked {
        self.reply(INFO, 0);
        let exec = Exec::connect(self.path("script"), TIMEOUT, "c").await.unwrap();
        let script = Script::new(self.path("script"), timeout);
        Checked::new(Arc::new(Exec { script, ..exec })).unwrap()
    }

    /// Counts 1 once a process has opened the pipe `alive`, and 2 once all that had it are gone.
    fn follow_pipe(&self) -> impl Fn() -> u8 + use<> {
        let (pipe, stage) = (self.path("alive"), Arc::new(Mutex::new(0)));
        assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        let seen = stage.clone();
        std::thread::spawn(move || {
            let pipe = fs::File::open(pipe).unwrap();
            *stage.lock() = 1;
            std::io::read_to_string(pipe).unwrap();
            *stage.lock() = 2;
        });
        move || *seen.lock()
    }
}

async fn until(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < TIMEOUT, "it never happened");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

fn template(spec: Value) -> LaunchContext {
    LaunchContext::new("c", None, Some(Arc::new(NodeClass::new("class", spec))))
}

fn request() -> CreateRequest {
    let offerings = vec![Offering::new("z", "spot", 1.0)];
    let catalogue = Catalogue::new(vec![InstanceType::new("t", Default::default(), offerings)]);
    let mut meta = Meta::named("$(exit 9); `false` 'web'");
    meta.uid = "u".into();
    let claim = Claim::new(ApiVersion::V1, meta, ClaimSpec::default());
    CreateRequest::new(template(json!({"image": 1})), claim, catalogue.choices().next().unwrap())
}

fn machine(changes: Value) -> Value {
    let mut machine = json!({
        "providerID": "test://1", "clusterID": "c", "claimUID": "u",
        "instanceType": "t", "zone": "z", "capacityType": "spot", "extra": 1,
    });
    machine.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    machine
}

fn both_ids() -> InstanceRef {
    InstanceRef::new("c", Some("test://1"), Some("u"))
}

#[tokio::test]
async fn the_example_passes_the_conformance_suite() {
    let (fixture, cloud) = (TestScript::new(), TempDir::new().unwrap());
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/exec/provider.sh");
    let (jq, dir) = (testbed::jq_folder().unwrap(), cloud.path());
    let body =
        format!("PATH={jq:?}:$PATH CLOUD_KUBECONFIG= CLOUD_DIR={dir:?} exec {example:?} \"$1\"");
    fs::write(fixture.path("body"), body).unwrap();
    let exec = Exec::connect(fixture.path("script"), TIMEOUT, "c").await.unwrap();
    let class = NodeClass::new("class", json!({"image": "debian"}));
    let report = Suite::new(Arc::new(exec)).class(class).run().await;
    assert!(report.passed() && report.warnings.is_empty(), "{report}");
    assert_eq!(fs::read_dir(cloud.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn a_bad_script_is_refused_at_the_start() {
    let fixture = TestScript::new();
    let connect = |name| Exec::connect(fixture.path(name), TIMEOUT, "c");
    assert_untyped(connect("absent").await, &["absent info", "could not be started"]);
    let repair =
        json!({"conditionType": "Ready", "conditionStatus": "False", "tolerationDuration": "soon"});
    for (reply, field) in [
        (json!({"name": "a"}), "providerIDPrefix"),
        (json!({"name": "a", "providerIDPrefix": ""}), "providerIDPrefix"),
        (json!({"name": "My Cloud", "providerIDPrefix": "a"}), "name"),
        (json!({"name": "a", "providerIDPrefix": "a", "idempotent": "yes"}), "idempotent"),
        (json!({"name": "a", "providerIDPrefix": "a", "zoneKeys": ["a b"]}), "zoneKeys"),
        (json!({"name": "a", "providerIDPrefix": "a", "repairPolicies": [repair]}), "Duration"),
    ] {
        fixture.reply(reply, 0);
        assert_untyped(connect("script").await, &["script info", field]);
    }
}

#[tokio::test]
async fn a_bad_reply_is_never_an_empty_list_or_not_found() {
    let fixture = TestScript::new();
    let exec = fixture.connect(TIMEOUT).await;
    for reply in ["", "null", "{}", "[] []", "[{", "Done.", r#"{"error": "NotFound"}"#] {
        fixture.reply(reply, 0);
        assert_untyped(exec.list("c").await, &["script list", "not valid"]);
        assert_untyped(exec.get(&both_ids()).await, &["script get", "not valid"]);
    }
    for (changes, field) in [
        (json!({"providerID": null}), "providerID"),
        (json!({"providerID": "aws:///1"}), "providerID"),
        (json!({"zone": 3}), "zone"),
        (json!({"state": "stopped"}), "state"),
        (json!({"zone": null}), "zone"),
        (json!({"claimUID": 7}), "claimUID"),
    ] {
        fixture.reply(json!([machine(json!({})), machine(changes), [1]]), 0);
        let problems: Vec<_> =
            exec.list("c").await.unwrap().into_iter().map(|it| it.problem).collect();
        let [None, Some(odd), Some(unreadable)] = &problems[..] else { panic!("{problems:?}") };
        assert!(odd.starts_with(field) && unreadable.starts_with("the entry"), "{problems:?}");
    }
    fixture.reply(json!(vec![0; 200_001]), 0);
    assert_untyped(exec.list("c").await, &["more than 200000 entries"]);
    for (changes, field) in [
        (json!({"providerID": "test://2"}), "providerID"),
        (json!({"claimUID": null}), "claimUID"),
        (json!({"clusterID": ""}), "clusterID"),
        (json!({"clusterID": 1, "claimUID": 2}), "clusterID"),
    ] {
        fixture.reply(machine(changes), 0);
        assert_untyped(exec.delete(&both_ids()).await, &["script get", field]);
    }
    for (changes, field) in [
        (json!({"claimUID": "other"}), "claimUID"),
        (json!({"clusterID": "other"}), "clusterID"),
        (json!({"zone": null}), "zone"),
    ] {
        fixture.reply(machine(changes), 0);
        assert_untyped(exec.create(&request()).await, &["not valid", field]);
    }
}

#[tokio::test]
async fn a_bad_label_or_an_unknown_state_does_not_hide_an_instance() {
    let fixture = TestScript::new();
    let exec = fixture.connect(TIMEOUT).await;
    let labels = json!({"a": "b c", "d": 1, "team": "a"});
    let capacity = json!({"cpu": "many", "pods": 9});
    fixture.reply(machine(json!({"labels": labels, "capacity": capacity, "state": "off"})), 0);
    let found = exec.get(&both_ids()).await.unwrap();
    assert_eq!(json!([found.labels, found.capacity]), json!([{"team": "a"}, {"pods": "9"}]));
    assert_eq!(found.state, InstanceState::Unknown);
    exec.delete(&both_ids()).await.unwrap();
    assert_eq!(fixture.read("verbs"), "get\nget\ndelete\n");
}

#[tokio::test]
async fn a_typed_error_counts_only_where_it_makes_sense() {
    let fixture = TestScript::new();
    let exec = fixture.connect(TIMEOUT).await;
    fixture.reply(json!({"error": "NotFound"}), 1);
    assert!(matches!(exec.get(&both_ids()).await, Err(Error::NotFound)));
    assert_untyped(exec.list("c").await, &["exit status: 1"]);
    assert_untyped(exec.create(&request()).await, &["exit status: 1"]);
    fixture.run(r#"echo '{"error": "NotFound"}'; kill -9 $$"#);
    assert_untyped(exec.get(&both_ids()).await, &["signal"]);
    fixture.run(r#"echo '{"error": "InsufficientCapacity"}'; echo sold out >&2; exit 1"#);
    let refusal = exec.create(&request()).await;
    assert!(matches!(refusal, Err(Error::InsufficientCapacity(why)) if why == "sold out"));
    fixture.reply(json!({"error": "InsufficientCapacity", "scope": "Zone"}), 1);
    let refusal = exec.create(&request()).await;
    assert!(matches!(refusal, Err(Error::Shortage(cloudprovider::ShortageScope::Zone, _))));
    fixture.reply(json!({"error": "Refused"}), 1);
    assert!(matches!(exec.create(&request()).await, Err(Error::Refused(_))));
    fixture.reply(json!({"error": "NodeClassNotReady"}), 1);
    assert!(matches!(exec.create(&request()).await, Err(Error::ClassNotReady(_))));
}

#[tokio::test]
async fn an_instance_of_another_claim_or_cluster_is_not_deleted() {
    let fixture = TestScript::new();
    let exec = fixture.connect(TIMEOUT).await;
    fixture.reply(machine(json!({"clusterID": "other"})), 0);
    assert_untyped(exec.delete(&both_ids()).await, &[r#"cluster ID "other", not "c""#]);
    assert_eq!(fixture.read("verbs"), "get\n");
    for changes in [json!({"claimUID": "x"}), json!({"claimUID": "x", "clusterID": "other"})] {
        fixture.reply(machine(changes), 0);
        assert!(matches!(exec.delete(&both_ids()).await, Err(Error::NotFound)));
        assert_eq!(fixture.read("verbs"), "get\n");
    }
    fixture.reply(machine(json!({"claimUID": null, "clusterID": null})), 0);
    exec.delete(&both_ids()).await.unwrap();
    assert_eq!(fixture.read("verbs"), "get\ndelete\n");
}

#[tokio::test]
async fn a_repeated_create_looks_first_and_a_class_edit_drifts() {
    let fixture = TestScript::new();
    let (exec, mut request) = (fixture.connect(TIMEOUT).await, request());
    fixture.reply(machine(json!({})), 0);
    let made = exec.create(&request).await.unwrap();
    let input: Value = serde_json::from_str(&fixture.read("create.json")).unwrap();
    assert_eq!(input["claimName"], request.claim.meta.name);
    assert_eq!(input["nodeClass"], json!({"name": "class", "spec": {"image": 1}}));
    assert_eq!(input["registerTaints"][0]["key"], "karpenter.sh/unregistered");

    request.previous_attempt = Some(jiff::Timestamp::now());
    assert_eq!(exec.create(&request).await.unwrap(), made);
    assert_eq!(fixture.read("verbs"), "create\nget\n");
    fixture.reply(machine(json!({"providerID": null, "state": "creating"})), 0);
    assert_eq!(exec.create(&request).await.unwrap().state, InstanceState::Creating);
    assert_eq!(fixture.read("verbs"), "get\ncreate\n");

    let (mut claim, edited) = (request.claim, template(json!({"image": 2})));
    assert_eq!(exec.drift(&edited, &claim).await.unwrap(), None);
    claim.meta.annotations = exec.launch_annotations(&request.template);
    assert_eq!(exec.drift(&request.template, &claim).await.unwrap(), None);
    assert_eq!(exec.drift(&edited, &claim).await.unwrap().unwrap(), "NodeClassDrifted");
}

#[tokio::test]
async fn instance_types_are_checked_and_cached_for_each_class() {
    let fixture = TestScript::new();
    let (exec, first) = (fixture.connect(TIMEOUT).await, template(json!({"image": 1})));
    let sizes = |kind: &str, price: Value| {
        let offering = json!({"zone": "", "capacityType": kind, "price": price});
        json!([{"name": "t", "capacity": {"cpu": 2}, "labels": null, "offerings": [offering]}])
    };
    for (reply, field) in [
        (sizes("spot", json!("1")), "offerings[0].price"),
        (sizes("spot", json!(-1)), "price"),
        (sizes("on_demand", json!(1)), "capacityType"),
    ] {
        let exec = fixture.connect(TIMEOUT).await;
        fixture.reply(reply, 0);
        assert_untyped(exec.instance_types(&first).await, &[r#"instance type "t""#, field]);
    }
    let mut valid = sizes("spot", json!(1))[0].take();
    valid["offerings"][0]["labels"] = json!({"rack": "1"});
    fixture.reply(json!([valid, {"name": "odd", "capacity": {"cpu": "many"}}, 1]), 0);
    let all = futures::future::try_join_all((0..20).map(|_| exec.instance_types(&first))).await;
    let catalogue = all.unwrap().remove(0);
    let rejected: Vec<_> = catalogue.rejected().iter().map(|(name, _)| name).collect();
    assert_eq!(rejected, ["odd", ""]);
    assert_eq!(catalogue.zone_keys(), ["a.io/zone"]);
    let it = catalogue.types()[0].clone();
    assert_eq!(it.offerings[0].labels.get("rack"), Some("1"));
    assert_eq!(it.labels.get(names::OS), Some("linux"));
    assert_eq!(it.capacity.amount("cpu"), Quantity::whole(2));
    assert_eq!(fixture.read("verbs").lines().count(), 1);
    exec.instance_types(&template(json!({"image": 2}))).await.unwrap();
    assert_eq!(fixture.read("verbs").lines().count(), 2);
}

#[tokio::test]
async fn stock_is_never_cached_and_delete_is_told_why() {
    let script = TestScript::new();
    let exec = script.connect(TIMEOUT).await;
    for remaining in [2, 1] {
        let offering =
            json!({"zone": "", "capacityType": "reserved", "price": 1, "remaining": remaining});
        script.reply(
            json!([{"name": "t", "capacity": {"cpu": 1, "memory": 1}, "offerings": [offering]}]),
            0,
        );
        let catalogue = exec.instance_types(&template(json!({}))).await.unwrap();
        assert_eq!(catalogue.types()[0].offerings[0].remaining, Some(remaining));
    }
    script.reply(machine(json!({})), 0);
    exec.delete(&both_ids().because(cloudprovider::DeleteReason::NotRegistered)).await.unwrap();
    let input: Value = serde_json::from_str(&script.read("delete.json")).unwrap();
    assert_eq!(input["reason"], "NotRegistered");
}

#[tokio::test]
async fn a_notice_that_cannot_be_read_withdraws_no_other() {
    let script = TestScript::new();
    let exec = script.connect(TIMEOUT).await;
    assert!(!exec.info().reports_interruptions);
    let notice = |id, deadline| json!({"providerID": id, "kind": "Spot", "deadline": deadline});
    let deadline = "2027-01-15T09:00:00+01:00";
    script.reply(json!([notice("test://1", deadline), notice("other://1", deadline)]), 0);
    let expected = Interruption::new(
        "test://1",
        cloudprovider::InterruptionKind::Spot,
        deadline.parse().unwrap(),
    );
    assert_eq!(exec.interruptions("c").await.unwrap(), [expected]);
    script.reply(json!([notice("test://1", "soon")]), 0);
    assert_untyped(exec.interruptions("c").await, &["deadline"]);

    script.reply(r#"{"name": "test", "providerIDPrefix": "test://", "interruptions": true}"#, 0);
    let exec = Exec::connect(script.path("script"), TIMEOUT, "c").await.unwrap();
    assert!(exec.info().reports_interruptions);
}

#[tokio::test]
async fn a_timeout_or_a_cancellation_kills_the_process_group() {
    const HANG: &str = r#"echo waiting >&2; sleep 300 3>"$here/alive" & wait"#;
    let fixture = TestScript::new();
    let exec = fixture.connect(Duration::from_secs(3)).await;
    let stage = fixture.follow_pipe();
    fixture.run(HANG);
    assert_untyped(exec.list("c").await, &["killed after 3s", "--exec-timeout", "waiting"]);
    until(|| stage() == 2).await;

    let fixture = TestScript::new();
    let exec = fixture.connect(TIMEOUT).await;
    let stage = fixture.follow_pipe();
    fixture.run(HANG);
    tokio::select! {
        _ = exec.list("c") => panic!("it returned"),
        () = until(|| stage() == 1) => {}
    }
    until(|| stage() == 2).await;
}

#[tokio::test]
async fn a_background_process_survives_and_does_not_delay_the_call() {
    let fixture = TestScript::new();
    let exec = fixture.connect(TIMEOUT).await;
    let stage = fixture.follow_pipe();
    fixture.run(r#"(while [ -d "$here" ]; do sleep 0.2; done) 3>"$here/alive" & echo []"#);
    assert_eq!(exec.list("c").await.unwrap(), []);
    until(|| stage() == 1).await;
}

#[tokio::test]
async fn output_is_capped() {
    let fixture = TestScript::new();
    let exec = fixture.connect(TIMEOUT).await;
    fixture.run("yes");
    assert_untyped(exec.list("c").await, &["more than 32 MiB"]);
    fixture.run(r"yes | head -c 5000000 >&2; printf '\033[2Jthe end' >&2; exit 3");
    assert_untyped(exec.list("c").await, &["exit status: 3", "the end"]);
    fixture.run(r"head -c 600 /dev/zero | tr '\0' '\377' >&2; echo the end >&2; exit 3");
    assert_untyped(exec.list("c").await, &["the end"]);
}

#[tokio::test]
async fn a_throttled_script_and_a_call_that_never_ran_did_nothing() {
    let fixture = TestScript::new();
    let exec = fixture.connect(TIMEOUT).await;
    assert_eq!(exec.info().max_concurrent_calls, Some(16));
    let delay = |error| match error {
        Error::Throttled { retry_after } => retry_after,
        other => panic!("{other}"),
    };
    for (seconds, expected) in [
        (json!(1.5), Some(Duration::from_millis(1500))),
        (json!(1e300), Some(Duration::MAX)),
        (json!(-1), None),
        (json!("soon"), None),
        (Value::Null, None),
    ] {
        fixture.reply(json!({"error": "Throttled", "retryAfterSeconds": seconds}), 1);
        assert_eq!(delay(exec.create(&request()).await.unwrap_err()), expected);
        assert_eq!(delay(exec.list("c").await.unwrap_err()), expected);
    }
    let hurried = fixture.connect(Duration::ZERO).await;
    assert_eq!(delay(hurried.create(&request()).await.unwrap_err()), None);
    assert_eq!(fixture.read("verbs"), "info\n");
}

#[tokio::test]
async fn a_delete_stops_the_machine_unless_the_script_denies_it() {
    let script = TestScript::new();
    assert!(script.connect(TIMEOUT).await.info().delete_stops_machine);
    script.reply(
        json!({"name": "test", "providerIDPrefix": "test://", "deleteStopsMachine": false}),
        0,
    );
    let exec = Exec::connect(script.path("script"), TIMEOUT, "c").await.unwrap();
    assert!(!exec.info().delete_stops_machine);
}

#[tokio::test]
async fn a_script_that_asks_for_alternatives_gets_them_and_can_say_which_ran_out() {
    let script = TestScript::new();
    let plain = script.connect(TIMEOUT).await.info();
    assert_eq!((plain.max_types_per_create, plain.visibility_delay), (0, Duration::ZERO));
    let info = json!({
        "name": "test", "providerIDPrefix": "test://", "maxTypesPerCreate": 20,
        "visibilityDelay": "90s", "reservationLabels": ["a.io/reservation"],
    });
    script.reply(info, 0);
    let exec = Exec::connect(script.path("script"), TIMEOUT, "c").await.unwrap();
    let ProviderInfo { max_types_per_create, visibility_delay, reservation_labels, .. } =
        exec.info();
    assert_eq!((max_types_per_create, visibility_delay.as_secs()), (20, 90));
    assert_eq!(reservation_labels.unwrap(), ["a.io/reservation"]);

    let offering = json!({"zone": "y", "capacityType": "spot", "price": 2.5, "reservationID": "r"});
    script.reply(json!([{"name": "u", "capacity": {"cpu": 1}, "offerings": [offering]}]), 0);
    let catalogue = exec.instance_types(&template(json!({}))).await.unwrap();
    let request = request().with_alternatives(catalogue.choices());
    let first = json!([request.offering]);
    let chosen = json!({"instanceType": "u", "zone": "y", "reservationID": "r", "soldOut": first});
    script.reply(machine(chosen), 0);
    let made = exec.create(&request).await.unwrap();
    assert_eq!(made.offering(), request.alternatives[0].offering);
    assert_eq!(json!(made.sold_out), first);
    let input: Value = serde_json::from_str(&script.read("create.json")).unwrap();
    let alternative = json!({
        "instanceType": "u", "zone": "y", "capacityType": "spot", "reservationID": "r", "price": 2.5,
    });
    assert_eq!(input["alternatives"], json!([alternative]));
    assert_eq!(input["registerLabels"], json!({"karpenter.sh/capacity-type": "spot"}));

    script.reply(json!({"error": "InsufficientCapacity", "soldOut": first}), 1);
    let refusal = exec.create(&request).await;
    assert!(matches!(refusal, Err(Error::SoldOut(named, _)) if json!(named) == first));
}
