//! Kubernetes' own label keys, and its rules for keys and values.

/// The node's host name.
pub const HOSTNAME: &str = "kubernetes.io/hostname";
/// The node's zone.
pub const ZONE: &str = "topology.kubernetes.io/zone";
/// The node's region.
pub const REGION: &str = "topology.kubernetes.io/region";
/// The node's instance type.
pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
/// The node's processor architecture.
pub const ARCH: &str = "kubernetes.io/arch";
/// The node's operating system.
pub const OS: &str = "kubernetes.io/os";

#[cfg(feature = "schemars")]
pub(crate) const KEY_PATTERN: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$";

/// The successor of a deprecated label key; any other key as it is.
pub fn current_key(key: &str) -> &str {
    match key {
        "failure-domain.beta.kubernetes.io/zone" => ZONE,
        "failure-domain.beta.kubernetes.io/region" => REGION,
        "beta.kubernetes.io/instance-type" => INSTANCE_TYPE,
        "beta.kubernetes.io/arch" => ARCH,
        "beta.kubernetes.io/os" => OS,
        other => other,
    }
}

/// Whether the kubelet or a cloud controller sets this label from what the machine really is.
pub fn describes_machine(key: &str) -> bool {
    [ZONE, REGION, INSTANCE_TYPE, ARCH, OS].contains(&current_key(key))
}

/// Whether the prefix of `key` is `domain` or lies under it.
pub fn is_in_domain(key: &str, domain: &str) -> bool {
    let before = key.split_once('/').and_then(|(prefix, _)| prefix.strip_suffix(domain));
    before.is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

fn is_word(text: &str, is_edge: fn(char) -> bool, inner: &str) -> bool {
    text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|c| is_edge(c) || inner.contains(c))
}

/// Whether `name` is a DNS subdomain, as the name of a Node must be.
pub fn is_object_name(name: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 253 && name.split('.').all(|part| is_word(part, is_edge, "-"))
}

/// Whether `value` can be a label's or a taint's value.
pub fn is_label_value(value: &str) -> bool {
    value.is_empty() || value.len() <= 63 && is_word(value, |c| c.is_ascii_alphanumeric(), "-_.")
}

/// Whether `key` can be the key of a label, an annotation or a taint.
pub fn is_label_key(key: &str) -> bool {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(p, name)| (Some(p), name));
    prefix.is_none_or(is_object_name) && !name.is_empty() && is_label_value(name)
}

/// Whether a kubelet may register with this label. It refuses to start with any other.
pub fn kubelet_may_set(key: &str) -> bool {
    let is_reserved = is_in_domain(key, "kubernetes.io") || is_in_domain(key, "k8s.io");
    !is_reserved
        || is_in_domain(key, "kubelet.kubernetes.io")
        || is_in_domain(key, "node.kubernetes.io")
        || [HOSTNAME, ZONE, REGION, INSTANCE_TYPE, ARCH, OS].contains(&current_key(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_judged_as_kubernetes_does() {
        for (key, valid, for_kubelet) in [
            ("team", true, true),
            ("example.com/Team_1", true, true),
            ("notkubernetes.io/x", true, true),
            ("node.kubernetes.io/pool", true, true),
            ("beta.kubernetes.io/arch", true, true),
            ("node-role.kubernetes.io/worker", true, false),
            ("k8s.io/x", true, false),
            ("Example.com/x", false, true),
            ("a/b/c", false, true),
            ("a/", false, true),
            ("-a", false, true),
            ("", false, true),
        ] {
            assert_eq!((is_label_key(key), kubelet_may_set(key)), (valid, for_kubelet), "{key}");
        }
    }
}
