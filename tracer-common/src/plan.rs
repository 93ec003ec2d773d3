//! The operations of a fetch plan, and the slots that they work on.

use bytemuck::NoUninit;

use crate::x86_64::{R8, REGISTERS};

/// The slots are the registers, then the values of the next record, then scratch space.
/// All of them must fit, with room to spare, in eBPF's 512 bytes of stack.
pub const SLOTS: usize = 41;
pub const FIRST_VALUE: usize = REGISTERS;
pub const MAX_VALUES: usize = 16;
pub const FIRST_SCRATCH: usize = FIRST_VALUE + MAX_VALUES;

/// Has the processor's flags, until it is needed as scratch space.
pub const FLAGS: usize = SLOTS - 1;

pub const MAX_STRING_BYTES: u64 = 16 << 10;

/// How many of the values a call keeps for its return.
pub const KEPT_VALUES: usize = 8;
/// Where [`Code::Recall`] puts them: registers that hold nothing of interest at a return.
pub const FIRST_RECALLED: usize = R8 as usize;

/// No site runs more operations than this.
pub const MAX_STEPS: u32 = 4096;

/// The `target` of a last [`Code::Emit`], which saves a step.
pub const END: u32 = u32::MAX;

/// The `to` of an [`Code::Emit`] or [`Code::EmitFew`] after which the thread waits for pltrace. Only the agent can do that.
pub const BLOCKS: u8 = u8::MAX;
/// The same where the event may need its thread for more than waiting. A signal handler's event could otherwise wait
/// behind it for ever, so signals are held off.
pub const BLOCKS_SIGNALS_TOO: u8 = u8::MAX - 1;

/// The states of a slot that make [`Code::Jump`] jump.
pub const IF_ZERO: u8 = 1;
pub const IF_NONZERO: u8 = 2;
pub const IF_FAULTED: u8 = 4;

/// Unless its comment says otherwise, an operation sets slot `to` from slots `left` and `right`.
/// A slot is *faulted* if its value could not be had, and so is everything computed from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit)]
#[repr(u8)]
pub enum Code {
    #[default]
    Stop,
    /// `operand`.
    Constant,
    /// `left`, shifted left by the number `right` and then right by `operand`.
    ExtractUnsigned,
    ExtractSigned,
    /// The number `right` of bytes at address `left + operand`.
    Load,
    /// The length of the C string at `left`, or `operand` if it is at least that long.
    Measure,
    /// The process id in the high half, and the thread id in the low.
    Thread,
    /// Half number `right` of vector register number `left`. Only the agent has those.
    Vector,
    /// Goes to `target` if `left` is in one of the states that the number `right` has a bit for.
    Jump,
    /// Sends the `right` bytes at `left` ahead of the next record, as its string number `to`.
    /// If that is lost, so is the record, and the plan goes to `target`.
    SendString,
    /// If the C string at `left` is short and resident, sends up to `operand` bytes of it and goes to `target`.
    /// That saves measuring it first.
    SendShortString,
    /// Sends a record of the kind in the low two bytes of `operand`, with the values from [`FIRST_VALUE`] on.
    /// The plan ends here if `target` is [`END`].
    Emit,
    /// The same for a record of few words, straight from the slots that the next bytes of `operand` name.
    /// Most plans are this one operation.
    EmitFew,
    /// Keeps the first values for the return of function `operand`, whose frame is at `left`.
    /// The number `right` is one if that return goes through the kernel's trampoline.
    Keep,
    /// Takes what was kept for that function and frame, or goes to `target` if nothing was.
    Recall,
    /// Drops what was kept for that function and frame, and goes to `target` if anything was.
    Forget,
    /// The first value that is kept for that function and frame, which stays there.
    Peek,
    /// Goes to `target` unless the probes are enabled and the process has one of the roles in `operand`.
    Require,
    /// In a process with one of the roles in `operand`, says that the library named at `left` is being loaded.
    SendPath,
    /// This and the next two are for the agent's shortcuts. Makes `left` the argument with the number `right` of the next call.
    Pass,
    /// Calls the function at `left`, for the answer with the number `right`. `operand` is the C library's `__errno_location`.
    Invoke,
    /// Has the function return `left` at once, by the verbs in `operand`, unless the shortcut ends in waiting.
    Deny,
    /// `left`, faulted if it is too large for a signed number.
    RequireSigned,
    /// Signed, and faulted on overflow.
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    ShiftLeft,
    ShiftRightSigned,
    ShiftRightUnsigned,
    /// For addresses.
    WrappingAdd,
    WrappingMultiply,
    And,
    Or,
    Xor,
    Equal,
    LessSigned,
    LessUnsigned,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit)]
#[repr(C)]
pub struct Op {
    pub code: Code,
    pub to: u8,
    pub left: u8,
    pub right: u8,
    pub target: u32,
    pub operand: u64,
}

/// The state of a plan that is running.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Frame {
    pub slots: [u64; SLOTS],
    /// A bit for each slot.
    pub faulted: u64,
    /// The process id in the high half, and the thread id in the low. Finding them can take a loop, so it is done once.
    pub ids: u64,
    /// The position of the next operation.
    pub next: u32,
}
