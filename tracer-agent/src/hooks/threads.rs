//! Finds what the agent keeps for the thread that runs it, without a system call or thread-local storage.

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{Home, Identity, THREADS, Thread, may};
use crate::pool::{Pool, Writer};

const PROBES: usize = 32;

pub struct Visit<'a> {
    pub identity: &'a Identity,
    pub writer: &'a Cell<Writer>,
    /// How many of the thread's hooks this one has interrupted.
    pub depth: u8,
    /// The thread is about to end.
    pub is_last: Cell<bool>,
}

#[inline(always)]
fn key() -> u64 {
    let pointer: u64;
    // SAFETY: pltrace has checked that the kernel allows this instruction.
    unsafe { core::arch::asm!("rdfsbase {}", out(reg) pointer, options(nomem, nostack, preserves_flags)) };
    pointer | 1
}

#[inline(always)]
fn places(home: &Home, key: u64) -> impl Iterator<Item = &Thread> {
    let first = (key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as usize;
    (first..first + PROBES).map(|place| &home.own.threads[place % THREADS])
}

pub fn ask_id(home: &Home) -> u32 {
    match home.inherited.allowed.load(Relaxed) & may::ASK_IDS {
        0 => home.own.pid,
        _ => rustix::thread::gettid().as_raw_pid() as u32,
    }
}

#[cold]
fn enrol(home: &Home, key: u64) -> Option<&Thread> {
    let thread =
        places(home, key).find(|thread| thread.key.compare_exchange(0, key, Acquire, Relaxed).is_ok())?;
    thread.identity.tid.set(ask_id(home));
    Some(thread)
}

#[inline(always)]
pub fn visit<T>(home: &Home, pool: &Pool, work: impl FnOnce(&Visit) -> T) -> T {
    let (key, spare_identity, spare_writer) = (key(), Identity::default(), Cell::default());
    let known = places(home, key).find(|thread| thread.key.load(Relaxed) == key).or_else(|| enrol(home, key));
    // A signal handler can interrupt a hook, and threads without a C library can share a thread pointer.
    let own = known.filter(|thread| thread.is_busy.swap(1, Acquire) == 0);
    let identity = known.map_or(&spare_identity, |thread| &thread.identity);
    let depth = identity.depth.get();
    if own.is_none() {
        home.own.strangers.fetch_add(1, Relaxed);
        identity.depth.set(depth.wrapping_add(1));
        known.is_none().then(|| identity.tid.set(ask_id(home)));
    }
    let writer = own.map_or(&spare_writer, |thread| &thread.writer);
    let visit = Visit { identity, writer, depth: identity.depth.get(), is_last: own.is_none().into() };
    let result = work(&visit);
    let mut resting = writer.get();
    if visit.is_last.get() {
        resting.close(pool)
    } else {
        resting.pause(pool)
    }
    writer.set(resting);
    match own {
        Some(thread) => {
            thread.is_busy.store(0, Release);
            visit.is_last.get().then(|| thread.key.store(0, Release));
        }
        None => {
            identity.depth.set(depth);
            home.own.strangers.fetch_sub(1, Release);
        }
    }
    result
}

/// [`visit`] for a thread that is in no unusual state. `work` is given its id.
#[inline(always)]
pub fn visit_plainly(home: &Home, work: impl FnOnce(u32, &mut Writer) -> Option<()>) -> Option<()> {
    let key = key();
    let thread = places(home, key).find(|thread| thread.key.load(Relaxed) == key)?;
    (thread.is_busy.swap(1, Acquire) == 0).then_some(())?;
    let (Identity { tid, guest, depth, is_muted, pass_once, .. }, mut writer) =
        (&thread.identity, thread.writer.get());
    let is_plain = guest.get() == 0 && depth.get() == 0 && !is_muted.get() && pass_once.get() == 0;
    let outcome = is_plain.then(|| work(tid.get(), &mut writer)).flatten();
    thread.writer.set(writer);
    thread.is_busy.store(0, Release);
    outcome
}
