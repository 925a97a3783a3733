//! The SSH provider's script, with files in place of the cluster and the hosts. `tests/hosts` runs
//! it with real ones.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;

/// It refuses to make a bootstrap token while the file `forbidden` exists.
const KUBECTL: &str = r#"case "$1 $3" in
"get "*/joiner-hosts) cat record ;;
"replace "*) cat >record ;;
"get "*/cluster-info) echo '{"data": {"kubeconfig": "{}"}}' ;;
"get "*) echo '{"items": []}' ;;
"create "*) cat >/dev/null; [ ! -e forbidden ] || { echo "secrets is forbidden" >&2; exit 1; } ;;
esac"#;
/// No host answers while the file `down` exists.
const SSH: &str = "cat >/dev/null; [ ! -e down ]";

struct Hosts(TempDir);

impl Hosts {
    fn new(list: &str) -> Self {
        let hosts = Self(tempfile::tempdir().unwrap());
        for (name, text) in [("hosts.csv", list), ("kubeconfig", ""), ("record", "{}")] {
            hosts.write(name, text);
        }
        for (name, script) in [("kubectl", KUBECTL), ("ssh", SSH)] {
            hosts.write(name, &format!("#!/bin/sh\n{script}\n"));
            fs::set_permissions(hosts.0.path().join(name), PermissionsExt::from_mode(0o755))
                .unwrap();
        }
        hosts
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    async fn run(&self, line: &str, input: Value) -> Result<String, String> {
        self.write("input", &input.to_string());
        let (folder, mut sh) = (self.0.path(), Command::new("/bin/sh"));
        sh.arg(workspace().join("providers/ssh/provider.sh")).args(line.split(' '));
        sh.env_clear().env("PATH", path_with([folder])).env("HOSTS_DIR", folder);
        sh.env("HOSTS_GIVE_UP_SECONDS", "0").stdin(fs::File::open(folder.join("input")).unwrap());
        let printed = finish(sh).await;
        if printed.is_success { Ok(printed.out) } else { Err(printed.err) }
    }

    async fn types(&self) -> Result<Value, String> {
        Ok(serde_json::from_str(&self.run("instance-types", json!({})).await?).unwrap())
    }

    async fn remaining(&self) -> Value {
        self.types().await.unwrap()[0]["offerings"][0]["remaining"].take()
    }

    /// Returns the host that the claim got.
    async fn create(&self, uid: &str) -> Result<String, String> {
        let made: Value = serde_json::from_str(&self.run("create", claim(uid)).await?).unwrap();
        Ok(text(&made, "/providerID").split('/').nth(2).unwrap().into())
    }

    async fn delete(&self, uid: &str, reason: &str) {
        self.run("delete", with(claim(uid), json!({"reason": reason}))).await.unwrap();
    }
}

const TWO: &str = "name,cpu,memory,type\na,8,32Gi,any\nb,8,32Gi,any\n";

fn claim(uid: &str) -> Value {
    json!({
        "clusterID": "test", "claimUID": uid, "claimName": uid,
        "instanceType": "any", "zone": "", "capacityType": "on-demand",
    })
}

#[tokio::test]
async fn a_deleted_host_may_still_run_so_none_is_repaired_by_default() {
    let info = Hosts::new(TWO).run("info", json!({"protocol": 1})).await.unwrap();
    assert_eq!(serde_json::from_str::<Value>(&info).unwrap()["deleteStopsMachine"], false);
}

#[tokio::test]
async fn a_fault_of_the_cluster_holds_no_host() {
    let hosts = Hosts::new(TWO);
    hosts.write("forbidden", "");
    for uid in ["1", "2", "3"] {
        let refusal = hosts.create(uid).await.unwrap_err();
        assert!(refusal.contains("secrets is forbidden"), "{refusal}");
        hosts.delete(uid, "NotLaunched").await;
        assert_eq!(hosts.remaining().await, 2);
    }
    fs::remove_file(hosts.0.path().join("forbidden")).unwrap();
    assert_ne!(hosts.create("4").await.unwrap(), hosts.create("5").await.unwrap());
    assert_eq!(hosts.remaining().await, 0);
}

#[tokio::test]
async fn a_host_that_failed_is_tried_last_and_one_that_was_not_reset_is_held() {
    let hosts = Hosts::new(TWO);
    let failed = hosts.create("1").await.unwrap();
    hosts.delete("1", "NotInitialized").await;
    let status = hosts.run("status", Value::Null).await.unwrap();
    let is_shown = |it: &str| it.starts_with(&failed) && it.ends_with("failed: NotInitialized");
    assert!(status.lines().any(is_shown), "{status}");
    for uid in ["2", "3"] {
        assert_ne!(hosts.create(uid).await.unwrap(), failed);
        hosts.delete(uid, "Empty").await;
    }
    hosts.run(&format!("release {failed}"), Value::Null).await.unwrap();
    assert!(!hosts.run("status", Value::Null).await.unwrap().contains("failed"));

    let lost = hosts.create("4").await.unwrap();
    hosts.write("down", "");
    hosts.delete("4", "Unhealthy").await;
    assert_eq!(hosts.remaining().await, 1);
    let refusal = hosts.run(&format!("release {lost}"), Value::Null).await.unwrap_err();
    assert!(refusal.contains("stays held"), "{refusal}");
}

#[tokio::test]
async fn the_list_of_hosts_takes_the_catalogues_columns() {
    let expected = json!([{
        "name": "1.93cpu-7901234ki-47266548941-arm64-897275",
        "capacity": {
            "cpu": 1.93, "memory": "7901234Ki", "pods": 110, "ephemeral-storage": "47266548941",
            "nvidia.com/gpu": 2,
        },
        "labels": {"kubernetes.io/arch": "arm64", "example.com/Disk": "NVMe"},
        "offerings": [{"zone": "", "capacityType": "on-demand", "price": 0.5, "remaining": 1}],
    }]);
    for list in [
        "name,cpu,memory,ephemeral-storage,nvidia.com/gpu,label:example.com/Disk,arch,price,notes\n\
         a,1930m,7901234Ki,47266548941,2,NVMe,arm64,0.5,\"old, \"\"loud\"\" # 2;\nmove\"\n",
        "Our hosts;;\r\n\r\nName;Owner;Label: example.com/Disk;CPU;Memory;Disk;nvidia.com/gpu;\
         amd.com/gpu;label:kubernetes.io/arch;Capacity Type;Price\r\n\
         a;Zoë, 19\" rack;NVMe;1,93;7901234 KiB;47266548941;2;0;arm64;On Demand;0,50 €\r\n",
    ] {
        assert_eq!(Hosts::new(list).types().await.unwrap(), expected, "{list}");
    }

    let list = "name,cpu,memory,hugepages-2Mi,label:disk\na,8,3Gi,,\nb,8,3Gi,,ssd\nc,8,3Gi,1Gi,\n";
    let types = Hosts::new(list).types().await.unwrap();
    let mut memory: Vec<_> =
        items(&types, "").iter().map(|it| text(it, "/capacity/memory")).collect();
    memory.sort_unstable();
    assert_eq!((&types[0]["name"], memory), (&json!("8cpu-3gi"), vec!["3Gi", "3Gi", "4294967296"]));

    for (list, words) in [
        ("name,adress,cpu,memory\na,b,8,32Gi\n", "\"adress\" looks like address"),
        ("name,cpu,memory,GPUs\na,8,32Gi,1\n", "such as nvidia.com/gpu"),
        ("name,cpu,memory,NVIDIA.COM/GPU\na,8,32Gi,1\n", "such as nvidia.com/gpu"),
        ("name,cpu,memory,notes\na,8,32Gi,\"old\nb,8,32Gi,\n", "line 2 opens a quote"),
        ("name,cpu,memory,label:a b\na,8,32Gi,c\n", "does not name a label"),
        ("name,cpu,memory,label:a\na,8,32Gi,b c\n", "line 2: the label:a \"b c\" is not"),
        ("name;cpu;memory;price\na;8;32Gi;1,234\n", "the price \"1,234\" is not"),
        ("name,cpu,memory,type,label:a\na,8,32Gi,t,b\nb,8,32Gi,t,c\n", "not the same labels"),
    ] {
        let refusal = Hosts::new(list).types().await.unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}
