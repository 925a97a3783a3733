//! Labels Nodes as the cloud controllers and disk drivers of AWS, Azure and Hetzner do.

use serde_json::{Value, json};

pub(super) const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
pub(super) const ZONE: &str = "topology.kubernetes.io/zone";
const REGION: &str = "topology.kubernetes.io/region";
pub(super) const TYPE: &str = "node.kubernetes.io/instance-type";

/// A TestMachine names one in `spec.cloud`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Cloud {
    Aws,
    Azure,
    Hetzner,
}

impl Cloud {
    pub(super) fn of(spec: &Value) -> Option<Self> {
        [Self::Aws, Self::Azure, Self::Hetzner]
            .into_iter()
            .find(|it| spec["cloud"] == format!("{it:?}"))
    }

    /// A Machine that names none goes to the last.
    pub(super) fn failure_domains(self) -> [&'static str; 3] {
        match self {
            Self::Aws => ["us-east-1a", "us-east-1b", "us-east-1c"],
            Self::Azure => ["1", "2", "3"],
            Self::Hetzner => ["fsn1", "hel1", "nbg1"],
        }
    }

    pub(super) fn topology_key(self) -> &'static str {
        match self {
            Self::Aws => "topology.ebs.csi.aws.com/zone",
            Self::Azure => "topology.disk.csi.azure.com/zone",
            Self::Hetzner => "csi.hetzner.cloud/location",
        }
    }

    /// What its cloud controller sets on a Node in the failure domain.
    pub(super) fn labels(self, domain: &str) -> Value {
        let (size, region, zone) = match self {
            Self::Aws => ("m5.large", "us-east-1", domain.into()),
            Self::Azure => ("Standard_D2s_v3", "eastus", format!("eastus-{domain}")),
            Self::Hetzner => ("cpx31", domain, format!("{domain}-dc14")),
        };
        json!({TYPE: size, REGION: region, ZONE: zone})
    }

    /// What its disk driver reports there. A kubelet refuses the driver if a label says otherwise.
    pub(super) fn topology(self, domain: &str) -> Value {
        let zone = self.labels(domain)[ZONE].take();
        match self {
            Self::Aws | Self::Azure => json!({self.topology_key(): zone, ZONE: zone}),
            Self::Hetzner => json!({self.topology_key(): domain}),
        }
    }
}
