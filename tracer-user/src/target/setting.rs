//! The file system as a target sees it.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::CodeFile;
use super::files::open_regular;

/// Opens the paths that are found in a target: inside its root, and with its rights.
#[derive(Clone)]
pub struct Root {
    folder: Arc<File>,
    owner: (Uid, Gid),
}

#[derive(Clone)]
pub struct Setting {
    pub root: Root,
    pub working_folder: PathBuf,
    /// From `LD_LIBRARY_PATH` and `LD_PRELOAD`.
    pub library_folders: Vec<PathBuf>,
    pub preloaded: Vec<PathBuf>,
}

/// A path to whatever a descriptor leads to.
pub fn through(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl Root {
    pub fn open(&self, path: &Path) -> io::Result<File> {
        self.as_owner(|| open_regular(self.find(path)?))
    }

    /// The paths in a folder, sorted.
    pub fn list(&self, folder: &Path) -> Vec<PathBuf> {
        let entries = self.as_owner(|| std::fs::read_dir(through(&self.find(folder)?)));
        let mut paths: Vec<_> =
            entries.into_iter().flatten().flatten().map(|entry| folder.join(entry.file_name())).collect();
        paths.sort();
        paths
    }

    /// Without opening it.
    pub fn find(&self, path: &Path) -> io::Result<File> {
        Ok(openat2(&self.folder, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT)?
            .into())
    }

    /// These ids belong to the thread alone, and only root can change them.
    fn as_owner<T>(&self, work: impl FnOnce() -> T) -> T {
        let (group, user) = (setfsgid(self.owner.1), setfsuid(self.owner.0));
        let result = work();
        _ = (setfsuid(user), setfsgid(group));
        result
    }
}

impl Setting {
    pub fn own() -> io::Result<Self> {
        let folder = std::env::current_dir().unwrap_or_default();
        Self::new(
            Path::new("/"),
            (Uid::effective(), Gid::effective()),
            folder,
            &std::env::vars_os().collect(),
        )
    }

    pub(super) fn new(
        root: &Path,
        owner: (Uid, Gid),
        working_folder: PathBuf,
        environment: &HashMap<OsString, OsString>,
    ) -> io::Result<Self> {
        let paths = |name: &str, separators: &[u8]| {
            let list = environment.get(OsStr::new(name)).map_or(&[][..], |list| list.as_bytes());
            let parts = list.split(|byte| separators.contains(byte)).filter(|part| !part.is_empty());
            parts.map(|part| OsStr::from_bytes(part).into()).collect()
        };
        let root = Root { folder: File::open(root)?.into(), owner };
        Ok(Self {
            root,
            working_folder,
            library_folders: paths("LD_LIBRARY_PATH", b":;"),
            preloaded: paths("LD_PRELOAD", b": "),
        })
    }

    pub fn open(&self, path: &Path) -> io::Result<CodeFile> {
        let path = self.working_folder.join(path);
        CodeFile::new(&path, self.root.open(&path)?)
    }
}
