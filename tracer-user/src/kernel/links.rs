//! Puts sites on as few links as it can, and makes each fire in the targets and their descendants alone.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use pltrace_common::kernel::{RETURN_COOKIE, SITE_BITS};

use super::members::{LISTINGS, Members};
use super::syscalls::{self, Reach};
use super::tracefs::Definitions;
use crate::target::Roles;

/// An instruction to probe.
pub struct Site {
    pub roles: Roles,
    /// By position among the plan's files.
    pub file: usize,
    pub offset: u64,
    /// Where in the file a counter is, which the kernel raises in each process for as long as it has the probe.
    pub semaphore: Option<u64>,
    pub kind: SiteKind,
    pub runs_muted: bool,
    pub first_op: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SiteKind {
    Plain,
    /// It fires when the function that starts here returns, through the kernel's trampoline.
    Return,
    /// It leaves something for another site, and so is installed after the others.
    Last,
}

impl Site {
    pub fn low_bits(&self) -> u32 {
        self.offset as u32 & ((1 << SITE_BITS) - 1)
    }
}

/// Groups the sites by link. Closing a link takes the kernel a tenth of a second, however many sites it has.
pub fn group(sites: &[Site]) -> Vec<Vec<&Site>> {
    let mut groups: Vec<Vec<&Site>> = Vec::new();
    for site in sites {
        let fits = |other: &&Site| {
            (other.roles, other.kind) == (site.roles, site.kind) && other.low_bits() != site.low_bits()
        };
        match groups.iter_mut().find(|group| group.iter().all(fits)) {
            Some(group) => group.push(site),
            None => groups.push(vec![site]),
        }
    }
    groups.sort_by_key(|group| group[0].kind);
    groups
}

pub struct Links {
    /// For each link, everything that keeps it open.
    descriptors: Vec<Vec<OwnedFd>>,
    definitions: Definitions,
    /// The roles whose probes are put in every process.
    everywhere: Roles,
}

impl Links {
    pub fn new(everywhere: Roles) -> Result<Self> {
        Ok(Self { descriptors: Vec::new(), definitions: Definitions::new()?, everywhere })
    }

    pub fn len(&self) -> usize {
        self.descriptors.len()
    }

    pub fn open(
        &mut self,
        program: BorrowedFd,
        group: &[&Site],
        files: &[Arc<File>],
        members: &Members,
    ) -> Result<()> {
        let number = self.len();
        self.descriptors.push(Vec::new());
        let defined = self.definitions.add(number, group.iter().map(|site| (&*files[site.file], *site)));
        defined.context("cannot define a probe; the kernel needs CONFIG_UPROBE_EVENTS")?;
        let cookie = number as u64 | if group[0].kind == SiteKind::Return { RETURN_COOKIE } else { 0 };
        let (id, descriptors) = (self.definitions.id(number)?, &mut self.descriptors[number]);
        if group[0].roles & self.everywhere != 0 {
            let probe = syscalls::open_probe(id, Reach::Everywhere).context("cannot install the probes")?;
            descriptors.push(syscalls::link(program, probe.as_fd(), cookie)?);
            return Ok(());
        }
        // One thread's event makes the probe fire in its whole process, but a child inherits only from the thread
        // that forked it. So every thread gets one.
        let mut covered = HashSet::new();
        for _ in 0..LISTINGS {
            let fresh: Vec<_> = members
                .threads_with(group[0].roles)
                .into_iter()
                .filter(|&thread| covered.insert(thread))
                .collect();
            for &thread in &fresh {
                match open_for_thread(id, thread, (program, cookie), descriptors) {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    opened => opened.with_context(|| format!("cannot probe thread {thread}"))?,
                }
            }
            if fresh.is_empty() {
                break;
            }
        }
        Ok(())
    }
}

fn open_for_thread(
    id: u64,
    thread: u32,
    (program, cookie): (BorrowedFd, u64),
    descriptors: &mut Vec<OwnedFd>,
) -> std::io::Result<()> {
    // The program hangs on an event of its own, which no child copies.
    if descriptors.is_empty() {
        descriptors.push(syscalls::link(
            program,
            syscalls::open_probe(id, Reach::Process(thread))?.as_fd(),
            cookie,
        )?);
    }
    descriptors.push(syscalls::open_probe(id, Reach::Descendants(thread))?);
    Ok(())
}

impl Drop for Links {
    /// The kernel waits for running probes once for each link, and some of those waits can overlap.
    fn drop(&mut self) {
        std::thread::scope(|scope| {
            self.descriptors.drain(..).for_each(|link| _ = scope.spawn(move || drop(link)))
        });
    }
}
