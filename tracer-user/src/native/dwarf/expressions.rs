//! Turns a DWARF expression into what the kernel must compute.

use gimli::{Expression, Operation, Register};
use pltrace_common::plan::Code;
use pltrace_common::x86_64::RIP;

use super::{Entry, Point, Reader};
use crate::native::elf::Address;
use crate::native::fetch::Fetch;
use crate::native::location::Location;
use crate::native::x86_64::abi::IN_X87;

/// Longer expressions would not fit a plan, and copying their operands could take exponential room.
const MAX_OPERATIONS: usize = 24;

const TOO_INVOLVED: Location =
    Location::Unavailable("was optimised into a computation that pltrace cannot follow");

impl<'a> Entry<'a> {
    pub(super) fn evaluate(self, expression: Expression<Reader<'a>>, point: &Point<'a>) -> Location {
        let Ok(operations) = expression.operations(self.unit.encoding()).collect::<Result<Vec<_>, _>>()
        else {
            return TOO_INVOLVED;
        };
        if !matches!(operations.last(), Some(Operation::Piece { .. })) {
            return self.piece(&operations, point);
        }
        let (mut pieces, mut start) = (Vec::new(), 0u64);
        for piece in operations.split_inclusive(|operation| matches!(operation, Operation::Piece { .. })) {
            let [operations @ .., Operation::Piece { size_in_bits, bit_offset: None | Some(0) }] = piece
            else {
                return TOO_INVOLVED;
            };
            let bits = start..start.saturating_add(*size_in_bits);
            start = bits.end;
            pieces.push((bits, self.piece(operations, point)));
        }
        Location::Pieces(pieces)
    }

