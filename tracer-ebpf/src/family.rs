//! Follows the targets' processes as they fork, replace their program and exit.

use aya_ebpf::bindings::{BPF_ANY, BPF_F_NO_PREALLOC};
use aya_ebpf::helpers::generated::bpf_probe_read_kernel_str;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::warn;
use pltrace_common::record::{EXECUTED, EXITED, FORKED, PATH_BYTES};

use crate::ring::{Priority, count_loss, send};
use crate::setting;
use crate::task::{Task, current_ids, read};

/// The pids of the live targets.
#[map]
static MEMBERS: HashMap<u32, u8> = HashMap::with_max_entries(1 << 16, BPF_F_NO_PREALLOC);

/// The current process's ids, if it is a target.
#[inline(always)]
fn member() -> Option<u64> {
    let ids = current_ids();
    MEMBERS.get_ptr((ids >> 32) as u32).map(|_| ids)
}

/// This runs in the parent, before the child can.
#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn sched_process_fork(context: RawTracePointContext) -> u32 {
    let child = Task(context.arg(1));
    if member().is_some() && child.leader() == child {
        let pid = child.id();
        if let Err(error) = MEMBERS.insert(pid, 1, BPF_ANY.into()) {
            warn!(&context, "the exit of process {} will be missed: error {}", pid, error);
            count_loss();
        }
        send(FORKED, u64::from(pid) << 32 | u64::from(pid), 0, Priority::Process, |_| 0);
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn sched_process_exec(context: RawTracePointContext) -> u32 {
    if let Some(ids) = member() {
        let path: u64 = read(context.arg::<u64>(2) + setting!(offsets.binary_filename));
        send(EXECUTED, ids, PATH_BYTES, Priority::Process, |body| {
            // SAFETY: the record has that much room, and the helper checks the source.
            (unsafe { bpf_probe_read_kernel_str(body.cast(), PATH_BYTES as u32, path as *const _) } < 0)
                .into()
        });
    }
    0
}

/// Two threads that exit together may both report their process.
#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn sched_process_exit(_: RawTracePointContext) -> u32 {
    if let Some(ids) = member()
        && Task::current().is_process_dead()
    {
        // The record goes first, so that it is in the ring by the time the reader finds no members.
        send(EXITED, ids, 0, Priority::Process, |_| 0);
        _ = MEMBERS.remove((ids >> 32) as u32);
    }
    0
}
