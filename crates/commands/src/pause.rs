//! `joiner pause`, `joiner resume` and `joiner retry`, which write the pools' PoolStates.

use anyhow::{Context, Result, bail, ensure};
use controllers::cli::{ConnectionArgs, output};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams},
};
use lifecycle_api::{ApiVersion, Key, PoolState, keys};
use lifecycle_core::text::one_line;
use serde_json::json;

const FIELD_MANAGER: &str = "joiner-cli";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A NodePool or a Provisioner [default: every pool]
    pool: Option<String>,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Pause,
    Resume,
    Retry,
}

fn api(client: &Client, group: &str, version: &str, kind: &str) -> Api<DynamicObject> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    Api::all_with(client.clone(), &resource)
}

/// A failure does not stop it, because in an incident each pool that can be paused should be.
pub(crate) async fn run(Args { pool, connection }: Args, action: Action) -> Result<()> {
    let client = connection.connect().await?;
    let done = match action {
        Action::Pause => "paused",
        Action::Resume => "resumed",
        Action::Retry => "retried",
    };
    // `joiner status` and kubectl write a kind before the name.
    let wanted = pool.as_deref().and_then(|it| it.rsplit('/').next());
    let (mut lines, mut failures) = (String::new(), Vec::new());
    for &version in ApiVersion::ALL {
        let pools = api(&client, "karpenter.sh", &version.to_string(), version.pool_kind());
        let found = match pools.list_metadata(&Default::default()).await {
            Ok(list) => list.items,
            Err(kube::Error::Api(status)) if status.code == 404 => continue,
            Err(error) => {
                failures.push(format!("cannot list the {}s: {error}", version.pool_kind()));
                continue;
            }
        };
        for pool in found.iter().filter(|pool| wanted.is_none_or(|it| it == pool.name_any())) {
            let (key, uid) = (Key::new(version, pool.name_any()), pool.uid().unwrap_or_default());
            let write = async {
                // A controller may create the PoolState between the read and the write.
                if write_state(&client, &key, &uid, action).await.is_err() {
                    write_state(&client, &key, &uid, action).await?;
                }
                let is_marked = [pool.annotations(), pool.labels()]
                    .iter()
                    .any(|it| it.contains_key(keys::PAUSED));
                if action == Action::Resume && is_marked {
                    let none = json!({keys::PAUSED: null});
                    let patch =
                        Patch::Merge(json!({"metadata": {"annotations": none, "labels": none}}));
                    pools
                        .patch_metadata(&key.name, &PatchParams::apply(FIELD_MANAGER), &patch)
                        .await?;
                }
                anyhow::Ok(())
            };
            let object = format!("{}/{key}", version.pool_kind().to_lowercase());
            match write.await {
                Ok(()) => lines += &format!("{object} {done}\n"),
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

async fn write_state(client: &Client, pool: &Key, uid: &str, action: Action) -> Result<()> {
    let (states, name) =
        (api(client, "joiner.internal", "v1", "PoolState"), PoolState::name_for(pool));
    let stored = states.get_opt(&name).await?.map(|it| serde_json::from_value(json!(it)));
    let stored: Option<PoolState> = stored.transpose()?;
    let spec = match (action, stored.as_ref().map(|it| &it.spec)) {
        (Action::Pause, _) => json!({"paused": true}),
        (Action::Resume, Some(_)) => json!({"paused": false}),
        (Action::Retry, Some(spec)) if spec.records.is_some() => json!({"records": {
            keys::LAUNCH_BACKOFF: null, keys::REPLACEMENT_BACKOFF: null, keys::CONSOLIDATION_BACKOFF: null,
        }}),
        _ => return Ok(()),
    };
    let body = PoolState::request(stored.as_ref(), pool, uid, spec);
    if stored.is_some() {
        states.patch(&name, &PatchParams::apply(FIELD_MANAGER), &Patch::Merge(body)).await?;
        return Ok(());
    }
    let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), ..PostParams::default() };
    match states.create(&params, &serde_json::from_value(body)?).await {
        Err(kube::Error::Api(status)) if status.code == 404 => bail!(
            "the cluster has no CRD for PoolState; install it from `joiner crds`, or annotate the pool with {}=true",
            keys::PAUSED
        ),
        outcome => Ok(outcome.map(drop)?),
    }
}
