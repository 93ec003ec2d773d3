//! Puts sites on as few links as it can, and makes each fire in the targets and their descendants alone.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail};
use pltrace_common::kernel::{RETURN_COOKIE, SITE_BITS};

use super::syscalls;
use super::tracefs::Definitions;
use crate::target::Target;

/// How often a target's threads are listed again, in case new ones appeared meanwhile.
const LISTINGS: usize = 8;

/// An instruction to probe.
pub struct Site {
    /// The targets that it is for, by position.
    pub targets: Vec<usize>,
    /// By position among the plan's files.
    pub file: usize,
    pub offset: u64,
    /// The probe fires when the function that starts here returns, through the kernel's trampoline.
    pub is_return: bool,
    pub first_op: u32,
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
            other.targets == site.targets
                && other.is_return == site.is_return
                && other.low_bits() != site.low_bits()
        };
        match groups.iter_mut().find(|group| group.iter().all(fits)) {
            Some(group) => group.push(site),
            None => groups.push(vec![site]),
        }
    }
    groups
}

pub struct Links {
    /// For each link, everything that keeps it open.
    descriptors: Vec<Vec<OwnedFd>>,
    definitions: Definitions,
}

impl Links {
    pub fn open(
        program: BorrowedFd,
        groups: &[Vec<&Site>],
        files: &[File],
        targets: &[Target],
    ) -> Result<Self> {
        let mut links = Self { descriptors: Vec::new(), definitions: Definitions::new()? };
        for (number, group) in groups.iter().enumerate() {
            for site in group {
                let defined = links.definitions.add(number, &files[site.file], site.offset, site.is_return);
                defined.context("cannot define a probe; the kernel needs CONFIG_UPROBE_EVENTS")?;
            }
            let cookie = number as u64 | if group[0].is_return { RETURN_COOKIE } else { 0 };
            let (id, mut descriptors) = (links.definitions.id(number)?, Vec::new());
            for target in group[0].targets.iter().map(|&target| &targets[target]) {
                open_in(target, id, (program, cookie), &mut descriptors)
                    .with_context(|| format!("cannot probe process {}", target.pid))?;
            }
            links.descriptors.push(descriptors);
        }
        Ok(links)
    }
}

/// One thread's event makes the probe fire in its whole process, but a child inherits only from the thread
/// that forked it. So every thread gets one.
fn open_in(
    target: &Target,
    id: u64,
    (program, cookie): (BorrowedFd, u64),
    descriptors: &mut Vec<OwnedFd>,
) -> Result<()> {
    let (mut covered, before) = (HashSet::new(), descriptors.len());
    for _ in 0..LISTINGS {
        let fresh: Vec<_> = target
            .threads()
            .unwrap_or_default()
            .into_iter()
            .filter(|&thread| covered.insert(thread))
            .collect();
        for &thread in &fresh {
            match open_for_thread(id, thread, (program, cookie), descriptors) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                opened => opened?,
            }
        }
        if fresh.is_empty() {
            break;
        }
    }
    if descriptors.len() == before || target.has_exited() {
        bail!("it has exited");
    }
    Ok(())
}

fn open_for_thread(
    id: u64,
    thread: u32,
    (program, cookie): (BorrowedFd, u64),
    descriptors: &mut Vec<OwnedFd>,
) -> std::io::Result<()> {
    // The program hangs on an event of its own, which no child copies.
    if descriptors.is_empty() {
        descriptors.push(syscalls::link(program, syscalls::open_probe(id, thread, false)?.as_fd(), cookie)?);
    }
    descriptors.push(syscalls::open_probe(id, thread, true)?);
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
