//! What to compute where an event happens, as a tree, and its translation into a plan's operations.

use std::collections::BTreeMap;

use pltrace_common::plan::{
    Code, FIRST_RECALLED, FIRST_SCRATCH, FLAGS, IF_FAULTED, IF_NONZERO, IF_ZERO, Op, SLOTS,
};
use pltrace_common::x86_64::{RIP, RSP};

use super::elf::Address;
use super::x86_64::entry::EntrySite;

/// A 64-bit word.
#[derive(Clone, Debug, PartialEq)]
pub enum Fetch {
    Constant(u64),
    /// As it is at the event: when the function is entered, when it returns, or at a place inside it.
    Register(u8),
    /// What earlier operations have left there.
    Slot(u8),
    /// Half of a vector register, likewise. Only the agent can read those.
    Vector {
        register: u8,
        half: u8,
    },
    /// Where an address of the probed file is in this process.
    Linked(Address),
    /// Computed when the function was entered, and kept for its return.
    OnEntry(Box<Self>),
    /// What a register held when the function with this entry was called. `frame` identifies that call.
    Entered {
        function: Address,
        register: u8,
        frame: Box<Self>,
    },
    /// The processor's flags. Only the first operations of a site can read them.
    Flags,
    /// An operation on one word, with the numbers that it takes as `right` and `operand`.
    Unary(Code, Box<Self>, u8, u64),
    Binary(Code, Box<[Self; 2]>),
    /// Only the chosen one of the last two is computed.
    Choose(Box<[Self; 3]>),
    Thread,
}

impl Fetch {
    pub fn offset(self, bytes: u64) -> Self {
        if bytes == 0 { self } else { self.with(Code::WrappingAdd, Self::Constant(bytes)) }
    }

    pub fn with(self, code: Code, right: Self) -> Self {
        Self::Binary(code, Box::new([self, right]))
    }

    pub fn unary(self, code: Code, right: u8, operand: u64) -> Self {
        Self::Unary(code, Box::new(self), right, operand)
    }

    /// The bytes at this address.
    pub fn load(self, bytes: u8) -> Self {
        let (mut base, mut offset) = (self, 0u64);
        while let Self::Binary(Code::WrappingAdd, operands) = &base
            && let [inner, Self::Constant(more)] = &**operands
        {
            (offset, base) = (offset.wrapping_add(*more), inner.clone());
        }
        base.unary(Code::Load, bytes, offset)
    }

    /// The `bits` bits from `start` on, as a number.
    pub fn extract(self, start: u8, bits: u8, is_signed: bool) -> Self {
        let is_clean = matches!(self, Self::Unary(Code::Load, _, bytes, _) if 8 * bytes == bits && start == 0 && !is_signed);
        let code = if is_signed { Code::ExtractSigned } else { Code::ExtractUnsigned };
        if bits == 64 || is_clean { self } else { self.unary(code, 64 - start - bits, (64 - bits).into()) }
    }

    pub fn choose(self, then: Self, otherwise: Self) -> Self {
        Self::Choose(Box::new([self, then, otherwise]))
    }

    pub fn negated(self) -> Self {
        self.with(Code::Equal, Self::Constant(0))
    }

    /// Splits off a final narrowing, which pltrace can do on its own time instead of the target's.
    pub fn without_last_extraction(&self) -> (&Self, Op) {
        match *self {
            Self::Unary(code @ (Code::ExtractSigned | Code::ExtractUnsigned), ref word, right, operand) => {
                (word, Op { code, right, operand, ..Op::default() })
            }
            _ => (self, Op { code: Code::ExtractUnsigned, ..Op::default() }),
        }
    }

    /// Whether it is the same in every call.
    pub fn is_fixed(&self) -> bool {
        matches!(self, Self::Constant(_) | Self::Linked(_))
    }

    pub fn is_linked(&self) -> bool {
        matches!(self, Self::Linked(_))
    }

    pub fn reads_vectors(&self) -> bool {
        let mut reads = false;
        self.walk(&mut |part| {
            reads |= matches!(part, Self::Vector { .. });
            true
        });
        reads
    }

    /// A bit for each general register that it reads.
    pub fn registers(&self) -> u32 {
        let mut registers = 0;
        self.walk(&mut |part| {
            registers |= if let Self::Register(register) = part { 1 << register } else { 0 };
            true
        });
        registers
    }

