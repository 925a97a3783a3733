//! Finds the images that a class selects.

use std::{cmp::Reverse, time::Duration};

use jiff::Timestamp;
use lifecycle_core::{Operator, RequirementSpec, names};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Classes, Family, Problem, Spec,
    check::given,
    keys::{ACCELERATOR_COUNT, GPU_COUNT},
    selectors::{kept, not_empty, tag_filters},
    spec::ImageTerm,
    status::Image,
};
use crate::client::filter;

/// How soon `@latest` moves to a new release.
const ALIAS_LIFETIME: Duration = Duration::from_hours(1);

/// The instance types that one of EKS's images is built for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Variant {
    Standard,
    Nvidia,
    Neuron,
}

/// Each parameter that holds an image of the release, with that image's variant.
fn parameters(family: Family, release: &str, version: &str) -> Vec<(String, Variant)> {
    let variants = [
        ("x86_64", "standard", Variant::Standard),
        ("x86_64", "nvidia", Variant::Nvidia),
        ("x86_64", "neuron", Variant::Neuron),
        ("arm64", "standard", Variant::Standard),
        ("arm64", "nvidia", Variant::Nvidia),
    ];
    let named = variants.map(|(arch, name, variant)| {
        let folder = if family == Family::Bottlerocket {
            // Its standard image also has Neuron's driver.
            let suffix = if variant == Variant::Nvidia { "-nvidia" } else { "" };
            let release = release.trim_start_matches('v');
            format!("bottlerocket/aws-k8s-{version}{suffix}/{arch}/{release}")
        } else {
            let release = match release {
                "latest" => "recommended".into(),
                _ => format!("amazon-eks-node-al2023-{arch}-{name}-{version}-{release}"),
            };
            format!("eks/optimized-ami/{version}/amazon-linux-2023/{arch}/{name}/{release}")
        };
        (format!("/aws/service/{folder}/image_id"), variant)
    });
    named.into()
}

/// Kubernetes' name for one of EC2's architectures.
pub(crate) fn architecture(name: &str) -> Option<&'static str> {
    match name {
        "x86_64" => Some("amd64"),
        "arm64" => Some("arm64"),
        _ => None,
    }
}

