//! User data, compared as parsed values.

use base64::{Engine, prelude::BASE64_STANDARD};
use lifecycle_api::keys::unregistered_taint;
use lifecycle_core::{Effect, Labels, Taint};
use serde_json::{Value, json};

use super::{Node, UserData};
use crate::class::{
    Cluster, Problem, Spec,
    tests::{class, merge},
};

fn build(alias: &str, mut patch: Value, taints: &[Taint]) -> Result<UserData, Problem> {
    merge(&mut patch, &json!({"amiSelectorTerms": [{"alias": alias}]}));
    let cluster = &Cluster {
        name: "test-cluster".into(),
        endpoint: "https://test-cluster".into(),
        ca_bundle: "Y2EtYnVuZGxlCg==".into(),
        cidr: "10.100.0.0/16".into(),
        dns: "10.0.100.10".parse().ok(),
    };
    let labels = &Labels::from_iter([
        ("karpenter.k8s.aws/ec2nodeclass", "default"),
        ("karpenter.sh/capacity-type", "on-demand"),
        ("karpenter.sh/nodepool", "web"),
        ("testing/cluster", "unspecified"),
        ("karpenter.k8s.aws/instance-cpu", "2"),
        ("topology.kubernetes.io/zone", "a"),
    ]);
    let (spec, taints) =
        (&Spec::read(&class(patch).spec)?, &[taints, &[unregistered_taint()]].concat());
    Node { spec, cluster, labels, taints, max_pods: 110, image_name: "" }.user_data()
}

fn parsed(text: &str) -> Value {
    testbed::aws::parse_user_data(&BASE64_STANDARD.encode(text)).unwrap()
}

/// The content type and the body of each part.
fn parts(text: &str) -> Vec<(String, String)> {
    let archive = mailparse::parse_mail(text.as_bytes()).unwrap();
    let body = |it: &mailparse::ParsedMail| String::from_utf8(it.get_body_raw().unwrap()).unwrap();
    archive.subparts.iter().map(|it| (it.ctype.mimetype.clone(), body(it))).collect()
}

#[test]
#[ignore = "set UPSTREAM_AWS to a folder whose user-data has karpenter-provider-aws's files"]
fn it_matches_upstreams_expected_files() {
    let folder = std::env::var("UPSTREAM_AWS").unwrap();
    let read = |name: &str, blanks: &[&str]| {
        let text = std::fs::read_to_string(format!("{folder}/user-data/{name}.golden")).unwrap();
        blanks.iter().fold(text, |text, it| text.replacen("%s", it, 1)).replace("%%", "%")
    };
    let taints = [("foo", "bar"), ("baz", "bin")];
    let taints = taints.map(|(key, value)| Taint::new(key, Effect::NoExecute).with_value(value));
    let cases = ["al2023_mime", "al2023_shell", "al2023_yaml", "br"].map(|name| {
        (
            read(&format!("{name}_userdata_input"), &["karpenter.sh/nodepool"]),
            format!("{name}_userdata_merged"),
        )
    });
    let plain = ["al2023", "br"].map(|name| (String::new(), format!("{name}_userdata_unmerged")));
    for (input, name) in cases.into_iter().chain(plain) {
        let (alias, taints) = match name.starts_with("br") {
            true => ("bottlerocket@latest", &taints[..]),
            false => ("al2023@latest", &[][..]),
        };
        let own = build(alias, json!({"userData": input}), taints).unwrap().text;
        let expected = read(&name, &["default", "karpenter.sh/nodepool", "web"]);
        assert_eq!(parsed(&own), parsed(&expected), "{name}");
        let types = |text| Vec::from_iter(parts(text).into_iter().map(|it| it.0));
        assert!(alias.starts_with("bottlerocket") || types(&own) == types(&expected), "{name}");
    }
}

#[test]
fn al2023_has_the_users_parts_first() {
    let (script, config) = ("text/x-shellscript", "application/node.eks.aws");
    let archive = "\nMIME-Version: 1.0\r\nContent-Type: multipart/mixed; boundary=B\r\n\r\n--B\r\n\
        Content-Type: text/x-shellscript\r\nContent-Transfer-Encoding: base64\r\n\r\nbHM=\r\n--B\r\n\
        Content-Type: text/cloud-config\r\n\r\na: 1\r\n--B--\r\n";
    let with_boundary = "#!/bin/sh\ncat <<E\n--//\nContent-Type: a/b\n\n--//--\nE\n";
    for (input, expected) in [
        (" \n", vec![]),
        ("#!/bin/sh\r\necho a: b\r\n", vec![(script, "#!/bin/sh\necho a: b\n")]),
        ("echo é", vec![(script, "echo é")]),
        ("---\nkind: NodeConfig\n", vec![(config, "---\nkind: NodeConfig\n")]),
        ("#cloud-config\nruncmd: []", vec![("text/cloud-config", "#cloud-config\nruncmd: []")]),
        (archive, vec![(script, "ls"), ("text/cloud-config", "a: 1")]),
        (with_boundary, vec![(script, with_boundary)]),
    ] {
        let mut found =
            parts(&build("al2023@latest", json!({"userData": input}), &[]).unwrap().text);
        assert_eq!(found.pop().unwrap().0, config, "{input}");
        assert_eq!(json!(found), json!(expected), "{input}");
    }
    let single = json!({"userData": "Content-Type: text/plain\n\nhello"});
    assert!(build("al2023@latest", single, &[]).unwrap_err().to_string().contains("multipart"));
    let custom = json!({"amiFamily": "Custom", "userData": archive});
    assert_eq!(build("al2023@latest", custom, &[]).unwrap().text, archive);
}

