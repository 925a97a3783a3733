//! Joiner beside the real karpenter-provider-aws. These tests need its binary in `KARPENTER_AWS`.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::Path,
};

use serde_json::{Value, json};
use testbed::{
    Process,
    aws::{self, Aws, Image, Kubelets, Reservation, karpenter_binary, karpenter_command},
    free_port,
};

use super::{EC2, class};
use crate::harness::*;

/// The class that the takeover edits, to see that each program does look for drift.
const EDITED: &str = "custom";

/// Joiner keeps the hash that Karpenter left on a class, and has its own here.
const COMPUTED_HASH: &str = "joiner/computed-hash";

fn test_data() -> Value {
    let text = fs::read_to_string(workspace().join("tests/testdata/karpenter-aws.yaml")).unwrap();
    serde_saphyr::from_str(&text).unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

struct Scene {
    world: World,
    aws: Aws,
    classes: Vec<String>,
    /// Flags for both programs.
    flags: Vec<String>,
    _kubelets: Kubelets,
}

/// Prints the end of Karpenter's log if the test fails.
struct Karpenter(Process);

impl Drop for Karpenter {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.log().lines().rev().take(20).for_each(|line| println!("Karpenter: {line}"));
        }
    }
}

impl Scene {
    /// Unless the programs are to `discover` them, they are told an endpoint and a certificate that
    /// are the same in every scene.
    async fn start(discover: bool) -> Self {
        let (world, aws) = (World::with_scheduler().await, Aws::start().await.unwrap());
        let own = env::var_os("UPSTREAM_AWS")
            .map(|it| Path::new(&it).join("karpenter.k8s.aws_ec2nodeclasses.yaml"));
        let own = own.map(|it| fs::read_to_string(it).unwrap());
        for crd in upstream_crds().into_iter().flatten().chain(own) {
            world.plane.apply(&crd).await.unwrap();
        }
        let dns = json!({"clusterIP": "10.0.0.10", "ports": [{"port": 53}]});
        let metadata = json!({"name": "kube-dns", "namespace": "kube-system"});
        let dns = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": dns});
        world.plane.apply(&dns.to_string()).await.unwrap();

        let _kubelets = if discover {
            aws.join(&world.plane).unwrap()
        } else {
            aws.kubelets(world.plane.client())
        };
        let mut flags = vec!["--disable-leader-election=true".to_owned()];
        {
            let mut account = aws.account();
            if !discover {
                flags.push(format!("--cluster-endpoint={}", account.cluster.endpoint));
                flags
                    .push(format!("--cluster-ca-bundle={}", account.cluster.certificate_authority));
            }
            let (id, name, tags) =
                ("ami-0a".into(), "own".into(), [("image".into(), "own".into())].into());
            let image =
                Image { id, name, tags, owner: aws::ACCOUNT.into(), ..account.images[0].clone() };
            account.images.push(image);
            let (id, instance_type, zone) =
                ("cr-0a".into(), "m5.xlarge".into(), aws::ZONES[1].0.into());
            account.reservations.push(Reservation {
                id,
                instance_type,
                zone,
                count: 2,
                ends: None,
                tags: [].into(),
            });
        }
        let mut scene = Self { world, aws, classes: Vec::new(), flags, _kubelets };
        for (name, spec) in test_data()["classes"].as_object().unwrap() {
            scene.add(name, spec.clone()).await;
        }
        scene
    }

