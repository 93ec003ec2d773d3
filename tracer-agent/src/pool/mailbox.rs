//! Where a thread that has raised a blocking event waits for pltrace's orders.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64};

use rustix::thread::futex;

use super::{Chunk, IS_CLOSED, Pool};

/// An answer mostly comes much sooner, and sleeping costs half of this.
const SPIN_NANOS: u64 = 20_000;
/// Waking pltrace takes longer than that. Only waits that follow each other this closely spin even then, to keep it awake.
pub const CLOSE_NANOS: u64 = 250_000;
/// Any other gives a pltrace that is awake only as long as it takes for a plain answer.
const GLANCE_NANOS: u64 = 3_000;
/// A thread that sleeps notices this late that pltrace has died.
const SLICE_NANOS: u64 = 50_000_000;
const PATIENT_SLICE_NANOS: u64 = 999_000_000;

/// The states. The ticket, which tells one wait from the next, is in the bits above them.
const WAITING: u32 = 1;
const ASLEEP: u32 = 2;
const ORDERED: u32 = 3;
const GONE: u32 = 4;
const STATES: u32 = 1 << 8;

/// The bits of an order. With none, the thread simply goes on.
pub mod verb {
    /// Make the call in the parcel, put the outcome there, and wait again.
    pub const CALL: u64 = 1;
    /// Return at once, with the value if one of the next two is set, and in Java as the parcel says.
    pub const DENY: u64 = 2;
    pub const WITH_INTEGER: u64 = 4;
    pub const WITH_FLOAT: u64 = 8;
    pub const SUSPEND: u64 = 16;
}

#[derive(Clone, Copy, Default)]
pub struct Order {
    pub verbs: u64,
    pub value: u64,
    /// The number of a chunk that pltrace has claimed.
    pub parcel: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Waiting,
    /// It has yet to finish its last order.
    Busy,
    Gone,
}

#[repr(C)]
pub struct Mailbox {
    state: AtomicU32,
    verbs: AtomicU64,
    value: AtomicU64,
    parcel: AtomicU64,
    /// When the last wait here began.
    last_wait: AtomicU64,
    _rest_of_line: AtomicU64,
}

impl Mailbox {
    /// Returns a new ticket, which is never zero.
    pub(super) fn open(&self) -> u32 {
        let ticket = self.state.load(Relaxed) / STATES % (u32::MAX / STATES) + 1;
        self.state.store(ticket * STATES + WAITING, Relaxed);
        ticket
    }

    /// Gives nothing if pltrace has gone, or has not finished in time. An agent's own thread `is_patient`.
    pub(super) fn wait(
        &self,
        pool: &Pool,
        (since, is_patient): (u64, bool),
        serve: &mut dyn FnMut(&Chunk),
    ) -> Option<Order> {
        let control = pool.control();
        let (patience, slice) = if is_patient {
            (u64::MAX, PATIENT_SLICE_NANOS)
        } else {
            (control.patience_nanos.load(Relaxed), SLICE_NANOS)
        };
        let is_busy = since.wrapping_sub(self.last_wait.load(Relaxed)) < CLOSE_NANOS;
        self.last_wait.store(since, Relaxed);
        let spin = || match (pool.ring(), is_busy) {
            (_, true) => SPIN_NANOS,
            (false, _) => GLANCE_NANOS,
            (true, _) => 0,
        };
        let (deadline, mut spins_until, mut has_called) =
            (since.saturating_add(patience), since + spin(), false);
        loop {
            let state = self.state.load(Acquire);
            let becomes = |next: u32| state / STATES * STATES + next;
            if state % STATES == ORDERED {
                let (verbs, value) = (self.verbs.load(Relaxed), self.value.load(Relaxed));
                let order =
                    Order { verbs, value, parcel: (self.parcel.load(Relaxed) as usize).checked_sub(1) };
                if verbs & verb::CALL == 0 {
                    return Some(order);
                }
                let parcel = order.parcel.and_then(|parcel| pool.chunks().get(parcel))?;
                serve(parcel);
                if self.state.compare_exchange(state, becomes(WAITING), SeqCst, Relaxed).is_err() {
                    parcel.progress.store(IS_CLOSED, Release);
                    return None;
                }
                (spins_until, has_called) = (spin() + pool.nanos(), true);
                continue;
            }
            let now = pool.nanos();
            let change = |next| self.state.compare_exchange(state, becomes(next), SeqCst, Relaxed).is_ok();
            if now > deadline || !control.has_owner() || !is_patient && control.is_stalled.load(Relaxed) != 0
            {
                if change(GONE) {
                    // After a slow call, pltrace itself may be quick enough.
                    control.is_stalled.fetch_or((!has_called).into(), Relaxed);
                    return None;
                }
            } else if now > spins_until && change(ASLEEP) {
                pool.doze(&self.state, becomes(ASLEEP), slice.min(deadline - now) as i64);
            }
        }
    }

    /// Has a thread that sleeps here look again whether pltrace is there.
    pub fn disturb(&self) {
        let wake = |state| (state % STATES == ASLEEP).then(|| state - ASLEEP + WAITING);
        if self.state.fetch_update(SeqCst, SeqCst, wake).is_ok() {
            _ = futex::wake(&self.state, futex::Flags::empty(), 1);
        }
    }

    pub fn presence(&self, ticket: u32) -> Presence {
        match self.state.load(Acquire).wrapping_sub(ticket.wrapping_mul(STATES)) {
            WAITING | ASLEEP => Presence::Waiting,
            ORDERED => Presence::Busy,
            _ => Presence::Gone,
        }
    }

    /// Has a thread that is making a call go on once that is over, and free its parcel. Returns whether it was making one.
    pub fn abandon(&self, ticket: u32) -> bool {
        self.state
            .compare_exchange(ticket * STATES + ORDERED, ticket * STATES + GONE, Release, Relaxed)
            .is_ok()
    }

    /// Returns whether the thread was still waiting.
    pub fn order(&self, ticket: u32, Order { verbs, value, parcel }: Order) -> bool {
        if self.presence(ticket) != Presence::Waiting {
            return false;
        }
        self.verbs.store(verbs, Relaxed);
        self.value.store(value, Relaxed);
        self.parcel.store(parcel.map_or(0, |parcel| parcel as u64 + 1), Relaxed);
        let change = |from| {
            self.state
                .compare_exchange(ticket * STATES + from, ticket * STATES + ORDERED, Release, Relaxed)
                .is_ok()
        };
        change(WAITING) || change(ASLEEP) && futex::wake(&self.state, futex::Flags::empty(), 1).is_ok()
    }
}
