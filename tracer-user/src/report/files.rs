//! The files that pltrace writes. They hold the target's data, so only their owner may read them.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::privileges::Identity;

/// Under sudo, a new file belongs to the user who ran it, who can then check it without privileges.
pub fn create(path: &Path) -> Result<File> {
    let created = match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
        }
        Ok(file) => {
            if let Ok(Some(Identity { user, .. })) = Identity::invoking() {
                // Some file systems have no owners.
                _ = fchown(&file, Some(user.uid.as_raw()), Some(user.gid.as_raw()));
            }
            Ok(file)
        }
        failed => failed,
    };
    created.with_context(|| format!("cannot write {}", path.display()))
}

/// With those above it, unless it is there.
pub fn create_folder(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot create {}", path.display()))
}

/// Fails if an output would overwrite an input or another output.
pub fn keep_apart<'a>(mut used: Vec<PathBuf>, outputs: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    let identity = |path: &Path| {
        path.metadata()
            .ok()
            .filter(|metadata| metadata.is_file())
            .map(|metadata| (metadata.dev(), metadata.ino()))
    };
    let is_same = |left: &Path, right: &Path| match left.exists() {
        true => identity(left).is_some() && identity(left) == identity(right),
        false => std::path::absolute(left).ok() == std::path::absolute(right).ok(),
    };
    used.iter_mut().filter(|path| *path == Path::new("-")).for_each(|path| *path = "/dev/stdin".into());
    for output in outputs {
        if used.iter().any(|other| is_same(other, output)) {
            bail!("{} is already used by this command, and would be overwritten", output.display());
        }
        used.push(output.clone());
    }
    Ok(())
}