    /// Calls `visit` on it and, for as long as that returns true, on what it is computed from.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Self) -> bool) {
        let operands = match self {
            _ if !visit(self) => return,
            Self::OnEntry(operand) | Self::Entered { frame: operand, .. } | Self::Unary(_, operand, ..) => {
                std::slice::from_ref(&**operand)
            }
            Self::Binary(_, operands) => &**operands,
            Self::Choose(operands) => &**operands,
            _ => return,
        };
        operands.iter().for_each(|operand| operand.walk(visit));
    }
}

/// The expression needs more scratch slots than a plan has.
pub struct TooComplex;

pub struct Assembler<'a> {
    pub ops: &'a mut Vec<Op>,
    pub site: EntrySite,
    /// What [`Code::Recall`] has brought back, in order.
    pub recalled: &'a [Fetch],
    /// The number under which each [`Fetch::Entered`] is kept.
    pub entered: &'a BTreeMap<(Address, u8), u32>,
}

impl Assembler<'_> {
    pub fn push(&mut self, code: Code, to: usize, left: usize, right: usize, operand: u64) -> usize {
        self.ops.push(Op { code, to: to as u8, left: left as u8, right: right as u8, target: 0, operand });
        self.ops.len() - 1
    }

    pub fn jump(&mut self, slot: usize, states: u8) -> usize {
        self.push(Code::Jump, 0, slot, states.into(), 0)
    }

    /// Makes an earlier operation jump to the next one.
    pub fn land(&mut self, jump: usize) {
        self.ops[jump].target = self.ops.len() as u32;
    }

    pub fn compute(&mut self, fetch: &Fetch, to: usize) -> Result<(), TooComplex> {
        self.compute_with(fetch, to, FIRST_SCRATCH.max(to + 1))
    }

    /// Slots from `free` on may be overwritten.
    fn compute_with(&mut self, fetch: &Fetch, to: usize, free: usize) -> Result<(), TooComplex> {
        let slot = self.operand(fetch, to, free)?;
        if slot != to {
            self.push(Code::ExtractUnsigned, to, slot, 0, 0);
        }
        Ok(())
    }

    /// Returns the slot that has the value: `to`, unless it already lies in another.
    pub fn operand(&mut self, fetch: &Fetch, to: usize, free: usize) -> Result<usize, TooComplex> {
        if to >= SLOTS {
            return Err(TooComplex);
        }
        match fetch {
            Fetch::Register(RSP) if self.site.stack_growth != 0 => self.add(to, RSP, self.site.stack_growth),
            Fetch::Register(register) => {
                return self.site.holders[usize::from(*register)].map(usize::from).ok_or(TooComplex);
            }
            Fetch::OnEntry(kept) => {
                return Ok(FIRST_RECALLED
                    + self.recalled.iter().position(|known| known == &**kept).ok_or(TooComplex)?);
            }
            Fetch::Flags => return Ok(FLAGS),
            &Fetch::Slot(slot) => return Ok(slot.into()),
            Fetch::Entered { function, register, frame } => {
                let (frame, number) = (
                    self.operand(frame, to, free)?,
                    self.entered.get(&(*function, *register)).ok_or(TooComplex)?,
                );
                self.push(Code::Peek, to, frame, 0, (*number).into());
            }
            Fetch::Linked(address) => self.add(to, RIP, address.0.wrapping_sub(self.site.address.0)),
            Fetch::Constant(value) => _ = self.push(Code::Constant, to, 0, 0, *value),
            &Fetch::Vector { register, half } => {
                _ = self.push(Code::Vector, to, register.into(), half.into(), 0)
            }
            Fetch::Thread => _ = self.push(Code::Thread, to, 0, 0, 0),
            Fetch::Unary(code, operand, right, number) => {
                let left = self.operand(operand, to, free)?;
                self.push(*code, to, left, (*right).into(), *number);
            }
            Fetch::Binary(code, operands) => {
                let (left, right) =
                    (self.operand(&operands[0], to, free)?, self.operand(&operands[1], free, free + 1)?);
                self.push(*code, to, left, right, 0);
            }
            Fetch::Choose(operands) => {
                self.compute_with(&operands[0], to, free)?;
                let (if_false, if_faulted) = (self.jump(to, IF_ZERO), self.jump(to, IF_FAULTED));
                self.compute_with(&operands[1], to, free)?;
                let past = self.jump(to, IF_ZERO | IF_NONZERO | IF_FAULTED);
                self.land(if_false);
                self.compute_with(&operands[2], to, free)?;
                [if_faulted, past].into_iter().for_each(|jump| self.land(jump));
            }
        }
        Ok(to)
    }

    fn add(&mut self, to: usize, register: u8, amount: u64) {
        self.push(Code::Constant, to, 0, 0, amount);
        self.push(Code::WrappingAdd, to, to, register.into(), 0);
    }
}
