//! Follows the targets' processes as they fork, replace their program and exit.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_ANY, BPF_F_NO_PREALLOC};
use aya_ebpf::helpers::bpf_get_current_uid_gid;
use aya_ebpf::helpers::generated::bpf_probe_read_kernel_str;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::warn;
use pltrace_common::kernel::audience;
use pltrace_common::record::{EXECUTED, EXITED, FORKED, PATH_BYTES, ProgramRecord};

use crate::ring::{Priority, count_loss, send};
use crate::setting;
use crate::task::{Task, current_ids, read};

/// By pid, the roles of the live targets.
#[map]
static MEMBERS: HashMap<u32, u64> = HashMap::with_max_entries(1 << 16, BPF_F_NO_PREALLOC);

/// By inode, size and audience, the roles of the processes that run a file.
#[map]
static EXECUTABLES: HashMap<[u64; 3], u64> = HashMap::with_max_entries(1 << 16, BPF_F_NO_PREALLOC);

/// Zero if the process is no target.
#[inline(always)]
pub fn roles(ids: u64) -> u64 {
    // SAFETY: the pointer is to a value in the map.
    MEMBERS.get_ptr((ids >> 32) as u32).map_or(0, |roles| unsafe { *roles })
}

#[inline(always)]
fn join(context: &RawTracePointContext, pid: u32, roles: u64) {
    if let Err(error) = MEMBERS.insert(pid, roles, BPF_ANY.into()) {
        warn!(context, "process {} cannot be followed: error {}", pid, error);
        count_loss();
    }
}

/// The record goes first, so that it is in the ring by the time the reader finds no members.
#[inline(always)]
fn leave(ids: u64) {
    send(EXITED, ids, 0, Priority::Process, |_| 0);
    _ = MEMBERS.remove((ids >> 32) as u32);
}

/// `copy_path` fills the path, and returns the record's detail.
#[inline(always)]
pub fn send_program(
    kind: u32,
    ids: u64,
    [roles, inode, size]: [u64; 3],
    copy_path: impl FnOnce(*mut c_void) -> u32,
) {
    send(kind, ids, size_of::<ProgramRecord>(), Priority::Process, |body| {
        let record = body.cast::<ProgramRecord>();
        // SAFETY: the record has that much room, and is aligned.
        unsafe {
            ((*record).roles, (*record).inode, (*record).size) = (roles, inode, size);
            copy_path((&raw mut (*record).path).cast())
        }
    });
}

/// This runs in the parent, before the child can.
#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn sched_process_fork(context: RawTracePointContext) -> u32 {
    let (child, roles) = (Task(context.arg(1)), roles(current_ids()));
    if roles != 0 && child.leader() == child {
        let pid = child.id();
        join(&context, pid, roles);
        send(FORKED, u64::from(pid) << 32 | u64::from(pid), 0, Priority::Process, |_| 0);
    }
    0
}

/// This runs before the new program's first instruction.
#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn sched_process_exec(context: RawTracePointContext) -> u32 {
    let (ids, binary) = (current_ids(), context.arg::<u64>(2));
    let inode: u64 = read(read::<u64>(binary + setting!(offsets.binary_file)) + setting!(offsets.file_inode));
    let file = [read(inode + setting!(offsets.inode_number)), read(inode + setting!(offsets.inode_size))];
    // SAFETY: the pointer is to a value in the map.
    let of =
        |audience| EXECUTABLES.get_ptr([file[0], file[1], audience]).map_or(0, |roles| unsafe { *roles });
    let (before, process) = (roles(ids), audience::process((ids >> 32) as u32));
    let (of_user, admitted) = (of(audience::user(bpf_get_current_uid_gid() as u32)), of(process));
    if admitted != 0 {
        _ = EXECUTABLES.remove([file[0], file[1], process]);
    }
    let roles = before & !setting!(executable_roles) | of(audience::ALL) | of_user | admitted;
    if roles != 0 && ids >> 32 != 0 {
        join(&context, (ids >> 32) as u32, roles);
        let path: u64 = read(binary + setting!(offsets.binary_path));
        send_program(EXECUTED, ids, [roles, file[0], file[1]], |to| {
            // SAFETY: the path has that much room, and the helper checks the source.
            unsafe { bpf_probe_read_kernel_str(to, PATH_BYTES as u32, path as *const _) };
            (!Task::current().has_perf_events()).into()
        });
    } else if before != 0 {
        leave(ids);
    }
    0
}

/// Two threads that exit together may both report their process.
#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn sched_process_exit(_: RawTracePointContext) -> u32 {
    let ids = current_ids();
    if roles(ids) != 0 && Task::current().is_process_dead() {
        leave(ids);
    }
    0
}
