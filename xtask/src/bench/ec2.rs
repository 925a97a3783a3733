//! The table of `--ec2-types`, in the forms that both kwok providers and the simulated EC2 read.

use std::{collections::HashMap, fs, path::Path};

use anyhow::{Context, Result};
use cloudprovider::{
    Catalogue, CloudProvider,
    kwok::{Kwok, KwokOptions},
};
use futures::executor::block_on;
use serde_json::{Value, json};
use testbed::aws::InstanceType;

/// The types of `table`, or else kwok's own.
pub(super) fn catalogue(table: Option<&Path>) -> Result<Catalogue> {
    let (mut options, file) = (KwokOptions::default(), tempfile::NamedTempFile::new()?);
    if let Some(table) = table {
        fs::write(&file, kwok_file(table, &[])?.to_string())?;
        options.instance_types = Some(file.path().into());
    }
    Ok(block_on(Kwok::offline(options)?.instance_types(&Default::default()))?)
}

/// Each type is sold on demand in three zones. With `categories`, the others are left out.
pub(super) fn kwok_file(table: &Path, categories: &[&str]) -> Result<Value> {
    let mut reader = csv::ReaderBuilder::new().delimiter(b'\t').from_path(table)?;
    let header = reader.headers()?.clone();
    let is_wanted = |row: &csv::StringRecord| {
        let category = header
            .iter()
            .zip(row)
            .find(|(title, _)| *title == "name")
            .and_then(|(_, name)| name.split(char::is_numeric).next());
        categories.is_empty() || category.is_some_and(|it| categories.contains(&it))
    };
    let types = reader.records().filter(|row| row.as_ref().map_or(true, is_wanted)).map(|row| {
        let row = row?;
        let cell = |name: &str| {
            let found = header.iter().zip(&row).find(|(title, _)| *title == name);
            found
                .map(|(_, cell)| cell)
                .with_context(|| format!("{} has no column {name}", table.display()))
        };
        let price: f64 = cell("price")?.parse()?;
        let offerings = ["test-zone-a", "test-zone-b", "test-zone-c"].map(|zone| {
            let labels = [
                ("karpenter.sh/capacity-type", "on-demand"),
                ("topology.kubernetes.io/zone", zone),
            ];
            let requirements =
                labels.map(|(key, value)| json!({"key": key, "operator": "In", "values": [value]}));
            json!({"Price": price, "Available": true, "Requirements": requirements})
        });
        Ok(json!({
            "name": cell("name")?, "architecture": cell("label:kubernetes.io/arch")?,
            "operatingSystems": ["linux"], "offerings": offerings,
            "resources": {"cpu": cell("cpu")?, "memory": cell("memory")?, "pods": cell("pods")?},
        }))
    });
    types.collect()
}

/// The types of `table` for the simulated EC2, each with one network interface for all its pods.
pub(super) fn simulated_types(table: &Path) -> Result<Vec<InstanceType>> {
    let mut reader = csv::ReaderBuilder::new().delimiter(b'\t').from_path(table)?;
    let types = reader.deserialize().map(|row| {
        let row: HashMap<String, String> = row?;
        let cell = |name: &str| {
            row.get(name).with_context(|| format!("{} has no column {name}", table.display()))
        };
        let size = |name| cell(&format!("label:karpenter.k8s.aws/instance-{name}"));
        let interfaces = (1, cell("pods")?.parse::<u32>()?.saturating_sub(1));
        let (cpus, memory, price) =
            (size("cpu")?.parse()?, size("memory")?.parse()?, cell("price")?.parse()?);
        Ok(InstanceType {
            architecture: cell("label:kubernetes.io/arch")?.replace("amd64", "x86_64"),
            gpus: cell("nvidia.com/gpu").ok().and_then(|it| it.parse().ok()).unwrap_or(0),
            ..InstanceType::new(cell("name")?, cpus, memory, interfaces, price)
        })
    });
    types.collect()
}
