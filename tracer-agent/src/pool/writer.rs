//! Writes one thread's records.

use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU64, fence};

use pltrace_common::record::{FEW_VALUES, Header};

use super::{CHUNK_WORDS, Chunk, DOZING, IS_CLOSED, Order, Pool};

pub const HEADER_WORDS: usize = size_of::<Header>() / 8;

/// The kind of record with which an agent's own thread offers to make calls.
pub const SERVING: u32 = u32::MAX;

/// The kind with which a thread reports on the shortcut that it has taken after its last event.
pub const REPORTING: u32 = u32::MAX - 1;

const PREFETCHED_WORDS: usize = 32;
const LOST_BITS: u32 = 40;

/// What a record in a pool has beyond one of the kernel's. It goes in the header's pid, which pltrace knows, and in the
/// high bits of its count of losses.
#[derive(Clone, Copy, Default)]
pub struct Envelope {
    /// The length of the body.
    pub words: u16,
    /// How many of the thread's hooks a signal has interrupted. Their records can lie around this one.
    pub depth: u8,
    /// It comes from the child that the thread has vforked.
    pub is_from_guest: bool,
    /// A record of the kind [`REPORTING`] will follow.
    pub takes_shortcut: bool,
    /// Unless this is zero, the thread waits at its chunk's mailbox.
    pub ticket: u32,
}

impl Envelope {
    #[inline(always)]
    fn wrap(self, header: Header, lost: u64) -> [u64; HEADER_WORDS] {
        let pid = u32::from(self.words)
            | u32::from(self.depth) << 16
            | u32::from(self.is_from_guest) << 24
            | u32::from(self.takes_shortcut) << 25;
        bytemuck::cast(Header { pid, lost: lost | u64::from(self.ticket) << LOST_BITS, ..header })
    }

    #[inline(always)]
    pub fn unwrap(words: [u64; HEADER_WORDS]) -> (Self, Header) {
        let header @ Header { pid, lost, .. } = bytemuck::cast(words);
        let ticket = (lost >> LOST_BITS) as u32;
        (
            Self {
                words: pid as u16,
                depth: (pid >> 16) as u8,
                is_from_guest: pid >> 24 & 1 != 0,
                takes_shortcut: pid >> 25 != 0,
                ticket,
            },
            Header { lost: lost % (1 << LOST_BITS), ..header },
        )
    }
}

/// The header of a record that has [`FEW_VALUES`] words, no detail, and nothing in its envelope.
pub struct Plain {
    pub nanos: u64,
    pub tid: u32,
    pub kind: u32,
}

impl Plain {
    /// It must not tell of more losses than those that are `known`, either.
    #[inline(always)]
    pub fn of(word: impl Fn(usize) -> u64, known: u64) -> Option<Self> {
        let (lost, ids, kind) = (word(1), word(2), word(3));
        (lost <= known % (1 << LOST_BITS) && ids >> 32 == FEW_VALUES as u64 && kind >> 32 == 0)
            .then(|| Self { nanos: word(0), tid: ids as u32, kind: kind as u32 })
    }
}

/// One thread's place in a pool. All zeros is a new one.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Writer {
    /// One more than the number of its chunk, if it has one.
    chunk: u32,
    end: u32,
}

impl Writer {
    #[inline(always)]
    fn chunk<'p>(&self, pool: &'p Pool) -> Option<&'p Chunk> {
        pool.chunks().get((self.chunk as usize).wrapping_sub(1))
    }

    /// Room for the body of the next record. If there is none, that is counted as a loss.
    #[inline(always)]
    pub fn reserve<'p>(&mut self, pool: &'p Pool, words: usize) -> Option<&'p [AtomicU64]> {
        if self.chunk == 0 || self.end as usize + HEADER_WORDS + words > CHUNK_WORDS {
            self.move_on(pool);
        }
        self.chunk(pool)?.words.get(self.end as usize + HEADER_WORDS..)?.get(..words)
    }

    #[cold]
    fn move_on(&mut self, pool: &Pool) {
        let has_filled = self.chunk != 0;
        self.close(pool);
        match pool.claim(has_filled) {
            Some(chunk) => self.chunk = chunk as u32 + 1,
            None => pool.control().count_loss(),
        }
    }

    /// Publishes the record whose body has been written.
    #[inline(always)]
    pub fn commit(&mut self, pool: &Pool, header: Header, envelope: Envelope) {
        let Some(chunk) = self.chunk(pool) else { return };
        let words = envelope.wrap(header, pool.control().lost.load(Relaxed));
        let place = chunk.words.get(self.end as usize..).and_then(|rest| rest.first_chunk::<HEADER_WORDS>());
        place.into_iter().flatten().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        self.end += HEADER_WORDS as u32 + u32::from(envelope.words);
        // The next fence would wait for lines that the reader last had.
        chunk.words.get(self.end as usize + PREFETCHED_WORDS).into_iter().for_each(prefetch_for_writing);
        chunk.progress.store(self.end.into(), Release);
        if pool.control().is_asleep.load(Relaxed) == DOZING {
            core::hint::cold_path();
            pool.ring();
        }
    }

    /// Reserves, fills and publishes a record, if its own chunk has room.
    #[inline(always)]
    pub fn write_at_once<const WORDS: usize>(
        &mut self,
        pool: &Pool,
        header: Header,
        words: [u64; WORDS],
    ) -> Option<()> {
        let body = self.chunk(pool)?.words.get(self.end as usize + HEADER_WORDS..)?.first_chunk::<WORDS>()?;
        body.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        self.commit(pool, header, Envelope { words: WORDS as u16, ..Envelope::default() });
        Some(())
    }

    /// The same as [`Self::commit`], and then waits for pltrace's last order. `serve` is given the parcel of each earlier one.
    #[inline(never)]
    pub fn commit_and_wait(
        &mut self,
        pool: &Pool,
        header: Header,
        envelope: Envelope,
        serve: &mut dyn FnMut(&Chunk),
    ) -> Option<Order> {
        let mailbox = &self.chunk(pool)?.mailbox;
        let ticket = mailbox.open();
        self.commit(pool, header, Envelope { ticket, ..envelope });
        fence(SeqCst);
        mailbox.wait(pool, (header.nanos, header.kind == SERVING), serve)
    }

    /// Follows an event.
    #[inline(always)]
    pub fn pause(&mut self, pool: &Pool) {
        if u64::from(self.chunk) > pool.control().first_lent.load(Relaxed) {
            self.close(pool);
        }
    }

    pub fn close(&mut self, pool: &Pool) {
        if let Some(chunk) = self.chunk(pool) {
            chunk.progress.store(u64::from(core::mem::take(self).end) | IS_CLOSED, Release);
        }
    }

    /// Copies bytes into a body.
    #[inline(always)]
    pub fn fill(body: &[AtomicU64], bytes: &[u8]) {
        let (whole, rest) = bytes.as_chunks();
        let last = rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        let words = whole.iter().map(|&word| u64::from_le_bytes(word)).chain([last]);
        body.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
    }
}

#[inline(always)]
fn prefetch_for_writing<T>(place: &T) {
    // SAFETY: it is only a hint.
    unsafe { core::arch::asm!("prefetchw [{}]", in(reg) place, options(readonly, nostack, preserves_flags)) }
}