fn requirements(arch: &str, variant: Option<Variant>) -> Vec<RequirementSpec> {
    let devices: &[_] = match variant {
        None => &[],
        Some(Variant::Standard) => {
            &[(GPU_COUNT, Operator::DoesNotExist), (ACCELERATOR_COUNT, Operator::DoesNotExist)]
        }
        Some(Variant::Nvidia) => &[(GPU_COUNT, Operator::Exists)],
        Some(Variant::Neuron) => &[(ACCELERATOR_COUNT, Operator::Exists)],
    };
    let devices = devices.iter().map(|(key, it)| RequirementSpec::new(*key, *it, None::<&str>));
    [RequirementSpec::new(names::ARCH, Operator::In, [arch])].into_iter().chain(devices).collect()
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ImageItem {
    image_id: String,
    name: String,
    architecture: String,
    creation_date: String,
    deprecation_time: String,
}

/// The best image for each architecture and variant, the newest first. An alias has `variants`.
fn choose(items: &[ImageItem], variants: &[(String, Variant)], now: Timestamp) -> Vec<Image> {
    let second = |text: &str| text.parse().ok().map(Timestamp::as_second);
    let mut all = Vec::new();
    for item in items {
        let Some(arch) = architecture(&item.architecture) else { continue };
        let own = variants.iter().filter(|(id, _)| *id == item.image_id).map(|it| Some(it.1));
        for variant in own.chain(variants.is_empty().then_some(None)) {
            let image = Image {
                id: item.image_id.clone(),
                name: Some(item.name.clone()).filter(|it| !it.is_empty()),
                deprecated: second(&item.deprecation_time).is_some_and(|at| at <= now.as_second()),
                requirements: requirements(arch, variant),
            };
            all.push(((arch, variant), Reverse(second(&item.creation_date)), image));
        }
    }
    all.sort_by_cached_key(|(kind, age, it)| {
        (*kind, it.deprecated, *age, Reverse(it.name.clone()), it.id.clone())
    });
    all.dedup_by_key(|(kind, ..)| *kind);
    all.sort_by_cached_key(|(_, age, it)| (*age, it.id.clone()));
    all.into_iter().map(|(.., image)| image).collect()
}

fn search(mut filters: Vec<Value>, owners: &[&str]) -> Value {
    filters.push(filter("state", ["available"]));
    json!({"Filter": filters, "Owner": owners, "IncludeDeprecated": true, "MaxResults": 1000})
}

fn search_for(term: &ImageTerm) -> Value {
    let (name, mut filters) = (given(&term.name), tag_filters(&term.tags));
    filters.extend(name.map(|it| filter("name", [it])));
    match given(&term.owner) {
        Some(owner) => search(filters, &[owner]),
        // Anybody can publish an image of any name.
        None if name.is_some() => search(filters, &["self", "amazon"]),
        None => search(filters, &[]),
    }
}

impl Classes {
    /// Only a parameter that surely does not exist is `None`: a missing image would be drift.
    async fn image_in(&self, parameter: &str) -> Result<Option<String>, Problem> {
        match self.client.ssm::<Value>("GetParameter", &json!({"Name": parameter})).await {
            Ok(reply) => match reply["Parameter"]["Value"].as_str() {
                Some(value) => Ok(value.starts_with("ami-").then(|| value.into())),
                None => Err(Problem::Unknown(format!("GetParameter gave no value of {parameter}"))),
            },
            Err(error) if error.is("ParameterNotFound") => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    async fn release(&self, family: Family, name: &str) -> Result<Vec<(String, Variant)>, Problem> {
        let version = self.version().await?;
        let parameters = parameters(family, name, &version);
        let load = async {
            let mut found = Vec::new();
            for (parameter, variant) in &parameters {
                found.extend(self.image_in(parameter).await?.map(|id| (id, *variant)));
            }
            Ok(kept(found, ALIAS_LIFETIME))
        };
        let found = self.releases.get(&parameters[0].0, load).await?;
        not_empty(found, "AMINotFound", &format!("the alias in amiSelectorTerms for {version}"))
    }

    pub(super) async fn images(&self, spec: &Spec) -> Result<Vec<Image>, Problem> {
        let terms = &spec.ami_selector_terms;
        let variants = match spec.alias() {
            Some((family, name)) => self.release(family, name).await?,
            None => Vec::new(),
        };
        let key = (terms.clone(), variants.iter().map(|it| it.0.clone()).collect::<Vec<_>>());
        let load = async {
            let (mut ids, mut inputs) = (key.1.clone(), Vec::new());
            for term in terms {
                match (given(&term.alias), given(&term.id), given(&term.ssm_parameter)) {
                    (Some(_), ..) => {}
                    (_, Some(id), _) => ids.push(id.into()),
                    (.., Some(parameter)) => ids.extend(self.image_in(parameter).await?),
                    _ => inputs.push(search_for(term)),
                }
            }
            if !ids.is_empty() {
                inputs.push(search(vec![filter("image-id", &ids)], &[]));
            }
            let mut items: Vec<ImageItem> = Vec::new();
            for input in inputs {
                items.extend(self.client.list("DescribeImages", input).await?);
            }
            let found = choose(&items, &variants, Timestamp::now());
            Ok(kept(found, self.settings.ami_refresh_interval))
        };
        not_empty(self.images.get(&key, load).await?, "AMINotFound", "amiSelectorTerms")
    }
}

#[test]
fn the_newest_image_that_is_not_deprecated_wins() {
    let item = |id: &str, architecture: &str, year: u16, deprecated: &str| ImageItem {
        image_id: id.into(),
        name: id.into(),
        architecture: architecture.into(),
        creation_date: format!("{year}-01-01T00:00:00.000Z"),
        deprecation_time: deprecated.into(),
    };
    let items = [
        item("old", "x86_64", 2020, ""),
        item("new-a", "x86_64", 2021, ""),
        item("new-b", "x86_64", 2021, "2030-01-01T00:00:00Z"),
        item("deprecated", "x86_64", 2023, "2024-01-01T00:00:00Z"),
        item("only-arm", "arm64", 2022, "2024-01-01T00:00:00Z"),
        item("mac", "x86_64_mac", 2024, ""),
    ];
    let chosen = choose(&items, &[], "2025-01-01T00:00:00Z".parse().unwrap());
    let chosen: Vec<_> = chosen.iter().map(|it| (it.id.as_str(), it.deprecated)).collect();
    assert_eq!(chosen, [("only-arm", true), ("new-b", false)]);
}