    /// A class, its pool, and a Deployment whose pods need a node each.
    async fn add(&mut self, name: &str, spec: Value) {
        let metadata = json!({"name": name});
        let class = with(class(), json!({"metadata": metadata, "spec": spec}));
        let capacity_types: &[&str] =
            if name == "tuned" { &["spot"] } else { &["on-demand", "reserved"] };
        let requirements = [
            one_of("karpenter.sh/capacity-type", capacity_types),
            one_of(
                "node.kubernetes.io/instance-type",
                &["m5.large", "m5.xlarge", "m5d.large", "m6g.xlarge"],
            ),
        ];
        let taints = [json!({"key": "team", "value": "web", "effect": "NoSchedule"})];
        let template = json!({
            "metadata": {"labels": {"example.com/team": "web"}},
            "spec": {"nodeClassRef": {"name": name}, "requirements": requirements, "taints": taints},
        });
        let pool =
            json!({"spec": {"template": template, "disruption": {"budgets": [{"nodes": "100%"}]}}});
        let container = json!({
            "name": "web", "image": "web", "ports": [{"containerPort": 80, "hostPort": 80}],
            "resources": {"requests": {"cpu": "1"}},
        });
        let pod = json!({
            "metadata": {"labels": {"app": name}},
            "spec": {"nodeSelector": {V1.pool_label: name}, "tolerations": taints, "containers": [container]},
        });
        let spec =
            json!({"replicas": 1, "selector": {"matchLabels": {"app": name}}, "template": pod});
        let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec});
        for object in [class, with(V1.pool(name, EC2), pool), deployment] {
            self.world.create(&object).await;
        }
        self.classes.push(name.into());
    }

    fn karpenter(&self, binary: &Path) -> Karpenter {
        let mut command =
            karpenter_command(binary, &self.aws, self.world.plane.kubeconfig()).unwrap();
        let ports =
            ["metrics", "health-probe"].map(|it| format!("--{it}-port={}", free_port().unwrap()));
        let log = self.world.plane.dir().join("karpenter.log");
        Karpenter(Process::spawn(command.args(ports).args(&self.flags), log).unwrap())
    }

    async fn joiner(&self) -> Running {
        let (cluster, queue) = (aws::CLUSTER, aws::QUEUE);
        let mut joiner = command(&format!(
            "joiner run --provider=aws --cluster-name={cluster} --interruption-queue={queue} \
             --gc-interval=1s --gc-grace=5s --min-drain-time=0s"
        ));
        joiner.args(&self.flags).envs(self.aws.env());
        self.world.spawn_command(joiner, self.world.plane.kubeconfig()).await
    }

    /// Waits until each pool has `count` undrifted claims with their pods, and nothing else runs.
    /// Returns each claim's pool by its provider ID.
    async fn settled(&self, count: usize) -> BTreeMap<String, String> {
        let total = count * self.classes.len();
        let is_settled = |it: &Value| {
            is_true(it, "Initialized")
                && !is_true(it, "Drifted")
                && it["metadata"]["deletionTimestamp"].is_null()
        };
        self.world.wait_all("pods", total, |it| is_true(it, "Ready")).await;
        let claims = self.world.wait_all("nodeclaims", total, is_settled).await;
        until("no other instance", async || self.aws.instances().len() == total).await;
        let entry = |it: &Value| {
            (
                text(it, "/status/providerID").into(),
                it["metadata"]["labels"][V1.pool_label].as_str().unwrap().into(),
            )
        };
        claims.iter().map(entry).collect()
    }

    /// Edits one class, and checks that its nodes are replaced and that all others stay.
    async fn replace_only_edited(&self, fleet: &BTreeMap<String, String>, edit: &str) {
        let launched = self.aws.account().instances.len();
        self.world
            .patch("ec2nodeclasses", EDITED, &json!({"spec": {"tags": {"edit": edit}}}))
            .await;
        let (edited, kept): (Vec<_>, Vec<_>) = fleet.iter().partition(|it| it.1 == EDITED);
        let is_edited = |it: &aws::Instance| edited.iter().any(|(id, _)| **id == it.provider_id());
        until("the edited class's nodes to go", async || {
            !self.aws.instances().iter().any(is_edited)
        })
        .await;
        let after = self.settled(edited.len()).await;
        assert_eq!(after.iter().filter(|it| it.1 != EDITED).collect::<Vec<_>>(), kept);
        assert_eq!(self.aws.account().instances.len(), launched + edited.len());
    }

    async fn statuses(&self) -> Vec<Value> {
        self.world
            .list("ec2nodeclasses")
            .await
            .iter()
            .filter(|it| it["metadata"]["name"] != EDITED)
            .map(class_summary)
            .collect()
    }

    /// What the program made of each class, as paths and values.
    async fn summary(&self) -> BTreeMap<String, String> {
        self.settled(1).await;
        let is_tagged =
            |it: &Value| it["metadata"]["annotations"]["karpenter.k8s.aws/tagged"] == "true";
        let mut all = BTreeMap::new();
        for claim in self.world.wait_all("nodeclaims", self.classes.len(), is_tagged).await {
            let name = claim["metadata"]["labels"][V1.pool_label].as_str().unwrap();
            let class = self.world.get("ec2nodeclasses", name).await;
            let instances = self.aws.instances();
            let mut instance = instances
                .into_iter()
                .find(|it| claim["status"]["providerID"] == it.provider_id())
                .unwrap();
            instance.tags.retain(|key, _| !key.starts_with("aws:"));
            let status = &claim["status"];
            let summary = json!({
                "class": class_summary(&class), "fleet": self.fleet(name), "tags": instance.tags,
                "claim": {
                    "labels": claim["metadata"]["labels"], "annotations": claim["metadata"]["annotations"],
                    "capacity": status["capacity"], "allocatable": status["allocatable"], "image": status["imageID"],
                },
            });
            let mut summary = summary.to_string();
            let random = [
                (text(&class, "/status/instanceProfile"), "PROFILE"),
                (text(&claim, "/metadata/name"), "CLAIM"),
                (&instance.name, "NODE"),
            ];
            for (name, placeholder) in random {
                summary = summary.replace(name, placeholder);
            }
            flatten(name, &serde_json::from_str(&summary).unwrap(), &mut all);
        }
        assert_eq!(self.aws.mistakes(), []);
        all
    }

    /// The class's request for a fleet, with each override's template in its place.
    fn fleet(&self, class: &str) -> Value {
        let is_launch = |it: &aws::Call| {
            it.error.is_none()
                && keyed(&it.input)["TagSpecification"]["instance"]["Tag"]["karpenter.k8s.aws/ec2nodeclass"]
                    ["Value"]
                    == class
        };
        let mut fleet = self.aws.calls("CreateFleet").into_iter().find(is_launch).unwrap().input;
        let templates = self.aws.calls("CreateLaunchTemplate");
        fleet["ClientToken"] = fleet["ClientToken"].is_string().into();
        for config in items(&fleet["LaunchTemplateConfigs"].take()) {
            let name = &config["LaunchTemplateSpecification"]["LaunchTemplateName"];
            let created =
                &templates.iter().find(|it| it.input["LaunchTemplateName"] == *name).unwrap().input;
            let mut data = created["LaunchTemplateData"].clone();
            data["UserData"] =
                aws::parse_user_data(data["UserData"].as_str().unwrap_or_default()).unwrap();
            let template = json!({"template": {"data": data, "TagSpecification": created["TagSpecification"]}});
            for it in items(&config["Overrides"]) {
                let key = format!("{} in {}", text(it, "/InstanceType"), text(it, "/SubnetId"));
                fleet["overrides"][key] = with(it.clone(), template.clone());
            }
        }
        keyed(&fleet)
    }
}

