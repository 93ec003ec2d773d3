//! pltrace's side of the memory that it shares with an agent. Nothing in there is taken on trust.

mod reader;
mod waiter;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, mpsc};

use anyhow::Result;
use nix::sys::eventfd::{EfdFlags, EventFd};
use pltrace_agent::pool::{Chunk, Mapping};
use pltrace_monitor::Time;
use rustix::fs::SealFlags;
use rustix::thread::futex;

pub use self::reader::{PoolReader, Record, Taker};
pub use self::waiter::{TOO_LATE, Waiter};

/// What the pools of one run have in common.
#[derive(Clone)]
pub struct Pools {
    /// How long a thread waits for an answer.
    pub patience: Time,
    /// Calls are timed only for a recording.
    pub is_recorded: bool,
    bell: Arc<EventFd>,
}

#[derive(Clone, Copy)]
pub struct Size {
    pub bytes: u64,
    /// Threads keep this part until they have filled it. Of the rest, they touch only a page here and there.
    pub kept: u64,
}

impl Size {
    /// Each thread that waits needs a chunk, so there is `spare` room if any can.
    pub fn new(bytes: u64, spare: u64) -> Self {
        const MAX_BYTES: u64 = 1 << 30;
        Self { bytes: MAX_BYTES.min(bytes + spare), kept: bytes / 4 * 3 }
    }
}

/// A pool, for as long as pltrace serves it. Its hooks go quiet when this is dropped, or pltrace dies.
struct Owned {
    pool: Arc<Mapping>,
    is_over: Arc<AtomicBool>,
}

impl Pools {
    pub fn new(patience: Time, is_recorded: bool) -> Result<Self> {
        Ok(Self {
            patience,
            is_recorded,
            bell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?.into(),
        })
    }

    /// Signals an edge when a thread rings.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub fn ring(&self) {
        _ = self.bell.write(1);
    }

    /// For one who waits for the bell's level, and not for its edge.
    pub fn hush(&self) {
        _ = self.bell.read();
    }

    /// Makes a pool of an empty memfd.
    fn own(&self, file: BorrowedFd, Size { bytes, kept }: Size) -> Result<Owned> {
        rustix::fs::ftruncate(file, bytes)?;
        rustix::fs::fcntl_add_seals(file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let owned = Owned { pool: Mapping::of(file)?.into(), is_over: Arc::default() };
        owned.pool.control().patience_nanos.store(self.patience.nanos as u64, Relaxed);
        owned.pool.control().is_timed.store(self.is_recorded.into(), Relaxed);
        owned.pool.control().first_lent.store(kept / size_of::<Chunk>() as u64, Relaxed);
        let (pool, is_over, bell, (started, start)) =
            (owned.pool.clone(), owned.is_over.clone(), self.bell.clone(), mpsc::channel());
        // A futex can be waited on only by a thread, and a sandboxed target may have no other way to wake pltrace.
        std::thread::Builder::new().name("bell".into()).stack_size(64 << 10).spawn(move || {
            let control = pool.control();
            let list = RobustList::holding(control.owner.as_ptr());
            control.owner.store(rustix::thread::gettid().as_raw_pid() as u32, SeqCst);
            _ = started.send(());
            while !is_over.load(SeqCst) {
                _ = futex::wait(&control.bell, futex::Flags::empty(), 0, None);
                (control.bell.swap(0, SeqCst) != 0).then(|| bell.write(1));
            }
            drop(list);
        })?;
        start.recv()?;
        Ok(owned)
    }
}

impl Owned {
    fn disown(&self) {
        self.pool.control().owner.store(0, SeqCst);
        self.pool.for_each_taken(|_, chunk| chunk.mailbox.disturb());
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let control = self.pool.control();
        self.disown();
        self.is_over.store(true, SeqCst);
        control.bell.store(1, SeqCst);
        _ = futex::wake(&control.bell, futex::Flags::empty(), 1);
    }
}

/// Has the kernel clear a futex if the thread dies. It is the kernel's `robust_list_head`, with an empty list and that
/// futex as the pending one, so that no pointer lies in shared memory.
struct RobustList(Box<[usize; 3]>);

impl RobustList {
    fn holding(futex: *mut u32) -> Self {
        let mut head = Box::new([0, 0, futex.addr()]);
        head[0] = head.as_ptr().addr();
        Self::register(head.as_ptr());
        Self(head)
    }

    fn register(head: *const usize) {
        // SAFETY: the thread holds none of the C library's robust mutexes, and the head lasts until it is replaced.
        unsafe { libc::syscall(libc::SYS_set_robust_list, head, size_of::<[usize; 3]>()) };
    }
}

impl Drop for RobustList {
    fn drop(&mut self) {
        self.0[2] = 0;
        Self::register(std::ptr::null());
    }
}
