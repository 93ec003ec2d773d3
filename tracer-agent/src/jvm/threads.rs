//! What the agent keeps for each thread, and how threads enter a session that can end at any time.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ffi::c_void;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, compiler_fence};

use pltrace_evaluator::{Evaluator, Value};
use rustix_futex_sync::OnceLock;

use super::session::Session;
use super::waiting::Verdict;
use crate::message::Message;
use crate::pool::Writer;
use crate::runtime::{pthread_getspecific, pthread_key_create, pthread_setspecific, sleep};

static SESSION: AtomicPtr<Session> = AtomicPtr::new(null_mut());
static KEY: AtomicU32 = AtomicU32::new(0);
/// They are never freed, but are used again.
static THREADS: boxcar::Vec<&'static Thread> = boxcar::Vec::new();

/// Each has cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct Thread {
    is_taken: AtomicBool,
    /// How many of the agent's callbacks it is in.
    depth: AtomicU32,
    pub tid: Cell<u32>,
    /// Whether virtual threads run on it, once that is known.
    pub is_carrier: Cell<Option<bool>>,
    /// It does the jobs, and so must not wait for one.
    pub is_rewriter: Cell<bool>,
    is_muted: Cell<bool>,
    loading: RefCell<Vec<String>>,
    pub scratch: RefCell<Scratch>,
    /// Until the hooked method has asked whether it is denied, and from then on.
    pub verdict: RefCell<Option<Verdict>>,
    pub result: RefCell<Option<Verdict>>,
}

// SAFETY: other threads touch only its atomics.
unsafe impl Sync for Thread {}

#[derive(Default)]
pub struct Scratch {
    pub message: Message,
    pub units: Vec<u16>,
    pub values: Vec<Value>,
    pub evaluator: Evaluator,
    /// With the number of the session that it belongs to.
    pub writer: (u32, Writer),
}

impl Thread {
    #[inline(always)]
    pub fn current() -> &'static Self {
        // SAFETY: the key holds nothing but what `adopt` has put there.
        unsafe { pthread_getspecific(KEY.load(Relaxed)).cast::<Self>().as_ref() }.unwrap_or_else(Self::adopt)
    }

    #[cold]
    fn adopt() -> &'static Self {
        let spare = THREADS
            .iter()
            .map(|(_, &thread)| thread)
            .find(|thread| !thread.is_taken.load(Relaxed) && !thread.is_taken.swap(true, Acquire));
        let thread = spare.unwrap_or_else(|| {
            let thread = &*Box::leak(Box::new(Self { is_taken: true.into(), ..Self::default() }));
            THREADS.push(thread);
            thread
        });
        thread.tid.set(rustix::thread::gettid().as_raw_pid() as u32);
        thread.is_carrier.set(None);
        // SAFETY: the key exists, since the agent has been prepared.
        unsafe { pthread_setspecific(KEY.load(Relaxed), (&raw const *thread).cast()) };
        thread
    }

    /// Runs `work` if there is a session. The session lasts until that returns.
    #[inline(always)]
    pub fn in_session<T>(work: impl FnOnce(&Self, &Session) -> T) -> Option<T> {
        Self::current().enter(work)
    }

    #[inline(always)]
    fn enter<T>(&self, work: impl FnOnce(&Self, &Session) -> T) -> Option<T> {
        let depth = self.depth.load(Relaxed);
        self.depth.store(depth + 1, Relaxed);
        compiler_fence(SeqCst);
        // SAFETY: `withdraw` does not give the session up while this thread's depth shows.
        let result = unsafe { SESSION.load(Acquire).as_ref() }.map(|session| work(self, session));
        self.depth.store(depth, Release);
        result
    }

    pub fn is_muted(&self) -> bool {
        self.is_muted.get()
    }

    /// The calls that `work` makes raise no events.
    pub fn muted<T>(&self, work: impl FnOnce() -> T) -> T {
        let was_muted = self.is_muted.replace(true);
        (work(), self.is_muted.set(was_muted)).0
    }

    /// Runs `work` as the agent's own.
    pub fn as_agent<T>(work: impl FnOnce() -> T) -> T {
        let thread = Self::current();
        thread.is_rewriter.set(true);
        (thread.muted(work), thread.is_rewriter.set(false)).0
    }

    pub fn unless_loading<T>(&self, class: &str, work: impl FnOnce() -> Option<T>) -> Option<T> {
        if self.loading.borrow().iter().any(|name| name == class) {
            return None;
        }
        self.loading.borrow_mut().push(class.into());
        (work(), self.loading.borrow_mut().pop()).0
    }
}

unsafe extern "C" fn on_exit(thread: *mut c_void) {
    // SAFETY: this is the value of the key.
    let thread = unsafe { &*thread.cast::<Thread>() };
    thread.enter(|thread, session| session.release(&mut thread.scratch.take()));
    thread.is_taken.store(false, Release);
}

/// Nothing else here may be used unless this has returned true.
pub fn prepare() -> bool {
    static HAS_KEY: OnceLock<bool> = OnceLock::new();
    // SAFETY: the destructor fits the values that the key is given.
    *HAS_KEY.get_or_init(|| unsafe { pthread_key_create(KEY.as_ptr(), on_exit) } == 0)
}

/// Makes a session the one that threads enter. It stays valid until it is withdrawn.
pub fn publish(session: Session) -> &'static Session {
    let session = Box::leak(Box::new(session));
    SESSION.store(session, Release);
    session
}

pub fn is_current(session: &Session) -> bool {
    core::ptr::eq(SESSION.load(SeqCst), session)
}

/// Ends the session, and gives it to `last`. Returns whether it was then freed, which it is not while some thread stays
/// in it, as one that a debugger holds could.
pub fn withdraw(last: impl FnOnce(&Session)) -> bool {
    let session = SESSION.swap(null_mut(), SeqCst);
    // A thread enters without a fence, which would cost each event. Its store shows long before a nap is over.
    let is_quiet = (0..1000).any(|_| {
        sleep(2000);
        THREADS.iter().all(|(_, thread)| thread.depth.load(Acquire) == 0)
    });
    // SAFETY: it came from a box, which is freed only if no thread can reach it.
    unsafe {
        session.as_ref().map(last);
        drop((is_quiet && !session.is_null()).then(|| Box::from_raw(session)));
    }
    is_quiet
}
