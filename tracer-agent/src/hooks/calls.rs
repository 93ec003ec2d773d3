//! Keeps values from a call's entry until its return. Only the thread that runs on a frame touches its entries.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use pltrace_common::plan::KEPT_VALUES;
use pltrace_common::x86_64::RSP;

use super::layout::{CALLS, Calls, DIVERTED, FRAME_BITS, Registers};

/// Their keys fill two cache lines.
const BUCKET: usize = 16;

type Values = [AtomicU64; KEPT_VALUES + 1];

impl Calls {
    #[inline(always)]
    fn bucket(
        &self,
        function: u32,
        frame: u64,
    ) -> (u64, impl Iterator<Item = (&AtomicU64, &Values)> + Clone) {
        let key = frame ^ u64::from(function) << FRAME_BITS;
        let first = (key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as usize * BUCKET % CALLS;
        (key, self.keys.iter().zip(&self.values).skip(first).take(BUCKET))
    }

    #[inline(always)]
    pub(super) fn find(&self, function: u32, frame: u64) -> Option<Entry<'_>> {
        let (wanted, mut bucket) = self.bucket(function, frame);
        bucket.find(|(key, _)| key.load(Relaxed) == wanted).map(|(key, values)| Entry { key, values })
    }

    /// A call that a `longjmp` abandoned has left its entry behind.
    #[inline(always)]
    pub(super) fn find_or_add(&self, function: u32, frame: u64) -> Option<Entry<'_>> {
        let (wanted, mut bucket) = self.bucket(function, frame);
        let take = |(key, _): &(&AtomicU64, _)| {
            key.load(Relaxed) == 0 && key.compare_exchange(0, wanted, Acquire, Relaxed).is_ok()
        };
        self.find(function, frame).or_else(|| bucket.find(take).map(|(key, values)| Entry { key, values }))
    }

    /// Makes the call that has just begun return to `hook`. After a tail call, its frame may have been diverted already.
    pub(super) fn divert(&self, frame: u64, hook: u64) -> Option<()> {
        // SAFETY: at a function's entry, its return address is on top of the stack.
        let address = unsafe { &*(frame as *const AtomicU64) };
        let [count, addresses @ ..] = self.find_or_add(DIVERTED, frame)?.values;
        let last = addresses.get((count.load(Relaxed) as usize).wrapping_sub(1));
        if last.is_none_or(|last| last.load(Relaxed) != address.load(Relaxed)) {
            addresses[0].store(address.load(Relaxed), Relaxed);
            count.store(1, Relaxed);
        }
        addresses.get(count.load(Relaxed) as usize)?.store(hook, Relaxed);
        count.fetch_add(1, Relaxed);
        address.store(hook, Release);
        Some(())
    }

    /// The hook has made room for the return address. Its plan sees the stack as the caller will.
    pub(super) fn end_diversion(&self, registers: &mut Registers) -> Option<()> {
        let frame = registers.general[usize::from(RSP)];
        registers.general[usize::from(RSP)] += 8;
        let entry = self.find(DIVERTED, frame)?;
        let [count, addresses @ ..] = entry.values;
        let left = count.fetch_sub(1, Relaxed).wrapping_sub(1) as usize;
        // SAFETY: that is the room.
        unsafe { (frame as *mut u64).write(addresses.get(left.wrapping_sub(1))?.load(Relaxed)) };
        (left == 1).then(|| entry.remove())
    }
}

pub(super) struct Entry<'a> {
    key: &'a AtomicU64,
    pub values: &'a Values,
}

impl Entry<'_> {
    #[inline(always)]
    pub fn remove(self) {
        self.values[0].store(0, Relaxed);
        self.key.store(0, Release);
    }
}
