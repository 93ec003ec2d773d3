//! The eBPF path: loads the probes, runs fetch plans at their sites, and hands over the records.
//! It knows nothing of specs or of debug information.

mod abilities;
mod btf;
mod leases;
mod links;
mod members;
mod programs;
mod ring;
mod syscalls;
mod tracefs;

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData, RingBuf};
use aya_log::EbpfLogger;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pltrace_common::kernel::{Call, DOZING, ENABLED, LOST, RUNS_MUTED, SITE_BITS};
use pltrace_common::plan::{KEPT_VALUES, Op};
use pltrace_monitor::Time;

pub use self::abilities::{Abilities, OLDEST_KERNEL};
pub use self::leases::Lease;
use self::links::Links;
pub use self::links::{Site, SiteKind};
use self::members::Members;
use self::programs::{Capacity, Shared, take_map};
use self::ring::Ring;
pub use self::tracefs::{check_tracefs, sweep};
use crate::clock;
use crate::target::{Roles, Target};

/// Room for the files that targets come to run later.
const SPARE_LINKS: usize = 64;
const SPARE_OPS: usize = 1 << 16;

/// After this many exits, the calls that those processes never returned from are dropped.
const EXITS_BETWEEN_SWEEPS: usize = 1024;

/// Everything that the kernel is to do. It only ever grows.
#[derive(Default)]
pub struct Plan {
    pub files: Vec<Arc<File>>,
    pub sites: Vec<Site>,
    /// The sites' operations, one after another. No site starts at position zero.
    pub ops: Vec<Op>,
}

pub struct Probes {
    links: Option<Links>,
    /// By file. Some file systems have none.
    leases: Vec<Option<Lease>>,
    capacity: Capacity,
    /// How many of the plan's sites and operations the kernel has.
    installed: (usize, usize),
    /// The roles that have inherited probes, each since a time.
    following: Vec<(Roles, Time)>,
    everywhere: Roles,
    /// A process of an executable can start at any time.
    is_endless: bool,
    ring: Ring,
    ring_map: RingBuf<MapData>,
    switches: Array<MapData, u64>,
    sites: Array<MapData, u32>,
    ops: Array<MapData, Shared<Op>>,
    calls: HashMap<MapData, Shared<Call>, [u64; KEPT_VALUES]>,
    members: Members,
    diagnostics: EbpfLogger<&'static dyn log::Log>,
    /// Watermarks that hold once the ring has been read up to their position.
    pending: VecDeque<(u64, Watermark)>,
    /// The last drain found the ring empty, so nothing was lost after it had looked.
    was_quiet: bool,
    programs: Ebpf,
}

#[derive(Clone, Copy)]
pub struct Watermark {
    pub time: Time,
    pub lost: u64,
    pub has_targets: bool,
}

fn codes(ops: &[Op]) -> u64 {
    ops.iter().fold(0, |codes, op| codes | 1 << op.code as u8)
}

pub fn check_types(abilities: Abilities) -> Result<()> {
    btf::offsets(abilities).map(drop)
}

/// Whether the kernel takes the eBPF programs, with every operation.
pub fn check_programs(abilities: Abilities) -> Result<()> {
    programs::load(&Capacity { ring_bytes: 1 << 20, links: 1, ops: 1, codes: u64::MAX }, 0, abilities)
        .map(drop)
}

impl Probes {
    /// Installs the probes, muted. `later_codes` has a bit for each further operation that later sites can use.
    pub fn attach(plan: &Plan, targets: &[Target], ring_bytes: u32, later_codes: u64) -> Result<Self> {
        let abilities = Abilities::current()?;
        abilities.require()?;
        // Each link takes a descriptor for each thread.
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

        let capacity = Capacity {
            ring_bytes,
            links: links::group(&plan.sites).len() + SPARE_LINKS,
            ops: plan.ops.len() + SPARE_OPS,
            codes: codes(&plan.ops) | later_codes,
        };
        let executable_roles = targets
            .iter()
            .filter(|target| target.process.is_none())
            .fold(0, |roles, target| roles | target.role);
        let mut programs = programs::load(&capacity, executable_roles, abilities)
            .context("cannot load the eBPF programs; `pltrace doctor` may say why")?;
        let (ring_map, everywhere) =
            (take_map::<RingBuf<_>>(&mut programs, "RING")?, abilities.roles_probed_everywhere(targets));
        let mut probes = Self {
            links: Some(Links::new(everywhere)?),
            leases: Vec::new(),
            capacity,
            installed: (0, 0),
            following: Vec::new(),
            everywhere,
            is_endless: executable_roles != 0,
            ring: Ring::new(ring_map.as_fd(), ring_bytes)?,
            ring_map,
            switches: take_map(&mut programs, "SWITCHES")?,
            sites: take_map(&mut programs, "SITES")?,
            ops: take_map(&mut programs, "OPS")?,
            calls: take_map(&mut programs, "CALLS")?,
            members: Members::new(
                take_map(&mut programs, "MEMBERS")?,
                take_map(&mut programs, "EXECUTABLES")?,
            ),
            diagnostics: EbpfLogger::init(&mut programs)?,
            pending: VecDeque::new(),
            was_quiet: false,
            programs,
        };
        targets.iter().try_for_each(|target| probes.members.add(target))?;
        probes.extend(plan)?;
        Ok(probes)
    }

