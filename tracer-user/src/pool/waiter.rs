//! A thread of a target that waits at a mailbox.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use anyhow::{Context, Result, ensure};
use pltrace_agent::pool::{Chunk, IS_CLOSED, Mapping, Order, Pool, Presence, verb};

pub const TOO_LATE: &str = "its thread stopped waiting at the time limit";

/// If this is dropped, the thread goes on.
pub struct Waiter {
    pub(super) pool: Arc<Mapping>,
    pub(super) chunk: usize,
    pub(super) ticket: u32,
    /// That of the call which it is making.
    pub(super) parcel: Option<usize>,
}

impl Waiter {
    fn order(&self, order: Order) -> bool {
        self.pool.chunks()[self.chunk].mailbox.order(self.ticket, order)
    }

    pub fn presence(&self) -> Presence {
        match self.pool.control().has_owner() {
            true => self.pool.chunks()[self.chunk].mailbox.presence(self.ticket),
            false => Presence::Gone,
        }
    }

    /// Gives the thread its last order. Returns whether it was still there.
    pub fn dismiss(&self, verbs: u64, value: u64) -> bool {
        self.order(Order { verbs, value, parcel: None })
    }

    /// The same with a parcel, which the thread closes when it has read it.
    pub fn dismiss_with(&self, verbs: u64, bytes: Vec<u8>) -> Result<bool> {
        let parcel = parcel(&self.pool, |_| Ok(bytes))?;
        let is_taken = self.order(Order { verbs, value: 0, parcel: Some(parcel) });
        if !is_taken {
            self.pool.chunks()[parcel].progress.store(IS_CLOSED, Release);
        }
        Ok(is_taken)
    }

    pub fn call(&mut self, pack: impl FnOnce(u64) -> Result<Vec<u8>>) -> Result<()> {
        ensure!(self.parcel.is_none(), "its thread is still in an earlier call");
        let parcel = parcel(&self.pool, pack)?;
        let is_taken = self.order(Order { verbs: verb::CALL, value: 0, parcel: Some(parcel) });
        if !is_taken {
            self.pool.release(parcel);
        }
        self.parcel = is_taken.then_some(parcel);
        ensure!(is_taken, TOO_LATE);
        Ok(())
    }

    /// What the call has left in its parcel, once it is over.
    pub fn reply(&mut self) -> Option<Result<Vec<u8>>> {
        let presence = Some(self.presence()).filter(|&presence| presence != Presence::Busy)?;
        let parcel = self.parcel.take()?;
        let reply = self.pool.chunks()[parcel].unpack().collect();
        self.pool.release(parcel);
        let reason = if self.pool.control().has_owner() { TOO_LATE } else { "its process has ended" };
        Some((presence == Presence::Waiting).then_some(reply).context(reason))
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if self.parcel.is_none() || !self.pool.chunks()[self.chunk].mailbox.abandon(self.ticket) {
            self.parcel.into_iter().for_each(|parcel| self.pool.release(parcel));
            self.order(Order::default());
        }
    }
}

/// `pack` is told how far into the pool the bytes will lie.
pub(super) fn parcel(pool: &Pool, pack: impl FnOnce(u64) -> Result<Vec<u8>>) -> Result<usize> {
    let parcel = pool.try_claim(pool.chunks().len()).context("the buffer is full; raise --buffer")?;
    let offset = (parcel + 1) * size_of::<Chunk>() + std::mem::offset_of!(Chunk, words) + 8;
    let packed = pack(offset as u64).and_then(|bytes| {
        pool.chunks()[parcel].pack(&bytes).then_some(parcel).context("its strings are too long")
    });
    packed.inspect_err(|_| pool.release(parcel))
}
