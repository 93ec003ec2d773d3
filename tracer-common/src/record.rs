//! What goes through the ring: a header, the values, and then the bytes of the strings one after another.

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
    /// A bit for each value that could not be read. A string's bit is that of its length.
    pub faulted: u32,
}

/// The header's process was forked by a target, and is one too.
pub const FORKED: u32 = u32::MAX;
/// It replaced its program. The path of the new one follows the header, as a C string.
pub const EXECUTED: u32 = u32::MAX - 1;
/// Its last thread exited.
pub const EXITED: u32 = u32::MAX - 2;

pub const PATH_BYTES: usize = 512;

/// A record has room for this many values, or else for all. Few are the common case, and fill one cache line.
pub const FEW_VALUES: usize = 4;
