//! Has two judges that are not Joiner's own check the AWS provider: moto and botocore.

mod lifecycle;
mod python;

use std::{env, path::PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;
use testbed::{
    ControlPlane,
    aws::{Aws, Notice, Reservation, ZONES},
};

use self::{lifecycle::Lifecycle, python::Python};

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run() -> Result<()> {
    let joiner = match env::var_os("JOINER_BIN_DIR").filter(|it| !it.is_empty()) {
        Some(folder) => PathBuf::from(folder).join("joiner"),
        None => {
            // Before the build, which may replace this program.
            let joiner = env::current_exe()?.with_file_name("joiner");
            crate::cargo::build_all()?;
            joiner
        }
    };
    let (aws, plane) = (Aws::start().await?, ControlPlane::builder().start().await?);
    let python = Python::install(aws.env())?;
    let records = ["moto", "simulation"].map(|it| plane.dir().join(format!("{it}.jsonl")));

    let (_moto, endpoint) = python.record(&records[0], None).await?;
    on_moto(&Lifecycle::new(&joiner, &plane, aws.env(), endpoint).await?).await?;
    println!("the happy path works on moto");

    let (_recorder, endpoint) = python.record(&records[1], Some(&aws.url())).await?;
    on_simulation(&Lifecycle::new(&joiner, &plane, aws.env(), endpoint).await?, &aws).await?;
    python.compare(&records)
}

async fn on_moto(lifecycle: &Lifecycle<'_>) -> Result<()> {
    let table = lifecycle.joiner(&["catalogue", "--provider=aws"])?;
    let is_known = |row: &str| row.starts_with("m5.large,") && row.contains(",1930m,6903Mi,29,");
    ensure!(table.lines().any(is_known), "the catalogue lacks m5.large as Karpenter has it");

    let image = json!({"amiFamily": "AL2023", "amiSelectorTerms": [lifecycle::discovery()]});
    lifecycle.run(image, &["on-demand", "spot"], async |_| Ok(())).await
}

/// Sends the requests that moto has no answer for, from a class that uses every field.
async fn on_simulation(lifecycle: &Lifecycle<'_>, aws: &Aws) -> Result<()> {
    aws.account().reservations.push(Reservation {
        id: "cr-0a".into(),
        instance_type: lifecycle::INSTANCE_TYPE.into(),
        zone: ZONES[0].0.into(),
        count: 1,
        ends: None,
        tags: Default::default(),
    });
    let class = serde_saphyr::from_str(include_str!("class.yaml"))?;
    let interrupt = async |instance: &str| {
        aws.account().notify(instance, Notice::Rebalance);
        lifecycle::until("the queue to be read", async || aws.account().queued().is_empty()).await
    };
    lifecycle.run(class, &["on-demand", "spot", "reserved"], interrupt).await?;
    ensure!(aws.mistakes().is_empty(), "the simulation refused {:?}", aws.mistakes());
    Ok(())
}
