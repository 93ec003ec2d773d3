//! Reads the kernel's description of a thread.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_current_task, bpf_probe_read_kernel};

use crate::setting;

/// The kernel's `MAX_PID_NS_LEVEL`.
const MAX_NAMESPACE_DEPTH: u64 = 32;

/// The address of a `task_struct`.
#[derive(Clone, Copy, PartialEq)]
pub struct Task(pub u64);

#[inline(always)]
pub fn read<T: Default>(address: u64) -> T {
    // SAFETY: the helper checks the address, and `T` is only ever a number.
    unsafe { bpf_probe_read_kernel(address as *const T) }.unwrap_or_default()
}

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn leader(self) -> Self {
        Self(read(self.0 + setting!(offsets.task_group_leader)))
    }

    /// Whether every thread of its process has begun to exit.
    #[inline(always)]
    pub fn is_process_dead(self) -> bool {
        read::<u32>(read::<u64>(self.0 + setting!(offsets.task_signal)) + setting!(offsets.signal_live)) == 0
    }

    /// How many of its returns already go through the kernel's trampoline.
    #[inline(always)]
    pub fn diverted_returns(self) -> u32 {
        read(read::<u64>(self.0 + setting!(offsets.task_uprobes)) + setting!(offsets.uprobes_depth))
    }

    #[inline(always)]
    pub fn has_perf_events(self) -> bool {
        read::<u64>(self.0 + setting!(offsets.task_perf_context)) != 0
    }

    /// In a return probe, the address that it was armed at: `bp_addr` of the kernel's `uprobe_dispatch_data`.
    #[inline(always)]
    pub fn returning_function(self) -> u64 {
        read(
            read::<u64>(
                read::<u64>(self.0 + setting!(offsets.task_uprobes)) + setting!(offsets.uprobes_dispatch),
            ) + 8,
        )
    }

    /// Its thread id as pltrace sees it, or zero if pltrace cannot see it.
    #[inline(always)]
    pub fn id(self) -> u32 {
        let pid: u64 = read(self.0 + setting!(offsets.task_thread_pid));
        // One `struct upid { int nr; struct pid_namespace *ns; }` for each namespace, the host's first.
        let numbers = pid + setting!(offsets.pid_numbers);
        if setting!(pid_namespace) == 0 {
            return read(numbers);
        }
        let depth: u32 = read(pid + setting!(offsets.pid_level));
        for level in 1..MAX_NAMESPACE_DEPTH + 1 {
            // Left to itself, the optimiser ends the loop by a bound that Linux 6.1's verifier cannot see.
            if level > core::hint::black_box(depth).into() {
                break;
            }
            let namespace: u64 = read(numbers + 16 * level + 8);
            if u64::from(read::<u32>(namespace + setting!(offsets.namespace_inode)))
                == setting!(pid_namespace)
            {
                return read(numbers + 16 * level);
            }
        }
        0
    }
}

/// The current process id in the high half, and the thread id in the low.
#[inline(always)]
pub fn current_ids() -> u64 {
    if setting!(pid_namespace) == 0 {
        return bpf_get_current_pid_tgid();
    }
    u64::from(Task::current().leader().id()) << 32 | u64::from(Task::current().id())
}
