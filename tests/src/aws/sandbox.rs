//! `joiner-sandbox --provider aws`.

use serde_json::{Value, json};

use super::class;
use crate::harness::*;

async fn sandbox(objects: Value) -> Printed {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({"kind": "List", "items": objects}).to_string()).unwrap();
    let mut sandbox = command("joiner-sandbox --once --provider aws --node-class");
    let found_by = ["HOME", "XDG_CACHE_HOME", "KUBEBUILDER_ASSETS"];
    sandbox
        .arg(file.path())
        .envs(std::env::vars().filter(|(key, _)| found_by.contains(&key.as_str())));
    sandbox.env("AWS_EC2_METADATA_DISABLED", "true");
    finish(sandbox).await
}

#[tokio::test]
async fn the_sandbox_launches_from_a_class_of_another_account() {
    // Another test may still be filling the cache, and the sandbox has no proxy settings.
    drop(World::on(testbed::ControlPlane::builder()).await);
    let spec = json!({
        "role": "prod-nodes",
        "amiSelectorTerms": [{"alias": "bottlerocket@v1.42.0"}],
        "subnetSelectorTerms": [{"tags": {"Name": "prod-private-*"}}],
        "securityGroupSelectorTerms": [{"id": "sg-0123abcd"}, {"name": "prod-nodes"}],
    });
    let printed = sandbox(json!([with(class(), json!({"spec": spec}))])).await;
    assert!(printed.is_success && printed.out.ends_with("Nothing is left.\n"), "{printed:?}");
    // Ten c6g.2xlarge, with seven pods each.
    assert!(printed.out.contains("Price per hour: 2.7200 (was "), "{printed:?}");

    let windows = json!({"spec": {"amiSelectorTerms": [{"alias": "windows2022@latest"}]}});
    for (objects, why) in [
        (json!([with(class(), windows)]), "does not support the alias windows2022@latest"),
        (json!([]), "has 0 EC2NodeClasses"),
    ] {
        let printed = sandbox(objects).await;
        assert!(!printed.is_success && printed.err.contains(why), "{printed:?}");
    }
}
