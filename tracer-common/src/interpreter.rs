//! The one interpreter of fetch plans. It is written for the eBPF verifier: no loops, no panics, and no
//! arithmetic that eBPF lacks, such as signed division or 128-bit products.

use crate::plan::{Code, END, Frame, IF_FAULTED, IF_NONZERO, IF_ZERO, Op};

/// A value and whether it is faulted. An `Option` would leave a register unset, which the verifier refuses.
pub type Word = (u64, bool);

pub const FAULTED: Word = (0, true);

/// The thread that a plan runs on, and where its records go.
pub trait Machine {
    /// Whether any plan has this operation. The verifier then skips the code of those that none has.
    fn uses(&self, code: Code) -> bool;
    /// Reads a little-endian number of up to eight bytes.
    fn load(&mut self, address: u64, bytes: u8) -> Word;
    /// The length of a C string, or `limit` if it is at least that long.
    fn measure(&mut self, address: u64, limit: u64) -> Word;
    fn thread(&mut self) -> u64;
    fn vector(&mut self, _register: u8, _half: u8) -> Word {
        FAULTED
    }
    /// Sends a C string that is known to be short and resident. Returns false if it may not be.
    fn send_short_string(&mut self, number: u8, address: u64, limit: u64) -> bool;
    /// Returns false if it was lost.
    fn send_string(&mut self, number: u8, address: Word, length: Word) -> bool;
    fn emit(&mut self, frame: &Frame, kind: u16);
    /// `word` gives each of the record's [`FEW_VALUES`](crate::record::FEW_VALUES).
    fn emit_few(&mut self, kind: u16, word: impl Fn(usize) -> Word);
    fn keep(&mut self, frame: &Frame, function: u32, stack: u64, uses_trampoline: bool);
    /// This and the next return whether the call was found.
    fn recall(&mut self, frame: &mut Frame, function: u32, stack: u64) -> bool;
    fn forget(&mut self, function: u32, stack: u64) -> bool;
    fn peek(&mut self, function: u32, stack: u64) -> Word;
    /// Whether the probes are enabled, and the process has one of these roles.
    fn plays(&mut self, roles: u64) -> bool;
    fn send_path(&mut self, address: u64, roles: u64);
}

/// Runs one operation. Returns whether the plan goes on.
#[inline(always)]
pub fn step(op: &Op, frame: &mut Frame, machine: &mut impl Machine) -> bool {
    frame.next = frame.next.wrapping_add(1);
    if op.code == Code::EmitFew {
        machine
            .emit_few(op.operand as u16, |position| read(frame, (op.operand >> (16 + 8 * position)) as u8));
        return op.target != END;
    }
    let (left, left_is_faulted) = read(frame, op.left);
    let (value, is_faulted) = match op.code {
        Code::Stop => return false,
        Code::Constant => (op.operand, false),
        Code::Thread => (machine.thread(), false),
        Code::Vector => machine.vector(op.left, op.right),
        Code::Jump => {
            let state = if left == 0 { IF_ZERO } else { IF_NONZERO };
            if op.right & if left_is_faulted { IF_FAULTED } else { state } != 0 {
                frame.next = op.target;
            }
            return true;
        }
        Code::SendShortString if machine.uses(Code::SendShortString) => {
            if machine.send_short_string(op.to, left, op.operand) {
                frame.next = op.target;
            }
            return true;
        }
        Code::SendString if machine.uses(Code::SendString) => {
            if !machine.send_string(op.to, (left, left_is_faulted), read(frame, op.right)) {
                frame.next = op.target;
            }
            return true;
        }
        Code::Emit if machine.uses(Code::Emit) => {
            machine.emit(frame, op.operand as u16);
            return op.target != END;
        }
        Code::Keep if machine.uses(Code::Keep) => {
            machine.keep(frame, op.operand as u32, left, op.right == 1);
            return true;
        }
        Code::Recall if machine.uses(Code::Recall) => {
            if !machine.recall(frame, op.operand as u32, left) {
                frame.next = op.target;
            }
            return true;
        }
        Code::Forget if machine.uses(Code::Forget) => {
            if machine.forget(op.operand as u32, left) {
                frame.next = op.target;
            }
            return true;
        }
        Code::Require if machine.uses(Code::Require) => {
            if !machine.plays(op.operand) {
                frame.next = op.target;
            }
            return true;
        }
        Code::SendPath if machine.uses(Code::SendPath) => {
            machine.send_path(left, op.operand);
            return true;
        }
        _ if left_is_faulted => FAULTED,
        Code::Peek if machine.uses(Code::Peek) => machine.peek(op.operand as u32, left),
        Code::ExtractUnsigned | Code::ExtractSigned => (extract(op, left), false),
        Code::Load => machine.load(left.wrapping_add(op.operand), op.right),
        Code::Measure if left == 0 => (0, false),
        Code::Measure if machine.uses(Code::Measure) => machine.measure(left, op.operand),
        Code::RequireSigned => (left, (left as i64) < 0),
        code => match read(frame, op.right) {
            (right, false) => combine(code, left, right),
            _ => FAULTED,
        },
    };
    let Some(slot) = frame.slots.get_mut(usize::from(op.to)) else { return false };
    *slot = if is_faulted { 0 } else { value };
    frame.faulted = frame.faulted & !(1 << op.to) | u64::from(is_faulted) << op.to;
    true
}

