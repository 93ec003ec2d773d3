//! Follows a function's first instructions, to learn which argument each place on its stack is filled from.
//!
//! Debug information gives a variable that lives on the stack one place for the whole function. Where the calling
//! convention is not known, this is how to find its value on entry.

use std::collections::BTreeMap;

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};
use pltrace_common::plan;
use pltrace_common::x86_64::{REGISTERS, RSP};

use super::graph::Graph;
use super::instructions::{number, written_registers};
use crate::native::fetch::Fetch;
use crate::native::location::Location;

const MAX_INSTRUCTIONS: usize = 200;

/// Values are in terms of the registers on entry, and only their low bytes may mean anything.
pub struct Prologue {
    /// The address that it was followed to.
    pub end: u64,
    registers: [Option<Fetch>; REGISTERS - 1],
    /// By offset from the stack pointer on entry, the size and the value of the first store there.
    stores: BTreeMap<i64, (u8, Option<Fetch>)>,
}

/// The offset of an address from the stack pointer.
fn on_stack(address: &Fetch) -> Option<i64> {
    match address.clone().load(8) {
        Fetch::Unary(plan::Code::Load, base, _, offset) if *base == Fetch::Register(RSP) => {
            Some(offset as i64)
        }
        _ => None,
    }
}

impl Prologue {
    pub fn of(graph: &Graph) -> Self {
        let registers = std::array::from_fn(|register| Some(Fetch::Register(register as u8)));
        let mut prologue = Self { end: graph.entry, registers, stores: BTreeMap::new() };
        for instruction in graph.block_from(graph.entry).take(MAX_INSTRUCTIONS) {
            prologue.end = instruction.ip();
            let undoes_frame =
                matches!(instruction.mnemonic(), Mnemonic::Pop | Mnemonic::Leave | Mnemonic::Add)
                    && written_registers(instruction) >> RSP & 1 == 1;
            if instruction.flow_control() != iced_x86::FlowControl::Next || undoes_frame {
                break;
            }
            prologue.run(instruction);
        }
        prologue
    }

    fn register(&self, register: Register) -> Option<Fetch> {
        let is_high_byte = matches!(register, Register::AH | Register::BH | Register::CH | Register::DH);
        self.registers[number(register).filter(|_| !is_high_byte)?].clone()
    }

    fn stack_operand(&self, instruction: &Instruction) -> Option<i64> {
        let base = self
            .register(instruction.memory_base())
            .filter(|_| instruction.memory_index() == Register::None)?;
        on_stack(&base.offset(instruction.memory_displacement64()))
    }

    /// A caller has filled what lies above the return address.
    fn load(&self, offset: i64, bytes: u8) -> Option<Fetch> {
        match self.stores.get(&offset) {
            Some((stored, value)) => value.clone().filter(|_| *stored >= bytes),
            None => (offset >= 8).then(|| Fetch::Register(RSP).offset(offset as u64).load(bytes)),
        }
    }

    fn run(&mut self, instruction: &Instruction) {
        let (to, size) = (instruction.op0_register(), instruction.memory_size().size() as u8);
        let grown = |bytes: u64| self.register(Register::RSP).map(|stack| stack.offset(bytes.wrapping_neg()));
        let (to, value) = match (instruction.mnemonic(), instruction.op1_kind()) {
            _ if instruction.code() == Code::Push_r64 => (Register::RSP, grown(8)),
            _ if to == Register::RSP
                && matches!(instruction.code(), Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32) =>
            {
                (to, grown(instruction.immediate(1)))
            }
            (Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsx, OpKind::Register) => {
                (to, self.register(instruction.op1_register()))
            }
            (Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsx, OpKind::Memory) => {
                (to, self.stack_operand(instruction).and_then(|offset| self.load(offset, size)))
            }
            // A boolean is masked before it is stored.
            (Mnemonic::And, _) if instruction.try_immediate(1).is_ok_and(|mask| mask == 1) => {
                (to, self.register(to).map(|value| value.extract(0, 1, false)))
            }
            _ => (to, None),
        };
        if instruction.op0_kind() == OpKind::Memory
            && !matches!(instruction.mnemonic(), Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Nop)
        {
            self.stack_operand(instruction)
                .into_iter()
                .for_each(|offset| _ = self.stores.entry(offset).or_insert((size, value.clone())));
        }
        for register in
            (0..self.registers.len()).filter(|register| written_registers(instruction) >> register & 1 == 1)
        {
            self.registers[register] = value.clone().filter(|_| number(to) == Some(register));
        }
    }

    /// Where a value of this size is on entry, given where it is at the prologue's end.
    pub fn on_entry(&self, location: Location, bytes: u64) -> Option<Location> {
        let Location::Memory(address) = location else { return None };
        let address = self.undo(&address)?;
        let Some(start) = on_stack(&address) else { return Some(Location::Memory(address)) };
        let piece = |(offset, (size, value)): (&i64, &(u8, Option<Fetch>))| {
            let first = 8 * offset.abs_diff(start);
            (
                first..first + 8 * u64::from(*size),
                value.clone().map_or_else(Location::optimised_out, Location::Value),
            )
        };
        let mut pieces: Vec<_> =
            self.stores.range(start..start.checked_add_unsigned(bytes)?).map(piece).collect();
        match &pieces[..] {
            [] => (start >= 8).then_some(Location::Memory(address)),
            [(bits, _)] if bits.start == 0 && bits.end >= 8 * bytes => pieces.pop().map(|(_, whole)| whole),
            _ => Some(Location::Pieces(pieces)),
        }
    }

    /// An address at the end, in terms of the entry.
    fn undo(&self, address: &Fetch) -> Option<Fetch> {
        match address {
            Fetch::Register(register) => self.registers.get(usize::from(*register))?.clone(),
            Fetch::Binary(plan::Code::WrappingAdd, operands)
                if let [base, Fetch::Constant(offset)] = &**operands =>
            {
                Some(self.undo(base)?.offset(*offset))
            }
            Fetch::Unary(plan::Code::Load, base, bytes, offset) => {
                self.load(on_stack(&self.undo(base)?.offset(*offset))?, *bytes)
            }
            _ => None,
        }
    }
}
