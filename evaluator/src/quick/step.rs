//! The narrow form of each operation that has one.

use crate::{Binary, Code, Comparison, Op, Operand, Path, Time, Value};

#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(super) enum Step {
    Leave,
    Done,
    /// Stops if the instance is done, or a deadline must be queued.
    EndOfRule,
    Jump {
        target: u32,
    },
    JumpOnFlag {
        when: bool,
        slot: u32,
        target: u32,
    },
    /// Any comparison of a variable with a constant. The range may wrap around.
    JumpInRange {
        slot: u32,
        target: u32,
        first: i64,
        span: u64,
    },
    JumpOnComparison {
        when: bool,
        comparison: Comparison,
        target: u32,
        left: Int,
        right: Int,
    },
    JumpOnLocal {
        when: bool,
        index: u32,
        target: u32,
    },
    Get {
        entry: MapEntry,
        to: u32,
        absent: Small,
    },
    Has {
        entry: MapEntry,
        to: u32,
    },
    SetEntryToFlag {
        value: bool,
        entry: MapEntry,
    },
    SetEntryToInt {
        entry: MapEntry,
        from: Int,
    },
    Delete {
        entry: MapEntry,
    },
    Reset {
        slot: u32,
    },
    Deadline {
        slot: u32,
        after: Time,
    },
    SetFlag {
        value: bool,
        slot: u32,
    },
    SetInt {
        slot: u32,
        value: i64,
    },
    Sum {
        subtracts: bool,
        to: Int,
        left: Int,
        right: Int,
    },
}

/// One of the instance's maps, at a key that is an argument.
#[derive(Clone, Copy, Debug)]
pub(super) struct MapEntry {
    pub slot: u32,
    pub key: u32,
}

/// What an absent key reads as.
#[derive(Clone, Copy, Debug)]
pub(super) enum Small {
    False,
    Zero,
}

/// An operand that is likely to be an int.
#[derive(Clone, Copy, Debug)]
pub(super) enum Int {
    Own(u32),
    Argument(u32),
    Constant(i32),
    Local(u32),
}

impl Step {
    pub fn of(op: &Op, code: &Code, position: impl Fn(u32) -> u32) -> Option<Self> {
        let constant = |operand| match operand {
            Operand::Constant(index) => code.constants.get(index as usize),
            _ => None,
        };
        let int = |operand| match (operand, constant(operand)) {
            (Operand::Own(slot), _) => Some(Int::Own(slot)),
            (Operand::Argument(position), _) => Some(Int::Argument(position)),
            (Operand::Local(index), _) => Some(Int::Local(index)),
            (_, Some(&Value::Int(int))) => int.try_into().ok().map(Int::Constant),
            _ => None,
        };
        let entry = |path: &Path| match (path.root, &*path.keys) {
            (Operand::Own(slot), &[Operand::Argument(key)]) => Some(MapEntry { slot, key }),
            _ => None,
        };
        Some(match *op {
            Op::JumpOn { when, operand: Operand::Local(index), target } => {
                Self::JumpOnLocal { when, index, target: position(target) }
            }
            Op::Get { to: Operand::Local(to), ref path, absent } => match constant(absent)? {
                Value::Boolean(false) => Self::Get { entry: entry(path)?, to, absent: Small::False },
                Value::Int(0) => Self::Get { entry: entry(path)?, to, absent: Small::Zero },
                _ => return None,
            },
            Op::Has { to: Operand::Local(to), ref path } => Self::Has { entry: entry(path)?, to },
            Op::Set { ref path, from } => match constant(from) {
                Some(&Value::Boolean(value)) => Self::SetEntryToFlag { value, entry: entry(path)? },
                _ => Self::SetEntryToInt { entry: entry(path)?, from: int(from)? },
            },
            Op::Delete { ref path } => Self::Delete { entry: entry(path)? },
            Op::Done => Self::Done,
            Op::Reset { clock: Operand::Own(slot) } => Self::Reset { slot },
            Op::Deadline { to: Operand::Own(slot), after } => Self::Deadline { slot, after },
            Op::Jump { target } => Self::Jump { target: position(target) },
            Op::JumpOn { when, operand: Operand::Own(slot), target } => {
                Self::JumpOnFlag { when, slot, target: position(target) }
            }
            Op::JumpOnComparison { when, comparison, left, right, target } => {
                let target = position(target);
                match (int(left)?, int(right)?) {
                    (Int::Own(slot), Int::Constant(limit)) => {
                        let (first, last) = range(comparison, when, limit.into());
                        Self::JumpInRange { slot, target, first, span: last.wrapping_sub(first) as u64 }
                    }
                    (left, right) => Self::JumpOnComparison { when, comparison, target, left, right },
                }
            }
            Op::Copy { to, from } => match (to, constant(from)) {
                (Operand::Own(slot), Some(&Value::Boolean(value))) => Self::SetFlag { value, slot },
                (Operand::Own(slot), Some(&Value::Int(value))) => Self::SetInt { slot, value },
                _ => Self::Sum { subtracts: false, to: int(to)?, left: int(from)?, right: Int::Constant(0) },
            },
            Op::Binary { operator: operator @ (Binary::Add | Binary::Subtract), to, left, right } => {
                let subtracts = operator == Binary::Subtract;
                Self::Sum { subtracts, to: int(to)?, left: int(left)?, right: int(right)? }
            }
            _ => return None,
        })
    }
}

/// The first and the last int whose comparison with `limit` gives `result`.
fn range(comparison: Comparison, result: bool, limit: i64) -> (i64, i64) {
    let (first, last) = match comparison {
        Comparison::Equal => (limit, limit),
        Comparison::NotEqual => (limit + 1, limit - 1),
        Comparison::Less => (i64::MIN, limit - 1),
        Comparison::LessOrEqual => (i64::MIN, limit),
        Comparison::Greater => (limit + 1, i64::MAX),
        Comparison::GreaterOrEqual => (limit, i64::MAX),
    };
    if result { (first, last) } else { (last.wrapping_add(1), first.wrapping_sub(1)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_holds_exactly_the_ints_that_compare_so() {
        use Comparison::*;
        for comparison in [Equal, NotEqual, Less, LessOrEqual, Greater, GreaterOrEqual] {
            for (result, int) in [false, true]
                .into_iter()
                .flat_map(|result| [i64::MIN, -8, -7, -6, 0, i64::MAX].map(|int| (result, int)))
            {
                let (first, last) = range(comparison, result, -7);
                let is_inside = int.wrapping_sub(first) as u64 <= last.wrapping_sub(first) as u64;
                assert_eq!(is_inside, comparison.accepts(int.cmp(&-7)) == result, "{int} {comparison:?}");
            }
        }
    }
}
