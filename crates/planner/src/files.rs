//! Finds and reads the files of `--filename`, as kubectl does.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use cloudprovider::manifests::{self, Object};
use lifecycle_api::ApiVersion;
use lifecycle_core::text::one_line;
use walkdir::WalkDir;

use crate::limits::Limits;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// The objects of all files, each with its file.
pub(crate) struct Files {
    pub(crate) objects: Vec<(Arc<Path>, Object)>,
    pub(crate) limits: Limits,
}

/// A directory's names may be anyone's text.
fn shown(path: &Path) -> String {
    one_line(&path.to_string_lossy(), 500)
}

/// Where an object is, for an error.
pub(crate) fn place(file: &Path, object: &Object) -> String {
    let [kind, name] = [object.kind(), object.name()].map(|text| one_line(text, 253));
    format!("{}: {kind} {name}", shown(file))
}

impl Files {
    pub(crate) fn read(named: &[PathBuf], is_recursive: bool) -> Result<Self> {
        let (mut limits, mut files, mut objects) = (Limits::default(), Vec::new(), Vec::new());
        for path in named {
            if path != Path::new("-") && path.is_dir() {
                files.extend(list(path, is_recursive, &mut limits).with_context(|| shown(path))?);
            } else {
                files.push(path.clone());
            }
        }
        if let Some(first) = named.first().filter(|_| files.is_empty()) {
            let hint = if is_recursive { "" } else { "; -R also reads its subdirectories" };
            return Err(anyhow!("{} has no .yaml, .yml or .json file{hint}", shown(first)));
        }
        for file in files.into_iter().map(Arc::<Path>::from) {
            let path = if *file == *Path::new("-") { Path::new("/dev/stdin") } else { &file };
            let found =
                manifests::read(path).map_err(|error| anyhow!("{} {error}", shown(&file)))?;
            found.iter().try_for_each(|it| check_kind(it).with_context(|| place(&file, it)))?;
            let size = found.iter().map(Object::size).sum();
            limits.bytes.spend(size).with_context(|| shown(&file))?;
            objects.extend(found.into_iter().map(|object| (file.clone(), object)));
        }
        Ok(Self { objects, limits })
    }

    pub(crate) fn has(&self, kind: &str) -> bool {
        self.objects.iter().any(|(_, object)| object.kind() == kind)
    }
}

/// A pool whose kind is mistyped would otherwise be skipped among the kinds that make no pods.
fn check_kind(object: &Object) -> Result<()> {
    let mut kinds = ApiVersion::ALL.iter().map(|it| it.pool_kind());
    let meant = kinds.find(|it| it.eq_ignore_ascii_case(object.kind()) && *it != object.kind());
    meant.map_or(Ok(()), |kind| Err(anyhow!("write its kind as {kind}")))
}

/// The manifests in `directory`, by name. Links to directories are not followed, so none can loop.
fn list(directory: &Path, is_recursive: bool, limits: &mut Limits) -> Result<Vec<PathBuf>> {
    let (depth, mut found) = (if is_recursive { usize::MAX } else { 1 }, Vec::new());
    for entry in WalkDir::new(directory).min_depth(1).max_depth(depth) {
        limits.entries.spend(1)?;
        let path = entry.map_err(|error| anyhow!(one_line(&error.to_string(), 1000)))?.into_path();
        if !path.extension().is_some_and(|it| EXTENSIONS.iter().any(|known| it == *known)) {
            continue;
        }
        let target = path.metadata().with_context(|| format!("{} cannot be read", shown(&path)))?;
        if !target.is_dir() {
            // Opening a pipe would wait for ever.
            ensure!(target.is_file(), "{} is not a regular file", shown(&path));
            limits.listed_bytes.spend(target.len().try_into().unwrap_or(usize::MAX))?;
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}
