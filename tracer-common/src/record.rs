//! What goes through the ring: a header, and then an event's values. Its strings go ahead of it, each in a
//! record of its own, which keeps the probe simple enough to be verified quickly.

use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The host's monotonic clock, read after the record's place in the ring was reserved.
    pub nanos: u64,
    /// How many events had been lost by then.
    pub lost: u64,
    pub tid: u32,
    pub pid: u32,
    /// The operand of the plan's `Emit`, or one of the kinds below.
    pub kind: u32,
    /// For an event, a bit for each value that could not be read. For a string, its length or why it has none.
    pub detail: u32,
}

/// The header's process was forked by a target, and is one too.
pub const FORKED: u32 = u32::MAX;
/// It replaced its program. A [`ProgramRecord`] follows, and the detail is one if it has no perf events.
pub const EXECUTED: u32 = u32::MAX - 1;
/// Its last thread exited, or it replaced the program that made it a target.
pub const EXITED: u32 = u32::MAX - 2;
/// It is about to load a library. A [`ProgramRecord`] follows, with only the roles and the path.
pub const LOADING: u32 = u32::MAX - 3;

/// A string of the thread's next event. Its number among them is added to this.
pub const STRING: u32 = 1 << 16;

/// What a string has instead of a length.
pub const NULL_STRING: u32 = u32::MAX;
pub const UNREADABLE_STRING: u32 = u32::MAX - 1;
pub const OVERLONG_STRING: u32 = u32::MAX - 2;

pub const PATH_BYTES: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ProgramRecord {
    pub roles: u64,
    pub inode: u64,
    pub size: u64,
    /// A C string.
    pub path: [u8; PATH_BYTES],
}

/// With the header, this many values fill one cache line.
pub const FEW_VALUES: usize = 4;
