//! Tells the compiler which inputs are at hand, so that a test without its input is ignored.

fn main() {
    for variable in ["UPSTREAM_CRDS", "UPSTREAM_OPTIONAL_CRDS", "UPSTREAM_AWS"] {
        let name = variable.to_lowercase();
        println!("cargo::rerun-if-env-changed={variable}");
        println!("cargo::rustc-check-cfg=cfg({name})");
        if std::env::var_os(variable).is_some() {
            println!("cargo::rustc-cfg={name}");
        }
    }
}
