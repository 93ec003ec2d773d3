//! The one ring that all records go through, and the count of those that did not fit.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::bpf_ktime_get_ns;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};
use pltrace_common::kernel::{ENABLED, LOST};
use pltrace_common::record::Header;

use crate::setting;

#[map]
static RING: RingBuf = RingBuf::with_byte_size(4096, 0);

#[map]
static SWITCHES: Array<u64> = Array::with_max_entries(2, 0);

#[inline(always)]
fn switch(which: u32) -> u64 {
    // SAFETY: the pointer is to a value in the map, which others change at any time.
    SWITCHES.get_ptr(which).map_or(0, |value| unsafe { value.read_volatile() })
}

#[inline(always)]
pub fn is_enabled() -> bool {
    switch(ENABLED) != 0
}

#[inline(always)]
pub fn count_loss() {
    if let Some(lost) = SWITCHES.get_ptr_mut(LOST) {
        // SAFETY: the pointer is to an aligned value in the map.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(lost, 1) };
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    /// Leaves the last sixteenth of the ring free.
    Event,
    /// Without these records, the processes of later events could be mistaken for each other.
    Process,
}

/// Sends a record. `fill` writes the `bytes` after the header and returns the header's `faulted`.
/// The verifier must know `bytes` on each path that gets here.
#[inline(always)]
pub fn send(kind: u32, ids: u64, bytes: usize, priority: Priority, fill: impl FnOnce(*mut u8) -> u32) {
    let (size, capacity) = (size_of::<Header>() + bytes, setting!(ring_bytes));
    let used = RING.query(BPF_RB_AVAIL_DATA.into());
    if priority == Priority::Event && used > capacity - capacity / 16 {
        return count_loss();
    }
    let Some(mut record) = RING.reserve_bytes(size, 0) else { return count_loss() };
    let header = record.as_mut_ptr().cast::<Header>();
    // SAFETY: the record is aligned, and starts with room for a header.
    unsafe {
        (*header).nanos = bpf_ktime_get_ns();
        (*header).lost = switch(LOST);
        ((*header).pid, (*header).tid, (*header).kind) = ((ids >> 32) as u32, ids as u32, kind);
        (*header).faulted = fill(header.add(1).cast());
    }
    // A wake-up costs the target more than the rest of the probe, so only the record that crosses a mark
    // pays for one. Otherwise the reader's timer finds the records.
    let crosses_mark = (capacity / 16).wrapping_sub(used) <= size as u64 + 8;
    record.submit(if crosses_mark { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into());
}
