//! A process to be monitored, and the files that its code comes from.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use pltrace_monitor::Printable;
use procfs::process::{MMPermissions, MMapPath, Process};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::privileges;

pub struct Target {
    pub pid: u32,
    /// The component that it plays. Without one, it plays all that no other target does.
    pub component: Option<String>,
    /// Its executable, then its libraries.
    pub files: Vec<CodeFile>,
    /// Unlike the pid, this cannot come to mean another process.
    handle: OwnedFd,
}

pub struct CodeFile {
    /// As the target knows it. It may have been deleted or replaced since.
    pub path: PathBuf,
    pub file: File,
    pub identity: FileIdentity,
}

/// A device and an inode.
pub type FileIdentity = (u64, u64);

impl CodeFile {
    pub fn open(path: &Path, through: &Path) -> io::Result<Self> {
        let file = File::from(rustix::fs::open(through, READ_WITHOUT_WAITING, rustix::fs::Mode::empty())?);
        let metadata = file.metadata()?;
        Ok(Self { path: path.into(), file, identity: (metadata.dev(), metadata.ino()) })
    }

    /// Its name without the folder, safe to show.
    pub fn name(&self) -> String {
        Printable(self.path.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(" (deleted)"))
            .to_string()
    }
}

/// A path that a target chose could be a pipe or a terminal.
pub const READ_WITHOUT_WAITING: rustix::fs::OFlags = {
    use rustix::fs::OFlags;
    OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC)
};

impl Target {
    pub fn find(pid: u32, component: Option<String>) -> Result<Self> {
        let missing = || anyhow!("there is no process {pid}");
        let id = pid.try_into().ok().and_then(Pid::from_raw).ok_or_else(missing)?;
        let process = Process::new(id.as_raw_pid()).map_err(|_| missing())?;
        let leader = process.status().map_err(|_| missing())?.tgid;
        if leader != id.as_raw_pid() {
            bail!("{pid} is a thread; give its process, {leader}, which covers all of its threads");
        }
        if pid == std::process::id() {
            bail!("process {pid} is pltrace itself");
        }
        privileges::require()?;
        let mut target = Self {
            pid,
            component,
            files: Vec::new(),
            handle: pidfd_open(id, PidfdFlags::empty()).map_err(|_| missing())?,
        };
        target.files = target.mapped_files().map_err(|error| {
            match error.downcast_ref::<io::Error>().map(io::Error::kind) {
                _ if target.has_exited() => anyhow!("process {pid} has exited"),
                Some(io::ErrorKind::PermissionDenied) => anyhow!(
                    "permission denied: reading process {pid} needs CAP_SYS_PTRACE; run pltrace with sudo"
                ),
                _ => error.context(format!("cannot read the program of process {pid}")),
            }
        })?;
        Ok(target)
    }

    /// Opens each through `/proc`, which gives the very file that is mapped, in any mount namespace.
    fn mapped_files(&self) -> Result<Vec<CodeFile>> {
        let folder = self.folder()?;
        let executable = folder.join("exe");
        let mut files = vec![CodeFile::open(&executable.read_link()?, &executable)?];
        for mapping in Process::new_with_root(folder.clone())?.maps()? {
            if let (MMapPath::Path(path), true) =
                (&mapping.pathname, mapping.perms.contains(MMPermissions::EXECUTE))
            {
                let through =
                    folder.join(format!("map_files/{:x}-{:x}", mapping.address.0, mapping.address.1));
                // A mapping can vanish meanwhile, and opening a device could disturb it.
                if through.metadata().is_ok_and(|metadata| metadata.is_file()) {
                    files.push(CodeFile::open(path, &through)?);
                }
            }
        }
        let mut seen = std::collections::HashSet::new();
        files.retain(|file| seen.insert(file.identity));
        Ok(files)
    }

    /// The `/proc` folder of one of its threads. The main thread's goes blank if that exits first.
    pub fn folder(&self) -> Result<PathBuf> {
        let folders = self.threads()?.into_iter().map(|thread| PathBuf::from(format!("/proc/{thread}")));
        let has_program = |folder: &PathBuf| {
            !folder.join("exe").read_link().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        folders.into_iter().find(has_program).context("it is a kernel thread")
    }

    pub fn threads(&self) -> io::Result<Vec<u32>> {
        let entries = std::fs::read_dir(format!("/proc/{}/task", self.pid))?;
        Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
    }

    pub fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(self.handle.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    pub fn has_seccomp_filter(&self) -> bool {
        Process::new(self.pid as i32)
            .and_then(|process| process.status())
            .is_ok_and(|status| status.seccomp.is_some_and(|mode| mode != 0))
    }

    /// Whether an event of `component` comes from this one of `targets`.
    pub fn plays(&self, component: Option<&str>, targets: &[Self]) -> bool {
        match (component, self.component.as_deref()) {
            (None, _) => true,
            (Some(wanted), Some(own)) => wanted == own,
            (Some(_), None) => targets.iter().all(|other| other.component.as_deref() != component),
        }
    }
}
