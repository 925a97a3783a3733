//! Finds the Kubernetes programs and other tools, downloading them on first use.

use std::{
    env,
    fs::{self, File},
    path::{self, Path, PathBuf},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rattler_conda_types::{Channel, ChannelConfig, Subdir};
use rattler_package_streaming::read::{extract_conda_via_streaming, extract_tar_bz2};
use ureq::tls::{RootCerts, TlsConfig};

use crate::{
    Error, Result,
    error::{BoxError, Context},
    scratch::Scratch,
};

/// Names the folder in the cache, so it must change whenever [`PACKAGES`] does.
const RELEASE: &str = "kubernetes-1.34.3-etcd-3.4.16-linux-64";

const PACKAGES: [Package; 3] = [
    Package {
        file: "etcd-3.4.16-ha8f183a_0.tar.bz2",
        sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
        keep: &["etcd"],
    },
    Package {
        file: "kubernetes-server-1.34.3-h6950dcc_0.conda",
        sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
        keep: &["kube-apiserver", "kube-controller-manager", "kube-scheduler"],
    },
    Package {
        file: "kubernetes-client-1.34.3-h6950dcc_0.conda",
        sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
        keep: &["kubectl"],
    },
];

const NODE: Package = Package {
    file: "kubernetes-node-1.34.3-h6950dcc_0.conda",
    sha256: "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
    keep: &["kubeadm", "kubelet"],
};

const HELM: Package = Package {
    file: "kubernetes-helm-4.2.0-h519d9b9_0.conda",
    sha256: "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
    keep: &["helm"],
};

const PROMETHEUS: Package = Package {
    file: "prometheus-2.34.0-ha8f183a_0.tar.bz2",
    sha256: "8fa3d0b91d722c2e98ce9f74f497f9e5a7134f60cd9454766a84bd887b948954",
    keep: &["prometheus"],
};

/// jq loads its libraries from `../lib`, so these files keep their folders.
const JQ: [Package; 2] = [
    Package {
        file: "jq-1.8.2-h280c20c_1.conda",
        sha256: "f14c52155ba14ccb41fdd6f71d74b21153c35e131185434da7334cf25b3eef46",
        keep: &["bin/jq", "lib/libjq.so.1"],
    },
    Package {
        file: "oniguruma-6.9.10-hebe6cf0_1.conda",
        sha256: "098de630b10d3276d52b075360fa8492574ac3f60ff098a8f32cc1738274f1dd",
        keep: &["lib/libonig.so.5"],
    },
];

struct Package {
    file: &'static str,
    sha256: &'static str,
    /// The files to keep. A bare name is a program in the package's `bin`.
    keep: &'static [&'static str],
}

/// A program that tests may need beside the control plane.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Tool {
    /// Helm 4.
    Helm,
    /// The Prometheus 2 server.
    Prometheus,
}

impl Tool {
    /// The program: the one in `KUBEBUILDER_ASSETS` if there is one, else a pinned download.
    pub async fn locate(self) -> Result<PathBuf> {
        let (name, release, package) = match self {
            Self::Helm => ("helm", "helm-4.2.0-linux-64", HELM),
            Self::Prometheus => ("prometheus", "prometheus-2.34.0-linux-64", PROMETHEUS),
        };
        if let Some(own) = own_folder()?.map(|dir| dir.join(name)).filter(|own| own.is_file()) {
            return Ok(own);
        }
        let folder = tokio::task::spawn_blocking(move || cached(release, &[package]));
        Ok(folder.await.step(format!("find {name}"))??.join(name))
    }
}

/// Returns a folder that holds `jq`, for the `PATH` of a script under test.
///
/// The first call blocks while a pinned jq downloads. If `KUBEBUILDER_ASSETS` is set, a jq in that
/// folder or on the `PATH` is used instead, because a download may then be impossible.
pub fn jq_folder() -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let installed = own_folder()?.and_then(|own| {
        let mut folders = [own].into_iter().chain(env::split_paths(&path));
        folders.find(|dir| dir.is_absolute() && dir.join("jq").is_file())
    });
    installed.map_or_else(|| Ok(cached("jq-1.8.2-linux-64", &JQ)?.join("bin")), Ok)
}

