//! The memory through which a target's threads pass records to pltrace, and get its answers, without the kernel.
//!
//! It is cut into chunks. A thread fills one chunk at a time, so threads share no cache line, and the reader hands
//! each back when it has read it. All of it is atomic words, since neither side can rely on the other.

mod mailbox;
mod writer;

use core::ffi::c_int;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fd::AsFd;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::{Timespec, futex};

pub use self::mailbox::{CLOSE_NANOS, Mailbox, Order, Presence, verb};
pub use self::writer::{Envelope, HEADER_WORDS, Plain, REPORTING, SERVING, Writer};

/// With its first cache line, a chunk has 32 KiB.
pub const CHUNK_WORDS: usize = 4088;
/// In a chunk's progress, beside the end of its last whole record.
pub const IS_CLOSED: u64 = 1 << 32;

/// In [`Control::is_asleep`]: pltrace has stopped its timer too, so any record must ring.
pub const DOZING: u32 = 2;

/// How long a thread waits for a free chunk. After that, none waits until the reader has moved.
const FULL_PATIENCE_NANOS: u64 = 1_000_000_000;
const NAP_NANOS: i64 = 200_000;
const CHUNKS_BETWEEN_WAKES: u64 = 8;

/// The start of the first chunk, which holds no records.
#[repr(C)]
pub struct Control {
    /// A robust futex that one of pltrace's threads holds. The kernel clears its id if pltrace dies.
    pub owner: AtomicU32,
    pub is_enabled: AtomicU32,
    /// How long a thread waits for an answer.
    pub patience_nanos: AtomicU64,
    pub lost: AtomicU64,
    /// pltrace is not looking, so a thread that needs it must ring the bell.
    pub is_asleep: AtomicU32,
    pub bell: AtomicU32,
    /// A thread has waited in vain. None waits again until pltrace clears this.
    pub is_stalled: AtomicU32,
    /// How many children may exist that pltrace has not been told of.
    pub forks: AtomicU32,
    /// One more than the number of the chunk with a native program's shortcuts, if there is one.
    pub shortcuts: AtomicU64,
    /// Calls are to be timed.
    pub is_timed: AtomicU64,
    /// The chunks from this one on are lent for one event, so that any number of threads gets a turn.
    pub first_lent: AtomicU64,
    _apart: [AtomicU64; 8],
    claims: AtomicU64,
    releases: AtomicU64,
    /// One more than `releases` was when a writer last gave up.
    given_up: AtomicU64,
    _apart_too: [AtomicU64; 13],
    /// A bit for each chunk after this one, for up to a GiB.
    taken: [AtomicU64; 512],
}

#[repr(C)]
pub struct Chunk {
    pub progress: AtomicU64,
    /// Its place in the order of all claims.
    pub claim: AtomicU64,
    pub mailbox: Mailbox,
    pub words: [AtomicU64; CHUNK_WORDS],
}

const _: () = assert!(size_of::<Chunk>() == 32 << 10);

/// `clock_gettime`, from the C library or straight from the vDSO.
pub type Clock = unsafe extern "C" fn(c_int, *mut Timespec) -> c_int;

#[inline(always)]
pub(crate) fn read_clock(clock: Clock) -> u64 {
    const CLOCK_MONOTONIC: c_int = 1;
    read(clock, CLOCK_MONOTONIC)
}

