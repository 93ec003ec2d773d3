//! The memory through which an agent's threads pass records to pltrace without the kernel.
//!
//! It is cut into chunks. A thread fills one chunk at a time, so threads share no cache line, and the reader hands
//! each back when it has read it. All of it is atomic words, since neither side can rely on the other.

use core::ptr::NonNull;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use pltrace_common::record::{FEW_VALUES, Header, STRING};
use rustix::fd::AsFd;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::message::Message;
use crate::runtime::{monotonic_nanos, prefetch_for_writing, sleep};

pub const CHUNK_WORDS: usize = 4096;
pub const HEADER_WORDS: usize = size_of::<Header>() / 8;
/// A chunk's first cache line has its progress, and its place in the order of all claims.
pub const FIRST_RECORD: usize = 8;
pub const PROGRESS: usize = 0;
pub const CLAIM: usize = 1;

/// In a chunk's progress, beside the end of its last whole record: its writer may have read the clock for another.
pub const IS_BUSY: u64 = 1 << 32;
pub const IS_CLOSED: u64 = 1 << 33;

/// How long a thread waits for a free chunk. After that, none waits until the reader has moved.
const PATIENCE_NANOS: u64 = 1_000_000_000;
const NAP_MICROSECONDS: i64 = 200;
const PREFETCHED_WORDS: usize = 32;
const CHUNKS_BETWEEN_WAKES: u64 = 16;

/// The start of the first chunk, which holds no records.
#[repr(C)]
pub struct Control {
    pub is_enabled: AtomicU64,
    pub lost: AtomicU64,
    _apart: [AtomicU64; 6],
    claims: AtomicU64,
    releases: AtomicU64,
    /// One more than `releases` was when a writer last gave up.
    given_up: AtomicU64,
    /// A bit for each chunk after this one, for up to a GiB.
    taken: [AtomicU64; 512],
}

pub type Chunk = [AtomicU64; CHUNK_WORDS];

pub struct Pool {
    start: NonNull<Chunk>,
    chunks: usize,
}

// SAFETY: it owns the mapping, and uses it only through atomics.
unsafe impl Send for Pool {}
// SAFETY: likewise.
unsafe impl Sync for Pool {}

impl Pool {
    /// The file must be sealed against shrinking.
    pub fn map(file: impl AsFd) -> rustix::io::Result<Self> {
        let chunks = rustix::fs::fstat(&file)?.st_size as usize / size_of::<Chunk>();
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: the kernel chooses the place.
        let start =
            unsafe { mmap(core::ptr::null_mut(), chunks * size_of::<Chunk>(), rights, flags, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(rustix::io::Errno::NOMEM)?, chunks })
    }

    #[inline(always)]
    pub fn control(&self) -> &Control {
        // SAFETY: a mapping is never empty, and any bits are valid.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline(always)]
    pub fn chunks(&self) -> &[Chunk] {
        // SAFETY: these are the rest of the mapping.
        unsafe { core::slice::from_raw_parts(self.start.as_ptr().add(1), self.chunks - 1) }
    }

    pub fn taken(&self) -> impl Iterator<Item = usize> {
        let words = self.control().taken.iter().take(self.chunks.div_ceil(64)).map(|word| word.load(SeqCst));
        let bits = |(position, word): (usize, u64)| {
            let rests = core::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests
                .take_while(|&rest| rest != 0)
                .map(move |rest| 64 * position + rest.trailing_zeros() as usize)
        };
        words.enumerate().flat_map(bits).filter(|&chunk| chunk < self.chunks().len())
    }

    pub fn release(&self, chunk: usize) {
        self.chunks()[chunk][PROGRESS].store(0, Relaxed);
        self.control().taken[chunk / 64].fetch_and(!(1 << (chunk % 64)), Release);
        self.control().releases.fetch_add(1, Relaxed);
    }

    /// The lowest, so that the same few stay in the caches.
    fn try_claim(&self) -> Option<usize> {
        self.control().taken.iter().enumerate().take(self.chunks.div_ceil(64)).find_map(|(position, word)| {
            let lowest = |bits: u64| 64 * position + bits.trailing_ones() as usize;
            let take = |bits: u64| {
                (bits != u64::MAX && lowest(bits) < self.chunks().len()).then(|| bits | (bits + 1))
            };
            word.fetch_update(SeqCst, Acquire, take).ok().map(lowest)
        })
    }

    fn claim(&self, wake: impl Fn()) -> Option<usize> {
        let control = self.control();
        let mut deadline = None;
        loop {
            let releases = control.releases.load(Relaxed);
            if let Some(chunk) = self.try_claim() {
                let claims = control.claims.fetch_add(1, Relaxed) + 1;
                self.chunks()[chunk][CLAIM].store(claims, Relaxed);
                claims.is_multiple_of(CHUNKS_BETWEEN_WAKES).then(wake);
                return Some(chunk);
            }
            if control.given_up.load(Relaxed) == releases + 1
                || control.is_enabled.load(Relaxed) == 0
                || monotonic_nanos() > *deadline.get_or_insert(monotonic_nanos() + PATIENCE_NANOS)
            {
                control.given_up.store(releases + 1, Relaxed);
                return None;
            }
            sleep(NAP_MICROSECONDS);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: nothing borrows it any more.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.chunks * size_of::<Chunk>()) };
    }
}

