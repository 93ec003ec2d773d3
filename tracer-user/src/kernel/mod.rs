//! The eBPF path: loads the probes, runs fetch plans at their sites, and hands over the records.
//! It knows nothing of specs or of debug information.

mod btf;
mod links;
mod ring;
mod syscalls;
mod tracefs;

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail};
use aya::maps::{Array, HashMap, Map, MapData, RingBuf};
use aya::programs::{RawTracePoint, UProbe};
use aya::util::KernelVersion;
use aya::{Ebpf, EbpfLoader, Pod, VerifierLogLevel};
use aya_log::EbpfLogger;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pltrace_common::kernel::{ENABLED, LOST, SITE_BITS, Settings};
use pltrace_common::plan::{Code, Op};
use pltrace_monitor::Time;

use self::links::Links;
pub use self::links::Site;
use self::ring::Ring;
pub use self::tracefs::sweep;
use crate::clock;
use crate::target::Target;

static OBJECT: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/assets/pltrace.bpf.o"));

/// The first kernel whose perf events can be inherited without being swapped between processes.
const OLDEST_KERNEL: KernelVersion = KernelVersion::new(6, 12, 0);

/// The kernel's `PROC_PID_INIT_INO`.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Calls that have been entered and whose return is awaited. Each one more is a counted loss.
const MAX_OPEN_CALLS: u32 = 1 << 18;

/// Everything that the kernel is to do.
pub struct Plan {
    pub files: Vec<File>,
    pub sites: Vec<Site>,
    /// The sites' operations, one after another. No site starts at position zero.
    pub ops: Vec<Op>,
}

pub struct Probes {
    links: Option<Links>,
    ring: Ring,
    ring_map: RingBuf<MapData>,
    switches: Array<MapData, u64>,
    members: HashMap<MapData, u32, u8>,
    diagnostics: EbpfLogger<&'static dyn log::Log>,
    /// Watermarks that hold once the ring has been read up to their position.
    pending: VecDeque<(u64, Watermark)>,
    _programs: Ebpf,
}

#[derive(Clone, Copy)]
pub struct Watermark {
    pub time: Time,
    pub lost: u64,
    pub has_targets: bool,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Shared<T>(T);

// SAFETY: the structure has no padding, and is only ever written to the kernel.
unsafe impl Pod for Shared<Op> {}
// SAFETY: the structure is plain numbers, with no padding.
unsafe impl Pod for Shared<Settings> {}

impl Probes {
    /// Installs the probes, muted.
    pub fn attach(plan: &Plan, targets: &[Target], ring_bytes: u32) -> Result<Self> {
        let version = KernelVersion::current()?;
        if version < OLDEST_KERNEL {
            bail!("probing needs Linux {OLDEST_KERNEL} or later, but this is {version}");
        }
        // Each link takes a descriptor for each thread.
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

        let groups = links::group(&plan.sites);
        let mut programs = load(plan, &groups, ring_bytes).context("cannot load the eBPF programs")?;
        let probe = programs.program("probe").context("the eBPF object has no probe")?.fd()?;
        let links = Links::open(probe.as_fd(), &groups, &plan.files, targets)?;

        let ring_map = RingBuf::try_from(take_map(&mut programs, "RING")?)?;
        let mut members = HashMap::try_from(take_map(&mut programs, "MEMBERS")?)?;
        for target in targets {
            members.insert(target.pid, 1, 0)?;
            // Its exit would never be seen.
            if target.has_exited() {
                bail!("process {} has exited", target.pid);
            }
        }
        Ok(Self {
            links: Some(links),
            ring: Ring::new(ring_map.as_fd(), ring_bytes)?,
            ring_map,
            switches: take_map(&mut programs, "SWITCHES")?.try_into()?,
            members,
            diagnostics: EbpfLogger::init(&mut programs)?,
            pending: VecDeque::new(),
            _programs: programs,
        })
    }

    pub fn set_enabled(&mut self, enabled: bool) -> Result<()> {
        Ok(self.switches.set(ENABLED, u64::from(enabled), 0)?)
    }

    pub fn wake_descriptor(&self) -> BorrowedFd<'_> {
        self.ring_map.as_fd()
    }

    /// Passes on the finished records, and returns the latest watermark that they make good.
    pub fn drain(&mut self, take: impl FnMut(&[u8])) -> Result<Option<Watermark>> {
        self.diagnostics.flush();
        // A writer reserves before it stamps, so whatever is stamped before this time is before this position.
        let has_targets = self.members.keys().next().is_some();
        let watermark = Watermark { time: clock::now(), lost: self.switches.get(&LOST, 0)?, has_targets };
        let end = self.ring.reserved();
        self.pending.push_back((end, watermark));
        self.ring.read(end, take);
        let reached =
            std::iter::from_fn(|| self.pending.pop_front_if(|(end, _)| *end <= self.ring.position()));
        Ok(reached.last().map(|(_, watermark)| watermark))
    }

    pub fn detach(&mut self) {
        self.links = None;
    }
}

fn take_map(programs: &mut Ebpf, name: &str) -> Result<Map> {
    programs.take_map(name).with_context(|| format!("the eBPF object has no map {name}"))
}

fn load(plan: &Plan, groups: &[Vec<&Site>], ring_bytes: u32) -> Result<Ebpf> {
    let namespace = std::fs::metadata("/proc/self/ns/pid")?.ino();
    let pid_namespace = if namespace == HOST_PID_NAMESPACE { 0 } else { namespace };
    let codes = plan.ops.iter().fold(0, |codes, op| codes | 1 << op.code as u8);
    let settings =
        Shared(Settings { ring_bytes: ring_bytes.into(), pid_namespace, codes, offsets: btf::offsets()? });
    let awaits_returns = plan.ops.iter().any(|op| op.code == Code::Keep);
    let mut programs = EbpfLoader::new()
        .btf(None)
        .verifier_log_level(VerifierLogLevel::STATS)
        .override_global("SETTINGS", &settings, true)
        .map_max_entries("RING", ring_bytes)
        .map_max_entries("SITES", (groups.len() as u32) << SITE_BITS)
        .map_max_entries("OPS", plan.ops.len() as u32)
        .map_max_entries("CALLS", if awaits_returns { MAX_OPEN_CALLS } else { 1 })
        .load(OBJECT)?;

    let probe: &mut UProbe = programs.program_mut("probe").context("the object has no probe")?.try_into()?;
    probe.load()?;
    for name in ["sched_process_fork", "sched_process_exec", "sched_process_exit"] {
        let program: &mut RawTracePoint =
            programs.program_mut(name).context("the object lacks a program")?.try_into()?;
        program.load()?;
        program.attach(name)?;
    }

    let mut ops = Array::try_from(take_map(&mut programs, "OPS")?)?;
    (0..).zip(&plan.ops).try_for_each(|(position, &op)| ops.set(position, Shared(op), 0))?;
    let mut sites = Array::try_from(take_map(&mut programs, "SITES")?)?;
    for (link, group) in (0u32..).zip(groups) {
        group.iter().try_for_each(|site| sites.set(link << SITE_BITS | site.low_bits(), site.first_op, 0))?;
    }
    Ok(programs)
}
