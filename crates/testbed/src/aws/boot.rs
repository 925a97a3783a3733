//! The Node that an instance's kubelet would register, from its user data.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{
    Account, CLUSTER, Instance, InstanceType, REGION,
    account::zone_id,
    shape::{Input, plain},
};

const MI: f64 = 1024.0 * 1024.0;
/// The share of a type's memory that its kernel reports.
const USABLE_MEMORY: f64 = 0.94;
/// The labels under kubernetes.io and k8s.io that a kubelet may give itself, besides two subdomains.
const KUBELET_LABELS: [&str; 10] = [
    "kubernetes.io/hostname",
    "kubernetes.io/arch",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/instance-type",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
];

/// The `UserData` of a launch template as values, to compare without regard to layout.
///
/// TOML gives an object. Anything else gives a list of parts, in which a NodeConfig is an object
/// and any other part is its text.
pub fn parse_user_data(encoded: &str) -> Result<Value, String> {
    let bytes = BASE64_STANDARD.decode(encoded).map_err(|it| it.to_string())?;
    let text = String::from_utf8_lossy(&bytes);
    let node_config =
        |text: &str| serde_saphyr::from_str::<Value>(text).map_err(|it| it.to_string());
    if let Some(mail) = mailparse::parse_mail(&bytes).ok().filter(|it| !it.subparts.is_empty()) {
        let part = |it: &mailparse::ParsedMail| {
            let body = it.get_body().map_err(|it| it.to_string())?;
            if it.ctype.mimetype == "application/node.eks.aws" {
                node_config(&body)
            } else {
                Ok(body.trim().into())
            }
        };
        return mail.subparts.iter().map(part).collect();
    }
    Ok(match toml::from_str::<Value>(&text) {
        Ok(settings) if settings["settings"].is_object() => settings,
        _ => json!([node_config(&text)
            .ok()
            .filter(|it| it["kind"] == "NodeConfig")
            .unwrap_or_else(|| text.trim().into())]),
    })
}

/// What either family's user data says, with `config` in the kubelet's own form.
#[derive(Default)]
struct Settings {
    /// The name, the endpoint and the certificate authority.
    cluster: [Value; 3],
    labels: Vec<(String, String)>,
    config: Value,
    uses_local_storage: bool,
}

fn merge(base: &mut Value, patch: &Value) {
    match patch.as_object() {
        Some(members) if base.is_object() => {
            members.iter().for_each(|(key, it)| merge(&mut base[key], it))
        }
        _ if patch.is_null() || patch == "" => {}
        _ => *base = patch.clone(),
    }
}

fn from_node_configs(parts: &[Value], service_cidr: &str) -> Result<Settings, String> {
    let (mut spec, mut labels) = (json!({}), Vec::new());
    for part in parts
        .iter()
        .filter(|it| it["kind"] == "NodeConfig" && it["apiVersion"] == "node.eks.aws/v1alpha1")
    {
        merge(&mut spec, &part["spec"]);
        for flag in part["spec"]["kubelet"]["flags"].texts() {
            let pairs = flag
                .strip_prefix("--node-labels=")
                .unwrap_or_default()
                .trim_matches('"')
                .split(',');
            labels.extend(
                pairs
                    .filter_map(|it| it.split_once('='))
                    .map(|(key, value)| (key.into(), value.into())),
            );
        }
    }
    if spec["cluster"]["cidr"] != service_cidr {
        return Err(format!("no NodeConfig has the cluster's CIDR {service_cidr}"));
    }
    Ok(Settings {
        cluster: ["name", "apiServerEndpoint", "certificateAuthority"]
            .map(|it| spec["cluster"][it].clone()),
        labels,
        config: spec["kubelet"]["config"].clone(),
        uses_local_storage: spec["instance"]["localStorage"]["strategy"] == "RAID0",
    })
}

fn from_bottlerocket(settings: &Value) -> Settings {
    let own = &settings["kubernetes"];
    let entries = |name: &str| own[name].as_object().into_iter().flatten();
    let taints = entries("node-taints").flat_map(|(key, all)| {
        let all = all.as_str().map_or_else(|| all.texts(), |one| vec![one]);
        all.into_iter()
            .filter_map(|it| it.split_once(':'))
            .map(move |(value, effect)| json!({"key": key, "value": value, "effect": effect}))
    });
    Settings {
        cluster: ["cluster-name", "api-server", "cluster-certificate"].map(|it| own[it].clone()),
        labels: entries("node-labels").map(|(key, value)| (key.clone(), plain(value))).collect(),
        config: json!({
            "maxPods": own["max-pods"], "registerWithTaints": taints.collect::<Vec<_>>(),
            "kubeReserved": own["kube-reserved"], "systemReserved": own["system-reserved"],
            "evictionHard": own["eviction-hard"],
        }),
        uses_local_storage: settings["bootstrap-commands"]
            .to_string()
            .contains("ephemeral-storage"),
    }
}

