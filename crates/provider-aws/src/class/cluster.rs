//! What a node must know to join the cluster, from the flags, from EKS and from Kubernetes.

use std::{net::IpAddr, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Service;
use kube::Api;
use serde::Deserialize;

use super::{Classes, Family, Problem, check::given};

/// How soon an upgrade of the control plane is noticed.
const VERSION_LIFETIME: Duration = Duration::from_mins(5);
const LIFETIME: Duration = Duration::from_hours(1);
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Default)]
pub(crate) struct Cluster {
    pub(crate) name: String,
    pub(crate) endpoint: String,
    /// PEM in base64.
    pub(crate) ca_bundle: String,
    /// The range of its Services' addresses, which only AL2023 needs.
    pub(crate) cidr: String,
    pub(crate) dns: Option<IpAddr>,
}

impl Cluster {
    pub(crate) fn is_ipv6(&self) -> bool {
        self.dns.map_or(self.cidr.contains(':'), |it| it.is_ipv6())
    }
}

/// EKS's description of the cluster.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Described {
    endpoint: Option<String>,
    version: Option<String>,
    certificate_authority: Authority,
    kubernetes_network_config: Network,
}

#[derive(Default, Deserialize)]
struct Authority {
    data: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    service_ipv4_cidr: Option<String>,
    service_ipv6_cidr: Option<String>,
}

/// A request to Kubernetes that does not hang.
pub(super) async fn in_time<T>(
    what: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Problem> {
    let answer = tokio::time::timeout(TIMEOUT, request).await.map_err(|it| it.to_string());
    let answer = answer.and_then(|it| it.map_err(|error| error.to_string()));
    answer.map_err(|cause| Problem::Unknown(format!("cannot {what}: {cause}")))
}

impl Classes {
    /// Whether there is any cluster to ask about.
    pub(super) fn has_cluster(&self) -> bool {
        self.kube.is_some() || !self.settings.cluster_name.is_empty()
    }

    fn version_comes_from_eks(&self) -> bool {
        self.settings.eks_control_plane || self.kube.is_none()
    }

    async fn ask_eks(
        &self,
        what: &str,
        pick: fn(&Described) -> Option<&str>,
    ) -> Result<String, Problem> {
        #[derive(Deserialize)]
        struct Reply {
            cluster: Described,
        }
        let name = &self.settings.cluster_name;
        let load = async {
            let reply: Reply = self.client.describe_cluster(name).await?;
            let lifetime = if self.version_comes_from_eks() { VERSION_LIFETIME } else { LIFETIME };
            Ok((Arc::new(reply.cluster), lifetime))
        };
        let unknown = |cause: &str| Problem::Unknown(format!("{what} is not known: {cause}"));
        let described =
            self.described.get(&(), load).await.map_err(|it| unknown(&it.to_string()))?;
        pick(&described).map(Into::into).ok_or_else(|| unknown("DescribeCluster does not give it"))
    }

    pub(super) async fn ca_bundle(&self) -> Result<String, Problem> {
        match given(&self.settings.cluster_ca_bundle) {
            Some(bundle) => Ok(bundle.into()),
            None => {
                let what = "the cluster's certificate authority (--cluster-ca-bundle)";
                self.ask_eks(what, |it| given(&it.certificate_authority.data)).await
            }
        }
    }

    /// [`ca_bundle`](Self::ca_bundle), if that needs no call.
    pub(super) fn known_ca_bundle(&self) -> Option<String> {
        let mut described = None;
        self.described.for_each(|it| described.clone_from(&it.certificate_authority.data));
        given(&self.settings.cluster_ca_bundle).map(Into::into).or(described)
    }

    /// The control plane's version, such as `1.34`.
    pub(super) async fn version(&self) -> Result<String, Problem> {
        let Some(kube) = self.kube.as_ref().filter(|_| !self.version_comes_from_eks()) else {
            return self.ask_eks("the cluster's version", |it| given(&it.version)).await;
        };
        let load = async {
            let it = in_time("read the cluster's version", kube.apiserver_version()).await?;
            Ok((format!("{}.{}", it.major, it.minor.trim_end_matches('+')), VERSION_LIFETIME))
        };
        self.version.get(&(), load).await
    }

    async fn dns(&self) -> Result<Option<IpAddr>, Problem> {
        let Some(kube) = &self.kube else { return Ok(None) };
        let load = async {
            let services = Api::<Service>::namespaced(kube.clone(), "kube-system");
            let service =
                in_time("read the Service kube-dns", services.get_opt("kube-dns")).await?;
            let address = service.and_then(|it| it.spec?.cluster_ip?.parse::<IpAddr>().ok());
            Ok((address, if address.is_some() { LIFETIME } else { VERSION_LIFETIME }))
        };
        self.dns.get(&(), load).await
    }

    /// As much as the user data of `family` needs.
    pub(crate) async fn cluster(&self, family: Family) -> Result<Cluster, Problem> {
        let mut cluster = Cluster {
            name: self.settings.cluster_name.clone(),
            ca_bundle: self.ca_bundle().await?,
            dns: self.dns().await?,
            ..Cluster::default()
        };
        if let Some(endpoint) = given(&self.settings.cluster_endpoint) {
            cluster.endpoint = endpoint.into();
        } else if family != Family::Custom {
            let what = "the cluster's endpoint (--cluster-endpoint)";
            cluster.endpoint = self.ask_eks(what, |it| given(&it.endpoint)).await?;
        }
        if family == Family::Al2023 {
            let asked = self.ask_eks("the range of the cluster's Services", |it| {
                let network = &it.kubernetes_network_config;
                given(&network.service_ipv4_cidr).or(given(&network.service_ipv6_cidr))
            });
            cluster.cidr = asked.await?;
        }
        Ok(cluster)
    }
}
