//! A function's own instructions, and which can follow which.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};

use super::instructions::only_computes;
use crate::native::elf::Image;

const MAX_TABLE_ENTRIES: u64 = 4096;
/// How many instructions a probe may be put off by.
const MAX_RUN: usize = 12;

#[derive(Default)]
pub struct Graph {
    pub entry: u64,
    pub instructions: BTreeMap<u64, Instruction>,
    /// From each jump to where it can lead, and the reverse.
    jumps: BTreeSet<(u64, u64)>,
    arrivals: BTreeSet<(u64, u64)>,
}

fn pairs_of(pairs: &BTreeSet<(u64, u64)>, first: u64) -> impl Iterator<Item = u64> {
    pairs.range((first, 0)..=(first, u64::MAX)).map(|&(_, second)| second)
}

pub fn falls_through(instruction: &Instruction) -> bool {
    use FlowControl::*;
    !matches!(instruction.flow_control(), UnconditionalBranch | IndirectBranch | Return | Exception)
}

impl Graph {
    pub fn new(image: &Image, entry: u64, instructions: impl IntoIterator<Item = Instruction>) -> Self {
        let instructions: BTreeMap<_, _> =
            instructions.into_iter().map(|instruction| (instruction.ip(), instruction)).collect();
        let of_kind = |kinds: &'static [FlowControl]| {
            instructions.values().filter(move |instruction| kinds.contains(&instruction.flow_control()))
        };
        let direct = of_kind(&[FlowControl::UnconditionalBranch, FlowControl::ConditionalBranch]);
        let mut jumps: BTreeSet<_> = direct.map(|jump| (jump.ip(), jump.near_branch_target())).collect();
        let indirect: Vec<_> = of_kind(&[FlowControl::IndirectBranch]).map(Instruction::ip).collect();
        for instruction in instructions.values().filter(|_| !indirect.is_empty()) {
            let targets =
                table_targets(image, instruction).take_while(|target| instructions.contains_key(target));
            // Which jump uses a table is not worked out: the next one stands for it.
            let jump = indirect.iter().find(|&&jump| jump >= instruction.ip()).unwrap_or(&indirect[0]);
            jumps.extend(targets.map(|target| (*jump, target)));
        }
        Self { entry, instructions, arrivals: jumps.iter().map(|&(from, to)| (to, from)).collect(), jumps }
    }

    pub fn jumps_to(&self, address: u64) -> impl Iterator<Item = u64> {
        pairs_of(&self.arrivals, address)
    }

    pub fn is_jump_target(&self, address: u64) -> bool {
        self.jumps_to(address).next().is_some()
    }

    fn successors(&self, address: u64) -> impl Iterator<Item = u64> {
        let next = self
            .instructions
            .get(&address)
            .filter(|instruction| falls_through(instruction))
            .map(Instruction::next_ip);
        next.into_iter().chain(pairs_of(&self.jumps, address))
    }

    fn falling_into(&self, address: u64) -> Option<u64> {
        let (&before, instruction) = self.instructions.range(..address).next_back()?;
        (instruction.next_ip() == address && falls_through(instruction)).then_some(before)
    }

    /// What can be reached from `starts`, going on only from the instructions that `passes` accepts.
    pub fn forward(
        &self,
        starts: impl IntoIterator<Item = u64>,
        passes: impl Fn(u64) -> bool,
    ) -> BTreeSet<u64> {
        search(starts.into_iter().collect(), |address| {
            self.successors(address).filter(|_| passes(address)).collect()
        })
    }

    /// What can lead to `end`, likewise.
    pub fn backward(&self, end: u64, passes: impl Fn(u64) -> bool) -> BTreeSet<u64> {
        let before =
            |address: u64| self.jumps_to(address).chain(self.falling_into(address)).collect::<Vec<_>>();
        search(before(end), |address| if passes(address) { before(address) } else { Vec::new() })
    }

    /// The instructions of a region that can be the first of it to run.
    pub fn ways_into(&self, is_inside: impl Fn(u64) -> bool) -> Vec<u64> {
        let reached = self.forward([self.entry], |address| !is_inside(address));
        let ways: Vec<_> = reached.into_iter().filter(|&address| is_inside(address)).collect();
        // No jump leads to the code that handles an exception.
        let unreached = || self.instructions.keys().copied().find(|&address| is_inside(address));
        if ways.is_empty() { unreached().into_iter().collect() } else { ways }
    }

    /// The instructions from `start` on that always run together.
    pub fn block_from(&self, start: u64) -> impl Iterator<Item = &Instruction> {
        std::iter::successors(self.instructions.get(&start), |instruction| {
            let goes_on =
                falls_through(instruction) && instruction.flow_control() != FlowControl::ConditionalBranch;
            self.instructions
                .get(&instruction.next_ip())
                .filter(|next| goes_on && !self.is_jump_target(next.ip()))
        })
    }

    /// The same, up to the first that has an effect. A probe on any of them sees what one on the first would.
    pub fn quiet_run(&self, start: u64) -> Vec<Instruction> {
        let mut is_quiet = true;
        let run = self
            .block_from(start)
            .take_while(|instruction| std::mem::replace(&mut is_quiet, only_computes(instruction)));
        run.take(MAX_RUN).copied().collect()
    }
}

fn search(mut open: Vec<u64>, next: impl Fn(u64) -> Vec<u64>) -> BTreeSet<u64> {
    let mut found = BTreeSet::new();
    while let Some(address) = open.pop() {
        if found.insert(address) {
            open.extend(next(address));
        }
    }
    found
}

/// Where a `switch` leads, if this instruction names its table: of offsets from the table, or of addresses.
pub fn table_targets(image: &Image, instruction: &Instruction) -> impl Iterator<Item = u64> {
    let table = instruction.memory_displacement64();
    let is_relative = instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand();
    let is_absolute = instruction.memory_base() == Register::None && instruction.memory_index_scale() == 8;
    let width = if is_relative { 4 } else { 8 };
    (0..if is_relative || is_absolute { MAX_TABLE_ENTRIES } else { 0 }).map_while(move |position| {
        let start = table.checked_add(position * width)?;
        match *image.bytes(&(start..start.checked_add(width)?))? {
            [a, b, c, d] => table.checked_add_signed(i32::from_le_bytes([a, b, c, d]).into()),
            ref address => address.try_into().ok().map(u64::from_le_bytes),
        }
    })
}