fn tuned() -> Value {
    json!({"instanceStorePolicy": "RAID0", "kubelet": {
        "maxPods": 20, "podsPerCore": 4, "clusterDNS": ["10.0.0.2", "10.0.0.3"], "cpuCFSQuota": false,
        "kubeReserved": {"cpu": "1"}, "systemReserved": {}, "imageGCHighThresholdPercent": 80,
        "evictionSoft": {"memory.available": "5%"}, "evictionSoftGracePeriod": {"memory.available": "90s"},
    }})
}

#[test]
fn al2023_passes_the_kubelets_settings_on() {
    let mut taint = Taint::new("a", Effect::NoSchedule).with_value("no");
    taint.time_added = Some(jiff::Timestamp::UNIX_EPOCH);
    let spec = &parsed(&build("al2023@latest", tuned(), &[taint]).unwrap().text)[0]["spec"];
    assert_eq!(spec["instance"], json!({"localStorage": {"strategy": "RAID0"}}));
    let mut config = tuned()["kubelet"].take();
    let taints = json!([{"key": "a", "value": "no", "effect": "NoSchedule"}, unregistered_taint()]);
    let periods = json!({"memory.available": "1m30s"});
    let changes = json!({"systemReserved": null, "evictionSoftGracePeriod": periods, "registerWithTaints": taints});
    merge(&mut config, &changes);
    let labels = "--node-labels=\"karpenter.k8s.aws/ec2nodeclass=default,\
        karpenter.sh/capacity-type=on-demand,karpenter.sh/do-not-sync-taints=true,\
        karpenter.sh/nodepool=web,testing/cluster=unspecified\"";
    assert_eq!(spec["kubelet"], json!({"config": config, "flags": [labels]}));
}

#[test]
fn bottlerocket_puts_the_class_on_top_of_the_users_settings() {
    let mut patch = tuned();
    patch["userData"] = "[settings]\nmotd = 'hi'\n[settings.kubernetes]\nmax-pods = 1\nregistry-qps = 7\n\
        typo = 1\nnode-labels = { own = 'a', 'karpenter.sh/nodepool' = 'b' }\nnode-taints = { x = [] }"
        .into();
    let taints =
        [Effect::NoSchedule, Effect::NoExecute].map(|it| Taint::new("a", it).with_value("b"));
    let built = build("bottlerocket@v1.50.0", patch.clone(), &taints).unwrap();
    assert_eq!(built.dropped, ["settings.kubernetes.typo", "kubelet.podsPerCore"]);
    let settings = parsed(&built.text)["settings"].take();
    let kubernetes = json!({
        "cluster-name": "test-cluster", "api-server": "https://test-cluster",
        "cluster-certificate": "Y2EtYnVuZGxlCg==", "cluster-dns-ip": "10.0.0.2",
        "max-pods": 20, "registry-qps": 7, "cpu-cfs-quota-enforced": false,
        "kube-reserved": {"cpu": "1"}, "image-gc-high-threshold-percent": "80",
        "eviction-soft": {"memory.available": "5%"},
        "eviction-soft-grace-period": {"memory.available": "1m30s"},
        "node-taints": {"a": ["b:NoSchedule", "b:NoExecute"], "karpenter.sh/unregistered": [":NoExecute"]},
        "node-labels": {
            "own": "a", "karpenter.sh/nodepool": "web", "karpenter.k8s.aws/ec2nodeclass": "default",
            "karpenter.sh/capacity-type": "on-demand", "karpenter.sh/do-not-sync-taints": "true",
            "testing/cluster": "unspecified",
        },
    });
    assert_eq!((&settings["kubernetes"], &settings["motd"]), (&kubernetes, &json!("hi")));
    for (release, words) in [("v1.45.0", 7), ("v1.46.0", 3), ("v2.0.0", 3), ("latest", 3)] {
        let built = build(&format!("bottlerocket@{release}"), patch.clone(), &[]).unwrap();
        let commands = &parsed(&built.text)["settings"]["bootstrap-commands"];
        let bind = commands["000-mount-instance-storage"]["commands"][1].as_array().unwrap();
        assert_eq!(bind.len(), words, "{release}");
    }
    let scalar = build("bottlerocket@latest", json!({"userData": "settings = 1"}), &[]);
    assert!(scalar.unwrap_err().to_string().contains("settings is not a table"));
}