    /// Installs what has been added to the plan.
    pub fn extend(&mut self, plan: &Plan) -> Result<()> {
        let (sites, ops) = std::mem::replace(&mut self.installed, (plan.sites.len(), plan.ops.len()));
        let (Some(links), groups) = (&mut self.links, links::group(&plan.sites[sites..])) else {
            return Ok(());
        };
        let fits = plan.ops.len() <= self.capacity.ops && links.len() + groups.len() <= self.capacity.links;
        ensure!(
            fits && codes(&plan.ops[ops..]) & !self.capacity.codes == 0,
            "a file that a target came to run has the spec's events, but cannot be probed now"
        );
        (0..)
            .zip(&plan.ops)
            .skip(ops)
            .try_for_each(|(position, &op)| self.ops.set(position, Shared(op), 0))?;
        let fresh = &plan.files[self.leases.len()..];
        self.leases.extend(fresh.iter().map(|file| Lease::take(file).ok()));
        let probe = self.programs.program("probe").context("the eBPF object has no probe")?.fd()?;
        for group in groups {
            for site in &group {
                let entry = site.first_op | if site.runs_muted { RUNS_MUTED } else { 0 };
                self.sites.set((links.len() as u32) << SITE_BITS | site.low_bits(), entry, 0)?;
            }
            links.open(probe.as_fd(), &group, &plan.files, &self.members)?;
            self.following
                .extend((group[0].roles & self.everywhere == 0).then(|| (group[0].roles, clock::now())));
        }
        Ok(())
    }

    /// Whether a process with these roles depended on inherited probes at that time.
    pub fn was_following(&self, roles: Roles, time: Time) -> bool {
        self.following.iter().any(|&(followed, since)| followed & roles != 0 && since < time)
    }

    pub fn is_member(&self, pid: u32) -> bool {
        self.members.roles(pid) != 0
    }

    pub fn set_enabled(&mut self, enabled: bool) -> Result<()> {
        Ok(self.switches.set(ENABLED, u64::from(enabled), 0)?)
    }

    /// Has the next record wake the reader.
    pub fn doze(&mut self) -> Result<()> {
        Ok(self.switches.set(DOZING, 1, 0)?)
    }

    pub fn wake_descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.ring_map.as_fd()].into_iter().chain(self.members.gate())
    }

    /// Decides on the processes that are held at their `exec`.
    pub fn admit(&mut self) {
        self.members.admit();
    }

    /// Passes on the finished records, and returns the latest watermark that they make good.
    pub fn drain(&mut self, take: impl FnMut(&[u8])) -> Result<Option<Watermark>> {
        self.diagnostics.flush();
        // A writer reserves before it stamps, so whatever is stamped before this time is before this position.
        let has_targets = self.is_endless || !self.members.is_empty();
        let watermark = Watermark { time: clock::now(), lost: self.switches.get(&LOST, 0)?, has_targets };
        let end = self.ring.reserved();
        self.pending.push_back((end, watermark));
        self.was_quiet = self.ring.position() == end;
        self.ring.read(end, take);
        let reached =
            std::iter::from_fn(|| self.pending.pop_front_if(|(end, _)| *end <= self.ring.position()));
        Ok(reached.last().map(|(_, watermark)| watermark))
    }

    /// A watermark that takes no system call, if nothing has happened since the last.
    pub fn quiet_until(&self) -> Option<Time> {
        Some(clock::now()).filter(|_| self.was_quiet && self.ring.reserved() == self.ring.position())
    }

    /// `exits` counts those since the last time that this did anything.
    pub fn forget_calls_of_the_dead(&mut self, exits: &mut usize) {
        if *exits >= EXITS_BETWEEN_SWEEPS {
            // A key that goes meanwhile makes the listing start again, so its length is bounded.
            let keys = self.calls.keys().take(1 << 19).flatten();
            let abandoned: Vec<_> = keys.filter(|call| !self.is_member(call.0.pid)).collect();
            abandoned.iter().for_each(|call| _ = self.calls.remove(call));
            *exits = 0;
        }
    }

    /// Makes the processes of a further executable targets.
    pub fn include(&mut self, target: &Target) -> Result<()> {
        self.members.add(target)
    }

    /// Whether someone waits to write to a probed file.
    pub fn hold_up_a_writer(&self) -> bool {
        self.leases.iter().flatten().any(Lease::is_awaited)
    }

    pub fn detach(&mut self) {
        self.members.open_gate();
        self.links = None;
        self.leases.clear();
    }
}
