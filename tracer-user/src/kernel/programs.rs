//! Loads the eBPF object, sized and specialised for a plan.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use aya::maps::Map;
use aya::programs::{RawTracePoint, UProbe};
use aya::{Ebpf, EbpfLoader, Pod, VerifierLogLevel};
use pltrace_common::kernel::{Call, SITE_BITS, Settings};
use pltrace_common::plan::{Code, Op};

use super::{Abilities, btf};
use crate::target::Roles;

static OBJECT: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/assets/pltrace.bpf.o"));

/// The kernel's `PROC_PID_INIT_INO`.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Calls that have been entered and whose return is awaited. Each one more is a counted loss.
const MAX_OPEN_CALLS: u32 = 1 << 18;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Shared<T>(pub T);

// SAFETY: the structure has no padding, and is only ever written to the kernel.
unsafe impl Pod for Shared<Op> {}
// SAFETY: the structure is plain numbers, with no padding.
unsafe impl Pod for Shared<Settings> {}
// SAFETY: the structure is plain numbers, with no padding.
unsafe impl Pod for Shared<Call> {}

pub struct Capacity {
    pub ring_bytes: u32,
    pub links: usize,
    pub ops: usize,
    /// A bit for each operation that can be run. Fewer take the verifier less time.
    pub codes: u64,
}

pub fn load(capacity: &Capacity, executable_roles: Roles, abilities: Abilities) -> Result<Ebpf> {
    let namespace = std::fs::metadata("/proc/self/ns/pid")?.ino();
    let settings = Shared(Settings {
        ring_bytes: capacity.ring_bytes.into(),
        pid_namespace: if namespace == HOST_PID_NAMESPACE { 0 } else { namespace },
        codes: capacity.codes,
        executable_roles,
        offsets: btf::offsets(abilities)?,
    });
    let keeps_calls = capacity.codes >> Code::Keep as u8 & 1 == 1;
    let mut programs = EbpfLoader::new()
        .btf(None)
        .verifier_log_level(VerifierLogLevel::STATS)
        .override_global("SETTINGS", &settings, true)
        .map_max_entries("RING", capacity.ring_bytes)
        .map_max_entries("SITES", (capacity.links as u32) << SITE_BITS)
        .map_max_entries("OPS", capacity.ops as u32)
        .map_max_entries("CALLS", if keeps_calls { MAX_OPEN_CALLS } else { 1 })
        .load(OBJECT)?;
    let probe: &mut UProbe = programs.program_mut("probe").context("the object has no probe")?.try_into()?;
    probe.load()?;
    for name in ["sched_process_exit", "sched_process_exec", "sched_process_fork"] {
        let program: &mut RawTracePoint =
            programs.program_mut(name).context("the object lacks a program")?.try_into()?;
        program.load()?;
        program.attach(name)?;
    }
    Ok(programs)
}

pub fn take_map<M: TryFrom<Map, Error = aya::maps::MapError>>(programs: &mut Ebpf, name: &str) -> Result<M> {
    Ok(programs.take_map(name).with_context(|| format!("the eBPF object has no map {name}"))?.try_into()?)
}