fn settings(account: &Account, instance: &Instance) -> Result<Settings, String> {
    let (cluster, data) =
        (&account.cluster, parse_user_data(instance.template["UserData"].text())?);
    let image = account.image(&instance.image).map_or("", |it| &it.name);
    let has_node_config = data.items().iter().any(Value::is_object);
    let settings =
        if image.starts_with("bottlerocket") || data.is_object() && !image.contains("al2023") {
            from_bottlerocket(&data["settings"])
        } else if image.contains("al2023") || has_node_config {
            from_node_configs(data.items(), &cluster.service_cidr)?
        } else {
            // A custom image's script cannot be read, so it is taken to do the least that it must.
            let taint = json!({"key": "karpenter.sh/unregistered", "effect": "NoExecute"});
            return Ok(Settings {
                config: json!({"registerWithTaints": [taint]}),
                ..Settings::default()
            });
        };
    if settings.cluster != [CLUSTER, &cluster.endpoint, &cluster.certificate_authority] {
        return Err(
            "the user data does not have the cluster's name, endpoint and certificate authority"
                .into(),
        );
    }
    let is_refused = |key: &str| {
        let domain = key.split_once('/').map_or("", |it| it.0);
        let is_under = |parent: &&str| domain == *parent || domain.ends_with(&format!(".{parent}"));
        ["kubernetes.io", "k8s.io"].iter().any(is_under)
            && !["node.kubernetes.io", "kubelet.kubernetes.io"].iter().any(is_under)
            && !KUBELET_LABELS.contains(&key)
    };
    match settings.labels.iter().find(|it| is_refused(&it.0)) {
        Some((key, _)) => Err(format!("a kubelet refuses to start with the label {key}")),
        None => Ok(settings),
    }
}

/// A quantity, or a percentage of `total`.
fn amount(value: &Value, total: f64) -> Option<f64> {
    let text = plain(value);
    let (number, unit) = text
        .split_at(text.find(|it: char| it != '.' && !it.is_ascii_digit()).unwrap_or(text.len()));
    let units = [
        ("", 1.0),
        ("m", 1e-3),
        ("k", 1e3),
        ("M", 1e6),
        ("G", 1e9),
        ("Ki", 1024.0),
        ("Mi", MI),
        ("Gi", MI * 1024.0),
        ("%", total / 100.0),
    ];
    Some(number.parse::<f64>().ok()? * units.iter().find(|it| it.0 == unit)?.1)
}

/// The capacity and the allocatable, with the reserves that EKS's images have by default.
fn resources(it: &InstanceType, template: &Value, settings: &Settings) -> (Value, Value) {
    let (config, cpus) = (&settings.config, f64::from(it.cpus));
    let pods = config["maxPods"]
        .as_u64()
        .unwrap_or((it.interfaces.0 * it.interfaces.1.saturating_sub(1) + 2).into());
    let volumes = template["BlockDeviceMapping"]
        .items()
        .iter()
        .filter_map(|it| it["Ebs"]["VolumeSize"].as_f64());
    let disk = match it.local_storage {
        size @ 1.. if settings.uses_local_storage => f64::from(size) * 1e9,
        _ => volumes.reduce(f64::max).unwrap_or(20.0) * 1024.0 * MI,
    };
    let cores = |from: f64, to: f64| (cpus.min(to) - from).max(0.0);
    let reserved_cpu =
        0.06 + 0.01 * cores(1.0, 2.0) + 0.005 * cores(2.0, 4.0) + 0.0025 * cores(4.0, cpus);
    let mut capacity = json!({"pods": pods.to_string()});
    for (name, count) in [("nvidia.com/gpu", it.gpus), ("aws.amazon.com/neuron", it.neurons)] {
        if count > 0 {
            capacity[name] = count.to_string().into();
        }
    }
    let mut allocatable = capacity.clone();
    for (name, total, reserved, signal, threshold) in [
        ("cpu", cpus, reserved_cpu, "", 0.0),
        (
            "memory",
            (it.memory as f64 * USABLE_MEMORY).floor() * MI,
            (255 + 11 * pods) as f64 * MI,
            "memory.available",
            100.0 * MI,
        ),
        ("ephemeral-storage", disk, 1024.0 * MI, "nodefs.available", disk / 10.0),
    ] {
        let given = |list: &str, key: &str| amount(&config[list][key], total);
        let taken = given("kubeReserved", name).unwrap_or(reserved)
            + given("systemReserved", name).unwrap_or(0.0)
            + given("evictionHard", signal).unwrap_or(threshold);
        let write = |value: f64| {
            if name == "cpu" { format!("{:.0}m", value * 1e3) } else { format!("{value:.0}") }
        };
        (capacity[name], allocatable[name]) =
            (write(total).into(), write((total - taken).max(0.0)).into());
    }
    (capacity, allocatable)
}

/// The Node, with what the cloud's controller would add to it. An error says why there is none.
pub(super) fn node(account: &Account, instance: &Instance) -> Result<Value, String> {
    let settings = settings(account, instance)?;
    let profile = account
        .profiles
        .iter()
        .find(|it| instance.template["IamInstanceProfile"]["Name"] == it.name);
    profile.and_then(|it| it.role.as_ref()).ok_or("it has no role to authenticate with")?;
    let instance_type = account.instance_type(&instance.instance_type).ok_or("its type is gone")?;
    let mut labels = json!({
        "kubernetes.io/hostname": instance.name, "kubernetes.io/os": "linux",
        "kubernetes.io/arch": instance_type.architecture.replace("x86_64", "amd64"),
        "node.kubernetes.io/instance-type": instance.instance_type, "topology.kubernetes.io/region": REGION,
        "topology.kubernetes.io/zone": instance.zone, "topology.k8s.aws/zone-id": zone_id(&instance.zone),
    });
    for (key, value) in settings.labels.iter().rev() {
        if labels[key].is_null() {
            labels[key] = value.as_str().into();
        }
    }
    let (capacity, allocatable) = resources(instance_type, &instance.template, &settings);
    let now = format!("{:.0}", jiff::Timestamp::now());
    let ready = json!({"type": "Ready", "status": "True", "reason": "KubeletReady", "lastHeartbeatTime": now, "lastTransitionTime": now});
    Ok(json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": instance.name, "labels": labels},
        "spec": {"providerID": instance.provider_id(), "taints": settings.config["registerWithTaints"]},
        "status": {"capacity": capacity, "allocatable": allocatable, "conditions": [ready]},
    }))
}
