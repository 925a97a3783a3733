//! `joiner pause` and `joiner resume`.

use anyhow::{Context, Result, bail, ensure};
use controllers::cli::{ConnectionArgs, output};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use lifecycle_api::{ApiVersion, keys};
use lifecycle_core::text::one_line;
use serde_json::json;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A NodePool or a Provisioner [default: every pool]
    pool: Option<String>,
    #[command(flatten)]
    connection: ConnectionArgs,
}

/// A failure does not stop it, because in an incident each pool that can be paused should be.
pub(crate) async fn run(Args { pool, connection }: Args, pauses: bool) -> Result<()> {
    let client = connection.connect().await?;
    let metadata = json!({"annotations": {keys::PAUSED: pauses.then_some("true")}, "labels": {keys::PAUSED: null}});
    let (patch, done) =
        (Patch::Merge(json!({"metadata": metadata})), if pauses { "paused" } else { "resumed" });
    // `joiner status` and kubectl write a kind before the name.
    let wanted = pool.as_deref().and_then(|it| it.rsplit('/').next());
    let (mut lines, mut failures) = (String::new(), Vec::new());
    for version in ApiVersion::ALL {
        let kind = GroupVersionKind::gvk("karpenter.sh", &version.to_string(), version.pool_kind());
        let resource = ApiResource::from_gvk_with_plural(&kind, version.pool_plural());
        let api = Api::<DynamicObject>::all_with(client.clone(), &resource);
        let names: Vec<_> = match api.list_metadata(&Default::default()).await {
            Ok(list) => list.iter().map(ResourceExt::name_any).collect(),
            Err(kube::Error::Api(status)) if status.code == 404 => continue,
            Err(error) => {
                failures.push(format!("cannot list the {}s: {error}", version.pool_kind()));
                continue;
            }
        };
        for name in names.iter().filter(|name| wanted.is_none_or(|it| it == *name)) {
            let object = format!("{}/{name}", version.pool_kind().to_lowercase());
            match api.patch_metadata(name, &Default::default(), &patch).await {
                Ok(_) => lines += &format!("{object} {done}\n"),
                Err(error) => failures.push(format!("{object} is not {done}: {error}")),
            }
        }
    }
    output::text(&lines)?;
    ensure!(failures.is_empty(), "{}", one_line(&failures.join("; "), 2000));
    if lines.is_empty() {
        bail!("there is no pool {:?}", pool.context("there is no pool")?);
    }
    Ok(())
}
