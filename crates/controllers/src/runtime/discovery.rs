//! Asks the API server what it serves.

use std::time::Duration;

use cloudprovider::ProviderInfo;
use cluster_state::ResourceType;
use k8s_openapi::{api::core::v1::Namespace, apimachinery::pkg::apis::meta::v1::APIResource};
use lifecycle_api::ApiVersion;

use super::within;
use crate::Error;

pub(crate) struct Discovery<'a> {
    client: &'a kube::Client,
    timeout: Duration,
}

impl<'a> Discovery<'a> {
    pub(crate) fn new(client: &'a kube::Client, timeout: Duration) -> Self {
        Self { client, timeout }
    }

    async fn resources(&self, group_version: &str) -> Result<Vec<APIResource>, Error> {
        let call = self.client.list_api_group_resources(group_version);
        match within(self.timeout, || format!("discover {group_version}"), call).await {
            Ok(list) => Ok(list.resources),
            Err(error) if error.code() == Some(404) => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    /// The versions to serve: `wanted`, or each one that is installed.
    pub(crate) async fn versions(
        &self,
        wanted: Option<ApiVersion>,
    ) -> Result<Vec<ApiVersion>, Error> {
        let mut served = Vec::new();
        for version in ApiVersion::ALL.iter().filter(|v| wanted.is_none_or(|wanted| wanted == **v))
        {
            let resources = self.resources(version.group_version()).await?;
            let missing: Vec<_> = [version.claim_plural(), version.pool_plural()]
                .into_iter()
                .filter(|plural| resources.iter().all(|resource| resource.name != *plural))
                .collect();
            match missing.len() {
                0 => served.push(*version),
                2 if wanted.is_none() => {}
                _ => {
                    let what = format!("{} of {}", missing.join(" and "), version.group_version());
                    return Err(Error::MissingCrd(what));
                }
            }
        }
        if served.is_empty() {
            return Err(Error::MissingCrd("karpenter.sh/v1 or karpenter.sh/v1alpha5".into()));
        }
        Ok(served)
    }

    /// Where the provider's node classes are served. Only v1 cannot do without them.
    pub(crate) async fn class(
        &self,
        info: &ProviderInfo,
        versions: &[ApiVersion],
    ) -> Result<Option<ResourceType>, Error> {
        if !info.has_class_objects {
            return Ok(None);
        }
        let wanted = &info.class_kind;
        let groups =
            within(self.timeout, || "discover API groups".into(), self.client.list_api_groups())
                .await?;
        // The server lists a group's preferred version first.
        for version in
            groups.groups.into_iter().filter(|g| g.name == wanted.group).flat_map(|g| g.versions)
        {
            let resources = self.resources(&version.group_version).await?;
            if let Some(found) =
                resources.iter().find(|r| r.kind == wanted.kind && !r.name.contains('/'))
            {
                return Ok(Some(ResourceType::new(
                    &version.group_version,
                    &found.kind,
                    &found.name,
                )));
            }
        }
        if versions.contains(&ApiVersion::V1) {
            return Err(Error::MissingCrd(format!("{} of {}", wanted.kind, wanted.group)));
        }
        Ok(None)
    }

    /// The UID of `kube-system`, which lasts as long as the cluster.
    pub(crate) async fn cluster_id(&self) -> Result<String, Error> {
        let namespaces = kube::Api::<Namespace>::all(self.client.clone());
        let action = || "get the namespace kube-system, whose UID is the cluster's ID".into();
        let namespace = within(self.timeout, action, namespaces.get("kube-system")).await?;
        Ok(namespace.metadata.uid.unwrap_or_default())
    }
}
