//! The content of a launch template, under the names that EC2 has on the wire.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::Template;
use crate::{
    class::{Problem, Status, spec::Disk},
    client::tag_list,
    user_data::Node,
};

pub(super) struct Launch<'a> {
    pub(super) node: Node<'a>,
    pub(super) template: &'a Template,
    pub(super) found: &'a Status,
    pub(super) profile: &'a str,
    pub(super) tags: &'a BTreeMap<String, String>,
    pub(super) capacity_type: &'a str,
    pub(super) tenancy: &'a str,
    pub(super) has_enclave: bool,
    pub(super) region: &'a str,
    /// Whether an instance uses only the reservation that it is launched for.
    pub(super) targets_reservations: bool,
}

fn disk(disk: &Disk) -> Value {
    let ebs = disk.ebs.as_ref().map(|it| {
        let gibibytes =
            it.volume_size.map(|size| (size.as_f64() / f64::from(1 << 30)).ceil() as i64);
        json!({
            "DeleteOnTermination": it.delete_on_termination,
            "Encrypted": it.encrypted,
            "Iops": it.iops.filter(|count| *count != 0),
            "KmsKeyId": it.kms_key_id,
            "SnapshotId": it.snapshot_id,
            "Throughput": it.throughput.filter(|rate| *rate != 0),
            "VolumeInitializationRate": it.volume_initialization_rate,
            "VolumeSize": gibibytes,
            "VolumeType": it.volume_type,
        })
    });
    json!({"DeviceName": disk.device_name, "Ebs": ebs})
}

impl Launch<'_> {
    fn interface(&self, card: Option<i64>, device: i64, kind: Option<&str>) -> Value {
        let (spec, is_ipv6) = (self.node.spec, self.node.cluster.is_ipv6());
        let groups: Vec<_> = self.found.security_groups.iter().map(|it| &it.id).collect();
        let mut it = json!({
            "NetworkCardIndex": card,
            "DeviceIndex": device,
            "InterfaceType": kind,
            "SecurityGroupId": groups,
        });
        if kind == Some("efa-only") {
            return it;
        }
        it["AssociatePublicIpAddress"] = json!(spec.associate_public_ip_address);
        it[if is_ipv6 { "Ipv6PrefixCount" } else { "Ipv4PrefixCount" }] =
            json!(spec.ip_prefix_count);
        if is_ipv6 {
            (it["PrimaryIpv6"], it["Ipv6AddressCount"]) = (json!(true), json!(1));
        }
        if let Some(timeouts) = &spec.connection_tracking {
            it["ConnectionTrackingSpecification"] = json!({
                "TcpEstablishedTimeout": timeouts.tcp_established_timeout,
                "UdpStreamTimeout": timeouts.udp_stream_timeout,
                "UdpTimeout": timeouts.udp_timeout,
            });
        }
        it
    }

    fn interfaces(&self) -> Vec<Value> {
        let stated = self.node.spec.network_interfaces.as_deref().unwrap_or_default();
        if !stated.is_empty() {
            let all = stated.iter().map(|it| {
                let (card, device) = (it.network_card_index.into(), it.device_index.into());
                self.interface(Some(card), device, Some(&it.interface_type))
            });
            return all.collect();
        }
        match self.template.efas {
            0 => vec![self.interface(None, 0, None)],
            // Only the first card has a device 0.
            efas => (0..efas).map(|at| self.interface(Some(at), at.min(1), Some("efa"))).collect(),
        }
    }

    /// The CRD's defaults are repeated, because a class from a file has not had them.
    fn metadata_options(&self) -> Value {
        let it = self.node.spec.metadata_options.clone().unwrap_or_default();
        let ipv6 = it.http_protocol_ipv6.as_deref().unwrap_or("disabled");
        json!({
            "HttpEndpoint": it.http_endpoint.as_deref().unwrap_or("enabled"),
            // The isolated regions refuse this field.
            "HttpProtocolIpv6": (!self.region.starts_with("us-iso")).then_some(ipv6),
            "HttpPutResponseHopLimit": it.http_put_response_hop_limit.unwrap_or(1),
            "HttpTokens": it.http_tokens.as_deref().unwrap_or("required"),
            // EC2 refuses tags with a slash in their key if the metadata service shows them.
            "InstanceMetadataTags": "disabled",
        })
    }

    pub(super) fn data(&self) -> Result<Value, Problem> {
        let (spec, reservation) = (self.node.spec, self.template.reservation.as_ref());
        let spot = (self.capacity_type == "spot").then_some("spot-instances-request");
        let tagged = ["network-interface"].into_iter().chain(spot);
        let tagged = tagged.map(|kind| json!({"ResourceType": kind, "Tag": tag_list(self.tags)}));
        let target = match reservation {
            Some(it) => json!({
                "CapacityReservationPreference": "capacity-reservations-only",
                "CapacityReservationTarget": {"CapacityReservationId": it.id},
            }),
            None if self.targets_reservations => json!({"CapacityReservationPreference": "none"}),
            None => Value::Null,
        };
        let market = match reservation {
            Some(it) if it.is_block() => Some("capacity-block"),
            Some(it) if it.interruptible => Some("interruptible-capacity-reservation"),
            _ => None,
        };
        let nested = spec.cpu_options.as_ref().map(|it| &it.nested_virtualization);
        Ok(json!({
            "ImageId": self.template.image_id,
            "UserData": BASE64_STANDARD.encode(self.node.user_data()?.text),
            "IamInstanceProfile": {"Name": self.profile},
            "BlockDeviceMapping": spec.disks().iter().map(disk).collect::<Vec<_>>(),
            "NetworkInterface": self.interfaces(),
            "MetadataOptions": self.metadata_options(),
            "Monitoring": {"Enabled": spec.detailed_monitoring.unwrap_or(false)},
            "CpuOptions": {"NestedVirtualization": nested},
            "EnclaveOptions": {"Enabled": self.has_enclave},
            "Placement": {"Tenancy": self.tenancy},
            "CapacityReservationSpecification": target,
            "InstanceMarketOptions": {"MarketType": market},
            "TagSpecification": tagged.collect::<Vec<_>>(),
        }))
    }
}
