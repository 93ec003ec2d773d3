//! Chooses the instruction at which to observe a function's entry.
//!
//! The kernel emulates a few instructions and single-steps the rest, which costs four times as much. So the
//! probe moves on from the first instruction to an emulated one, where that provably changes nothing.

use std::ops::RangeInclusive;

use iced_x86::{
    Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};
use pltrace_common::x86_64::REGISTERS;

use super::graph::Graph;
use super::instructions::{self, can_be_probed, is_emulated, number};
use crate::native::elf::{Address, Image};

const MAX_SKIPPED: usize = 16;

#[derive(Clone, Copy)]
pub struct EntrySite {
    pub address: Address,
    /// How far the stack has grown since the entry.
    pub stack_growth: u64,
    /// For each register at the entry, one that holds its value here.
    pub holders: [Option<u8>; REGISTERS - 1],
}

impl EntrySite {
    pub fn first(address: Address) -> Self {
        Self { address, stack_growth: 0, holders: std::array::from_fn(|register| Some(register as u8)) }
    }

    /// `needed` has a bit for each register whose value on entry is wanted. The probe stays before any address that
    /// `is_taken`. None if there is no instruction that can be probed.
    pub fn choose(
        graph: &Graph,
        Address(entry): Address,
        needed: u32,
        is_taken: impl Fn(u64) -> bool,
    ) -> Option<Self> {
        let (mut state, mut factory) =
            (State { origins: std::array::from_fn(Some), stack_growth: 0 }, InstructionInfoFactory::new());
        let mut stepped = None;
        for instruction in graph.block_from(entry).take(MAX_SKIPPED) {
            let site = state.site(Address(instruction.ip()));
            let has_values = site
                .holders
                .iter()
                .enumerate()
                .all(|(register, holder)| holder.is_some() || needed >> register & 1 == 0);
            if instruction.ip() != entry && (is_taken(instruction.ip()) || !has_values) {
                break;
            }
            if is_emulated(instruction) {
                return Some(site);
            }
            stepped = stepped.or(can_be_probed(instruction).then_some(site));
            if is_taken(instruction.ip()) || !state.pass(instruction, &mut factory) {
                break;
            }
        }
        stepped
    }
}

/// The addresses at which a function has done nothing yet. clang describes arguments only from after `endbr64`.
pub fn untouched(image: &Image, Address(entry): Address) -> RangeInclusive<u64> {
    let first = instructions::at(image, entry);
    entry..=first.filter(|first| first.code() == Code::Endbr64).map_or(entry, |first| first.next_ip())
}

struct State {
    /// For each register, the one whose value on entry it holds.
    origins: [Option<usize>; REGISTERS - 1],
    stack_growth: u64,
}

impl State {
    fn site(&self, address: Address) -> EntrySite {
        let holder = |wanted| {
            self.origins.iter().position(|&origin| origin == Some(wanted)).map(|register| register as u8)
        };
        EntrySite { address, stack_growth: self.stack_growth, holders: std::array::from_fn(holder) }
    }

    /// Returns false if the instruction could be observed: it could jump, fault, or touch shared memory.
    fn pass(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) -> bool {
        let (to, from) = (instruction.op0_register(), instruction.op1_register());
        if to == Register::RSP {
            let grows_stack = matches!(instruction.code(), Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32)
                && instruction.op0_kind() == OpKind::Register;
            self.stack_growth =
                self.stack_growth.wrapping_add(if grows_stack { instruction.immediate(1) } else { 0 });
            return grows_stack;
        }
        let info = factory.info(instruction);
        let is_own_stack = |memory: &iced_x86::UsedMemory| {
            // The stack protector reads its secret from thread-local storage.
            let below_entry = (memory.displacement() as i64) < self.stack_growth as i64;
            memory.index() == Register::None
                && (memory.base() == Register::RSP && below_entry
                    || memory.segment() == Register::FS && memory.access() == OpAccess::Read)
        };
        let can_fault = matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv)
            || !info.used_memory().iter().all(is_own_stack);
        if instruction.flow_control() != FlowControl::Next || can_fault || instruction.is_stack_instruction()
        {
            return false;
        }
        let copied = (instruction.mnemonic() == Mnemonic::Mov && to.is_gpr64() && from.is_gpr64())
            .then(|| self.origins[number(from)?])
            .flatten();
        let written = info
            .used_registers()
            .iter()
            .filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
        written
            .filter_map(|used| number(used.register()))
            .for_each(|register| self.origins[register] = copied);
        // A copy of the stack pointer is not its value on entry once the stack has grown.
        self.origins[7] == Some(7) && from != Register::RSP
    }
}
