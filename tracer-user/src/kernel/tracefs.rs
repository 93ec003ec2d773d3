//! Defines probes in tracefs, the only way to get one probe that covers many sites and follows children.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use super::{Site, SiteKind};

/// A group of probe definitions, which are removed when it is dropped.
pub struct Definitions {
    root: OwnedFd,
    group: String,
    /// A definition outlives its process and keeps its file's mount busy, so this removes it if pltrace is killed.
    sweeper: Child,
}

/// A mount of our own, which is attached nowhere and vanishes with its descriptor.
fn mount() -> Result<OwnedFd> {
    let mounted = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC).and_then(|system| {
        fsconfig_create(&system)?;
        fsmount(&system, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
    });
    mounted.context("cannot mount tracefs, which needs CAP_SYS_ADMIN in the host's user namespace")
}

fn open(root: &OwnedFd, path: &str, flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::openat(root, path, flags | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// Opened without `APPEND`, or with `TRUNC`, this file could lose other tools' probes.
fn command(root: &OwnedFd, line: &str) -> io::Result<()> {
    open(root, "uprobe_events", OFlags::WRONLY | OFlags::APPEND)?.write_all(format!("{line}\n").as_bytes())
}

fn remove_group(root: &OwnedFd, group: &str) -> io::Result<()> {
    match command(root, &format!("-:{group}/")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

pub fn check_tracefs() -> Result<()> {
    let opened = open(&mount()?, "uprobe_events", OFlags::WRONLY | OFlags::APPEND);
    opened.map(drop).context("cannot define uprobes; the kernel needs CONFIG_UPROBE_EVENTS")
}

impl Definitions {
    pub fn new() -> Result<Self> {
        let (root, group) =
            (mount()?, format!("pltrace_{}_{}", std::process::id(), crate::clock::now().nanos));
        let mut sweeper = Command::new("/proc/self/exe");
        sweeper.arg0("pltrace").args(["sweep", &group]).process_group(0).current_dir("/");
        let sweeper = sweeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { root, group, sweeper })
    }

    /// Defines probe number `probe`.
    pub fn add<'a>(&self, probe: usize, sites: impl Iterator<Item = (&'a File, &'a Site)>) -> io::Result<()> {
        let line = |(file, site): (&File, &Site)| {
            let kind = if site.kind == SiteKind::Return { 'r' } else { 'p' };
            let semaphore = site.semaphore.map(|offset| format!("({offset:#x})")).unwrap_or_default();
            format!(
                "{kind}:{}/probe{probe} /proc/self/fd/{}:{:#x}{semaphore}",
                self.group,
                file.as_raw_fd(),
                site.offset
            )
        };
        command(&self.root, &sites.map(line).collect::<Vec<_>>().join("\n"))
    }

    /// The number by which `perf_event_open` knows a probe.
    pub fn id(&self, probe: usize) -> Result<u64> {
        let mut id = String::new();
        open(&self.root, &format!("events/{}/probe{probe}/id", self.group), OFlags::RDONLY)?
            .read_to_string(&mut id)?;
        Ok(id.trim().parse()?)
    }
}

impl Drop for Definitions {
    fn drop(&mut self) {
        if remove_group(&self.root, &self.group).is_ok() && self.sweeper.kill().is_ok() {
            _ = self.sweeper.wait();
        }
    }
}

/// The sweeper's whole life: wait until pltrace's end of the pipe closes, then remove what it left.
pub fn sweep(group: &str) -> Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let root = mount()?;
    // The kernel takes a while to close each of a dead process's probes.
    for _ in 0..3000 {
        match remove_group(&root, group) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                std::thread::sleep(Duration::from_millis(20))
            }
            removed => return Ok(removed?),
        }
    }
    anyhow::bail!("the probes of {group} are still in use")
}