fn class_summary(class: &Value) -> Value {
    let mut status = class["status"].clone();
    status["conditions"] = items(&status["conditions"])
        .iter()
        .map(|it| (text(it, "/type"), it["status"].clone()))
        .collect();
    let annotations = with(class["metadata"]["annotations"].clone(), json!({COMPUTED_HASH: null}));
    let finalizers = &class["metadata"]["finalizers"];
    keyed(&json!({"status": status, "annotations": annotations, "finalizers": finalizers}))
}

/// Turns the lists whose order means nothing into objects, and so the labels in the kubelet's flag.
fn keyed(value: &Value) -> Value {
    match value {
        Value::Object(members) => {
            members.iter().map(|(key, it)| (key.clone(), keyed(it))).collect()
        }
        Value::Array(list) => {
            let key = ["Key", "ResourceType", "id", "key"]
                .into_iter()
                .find(|key| list.iter().all(|it| it[key].is_string()));
            match key {
                Some(key) => list.iter().map(|it| (it[key].as_str().unwrap(), keyed(it))).collect(),
                None => list.iter().map(keyed).collect(),
            }
        }
        Value::String(flag) if flag.starts_with("--node-labels=") => flag["--node-labels=".len()..]
            .trim_matches('"')
            .split(',')
            .filter_map(|it| it.split_once('='))
            .collect(),
        scalar => scalar.clone(),
    }
}

