//! What pltrace puts in a process for the agent, and what the agent asks of it.

use core::cell::Cell;
use core::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{NoUninit, Pod, Zeroable};
use pltrace_common::plan::KEPT_VALUES;
use pltrace_common::x86_64::REGISTERS;

use crate::pool::Writer;

/// A hook steps over the red zone, and calls this. A seven-byte `nop` follows, whose displacement leads from its own
/// start to the [`Site`].
pub const ENTRY_SYMBOL: &str = "pltrace_enter";
pub const RED_ZONE: u64 = 128;

#[derive(Clone, Copy, Debug, PartialEq, NoUninit)]
#[repr(u64)]
pub enum Duty {
    Plan,
    /// A function whose return address was diverted has returned. The hook puts the right one back, for a `ret`.
    Returned,
    /// A system call is next.
    BeforeCall,
    AfterCall,
    /// The same, where the call always makes a thread or a process.
    AfterClone,
    /// The dynamic loader has mapped or unmapped files.
    Loaded,
    /// pltrace has sent an idle thread here, to start one for the agent. The site's `ops` lead to its [`Threading`].
    Summon,
    /// What that thread does.
    Serve,
}

/// The C library's functions.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Threading {
    pub create: u64,
    pub detach: u64,
    pub errno_location: u64,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Site {
    pub duty: Duty,
    pub home: u64,
    /// Where the instruction was.
    pub address: u64,
    /// The same if a thread that goes there comes to this hook, and else zero.
    pub door: u64,
    /// Where operation zero would be. Only the site's own are there.
    pub ops: u64,
    pub first_op: u64,
    /// If the function's return is diverted, the hook that it goes to.
    pub diversion: u64,
    /// Unless they are zero, all that the plan does is to send general registers in processes with these roles.
    pub plain_roles: u64,
    /// The operand of that operation.
    pub plain_sources: u64,
}

/// What a hook has saved on the stack.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Registers {
    pub general: [u64; REGISTERS - 1],
    pub vectors: [[u64; 2]; 16],
    /// If the thread is to stop: the door to stop at, if any, and the word that lets it pass there once without an event.
    pub door: u64,
    pub pass_once: u64,
    pub flags: u64,
    /// Where the thread goes on.
    pub next: u64,
}

/// A thread that is to stop makes this system call last, with [`STOP_MARK`] and its [`Registers`] as arguments.
pub const STOP_CALL: u64 = 186;
pub const STOP_MARK: u64 = 0x706c_7472;

/// The system calls that a process's seccomp filters let the agent make.
pub mod may {
    pub const READ_CLOCK: u32 = 1;
    pub const SLEEP: u32 = 2;
    pub const ASK_IDS: u32 = 4;
    pub const READ_MEMORY: u32 = 8;
    pub const MASK_SIGNALS: u32 = 16;
    pub const TIME_CALLS: u32 = 32;
}

/// The kinds of record with which a thread waits for pltrace to keep up with its process.
pub mod request {
    pub const FIRST: u32 = 1 << 24;
    pub const FORKED: u32 = FIRST;
    /// This one comes from the child.
    pub const VFORKED: u32 = FIRST + 1;
    /// The words are the system call's number and first arguments, here and for the next.
    pub const EXECUTING: u32 = FIRST + 2;
    /// The answer is what the agent may still do.
    pub const SANDBOXING: u32 = FIRST + 3;
    pub const EXECUTION_FAILED: u32 = FIRST + 4;
    pub const LOADED: u32 = FIRST + 5;
}

/// The values of [`Own::life`]. A forked child finds zero there.
pub const UNBORN: u32 = 0;
pub const LIVE: u32 = 1;
pub const ABANDONED: u32 = 2;

pub const REGIONS: usize = 256;
pub const THREADS: usize = 1 << 13;
pub const CALLS: usize = 1 << 17;

/// The pool follows it. Most of its pages are never touched.
#[repr(C)]
pub struct Home {
    pub inherited: Inherited,
    /// A child gets zeros here.
    pub own: Own,
}

#[repr(C, align(4096))]
pub struct Inherited {
    /// The vDSO's `clock_gettime`.
    pub clock: u64,
    pub pool_bytes: u64,
    pub allowed: AtomicU32,
    /// The mappings with pltrace's code, so that another pltrace can clear up if this one dies.
    pub regions: [u64; REGIONS],
    pub catching: Catching,
    pub calls: Calls,
}

/// The agent has a table of these functions' addresses under that name.
pub const UNWINDER_SYMBOL: &str = "pltrace_unwinder";
pub const UNWINDER_FUNCTIONS: [&str; 5] = [
    "__register_frame_info",
    "__deregister_frame_info",
    "_Unwind_SetGR",
    "__cxa_begin_catch",
    "__cxa_end_catch",
];

#[repr(C)]
pub struct Catching {
    /// Unless this is zero, the program's unwinder points to the rest.
    pub calls: AtomicU32,
    pub(super) table: [AtomicU64; 9],
    /// Room for the unwinder's own record of the table.
    pub(super) registration: [AtomicU64; 16],
}

#[repr(C, align(4096))]
pub struct Own {
    pub life: AtomicU32,
    /// As the process knows it.
    pub pid: u32,
    pub roles: u64,
    /// It tells the process's own calls from those that it inherited.
    pub generation: u64,
    /// How many threads are in a hook with no [`Thread`] of their own.
    pub strangers: AtomicU64,
    /// The agent's own threads, and those of them that have no call to make.
    pub servants: AtomicU32,
    pub idle_servants: AtomicU32,
    pub threads: [Thread; THREADS],
}

/// A thread is known by its thread pointer.
#[repr(C, align(64))]
pub struct Thread {
    pub key: AtomicU64,
    /// Whether it is in a hook.
    pub is_busy: AtomicU32,
    pub(super) writer: Cell<Writer>,
    pub(super) identity: Identity,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Identity {
    pub tid: Cell<u32>,
    /// The pid of a child that runs in the thread's place, after `vfork`.
    pub guest: Cell<u32>,
    /// The kind of system call that it is in.
    pub errand: Cell<u8>,
    pub depth: Cell<u8>,
    /// It runs the program's code for pltrace.
    pub is_muted: Cell<bool>,
    pub pass_once: Cell<u64>,
}

/// What is kept from the entry of a call until its return, by frame and function.
#[repr(C, align(128))]
pub struct Calls {
    pub keys: [AtomicU64; CALLS],
    pub values: [[AtomicU64; KEPT_VALUES + 1]; CALLS],
}

/// The function number under which a frame's return addresses are kept: their count, and then they, the real one first.
pub const DIVERTED: u32 = 0xFFFF;
pub const FRAME_BITS: u32 = 48;

/// How many results a shortcut can report. The processor time of each follows them.
pub const SHORTCUT_ANSWERS: usize = 8;
/// In the detail of that report: the call has been denied.
pub const HAS_ENFORCED: u32 = 1 << 31;

/// A parcel starts with this, and goes on with any strings that the arguments point to. The result replaces the first
/// integer and the first float.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Invocation {
    pub function: u64,
    /// Zero if the program has no `errno`.
    pub errno_location: u64,
    pub integers: [u64; 6],
    pub floats: [u64; 8],
    pub stack: [u64; 10],
    pub cpu_nanos: u64,
}

/// In the place of a call's processor time.
pub const HAS_THROWN: u64 = u64::MAX;
