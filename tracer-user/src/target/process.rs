//! A running process, as `/proc` shows it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use procfs::process::{MMPermissions, MMapPath, Status};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::{CodeFile, FileIdentity, Setting};

pub struct Process {
    pub pid: u32,
    /// Unlike the pid, this cannot come to mean another process.
    handle: OwnedFd,
}

impl Process {
    pub fn find(pid: u32) -> Result<Self> {
        let missing = || anyhow!("there is no process {pid}");
        let id = pid.try_into().ok().and_then(Pid::from_raw).ok_or_else(missing)?;
        let status = procfs::process::Process::new(id.as_raw_pid()).and_then(|process| process.status());
        let leader = status.map_err(|_| missing())?.tgid;
        if leader != id.as_raw_pid() {
            bail!("{pid} is a thread; give its process, {leader}, which covers all of its threads");
        }
        if pid == std::process::id() {
            bail!("process {pid} is pltrace itself");
        }
        Ok(Self { pid, handle: pidfd_open(id, PidfdFlags::empty()).map_err(|_| missing())? })
    }

    pub fn all() -> io::Result<Vec<u32>> {
        numbers_in("/proc")
    }

    /// The pids of the processes that run an executable.
    pub fn all_of(executable: FileIdentity) -> io::Result<Vec<u32>> {
        Ok(Self::all()?.into_iter().filter(|&pid| Self::runs(pid, executable)).collect())
    }

    pub fn runs(pid: u32, executable: FileIdentity) -> bool {
        Self::executable(pid).is_some_and(|(_, own)| own == executable)
    }

    /// With a path that leads to it while the process lives.
    pub fn executable(pid: u32) -> Option<(PathBuf, FileIdentity)> {
        let link = folder(pid).ok()?.join("exe");
        link.metadata().ok().map(|metadata| (link, metadata.into()))
    }

    pub fn threads(pid: u32) -> io::Result<Vec<u32>> {
        numbers_in(&format!("/proc/{pid}/task"))
    }

    /// The pid of a thread's process.
    pub fn of_thread(thread: u32) -> Option<u32> {
        status(thread).map(|status| status.tgid as u32)
    }

    pub fn has_thread(pid: u32, thread: u32) -> bool {
        std::path::Path::new(&format!("/proc/{pid}/task/{thread}")).exists()
    }

    /// The main thread, unless that has exited first.
    pub fn living_thread(pid: u32) -> Result<u32> {
        let others = std::iter::once_with(|| Self::threads(pid).unwrap_or_default()).flatten();
        let has_program = |thread: &u32| {
            !std::fs::read_link(format!("/proc/{thread}/exe"))
                .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        [pid].into_iter().chain(others).find(has_program).context("it is a kernel thread")
    }

    /// Those of one thread, the oldest first.
    pub fn children(thread: u32) -> Vec<u32> {
        let listed =
            std::fs::read_to_string(format!("/proc/{thread}/task/{thread}/children")).unwrap_or_default();
        listed.split_whitespace().filter_map(|child| child.parse().ok()).collect()
    }

    /// A thread's id in its own pid namespace.
    pub fn id_inside(thread: u32) -> Option<u32> {
        status(thread)?.nspid?.last().map(|&id| id as u32)
    }

    /// Whether that user, if there is one, started it.
    pub fn is_of(pid: u32, user: Option<u32>) -> bool {
        user.is_none_or(|user| status(pid).is_some_and(|status| status.ruid == user))
    }

    /// Whether it has been killed, or has exited.
    pub fn is_dying(pid: u32) -> bool {
        let is_killed = |status: Status| (status.sigpnd | status.shdpnd) >> (libc::SIGKILL - 1) & 1 == 1;
        Self::living_thread(pid).ok().and_then(status).is_none_or(is_killed)
    }

    pub fn has_exited(&self) -> bool {
        self.exits_within(Duration::ZERO)
    }

    pub fn exits_within(&self, patience: Duration) -> bool {
        let patience = PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.handle.as_fd(), PollFlags::POLLIN)], patience) == Ok(1)
    }

    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        Ok(pidfd_send_signal(&self.handle, signal)?)
    }

    /// Its executable and the libraries that it has loaded, and how it sees the file system.
    pub fn inspect(&self) -> Result<(Vec<CodeFile>, Setting)> {
        let (pid, inspected) = (self.pid, self.read_files());
        let is_denied = |error: &anyhow::Error| {
            error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
        };
        match inspected {
            _ if self.has_exited() => bail!("process {pid} has exited"),
            Err(error) if is_denied(&error) => {
                bail!("permission denied: reading process {pid} needs CAP_SYS_PTRACE; run pltrace with sudo")
            }
            inspected => inspected.with_context(|| format!("cannot read the program of process {pid}")),
        }
    }

    /// `/proc` gives the very file that is mapped, in any mount namespace, even if it has been deleted.
    fn read_files(&self) -> Result<(Vec<CodeFile>, Setting)> {
        let folder = folder(self.pid)?;
        let (executable, process) =
            (folder.join("exe"), procfs::process::Process::new_with_root(folder.clone())?);
        let mut files = vec![CodeFile::open(&executable.read_link()?, &executable)?];
        let (status, working_folder) = (process.status()?, folder.join("cwd").read_link()?);
        let owner = (status.fuid.into(), status.fgid.into());
        let setting = Setting::new(
            &folder.join("root"),
            owner,
            working_folder,
            &process.environ()?.into_iter().collect(),
        )?;
        for mapping in
            process.maps()?.into_iter().filter(|mapping| mapping.perms.contains(MMPermissions::EXECUTE))
        {
            let MMapPath::Path(path) = &mapping.pathname else { continue };
            let through = folder.join(format!("map_files/{:x}-{:x}", mapping.address.0, mapping.address.1));
            // A mapping can vanish meanwhile, and only root may open one this way.
            CodeFile::open(path, &through)
                .or_else(|_| setting.open(path))
                .into_iter()
                .for_each(|file| file.add_to(&mut files));
        }
        Ok((files, setting))
    }
}

/// The `/proc` folder of one of its threads. The main thread's goes blank if that exits first.
fn folder(pid: u32) -> Result<PathBuf> {
    Ok(format!("/proc/{}", Process::living_thread(pid)?).into())
}

fn status(thread: u32) -> Option<Status> {
    procfs::process::Process::new(thread as i32).and_then(|thread| thread.status()).ok()
}

impl AsFd for Process {
    /// It becomes readable when the process exits.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

fn numbers_in(folder: &str) -> io::Result<Vec<u32>> {
    Ok(std::fs::read_dir(folder)?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect())
}
