//! The compiled form of a rule: a short list of three-address operations.

use alloc::boxed::Box;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{Binary, Comparison, Time, Unary, Value};

/// One rule's condition and actions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Code {
    pub ops: Vec<Op>,
    pub constants: Vec<Value>,
    pub locals: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operand {
    Constant(u32),
    /// An argument of the current event.
    Argument(u32),
    Local(u32),
    /// A key or a variable of the instance that runs the rule.
    Own(u32),
    /// A variable of an enclosing instance. The file's instance has depth zero.
    Outer {
        depth: u8,
        slot: u32,
    },
}

/// An operand that can be written: anything but a constant or an argument.
pub type Variable = Operand;

/// A variable followed by any number of map keys, as in `m[a][b]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Path {
    pub root: Variable,
    pub keys: Box<[Operand]>,
}

/// The `$` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Context {
    Pid,
    Tid,
    Time,
    Point,
}

/// An action on the monitored system.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    Deny,
    Throw,
    Suspend,
    Signal,
    Exec,
    /// A system-side statement, by its number in the spec.
    Call(u32),
}

impl Effect {
    pub fn call(self) -> Option<u32> {
        if let Self::Call(call) = self { Some(call) } else { None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[repr(u8)]
pub enum Op {
    Copy {
        to: Variable,
        from: Operand,
    },
    Unary {
        operator: Unary,
        to: Variable,
        operand: Operand,
    },
    Binary {
        operator: Binary,
        to: Variable,
        left: Operand,
        right: Operand,
    },
    Jump {
        target: u32,
    },
    /// Jumps if the operand's truth is `when`.
    JumpOn {
        when: bool,
        operand: Operand,
        target: u32,
    },
    /// Jumps if the comparison's result is `when`.
    JumpOnComparison {
        when: bool,
        comparison: Comparison,
        left: Operand,
        right: Operand,
        target: u32,
    },
    Context {
        to: Variable,
        name: Context,
    },
    Tuple {
        to: Variable,
        items: Box<[Operand]>,
    },
    /// Takes one of the `of` items of a tuple.
    Item {
        to: Variable,
        tuple: Operand,
        position: u32,
        of: u32,
    },
    /// Joins the operands into one string.
    Format {
        to: Variable,
        parts: Box<[Operand]>,
    },
    Matches {
        to: Variable,
        text: Operand,
        regex: u32,
    },

    Get {
        to: Variable,
        path: Path,
        absent: Operand,
    },
    Has {
        to: Variable,
        path: Path,
    },
    Size {
        to: Variable,
        path: Path,
    },
    Set {
        path: Path,
        from: Operand,
    },
    Delete {
        path: Path,
    },
    /// Takes a map's keys, in insertion order, as a tuple.
    Keys {
        to: Variable,
        path: Path,
    },
    /// Takes the item of `keys` at `cursor` and counts `cursor` up, or jumps at the end.
    Next {
        to: Variable,
        keys: Operand,
        cursor: Variable,
        target: u32,
    },

    Reset {
        clock: Variable,
    },
    Stop {
        clock: Variable,
    },
    /// Takes the time that is `after` from now.
    Deadline {
        to: Variable,
        after: Time,
    },
    Elapsed {
        to: Variable,
        clock: Operand,
    },

    /// The rule now rests on state that may predate the monitor, so what it reports is only suspect.
    Doubt,
    /// `site` numbers the places in the spec that can report.
    Violation {
        site: u32,
        message: Operand,
    },
    Log {
        message: Operand,
    },
    /// Stands for a report whose details need keys that are not known yet.
    Notice,
    Emit {
        event: u32,
        arguments: Box<[Operand]>,
    },
    Effect {
        effect: Effect,
        arguments: Box<[Operand]>,
    },
    /// Pauses the rule until the outside answers.
    Ask {
        to: Variable,
        call: u32,
        arguments: Box<[Operand]>,
    },
    Done,
}