fn flatten(path: &str, value: &Value, all: &mut BTreeMap<String, String>) {
    match value {
        Value::Null => {}
        Value::Object(members) => {
            members.iter().for_each(|(key, it)| flatten(&format!("{path} > {key}"), it, all))
        }
        Value::Array(list) => {
            list.iter().enumerate().for_each(|(i, it)| flatten(&format!("{path} > {i}"), it, all))
        }
        scalar => drop(all.insert(path.into(), scalar.to_string())),
    }
}

#[tokio::test]
async fn both_programs_make_the_same_of_the_same_classes() {
    let Some(binary) = karpenter_binary() else { return };
    let (theirs, ours) = tokio::join!(Scene::start(false), Scene::start(false));
    let _programs = (theirs.karpenter(&binary), ours.joiner().await);
    let (theirs, ours) = tokio::join!(theirs.summary(), ours.summary());

    let data = test_data();
    let excuses: Vec<_> =
        items(&data["differences"]).iter().map(|it| it.as_str().unwrap()).collect();
    let paths: BTreeSet<_> = theirs.keys().chain(ours.keys()).collect();
    let differing: Vec<_> = paths.iter().filter(|it| theirs.get(**it) != ours.get(**it)).collect();
    let unexcused = differing.iter().filter(|path| !excuses.iter().any(|it| path.contains(it)));
    let lines: Vec<_> = unexcused
        .map(|it| format!("{it}: {:?}, but Joiner has {:?}", theirs.get(**it), ours.get(**it)))
        .collect();
    assert!(lines.is_empty(), "{}", lines.join("\n"));
    let unused: Vec<_> =
        excuses.iter().filter(|it| !differing.iter().any(|path| path.contains(**it))).collect();
    assert!(unused.is_empty(), "these no longer differ: {unused:?}");
    println!("{} of {} values are the same", paths.len() - differing.len(), paths.len());
}

#[tokio::test]
async fn a_fleet_is_taken_over_and_handed_back_with_no_node_replaced() {
    let Some(binary) = karpenter_binary() else { return };
    let scene = Scene::start(true).await;
    let mut karpenter = scene.karpenter(&binary);
    let theirs = scene.settled(1).await;
    let statuses = scene.statuses().await;
    karpenter.0.terminate().await.unwrap();

    let mut joiner = scene.joiner().await;
    scene.replace_only_edited(&theirs, "by-joiner").await;
    for name in &scene.classes {
        scene.world.patch("deployments", name, &json!({"spec": {"replicas": 2}})).await;
    }
    let both = scene.settled(2).await;
    assert!(theirs.iter().all(|(id, pool)| pool == EDITED || both.contains_key(id)));
    // The reservation's stock aside, which the second launch has used.
    let lasting = |all: Vec<Value>| {
        all.into_iter()
            .map(|it| with(it, json!({"status": {"capacityReservations": null}})))
            .collect::<Vec<_>>()
    };
    assert_eq!(lasting(scene.statuses().await), lasting(statuses));
    for class in scene.world.list("ec2nodeclasses").await {
        let annotation = |key: &str| class["metadata"]["annotations"][key].as_str().unwrap();
        let own = annotation(COMPUTED_HASH).split_once('/').unwrap().1;
        assert_eq!(own, annotation("karpenter.k8s.aws/ec2nodeclass-hash"), "{class}");
    }
    joiner.terminate().await.unwrap();

    let _karpenter = scene.karpenter(&binary);
    scene.replace_only_edited(&both, "by-karpenter").await;
    scene.world.delete_all("deployments").await;
    scene.world.wait_all("pods", 0, |_| true).await;
    scene.world.delete_all("nodeclaims").await;
    until("Karpenter to end both programs' instances", async || scene.aws.instances().is_empty())
        .await;
    assert_eq!(scene.aws.mistakes(), []);
}
