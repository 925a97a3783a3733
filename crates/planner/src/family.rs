//! What an instance type's name says about the machine, under the naming rules of EC2, Compute
//! Engine and Azure. The Nodes of managed node groups have no labels for this.

use lifecycle_api::InstanceType;
use lifecycle_core::Resources;

/// EC2's compute optimized, general purpose and memory optimized categories.
pub(crate) const GENERAL: [&str; 3] = ["c", "m", "r"];
const ACCELERATED: [&str; 8] = ["dl", "f", "g", "gr", "inf", "p", "trn", "vt"];
const OTHERS: [&str; 11] = ["a", "d", "h", "hpc", "i", "im", "is", "t", "u", "x", "z"];

/// Instance types that differ only in size.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Family {
    /// Empty for all types whose names show no family.
    pub(crate) name: String,
    /// The letters before an EC2 family's generation.
    pub(crate) category: Option<&'static str>,
    pub(crate) arch: Option<&'static str>,
    pub(crate) is_burstable: bool,
    pub(crate) is_previous_generation: bool,
}

fn arch(is_arm: bool) -> Option<&'static str> {
    Some(if is_arm { "arm64" } else { "amd64" })
}

/// `m6gd` is `m`, `6` and `gd`.
fn around_digits(text: &str) -> (&str, &str, &str) {
    let (letters, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let (digits, rest) =
        rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
    (letters, digits, rest)
}

impl Family {
    pub(crate) fn of(instance_type: &str) -> Self {
        let other = || {
            let prefix = instance_type.split_once(['.', '-']).map_or("", |it| it.0);
            let name = if prefix.starts_with(char::is_alphabetic) { prefix } else { "" };
            Self { name: name.into(), ..Self::default() }
        };
        (Self::of_ec2(instance_type).or_else(|| Self::of_azure(instance_type)))
            .or_else(|| Self::of_compute_engine(instance_type))
            .unwrap_or_else(other)
    }

    fn of_ec2(instance_type: &str) -> Option<Self> {
        let (name, _) = instance_type.split_once('.')?;
        let (letters, generation, options) = around_digits(name);
        let category =
            *GENERAL.iter().chain(&ACCELERATED).chain(&OTHERS).find(|it| **it == letters)?;
        let oldest_current = match category {
            "c" | "m" | "r" => 5,
            "g" | "p" => 4,
            "i" => 3,
            "a" | "t" => 2,
            _ => 0,
        };
        let generation: u32 = if category == "u" { 0 } else { generation.parse().ok()? };
        Some(Self {
            name: name.into(),
            category: Some(category),
            arch: arch(category == "a" || options.starts_with('g') || options.contains("-gb")),
            is_burstable: category == "t",
            is_previous_generation: generation < oldest_current,
        })
    }

    fn of_azure(instance_type: &str) -> Option<Self> {
        let (series, _, rest) = around_digits(instance_type.strip_prefix("Standard_")?);
        let (features, version) = rest.split_once('_').unwrap_or((rest, ""));
        Some(Self {
            name: format!("{series}{rest}"),
            category: None,
            arch: arch(features.contains('p')),
            is_burstable: series == "B",
            is_previous_generation: series == "A"
                || ["D", "DS"].contains(&series) && ["", "v2"].contains(&version),
        })
    }

    fn of_compute_engine(instance_type: &str) -> Option<Self> {
        let mut parts = instance_type.split('-');
        let (name, shape) = (parts.next()?, parts.next()?);
        let is_burstable =
            ["e2", "f1", "g1"].contains(&name) && ["micro", "small", "medium"].contains(&shape);
        let (letters, generation, _) = around_digits(name);
        let is_sized = ["standard", "highmem", "highcpu", "custom"].contains(&shape);
        (is_burstable || is_sized && letters.len() == 1 && !generation.is_empty()).then(|| Self {
            name: name.into(),
            arch: arch(["t2a", "c4a", "n4a"].contains(&name)),
            is_burstable,
            ..Self::default()
        })
    }

    /// Whether a careful engineer would start to use it for any workload.
    pub(crate) fn is_dependable(&self) -> bool {
        !self.is_burstable && !self.is_previous_generation
    }
}

/// Whether there is a GPU or another accelerator among these amounts.
pub(crate) fn has_accelerator(resources: &Resources) -> bool {
    let vendors = ["nvidia.com/", "aws.amazon.com/neuron", "google.com/tpu", "habana.ai/"];
    resources.entries().any(|(name, amount)| {
        !amount.is_zero()
            && (name.ends_with("/gpu") || vendors.iter().any(|it| name.starts_with(it)))
    })
}

/// The model of the type's GPUs or other accelerators. Its family stands in where no label names one.
pub(crate) fn accelerator(it: &InstanceType) -> Option<String> {
    let is_model = |key: &str| key.ends_with("-gpu-name") || key.ends_with("-accelerator-name");
    let named = it.labels.iter().find(|(key, _)| is_model(key)).map(|(_, model)| model.into());
    named.or_else(|| {
        let Family { name, category, .. } = Family::of(&it.name);
        let is_accelerated = category.is_some_and(|it| ACCELERATED.contains(&it));
        (is_accelerated || has_accelerator(&it.capacity)).then_some(name)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_shows_the_family_the_architecture_and_what_to_avoid() {
        for (name, expected) in [
            ("m5.2xlarge", "m5 amd64"),
            ("m7i-flex.large", "m7i-flex amd64"),
            ("c6gn.medium", "c6gn arm64"),
            ("g4dn.xlarge", "g4dn amd64"),
            ("g5g.xlarge", "g5g arm64"),
            ("u-6tb1.metal", "u-6tb1 amd64"),
            ("a1.large", "a1 arm64 previous"),
            ("m4.large", "m4 amd64 previous"),
            ("t3a.small", "t3a amd64 burstable"),
            ("t4g.small", "t4g arm64 burstable"),
            ("Standard_D4s_v5", "Ds_v5 amd64"),
            ("Standard_D16ps_v5", "Dps_v5 arm64"),
            ("Standard_DS2_v2", "DS_v2 amd64 previous"),
            ("Standard_B2ms", "Bms amd64 burstable"),
            ("n2-standard-4", "n2 amd64"),
            ("t2a-standard-1", "t2a arm64"),
            ("e2-medium", "e2 amd64 burstable"),
            ("c-8x-amd64-linux", "c"),
            ("arm1.large", "arm1"),
            ("8-cpu-32Gi", ""),
            ("big", ""),
            ("é.1", "é"),
        ] {
            let it = Family::of(name);
            let flags = [(it.is_burstable, "burstable"), (it.is_previous_generation, "previous")];
            let flags = flags.into_iter().filter_map(|(is_so, word)| is_so.then_some(word));
            let words: Vec<_> = [&*it.name].into_iter().chain(it.arch).chain(flags).collect();
            assert_eq!(words.join(" "), expected, "{name}");
        }
    }
}
