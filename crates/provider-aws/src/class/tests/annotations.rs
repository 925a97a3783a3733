//! The hash, and what is stored of it.

use lifecycle_api::{Claim, NodeClass};
use serde_json::{Value, from_value, json};

use super::merge;
use crate::class::{hash, keys};

/// The expected values are those of the tests of karpenter-provider-aws 1.14.1.
#[test]
fn the_hash_is_karpenters() {
    let base = json!({
        "subnetSelectorTerms": [], "securityGroupSelectorTerms": [], "amiSelectorTerms": [],
        "amiFamily": "Custom", "role": "role-1", "context": "fake-context",
        "userData": "userdata-test-1", "detailedMonitoring": false, "associatePublicIPAddress": false,
        "tags": {"keyTag-1": "valueTag-1", "keyTag-2": "valueTag-2"},
        "metadataOptions": {
            "httpEndpoint": "disabled", "httpProtocolIPv6": "disabled",
            "httpPutResponseHopLimit": 1, "httpTokens": "optional",
        },
        "blockDeviceMappings": [
            {"deviceName": "map-device-1", "rootVolume": false, "ebs": {
                "deleteOnTermination": false, "encrypted": false, "iops": 0, "throughput": 0,
                "kmsKeyID": "fakeKMSKeyID", "snapshotID": "fakeSnapshot",
                "volumeSize": "2G", "volumeType": "standard",
            }},
            {"deviceName": "map-device-2"},
        ],
    });
    let disk = "/blockDeviceMappings/0";
    let ebs = |patch: Value| json!({"ebs": patch});
    let tracking = |field: &str, seconds: u16| json!({"connectionTracking": {field: seconds}});
    for (at, patch, expected) in [
        ("", json!({}), "2608468723537941485"),
        (
            "",
            json!({"ipPrefixCount": 2, "subnetSelectorTerms": [{"id": "a"}]}),
            "2608468723537941485",
        ),
        (disk, ebs(json!({"volumeSize": "2000M"})), "2608468723537941485"),
        ("", json!({"userData": "userdata-test-2"}), "2153344579995979450"),
        ("/tags", json!({"keyTag-test-3": "valueTag-test-3"}), "4608386791045313156"),
        ("", json!({"context": "context-2"}), "11612053647989098410"),
        ("", json!({"detailedMonitoring": true}), "11845605438531206428"),
        ("", json!({"instanceStorePolicy": "RAID0"}), "6430637013089544585"),
        ("", json!({"associatePublicIPAddress": true}), "6811176403923819181"),
        ("/metadataOptions", json!({"httpEndpoint": "enabled"}), "8158886403801636337"),
        ("/metadataOptions", json!({"httpProtocolIPv6": "enabled"}), "12355196004817691031"),
        ("/metadataOptions", json!({"httpPutResponseHopLimit": 10}), "8968306366664488826"),
        ("/metadataOptions", json!({"httpTokens": "required"}), "12408995450371615650"),
        (disk, json!({"deviceName": "map-device-test-3"}), "13986335469721503441"),
        (disk, json!({"rootVolume": true}), "14242690863945643402"),
        (disk, ebs(json!({"deleteOnTermination": true})), "12316454167870753581"),
        (disk, ebs(json!({"encrypted": true})), "17753517657333560591"),
        (disk, ebs(json!({"iops": 10})), "2249322442135400321"),
        (disk, ebs(json!({"kmsKeyID": "test"})), "12259594419287406661"),
        (disk, ebs(json!({"snapshotID": "test"})), "1149563513090550380"),
        (disk, ebs(json!({"throughput": 10})), "12068199760789564545"),
        (disk, ebs(json!({"volumeType": "io1"})), "16361719363399715944"),
        (disk, ebs(json!({"volumeSize": "10G"})), "3564293065344858862"),
        ("", tracking("tcpEstablishedTimeout", 300), "12177489405137904098"),
        ("", tracking("udpStreamTimeout", 120), "17567831983996427"),
        ("", tracking("udpTimeout", 45), "5078825826133662844"),
        ("", json!({"cpuOptions": {"nestedVirtualization": "enabled"}}), "17001101224536964682"),
        (
            "",
            json!({"role": null, "instanceProfile": "test-instance-profile"}),
            "3585768058063247698",
        ),
    ] {
        let mut spec = base.clone();
        merge(spec.pointer_mut(at).unwrap(), &patch);
        assert_eq!(
            hash::compute(&from_value(spec).unwrap(), "test-ca-bundle"),
            expected,
            "{patch}"
        );
    }
}

#[test]
fn a_stored_hash_stays_until_what_it_stands_for_changes() {
    // The class is at generation 2 and has the hash `stored`. Joiner computes `own`.
    for (case, version, ready_at, last, expected, is_comparable) in [
        ("taken over", "v5", 2, None, "stored", true),
        ("edited while nothing ran", "v5", 1, None, "own", false),
        ("from another release", "v4", 2, None, "own", false),
        ("seen before", "v5", 2, Some("2/own"), "stored", true),
        ("a selector was edited", "v5", 1, Some("1/own"), "stored", false),
        ("a hashed field was edited", "v5", 1, Some("1/earlier"), "own", false),
        ("the certificates changed", "v5", 2, Some("2/earlier"), "own", true),
        ("edited under Karpenter", "v5", 2, Some("1/earlier"), "stored", true),
    ] {
        let annotations = json!({keys::HASH: "stored", keys::HASH_VERSION: version});
        let ready = json!({"type": "Ready", "status": "True", "observedGeneration": ready_at});
        let meta = json!({"generation": 2, "annotations": annotations});
        let mut class: NodeClass =
            from_value(json!({"metadata": meta, "status": {"conditions": [ready]}})).unwrap();
        last.into_iter().for_each(|it| class.meta.annotations.set(keys::COMPUTED_HASH, it));
        assert_eq!(hash::wanted(&class, "own"), expected, "{case}");
        assert_eq!(hash::of_current_spec(&class).is_some(), is_comparable, "{case}");
    }
}

#[test]
fn a_claim_of_another_version_gets_the_hash_unless_it_has_drifted() {
    let both = json!({keys::HASH: "new", keys::HASH_VERSION: "v5"});
    for (version, conditions, expected) in [
        (Some("v5"), &["Launched"][..], Value::Null),
        (Some("v4"), &["Launched"], both.clone()),
        (Some("v6"), &["Launched", "Drifted"], json!({keys::HASH_VERSION: "v5"})),
        (None, &["Launched"], both.clone()),
        (None, &[], Value::Null),
    ] {
        let conditions =
            Vec::from_iter(conditions.iter().map(|it| json!({"type": it, "status": "True"})));
        let claim = json!({"apiVersion": "karpenter.sh/v1", "metadata": {}, "status": {"conditions": conditions}});
        let mut claim: Claim = from_value(claim).unwrap();
        version.into_iter().for_each(|it| claim.meta.annotations.set(keys::HASH_VERSION, it));
        assert_eq!(json!(hash::restamp(&claim, "new")), expected, "{version:?} {conditions:?}");
    }
}