/// Applies [`Code::ExtractSigned`] or [`Code::ExtractUnsigned`].
#[inline(always)]
pub fn extract(op: &Op, word: u64) -> u64 {
    let (raised, lowering) = (word.wrapping_shl(op.right.into()), op.operand as u32);
    if op.code == Code::ExtractSigned {
        (raised as i64).wrapping_shr(lowering) as u64
    } else {
        raised.wrapping_shr(lowering)
    }
}

#[inline(always)]
fn read(frame: &Frame, slot: u8) -> Word {
    // The optimiser would check one copy of the position and use another, which Linux 6.1's verifier cannot follow.
    let slot = core::hint::black_box(usize::from(slot));
    frame.slots.get(slot).map_or(FAULTED, |&value| (value, frame.faulted >> slot & 1 == 1))
}

/// Applies an operation on two words.
#[inline(always)]
pub fn combine(code: Code, left: u64, right: u64) -> Word {
    let (signed_left, signed_right) = (left as i64, right as i64);
    let (left_size, right_size) = (signed_left.unsigned_abs(), signed_right.unsigned_abs());
    let signs_differ = (signed_left ^ signed_right) < 0;
    let unsigned = |(value, is_faulted): (i64, bool)| (value as u64, is_faulted);
    match code {
        Code::Add => unsigned(signed_left.overflowing_add(signed_right)),
        Code::Subtract => unsigned(signed_left.overflowing_sub(signed_right)),
        Code::Multiply => with_sign(product(left_size, right_size), signs_differ),
        Code::Divide | Code::Remainder if right_size == 0 => FAULTED,
        Code::Divide => with_sign((left_size / right_size, false), signs_differ),
        Code::Remainder => with_sign((left_size % right_size, false), signed_left < 0),
        Code::ShiftLeft | Code::ShiftRightSigned | Code::ShiftRightUnsigned if right >= 64 => FAULTED,
        Code::ShiftLeft => (left << right, signed_left << right >> right != signed_left),
        Code::ShiftRightSigned => ((signed_left >> right) as u64, false),
        Code::ShiftRightUnsigned => (left >> right, false),
        Code::WrappingAdd => (left.wrapping_add(right), false),
        Code::WrappingMultiply => (left.wrapping_mul(right), false),
        Code::And => (left & right, false),
        Code::Or => (left | right, false),
        Code::Xor => (left ^ right, false),
        Code::Equal => ((left == right).into(), false),
        Code::LessSigned => ((signed_left < signed_right).into(), false),
        Code::LessUnsigned => ((left < right).into(), false),
        _ => FAULTED,
    }
}

/// `overflowing_mul`, from halves.
#[inline(always)]
fn product(left: u64, right: u64) -> Word {
    let (small, large) = (left.min(right), left.max(right));
    let high = small.wrapping_mul(large >> 32);
    let (sum, carries) = (high << 32).overflowing_add(small.wrapping_mul(large & 0xFFFF_FFFF));
    (sum, carries | ((small | high) >> 32 != 0))
}

#[inline(always)]
fn with_sign((size, is_faulted): Word, is_negative: bool) -> Word {
    let is_too_large = size > i64::MAX as u64 + u64::from(is_negative);
    (if is_negative { size.wrapping_neg() } else { size }, is_faulted | is_too_large)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signed_arithmetic_agrees_with_the_checked_operations() {
        let edges =
            [0, 1, -1, 2, -7, 1 << 31, 1 << 32, -(1 << 32), 3_037_000_500, (1 << 62) + 5, i64::MAX, i64::MIN];
        for (left, right) in edges.into_iter().flat_map(|left| edges.map(|right| (left, right))) {
            let run = |code| {
                Some(combine(code, left as u64, right as u64))
                    .filter(|word| !word.1)
                    .map(|word| word.0 as i64)
            };
            let exact = |result: Option<i128>| result.and_then(|result| i64::try_from(result).ok());
            assert_eq!(run(Code::Multiply), left.checked_mul(right), "{left} * {right}");
            assert_eq!(run(Code::Divide), left.checked_div(right), "{left} / {right}");
            assert_eq!(
                run(Code::Remainder),
                exact(i128::from(left).checked_rem(right.into())),
                "{left} % {right}"
            );
            assert_eq!(
                run(Code::ShiftLeft),
                exact((0..64).contains(&right).then(|| i128::from(left) << right))
            );
        }
    }
}
