//! What the user side puts in the eBPF object's maps and globals.

use bytemuck::{Pod, Zeroable};

/// Fixed before the programs load.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    pub ring_bytes: u64,
    /// The inode of pltrace's pid namespace, or zero if that is the host's.
    pub pid_namespace: u64,
    /// A bit for each [`Code`](crate::plan::Code) that the plans use.
    pub codes: u64,
    /// The roles that a process has only while it runs one of the `EXECUTABLES`.
    pub executable_roles: u64,
    pub offsets: Offsets,
}

/// Where fields lie in this kernel's structures.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Offsets {
    pub task_group_leader: u64,
    pub task_thread_pid: u64,
    pub task_signal: u64,
    pub task_uprobes: u64,
    pub signal_live: u64,
    pub pid_level: u64,
    pub pid_numbers: u64,
    pub namespace_inode: u64,
    pub uprobes_depth: u64,
    /// Zero if `bpf_get_func_ip` serves return probes, which it does from Linux 6.6.
    pub uprobes_dispatch: u64,
    pub task_perf_context: u64,
    pub binary_path: u64,
    pub binary_file: u64,
    pub file_inode: u64,
    pub inode_number: u64,
    pub inode_size: u64,
}

/// The entries of the `SWITCHES` map.
pub const ENABLED: u32 = 0;
pub const LOST: u32 = 1;
/// The ring was nearly full when a probe last looked.
pub const CROWDED: u32 = 2;
/// The reader has stopped its timer, so the next record must wake it.
pub const DOZING: u32 = 3;

/// All sites on one link differ in these low bits of their address, which loading a file does not change.
/// So the link's cookie and these bits find a site's plan in any process.
pub const SITE_BITS: u32 = 12;
/// The cookie's bit for a link whose sites are returns through the kernel's trampoline.
pub const RETURN_COOKIE: u64 = 1 << 32;
/// The bit in a site's entry for a plan that also runs while the probes are muted.
pub const RUNS_MUTED: u32 = 1 << 31;

/// The key of the `CALLS` map. A frame's address is unique in its process, and unlike a thread it stays with a coroutine.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    pub stack: u64,
    pub pid: u32,
    pub function: u32,
}

/// The last word of a key in `EXECUTABLES` says which of a file's processes have its roles: all, those of a user, or the
/// one that pltrace has just admitted.
pub mod audience {
    pub const ALL: u64 = 0;

    pub const fn user(id: u32) -> u64 {
        1 << 32 | id as u64
    }

    pub const fn process(pid: u32) -> u64 {
        2 << 32 | pid as u64
    }
}
