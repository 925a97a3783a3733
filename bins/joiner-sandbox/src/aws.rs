//! The AWS provider on the simulated EC2.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use aws_types::{SdkConfig, region::Region};
use lifecycle_core::text::one_line;
use serde_json::Value;
use testbed::{
    ControlPlane,
    aws::{ACCESS_KEY, Aws, CLUSTER, Kubelets, QUEUE, REGION, SECRET_KEY},
    eventually,
};

const EXAMPLE: &str = include_str!("aws.yaml");
const MAX_MESSAGE: usize = 1000;
const CLASS_URL: &str = "/apis/karpenter.k8s.aws/v1/ec2nodeclasses/default";

/// The spec of the one EC2NodeClass in a file, which may also be a list from kubectl.
pub(crate) fn read_class(file: &Path) -> Result<Value> {
    let name = file.display();
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {name}"))?;
    let documents: Vec<Value> =
        serde_saphyr::from_multiple(&text).with_context(|| format!("{name} is not YAML"))?;
    let objects = documents
        .iter()
        .flat_map(|it| it["items"].as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    match objects.filter(|it| it["kind"] == "EC2NodeClass").collect::<Vec<_>>()[..] {
        [class] => Ok(class["spec"].clone()),
        ref classes => bail!("{name} has {} EC2NodeClasses; give a file with one", classes.len()),
    }
}

pub(crate) struct Account {
    pub(crate) aws: Aws,
    /// The spec that replaces the example's.
    class: Option<Value>,
    _kubelets: Kubelets,
}

impl Account {
    pub(crate) async fn start(plane: &ControlPlane, class: Option<Value>) -> Result<Self> {
        let aws = Aws::start().await?;
        if let Some(spec) = &class {
            aws.account().provide_for(spec);
        }
        Ok(Self { _kubelets: aws.join(plane)?, aws, class })
    }

    /// It reads none of the user's AWS settings, so it cannot reach a real account.
    pub(crate) fn provider(&self, plane: &ControlPlane) -> Result<provider_aws::Aws> {
        let credentials = Credentials::new(ACCESS_KEY, SECRET_KEY, None, None, "sandbox");
        let config = SdkConfig::builder().region(Region::new(REGION)).endpoint_url(self.aws.url());
        let config = config.credentials_provider(SharedCredentialsProvider::new(credentials));
        let authority = self.aws.account().cluster.certificate_authority.clone();
        let settings = provider_aws::Settings::parse(&[
            &format!("--cluster-name={CLUSTER}"),
            &format!("--interruption-queue={QUEUE}"),
            &format!("--cluster-ca-bundle={authority}"),
        ])?;
        provider_aws::Aws::new(config.build(), Some(plane.client()), &settings)
    }

    /// Applies the class and its pool, and fails with the class's conditions unless it gets Ready.
    pub(crate) async fn apply(&self, plane: &ControlPlane) -> Result<()> {
        let mut objects: Vec<Value> = serde_saphyr::from_multiple(EXAMPLE)?;
        if let Some(spec) = &self.class {
            objects[0]["spec"] = spec.clone();
        }
        for object in objects {
            plane.apply(&object.to_string()).await?;
        }
        let is_ready = |it: &Value, status: &str| it["type"] == "Ready" && it["status"] == status;
        let decided = async || {
            let request = http::Request::get(CLASS_URL).body(Vec::new()).ok()?;
            let class: Value = plane.client().request(request).await.ok()?;
            let all = class["status"]["conditions"].as_array()?;
            all.iter().any(|it| is_ready(it, "True") || is_ready(it, "False")).then(|| all.clone())
        };
        let conditions = eventually("the class's status", Duration::from_mins(1), decided).await?;
        let failed =
            conditions.iter().filter(|it| it["status"] == "False" && it["type"] != "Ready");
        let reasons: Vec<_> = failed.filter_map(|it| it["message"].as_str()).collect();
        let reasons = one_line(&reasons.join("; "), MAX_MESSAGE);
        ensure!(
            conditions.iter().any(|it| is_ready(it, "True")),
            "the class is not Ready: {reasons}"
        );
        Ok(())
    }

    /// Ends only if an instance cannot join the cluster.
    pub(crate) async fn boot_failure(&self) -> Result<()> {
        let failed =
            async || self.aws.account().instances.iter().find_map(|it| it.boot_error.clone());
        bail!(
            "an instance did not join: {}",
            one_line(&eventually("", Duration::MAX, failed).await?, MAX_MESSAGE)
        )
    }
}