/// Returns the folders that hold the pinned control plane, and kubeadm and the kubelet of the same
/// version. Blocks while they download.
pub fn kubernetes_folders() -> Result<[PathBuf; 2]> {
    Ok([cached(RELEASE, &PACKAGES)?, cached("kubernetes-node-1.34.3-linux-64", &[NODE])?])
}

/// Returns the folder that holds the control plane's programs. Blocks while they download.
pub(crate) fn locate() -> Result<PathBuf> {
    own_folder()?.map_or_else(|| cached(RELEASE, &PACKAGES), Ok)
}

fn own_folder() -> Result<Option<PathBuf>> {
    let folder = env::var_os("KUBEBUILDER_ASSETS").filter(|dir| !dir.is_empty());
    folder.map(path::absolute).transpose().step("resolve KUBEBUILDER_ASSETS")
}

fn cached(release: &str, packages: &[Package]) -> Result<PathBuf> {
    let (os, arch) = (env::consts::OS, env::consts::ARCH);
    if (os, arch) != ("linux", "x86_64") {
        return Err(Error::UnsupportedPlatform(format!("{os} on {arch}")));
    }

    let cache = dirs::cache_dir().ok_or(Error::NoCache)?.join("joiner/testbed");
    let release = cache.join(release);
    if !is_complete(&release, packages) {
        let _lock = fs::create_dir_all(&cache)
            .and_then(|()| File::create(cache.join("lock")))
            .and_then(|file| file.lock().map(|()| file))
            .step(format!("lock {}", cache.display()))?;
        // Whoever held the lock before may have done the work.
        if !is_complete(&release, packages) {
            install(&cache, &release, packages)?;
        }
    }
    Ok(release)
}

fn is_complete(release: &Path, packages: &[Package]) -> bool {
    packages.iter().flat_map(|package| package.keep).all(|name| release.join(name).is_file())
}

/// Makes `release` appear complete or not at all.
fn install(cache: &Path, release: &Path, packages: &[Package]) -> Result<()> {
    let staging = Scratch::new_in(cache)?;
    let programs = staging.path().join("programs");

    let config = ChannelConfig::default_with_root_dir(cache.to_owned());
    let channel = Channel::from_str("conda-forge", &config).step("locate conda-forge")?;
    for package in packages {
        let url = format!("{}{}", channel.platform_url(Subdir::Linux64), package.file);
        let unpacked = staging.path().join(package.file);
        download(&url, package, &unpacked).map_err(|source| Error::Download { url, source })?;
        for name in package.keep {
            let from = unpacked.join(if name.contains('/') { "" } else { "bin" }).join(name);
            let to = programs.join(name);
            // A library's name is a symbolic link, so move the file that it points to.
            fs::create_dir_all(to.parent().unwrap_or(&programs))
                .and_then(|()| fs::rename(from.canonicalize()?, &to))
                .step(format!("take {name} from {}", package.file))?;
        }
    }
    // A cache cleaner may have left part of an earlier install.
    let _ = fs::remove_dir_all(release);
    fs::rename(&programs, release).step(format!("create {}", release.display()))
}

fn download(url: &str, package: &Package, destination: &Path) -> Result<(), BoxError> {
    let agent: ureq::Agent = ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_global(Some(Duration::from_secs(30 * 60)))
        .build()
        .into();
    let body = agent.get(url).call()?.into_body();

    let style = ProgressStyle::with_template("Downloading {msg} {wide_bar} {bytes}/{total_bytes}")?;
    let bar = body
        .content_length()
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style)
        .with_message(package.file)
        .with_finish(ProgressFinish::AndClear);
    let reader = bar.wrap_read(body.into_reader());
    let unpacked = if package.file.ends_with(".conda") {
        extract_conda_via_streaming(reader, destination)?
    } else {
        extract_tar_bz2(reader, destination)?
    };

    let actual: String = unpacked.sha256.iter().map(|byte| format!("{byte:02x}")).collect();
    if actual != package.sha256 {
        return Err(format!("its SHA-256 is {actual}, not the pinned {}", package.sha256).into());
    }
    Ok(())
}
