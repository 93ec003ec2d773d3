//! A file that a target's code comes from.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pltrace_monitor::Printable;
use rustix::fs::{Mode, OFlags};

#[derive(Clone)]
pub struct CodeFile {
    /// As the target knows it. It may have been deleted or replaced since.
    pub path: PathBuf,
    pub file: Arc<File>,
    pub identity: FileIdentity,
}

/// It leaves out the device, which for one file can differ between an overlay, a subvolume and the kernel's view.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FileIdentity {
    pub inode: u64,
    pub size: u64,
    modified: (i64, i64),
}

impl From<Metadata> for FileIdentity {
    fn from(metadata: Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            size: metadata.size(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }
}

impl CodeFile {
    pub fn open(path: &Path, through: &Path) -> io::Result<Self> {
        Self::new(
            path,
            open_regular(rustix::fs::open(through, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into())?,
        )
    }

    pub(super) fn new(path: &Path, file: File) -> io::Result<Self> {
        let path = path.to_str().and_then(|text| text.strip_suffix(" (deleted)")).map_or(path, Path::new);
        Ok(Self { path: path.into(), identity: file.metadata()?.into(), file: file.into() })
    }

    /// Its name without the folder, safe to show.
    pub fn name(&self) -> String {
        Printable(&self.path.file_name().unwrap_or_default().to_string_lossy()).to_string()
    }

    /// Unless it is there.
    pub fn add_to(self, files: &mut Vec<Self>) {
        if files.iter().all(|known| known.identity != self.identity) {
            files.push(self);
        }
    }
}

/// Opens what a path led to. A target could have put a pipe or a device there, and opening that has effects.
pub(super) fn open_regular(found: File) -> io::Result<File> {
    match found.metadata()?.is_file() {
        true => File::open(super::setting::through(&found)),
        false => Err(io::Error::other("it is not a regular file")),
    }
}
