//! System-side bodies in native code. pltrace reads and writes the program's memory itself, and has the agent make the calls.

mod block;
mod compile;
mod declarations;
mod execution;
mod passing;
mod shortcuts;

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use pltrace_monitor::{Binary, Call, EventId};

pub use self::compile::Compiler;
pub use self::execution::{Execution, Linkage, THREW};
pub use self::passing::Passing;
pub use self::shortcuts::{Answers, Shortcuts};
use super::capture::Captured;
use super::fetch::Fetch;
use crate::target::FileIdentity;

/// The calls that one program can make.
#[derive(Default)]
pub struct Library {
    pub routines: BTreeMap<u32, Rc<Routine>>,
    /// By file, an address in its code and the offset of that, from which its bias follows.
    pub anchors: HashMap<FileIdentity, (u64, u64)>,
    pub errno_location: Option<Symbol>,
    /// What the agent catches exceptions with, if the program has C++.
    pub unwinder: Vec<Symbol>,
    /// `pthread_create` and `pthread_detach`, if the agent needs threads of its own.
    pub threading: Option<[Symbol; 2]>,
    /// Even in a forked child, since calls are meant for the process that raised their event.
    pub serves_in_each_process: bool,
}

/// An address as it was linked.
#[derive(Clone, Copy, PartialEq)]
pub enum Symbol {
    InFile(FileIdentity, u64),
    /// In the routine's own block.
    InBlock(u64),
}

/// Its fetches read slots as if they were registers.
pub struct Routine {
    pub call: Call,
    /// The events whose thread may run it.
    pub events: Vec<EventId>,
    pub is_for_servants: bool,
    /// A shared object.
    pub block: Option<Vec<u64>>,
    /// What each slot starts with.
    slots: Vec<Slot>,
    steps: Vec<Step>,
    /// So many of the first steps link the block, and are needed only once.
    linking_steps: usize,
    result: Option<Captured>,
}

#[derive(PartialEq)]
enum Slot {
    Supplied(usize),
    Address(Symbol),
    /// A call's integer result. Its float is in the next.
    Result,
}

enum Step {
    Call { function: u8, arguments: Vec<(Source, Passing)>, result: u8 },
    Store { address: Fetch, value: (Source, Passing), change: Option<(Binary, Captured)> },
}

enum Source {
    Supplied(usize),
    Computed(Captured),
}
