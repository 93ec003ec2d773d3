//! The one ring that all records go through, and the count of those that did not fit.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, BPF_RINGBUF_HDR_SZ};
use aya_ebpf::helpers::bpf_ktime_get_ns;
use aya_ebpf::macros::map;
use aya_ebpf::maps::ring_buf::RingBufBytes;
use aya_ebpf::maps::{Array, RingBuf};
use pltrace_common::kernel::{CROWDED, DOZING, ENABLED, LOST};
use pltrace_common::record::{Header, STRING};

use crate::setting;

#[map]
static RING: RingBuf = RingBuf::with_byte_size(4096, 0);

#[map]
static SWITCHES: Array<u64> = Array::with_max_entries(4, 0);

#[inline(always)]
fn switch(which: u32) -> u64 {
    // SAFETY: the pointer is to a value in the map, which others change at any time.
    SWITCHES.get_ptr(which).map_or(0, |value| unsafe { value.read_volatile() })
}

#[inline(always)]
fn set_switch(which: u32, is_on: bool) {
    if let Some(value) = SWITCHES.get_ptr_mut(which) {
        // SAFETY: the pointer is to a value in the map.
        unsafe { value.write_volatile(is_on.into()) };
    }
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

/// The reader is woken each time that this share of the ring has been written.
const STRIDES: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    /// Leaves some of the ring free.
    Event,
    /// Without these records, the processes of later events could be mistaken for each other.
    Process,
}

/// Asking the ring is slow, so this is done once in each stride, and after that only while it says yes.
#[inline(always)]
fn is_crowded() -> bool {
    let is_crowded = RING.query(BPF_RB_AVAIL_DATA.into()) > setting!(ring_bytes) / STRIDES * (STRIDES - 2);
    set_switch(CROWDED, is_crowded);
    is_crowded
}

/// A place in the ring. The verifier must know its size on each path that reserves one.
pub struct Record(RingBufBytes<'static>);

impl Record {
    /// `bytes` are those after the header.
    #[inline(always)]
    pub fn reserve(bytes: usize, priority: Priority) -> Option<Self> {
        if priority == Priority::Event && switch(CROWDED) != 0 && is_crowded() {
            return None;
        }
        RING.reserve_bytes(size_of::<Header>() + bytes, 0).map(Self)
    }

    #[inline(always)]
    pub fn body(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().wrapping_add(size_of::<Header>())
    }

    #[inline(always)]
    pub fn discard(self) {
        self.0.discard(BPF_RB_NO_WAKEUP.into());
    }

    #[inline(always)]
    pub fn submit(mut self, kind: u32, ids: u64, detail: u32) {
        let header = self.0.as_mut_ptr().cast::<Header>();
        // SAFETY: the record is aligned, and starts with room for a header.
        let address = unsafe {
            // The verifier allows no arithmetic on a pointer, but takes one that is read back as a number.
            let stamp = &raw mut (*header).nanos;
            stamp.write_volatile(header as u64);
            let address = stamp.read_volatile();
            // A string has the time of its event.
            *stamp = if kind >> 16 == STRING >> 16 { 0 } else { bpf_ktime_get_ns() };
            (*header).lost = switch(LOST);
            ((*header).pid, (*header).tid, (*header).kind, (*header).detail) =
                ((ids >> 32) as u32, ids as u32, kind, detail);
            address
        };
        // A wake-up costs the target more than the rest of the probe. Between strides, the reader's timer serves.
        let stride = setting!(ring_bytes) / STRIDES;
        if (address & (stride - 1)) + self.0.len() as u64 + u64::from(BPF_RINGBUF_HDR_SZ) < stride
            && switch(DOZING) == 0
        {
            return self.0.submit(BPF_RB_NO_WAKEUP.into());
        }
        set_switch(DOZING, false);
        self.0.submit(BPF_RB_FORCE_WAKEUP.into());
        is_crowded();
    }
}

/// Sends a record, or counts its loss and returns false. `fill` writes its body and returns its detail.
#[inline(always)]
pub fn send(
    kind: u32,
    ids: u64,
    bytes: usize,
    priority: Priority,
    fill: impl FnOnce(*mut u8) -> u32,
) -> bool {
    let Some(mut record) = Record::reserve(bytes, priority) else {
        count_loss();
        return false;
    };
    let detail = fill(record.body());
    record.submit(kind, ids, detail);
    true
}
