//! The code around some places, and every way in which control can come to each of its instructions.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};
use object::{Object, ObjectSection, SectionFlags, SectionKind, elf};

use super::graph::{falls_through, table_targets};
use super::instructions;
use crate::native::elf::{Address, Image};

/// A short jump reaches no further.
pub const REACH: u64 = 128;

#[derive(Default)]
pub struct Arrivals {
    pub code: BTreeMap<u64, Instruction>,
    /// Control comes here in a way that cannot be redirected: by a call, a return, a table, or from other code.
    pub fixed: BTreeSet<u64>,
    /// To where, and from where.
    jumps: BTreeSet<(u64, u64)>,
    /// By instruction, the one that runs on into it.
    pub fallen_into: BTreeMap<u64, u64>,
    /// It never runs.
    pub padding: BTreeSet<u64>,
}

fn is_filler(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Nop || instruction.code() == Code::Int3
}

pub fn is_call(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Call
}

impl Arrivals {
    /// Each place comes with the piece of code that it is in.
    pub fn around(image: &Image, places: &[(u64, Range<u64>)]) -> Self {
        let (mut arrivals, mut pieces) = (Self::default(), Vec::new());
        places.iter().for_each(|(_, piece)| arrivals.add(image, piece, &mut pieces));
        for (place, piece) in places {
            let earlier = [REACH, 64, 32, 16].into_iter().filter_map(|distance| place.checked_sub(distance));
            let first = earlier
                .take_while(|&address| address < piece.start)
                .find_map(|address| image.extent(address));
            arrivals.add_stretch(image, first.map_or(0..0, |first| first.start..piece.start), &mut pieces);
            arrivals.add_stretch(image, piece.end..place + REACH, &mut pieces);
        }
        pieces.iter().for_each(|piece| arrivals.add_edges(image, piece));
        arrivals.add_references(image);
        arrivals.settle(image, &pieces);
        arrivals
    }

    pub fn jumps_to(&self, address: u64) -> impl Iterator<Item = u64> {
        self.jumps.range((address, 0)..=(address, u64::MAX)).map(|&(_, from)| from)
    }

    fn is_known(&self, range: &Range<u64>) -> bool {
        self.code.range(..range.end).next_back().is_some_and(|(_, last)| last.next_ip() > range.start)
    }

    fn add(&mut self, image: &Image, piece: &Range<u64>, pieces: &mut Vec<Range<u64>>) {
        if let Some(code) = (!self.is_known(piece)).then(|| instructions::decode(image, piece)).flatten() {
            self.code.extend(code.into_iter().map(|instruction| (instruction.ip(), instruction)));
            pieces.push(piece.clone());
        }
    }

    /// The functions there, and the padding between them.
    fn add_stretch(
        &mut self,
        image: &Image,
        Range { mut start, end }: Range<u64>,
        pieces: &mut Vec<Range<u64>>,
    ) {
        while start < end {
            let filler = match image.has_code_at(start) {
                true => instructions::at(image, start).filter(is_filler),
                false => image
                    .is_spare(start)
                    .then(|| Decoder::with_ip(64, &[0xCC], start, DecoderOptions::NONE).decode()),
            };
            start = match (image.extent(start), filler) {
                (Some(piece), _) => {
                    self.add(image, &piece, pieces);
                    piece.end
                }
                (None, Some(filler)) => {
                    (!self.is_known(&(start..filler.next_ip()))).then(|| self.code.insert(start, filler));
                    filler.next_ip()
                }
                (None, None) => image.end_of_section(start).unwrap_or(end),
            };
        }
    }

    fn add_edges(&mut self, image: &Image, piece: &Range<u64>) {
        self.fixed.insert(piece.start);
        self.fixed.extend(image.landing_pads(piece.start));
        let code = || self.code.range(piece.clone()).map(|(_, instruction)| instruction);
        let has_table = code().any(|instruction| instruction.flow_control() == FlowControl::IndirectBranch);
        for instruction in code() {
            match instruction.near_branch_target() {
                0 => {}
                target if is_call(instruction) => _ = self.fixed.insert(target),
                target => _ = self.jumps.insert((target, instruction.ip())),
            }
            // A call that ends its function does not return.
            self.fixed.extend(
                Some(instruction.next_ip()).filter(|next| is_call(instruction) && piece.contains(next)),
            );
            self.fixed
                .extend(instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address()));
            if has_table {
                self.fixed.extend(
                    table_targets(image, instruction).take_while(|&target| image.has_code_at(target)),
                );
            }
        }
    }

    /// Whatever in the rest of the file looks like a jump here, or like an address here, is taken to be one.
    fn add_references(&mut self, image: &Image) {
        let (Some((&first, _)), Some((&last, _))) = (self.code.first_key_value(), self.code.last_key_value())
        else {
            return;
        };
        let is_instruction =
            |address: &u64| (first..=last).contains(address) && self.code.contains_key(address);
        let mut found = Vec::new();
        for section in image.elf.sections() {
            let (start, bytes) = (section.address(), section.data().unwrap_or_default());
            if section.kind() == SectionKind::Text {
                for (address, window) in (start + 1..).zip(bytes.windows(6)) {
                    if let &([_, 0xE8 | 0xE9, a, b, c, d] | [0x0F, 0x80..=0x8F, a, b, c, d]) = window {
                        let target =
                            (address + 5).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into());
                        found.extend(Some(target).filter(|target| {
                            is_instruction(target) && !self.is_known(&(address..address + 1))
                        }));
                    }
                }
            } else if matches!(section.flags(), SectionFlags::Elf { sh_flags, .. } if sh_flags.0 & elf::SHF_ALLOC.0 != 0)
            {
                found.extend(
                    bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).filter(is_instruction),
                );
            }
        }
        self.fixed.extend(found);
    }

    /// Finds the padding. Any other instruction to which no way is known is reached in a way that is not.
    fn settle(&mut self, image: &Image, pieces: &[Range<u64>]) {
        let ends: BTreeSet<_> = pieces.iter().map(|piece| piece.end).collect();
        let is_guessed = |piece: &&Range<u64>| {
            image.has_open_frame(piece.start)
                || self
                    .code
                    .range((*piece).clone())
                    .any(|(_, instruction)| instruction.flow_control() == FlowControl::IndirectBranch)
        };
        let guessed: BTreeMap<_, _> =
            pieces.iter().filter(is_guessed).map(|piece| (piece.start, piece.end)).collect();
        let mut before: Option<&Instruction> = None;
        for (&address, instruction) in &self.code {
            let runs_on = |before: &&Instruction| {
                before.next_ip() == address
                    && falls_through(before)
                    && !self.padding.contains(&before.ip())
                    && !(ends.contains(&address) && (is_call(before) || before.code() == Code::Hlt))
            };
            let has_jump = self.jumps.range((address, 0)..=(address, u64::MAX)).next().is_some();
            if !image.functions_at(Address(address)).is_empty() {
                self.fixed.insert(address);
            }
            if let Some(before) = before.filter(runs_on) {
                self.fallen_into.insert(address, before.ip());
            } else if is_filler(instruction) && !has_jump && !self.fixed.contains(&address) {
                self.padding.insert(address);
            } else if !has_jump
                || guessed.range(..=address).next_back().is_some_and(|(_, &end)| address < end)
            {
                // A table may lead to any block of a function that has one, or of the part that was moved away from it.
                self.fixed.insert(address);
            }
            before = Some(instruction);
        }
    }
}
