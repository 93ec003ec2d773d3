//! A file of lines that several processes append to, and that can be renamed, removed or truncated meanwhile.

use std::fs::File;
use std::io::{Result, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub struct RotatedFile {
    pub path: PathBuf,
    file: File,
}

impl RotatedFile {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            file: File::options().read(true).append(true).create(true).mode(0o600).open(path)?,
        })
    }

    pub fn append(&mut self, lines: &[u8]) -> Result<()> {
        let own = self.file.metadata()?;
        if !self.path.metadata().is_ok_and(|found| (found.dev(), found.ino()) == (own.dev(), own.ino())) {
            self.sync()?;
            *self = Self::open(&self.path)?;
        }
        // A full disk or a crash can have left half a line. The lock keeps a line that is being written from looking so.
        self.file.lock()?;
        let mut last = [b'\n'];
        let read =
            self.file.metadata().and_then(|own| self.file.read_at(&mut last, own.len().saturating_sub(1)));
        let mend = read.and_then(|_| self.file.write_all(if last == *b"\n" { b"" } else { b"\n" }));
        mend.and_then(|()| self.file.write_all(lines)).and(self.file.unlock())
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data()
    }
}