    fn piece(self, operations: &[Operation<Reader<'a>>], point: &Point<'a>) -> Location {
        let computed = |operations, place: fn(Fetch) -> Location| {
            self.compute(operations, point).map_or(TOO_INVOLVED, place)
        };
        match operations {
            []
            | [.., Operation::Uninitialized]
            | [Operation::ImplicitPointer { .. }]
            | [Operation::ParameterRef { .. }, ..] => Location::optimised_out(),
            [.., Operation::TLS] => Location::Unavailable("is thread-local, which pltrace cannot read"),
            [Operation::Register { register }] => {
                general(*register).or_else(|| vector(*register)).map_or(IN_X87, Location::Value)
            }
            [Operation::ImplicitValue { data }] if data.len() <= 8 => Location::Value(Fetch::Constant(
                data.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
            )),
            [operations @ .., Operation::StackValue] => computed(operations, Location::Value),
            _ => computed(operations, Location::Memory),
        }
    }

    fn compute(self, operations: &[Operation<Reader<'a>>], point: &Point<'a>) -> Option<Fetch> {
        let mut stack = Vec::<Fetch>::new();
        for operation in Some(operations).filter(|operations| operations.len() <= MAX_OPERATIONS)? {
            let result = match *operation {
                Operation::UnsignedConstant { value } => Fetch::Constant(value),
                Operation::SignedConstant { value } => Fetch::Constant(value as u64),
                Operation::Address { address } => Fetch::Linked(Address(address)),
                Operation::AddressIndex { index } => Fetch::Linked(Address(self.unit().address(index).ok()?)),
                Operation::RegisterOffset { register, offset, base_type } if base_type.0 == 0 => {
                    general(register)?.offset(offset as u64)
                }
                Operation::FrameOffset { offset } => frame_base(point)?.offset(offset as u64),
                Operation::CallFrameCFA => point.frame.clone()?.offset(8),
                Operation::EntryValue { expression } => self.entry_value(Expression(expression), point)?,
                Operation::Deref { size: size @ 1..=8, space: false, base_type } if base_type.0 == 0 => {
                    stack.pop()?.load(size)
                }
                Operation::PlusConstant { value } => stack.pop()?.offset(value),
                Operation::Convert { base_type } if base_type.0 == 0 => stack.pop()?,
                Operation::Convert { base_type } => {
                    let integer = Self { offset: base_type, ..self };
                    let (bytes, is_signed) = integer
                        .as_type(1)?
                        .as_integer()
                        .or((integer.name() == Some("DW_ATE_unsigned_1")).then_some((1, false)))?;
                    stack.pop()?.extract(0, 8 * bytes, is_signed)
                }
                Operation::Not => stack.pop()?.with(Code::Xor, Fetch::Constant(u64::MAX)),
                Operation::Neg => negative(stack.pop()?),
                Operation::Pick { index } => stack.iter().rev().nth(index.into())?.clone(),
                Operation::Swap => stack.remove(stack.len().checked_sub(2)?),
                Operation::Drop => stack.pop().and_then(|_| stack.pop())?,
                _ => {
                    let (right, left) = (stack.pop()?, stack.pop()?);
                    combine(operation, left, right)?
                }
            };
            stack.push(result);
        }
        stack.pop()
    }

    /// What a register held when the function that has the frame was entered.
    fn entry_value(self, expression: Expression<Reader<'a>>, point: &Point<'a>) -> Option<Fetch> {
        let Operation::Register { register } = expression.operations(self.unit.encoding()).next().ok()??
        else {
            return None;
        };
        let (Fetch::Register(register), (_, function)) = (general(register)?, point.function) else {
            return None;
        };
        match point.address == function.0 {
            true => Some(Fetch::Register(register)),
            false => Some(Fetch::Entered { function, register, frame: Box::new(point.frame.clone()?) }),
        }
    }
}

fn general(register: Register) -> Option<Fetch> {
    (register.0 < RIP.into()).then_some(Fetch::Register(register.0 as u8))
}

fn vector(register: Register) -> Option<Fetch> {
    let register = register.0.checked_sub(gimli::X86_64::XMM0.0).filter(|&number| number < 16)? as u8;
    Some(Fetch::Vector { register, half: 0 })
}

fn frame_base(point: &Point) -> Option<Fetch> {
    let function = point.function.0.0;
    match function
        .expression_at(gimli::DW_AT_frame_base, point)?
        .operations(function.unit.encoding())
        .next()
        .ok()??
    {
        Operation::CallFrameCFA => Some(point.frame.clone()?.offset(8)),
        Operation::Register { register } => general(register),
        Operation::RegisterOffset { register, offset, .. } => Some(general(register)?.offset(offset as u64)),
        _ => None,
    }
}

fn negative(word: Fetch) -> Fetch {
    word.with(Code::Xor, Fetch::Constant(u64::MAX)).offset(1)
}

/// DWARF's arithmetic wraps around, and its comparisons are signed.
fn combine(operation: &Operation<Reader>, left: Fetch, right: Fetch) -> Option<Fetch> {
    Some(match (operation, right) {
        (Operation::Plus, right) => left.with(Code::WrappingAdd, right),
        (Operation::Minus, right) => left.with(Code::WrappingAdd, negative(right)),
        (Operation::Mul, right) => left.with(Code::WrappingMultiply, right),
        (Operation::Div, right) => left.with(Code::Divide, right),
        (Operation::And, right) => left.with(Code::And, right),
        (Operation::Or, right) => left.with(Code::Or, right),
        (Operation::Xor, right) => left.with(Code::Xor, right),
        (Operation::Shl, Fetch::Constant(bits @ ..64)) => left.unary(Code::ExtractUnsigned, bits as u8, 0),
        (Operation::Shr, right) => left.with(Code::ShiftRightUnsigned, right),
        (Operation::Shra, right) => left.with(Code::ShiftRightSigned, right),
        (Operation::Eq, right) => left.with(Code::Equal, right),
        (Operation::Ne, right) => left.with(Code::Equal, right).negated(),
        (Operation::Lt, right) => left.with(Code::LessSigned, right),
        (Operation::Ge, right) => left.with(Code::LessSigned, right).negated(),
        (Operation::Gt, right) => right.with(Code::LessSigned, left),
        (Operation::Le, right) => right.with(Code::LessSigned, left).negated(),
        _ => return None,
    })
}