#[inline(always)]
fn read(clock: Clock, which: c_int) -> u64 {
    let mut time = Timespec::default();
    // SAFETY: the structure is C's.
    unsafe { clock(which, &raw mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub struct Pool {
    start: NonNull<Chunk>,
    chunks: usize,
    clock: Clock,
    /// False where a seccomp filter forbids futexes. Waiting is then spinning.
    may_sleep: bool,
}

// SAFETY: it uses the memory only through atomics.
unsafe impl Send for Pool {}
// SAFETY: likewise.
unsafe impl Sync for Pool {}

impl Control {
    #[inline(always)]
    pub fn has_owner(&self) -> bool {
        self.owner.load(Relaxed) & !(futex::WAITERS | futex::OWNER_DIED) != 0
    }

    /// What happens after the end of the run is no loss.
    pub fn count_loss(&self) {
        self.lost.fetch_add(self.takes_events().into(), Relaxed);
    }

    #[inline(always)]
    pub fn takes_events(&self) -> bool {
        self.is_enabled.load(Relaxed) != 0 && self.has_owner()
    }
}

impl Pool {
    /// # Safety
    /// That many bytes, and at least two chunks, must stay mapped there for as long as it is used.
    #[inline(always)]
    pub unsafe fn at(start: NonNull<Chunk>, bytes: usize, clock: Clock, may_sleep: bool) -> Self {
        Self { start, chunks: bytes / size_of::<Chunk>(), clock, may_sleep }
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

    #[inline(always)]
    pub fn nanos(&self) -> u64 {
        read_clock(self.clock)
    }

    /// With the thread's processor time for it, if pltrace wants that and it `may_ask` the kernel.
    pub fn timed<T>(&self, may_ask: bool, work: impl FnOnce() -> T) -> (T, u64) {
        const CLOCK_THREAD_CPUTIME_ID: c_int = 3;
        let is_timed = may_ask && self.control().is_timed.load(Relaxed) != 0;
        let now = || if is_timed { read(self.clock, CLOCK_THREAD_CPUTIME_ID) } else { 0 };
        let start = now();
        (work(), now().saturating_sub(start))
    }

    /// Waits for less than a second, unless `word` is not `value` or is woken.
    pub fn doze(&self, word: &AtomicU32, value: u32, nanos: i64) {
        match self.may_sleep {
            true => {
                _ = futex::wait(
                    word,
                    futex::Flags::empty(),
                    value,
                    Some(&Timespec { tv_sec: 0, tv_nsec: nanos }),
                )
            }
            false => core::hint::spin_loop(),
        }
    }

    /// Wakes pltrace, and returns whether it was asleep.
    #[inline(always)]
    pub fn ring(&self) -> bool {
        let Control { is_asleep, bell, .. } = self.control();
        let was_asleep = is_asleep.load(SeqCst) != 0 && self.may_sleep && is_asleep.swap(0, SeqCst) != 0;
        if was_asleep {
            bell.store(1, SeqCst);
            _ = futex::wake(bell, futex::Flags::empty(), 1);
        }
        was_asleep
    }

    #[inline(always)]
    pub fn for_each_taken(&self, mut visit: impl FnMut(usize, &Chunk)) {
        for (position, word) in self.control().taken.iter().take(self.chunks.div_ceil(64)).enumerate() {
            let mut rest = word.load(SeqCst);
            while rest != 0 {
                let number = 64 * position + rest.trailing_zeros() as usize;
                self.chunks().get(number).into_iter().for_each(|chunk| visit(number, chunk));
                rest &= rest - 1;
            }
        }
    }

    pub fn release(&self, chunk: usize) {
        self.chunks()[chunk].progress.store(0, Relaxed);
        self.control().taken[chunk / 64].fetch_and(!(1 << (chunk % 64)), Release);
        self.control().releases.fetch_add(1, Relaxed);
    }

    /// The lowest, so that the same few stay in the caches.
    pub fn try_claim(&self, limit: usize) -> Option<usize> {
        self.control().taken.iter().enumerate().take(limit.div_ceil(64)).find_map(|(position, word)| {
            let lowest = |bits: u64| 64 * position + bits.trailing_ones() as usize;
            let take = |bits: u64| (bits != u64::MAX && lowest(bits) < limit).then(|| bits | (bits + 1));
            word.fetch_update(SeqCst, Acquire, take).ok().map(lowest)
        })
    }

    /// A thread that `has_filled` one is busy, and first waits a moment for one that it can keep.
    fn claim(&self, mut has_filled: bool) -> Option<usize> {
        let control = self.control();
        let mut deadline = None;
        loop {
            let releases = control.releases.load(Relaxed);
            // The last ones are for parcels, without which the threads that wait could make no calls.
            let most = self.chunks().len() - self.chunks / 16;
            let limit = if core::mem::take(&mut has_filled) {
                most.min(control.first_lent.load(Relaxed) as usize)
            } else {
                most
            };
            if let Some(chunk) = self.try_claim(limit) {
                let claims = control.claims.fetch_add(1, Relaxed) + 1;
                self.chunks().get(chunk)?.claim.store(claims, Relaxed);
                claims.is_multiple_of(CHUNKS_BETWEEN_WAKES).then(|| self.ring());
                return Some(chunk);
            }
            if control.given_up.load(Relaxed) == releases + 1
                || !control.has_owner()
                || self.nanos() > *deadline.get_or_insert(self.nanos() + FULL_PATIENCE_NANOS)
            {
                control.given_up.store(releases + 1, Relaxed);
                return None;
            }
            self.ring();
            self.doze(&AtomicU32::new(0), 0, NAP_NANOS);
        }
    }
}

impl Chunk {
    /// Makes it a parcel, which carries bytes that do not fit a mailbox. Returns whether they fit.
    pub fn pack(&self, bytes: &[u8]) -> bool {
        let [length, room @ ..] = &self.words;
        let fits = bytes.len() <= 8 * room.len();
        length.store(if fits { bytes.len() as u64 } else { 0 }, Relaxed);
        Writer::fill(room, bytes);
        fits
    }

    pub fn unpack(&self) -> impl Iterator<Item = u8> {
        let [length, room @ ..] = &self.words;
        room.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).take(length.load(Relaxed) as usize)
    }
}

/// A pool in a process that has a C library.
pub struct Mapping(Pool);

impl Mapping {
    /// The file must be sealed against shrinking.
    pub fn of(file: impl AsFd) -> rustix::io::Result<Self> {
        unsafe extern "C" {
            fn clock_gettime(clock: c_int, time: *mut Timespec) -> c_int;
        }
        let (bytes, rights) =
            (rustix::fs::fstat(&file)?.st_size as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the place.
        let start = unsafe { mmap(core::ptr::null_mut(), bytes, rights, MapFlags::SHARED, file, 0) }?;
        let start = NonNull::new(start.cast()).filter(|_| bytes >= 2 * size_of::<Chunk>());
        // SAFETY: it stays mapped until this is dropped.
        Ok(Self(unsafe { Pool::at(start.ok_or(rustix::io::Errno::INVAL)?, bytes, clock_gettime, true) }))
    }
}

impl Deref for Mapping {
    type Target = Pool;

    #[inline(always)]
    fn deref(&self) -> &Pool {
        &self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows it any more.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.chunks * size_of::<Chunk>()) };
    }
}
