//! Follows a function's jumps, to find every way out of it and whatever it calls.

use std::collections::HashSet;
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::graph::Graph;
use super::instructions::decode;
use crate::native::elf::{Address, Image};

/// More pieces of code than this are not followed.
const MAX_PIECES: usize = 64;

#[derive(Default)]
pub struct Flow {
    /// The `ret` instructions that can end a call, and whether each is in another function, after a tail call.
    pub returns: Vec<(Address, bool)>,
    /// It can leave by a jump whose target is not known.
    pub has_unknown_exit: bool,
    /// Without the functions that it jumps to.
    pub graph: Graph,
    calls: Vec<u64>,
    has_unknown_call: bool,
}

impl Flow {
    pub fn of(image: &Image, Address(entry): Address) -> Self {
        let (mut flow, mut pieces, mut open) = (Self::default(), Vec::<Range<u64>>::new(), vec![entry]);
        let mut own = Vec::new();
        while let Some(start) = open.pop() {
            if pieces.iter().any(|piece| piece.contains(&start)) {
                continue;
            }
            let piece = image.extent(start).filter(|_| pieces.len() < MAX_PIECES);
            let Some((instructions, piece)) = piece.and_then(|piece| Some((decode(image, &piece)?, piece)))
            else {
                flow.has_unknown_exit = true;
                continue;
            };
            let is_moved_part =
                image.functions_at(Address(piece.start)).iter().any(|symbol| symbol.has_suffix(&["cold"]));
            let is_own = pieces.is_empty() || is_moved_part || image.has_open_frame(piece.start);
            instructions.iter().for_each(|instruction| flow.add(image, instruction, is_own, &mut open));
            // Only hand-written code runs on into the next function.
            let last = instructions.iter().rfind(|instruction| instruction.mnemonic() != Mnemonic::Nop);
            open.extend(
                last.filter(|last| {
                    last.flow_control() == FlowControl::Next && last.mnemonic() != Mnemonic::Hlt
                })
                .map(|_| piece.end),
            );
            own.extend(instructions.into_iter().filter(|_| is_own));
            pieces.push(piece);
        }
        Self { graph: Graph::new(image, entry, own), ..flow }
    }

    /// For a function whose pieces are known, including those that only an exception leads to.
    pub fn graph_of(image: &Image, entry: u64, pieces: &[Range<u64>]) -> Graph {
        Graph::new(image, entry, pieces.iter().filter_map(|piece| decode(image, piece)).flatten())
    }

    /// Whether it calls, or jumps to, this address.
    pub fn goes_to(&self, address: u64) -> bool {
        self.calls.contains(&address) || self.graph.is_jump_target(address)
    }

    fn add(&mut self, image: &Image, instruction: &Instruction, is_own: bool, open: &mut Vec<u64>) {
        match instruction.flow_control() {
            FlowControl::Return => self.returns.push((Address(instruction.ip()), !is_own)),
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                open.push(instruction.near_branch_target());
            }
            // A tail call comes only after the frame has been taken down.
            FlowControl::IndirectBranch => {
                self.has_unknown_exit |= !image.has_open_frame(instruction.ip());
            }
            FlowControl::Call if instruction.is_call_near() => {
                self.calls.push(instruction.near_branch_target())
            }
            FlowControl::Call | FlowControl::IndirectCall => self.has_unknown_call = true,
            _ => {}
        }
        let loads_stack_pointer =
            instruction.op0_register() == iced_x86::Register::RSP && instruction.mnemonic() == Mnemonic::Mov;
        self.has_unknown_call |= loads_stack_pointer;
    }

    /// Whether all code that can run during a call is known, and none of it recurses or changes stacks.
    /// Then nothing can unwind through the call, or read its return address.
    pub fn is_self_contained(&self, image: &Image) -> bool {
        let mut budget = MAX_PIECES;
        self.is_contained_within(image, &mut budget)
    }

    /// Recursion uses up the budget.
    fn is_contained_within(&self, image: &Image, budget: &mut usize) -> bool {
        let callees: HashSet<_> = self.calls.iter().collect();
        let is_contained = |&callee: &u64| {
            *budget = budget.saturating_sub(1);
            *budget > 0 && Self::of(image, Address(callee)).is_contained_within(image, budget)
        };
        !self.has_unknown_exit && !self.has_unknown_call && callees.into_iter().all(is_contained)
    }
}