/// One thread's place in a pool.
#[derive(Default)]
pub struct Writer {
    chunk: usize,
    /// Zero while it has no chunk.
    end: usize,
}

impl Writer {
    #[inline(always)]
    pub fn write(&mut self, pool: &Pool, tid: u32, Message { words, bytes, .. }: &Message, wake: impl Fn()) {
        let text_words = if bytes.is_empty() { 0 } else { HEADER_WORDS + bytes.len().div_ceil(8) };
        let length = text_words + HEADER_WORDS + FEW_VALUES;
        if (self.end == 0 || self.end + length > CHUNK_WORDS) && !self.move_on(pool, wake) {
            pool.control().lost.fetch_add(1, Relaxed);
            return;
        }
        let Some(chunk) = pool.chunks().get(self.chunk) else { return };
        let Some((text, event)) =
            chunk.get(self.end..self.end + length).map(|room| room.split_at(text_words))
        else {
            return;
        };
        chunk[PROGRESS].store(self.end as u64 | IS_BUSY, Relaxed);
        let header = Header {
            nanos: monotonic_nanos(),
            lost: pool.control().lost.load(Relaxed),
            tid,
            ..Header::default()
        };
        let fill = |places: &[AtomicU64], words: &[u64]| {
            places.iter().zip(words).for_each(|(place, &word)| place.store(word, Relaxed))
        };
        let as_words = bytemuck::cast::<Header, [u64; HEADER_WORDS]>;
        if let Some(body) = text.get(HEADER_WORDS..) {
            fill(text, &as_words(Header { kind: STRING, detail: bytes.len() as u32, ..header }));
            let (whole, rest) = bytes.as_chunks();
            let last = rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
            let words = whole.iter().map(|&word| u64::from_le_bytes(word)).chain([last]);
            body.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        }
        fill(event, &as_words(header));
        fill(&event[HEADER_WORDS..], words);
        self.end += length;
        // The JVM has a fence after each native call, which would wait for lines that the reader last had.
        chunk.get(self.end + PREFETCHED_WORDS).into_iter().for_each(prefetch_for_writing);
        chunk[PROGRESS].store(self.end as u64, Release);
        // The last chunks are only lent, so that any number of threads gets a turn.
        if self.chunk >= pool.chunks - pool.chunks / 8 {
            self.close(pool);
        }
    }

    #[cold]
    fn move_on(&mut self, pool: &Pool, wake: impl Fn()) -> bool {
        self.close(pool);
        pool.claim(wake).map(|chunk| *self = Self { chunk, end: FIRST_RECORD }).is_some()
    }

    pub fn close(&mut self, pool: &Pool) {
        if let (Some(chunk), 1..) = (pool.chunks().get(self.chunk), self.end) {
            chunk[PROGRESS].store(core::mem::take(&mut self.end) as u64 | IS_CLOSED, Release);
        }
    }
}
