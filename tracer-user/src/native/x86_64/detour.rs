//! Writes the copies of moved instructions, with hooks between them, and the jumps that lead there.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};
use pltrace_agent::hooks::layout::{RED_ZONE, Site};
use serde::{Deserialize, Serialize};

use super::arrivals::{Arrivals, is_call};
use super::doors::{Doors, NEAR_JUMP_BYTES, SHORT_JUMP_BYTES};
use super::graph::falls_through;
use crate::native::elf::Image;

const NEAR_JUMP: u8 = 0xE9;
const SHORT_JUMP: u8 = 0xEB;
const BREAKPOINT: u8 = 0xCC;

/// Where a hook goes.
#[derive(Clone)]
pub struct Post {
    pub address: u64,
    /// The code around it.
    pub piece: Range<u64>,
    /// It is not at that address, but is what a diverted return leads to.
    pub is_return: bool,
}

/// Code for a region of its own. The agent's address must follow it, and then a [`Site`] for each post.
#[derive(Default)]
pub struct Detour {
    code: Vec<u8>,
    /// Where it has distances to the file, as if the region were at the file's address zero.
    distances: Vec<usize>,
    /// By post, where its hook starts.
    pub hooks: Vec<u64>,
    pub changes: Rc<Changes>,
}

/// What is done to the file's code. Addresses are the linker's, and offsets are into the region.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Changes {
    /// By address, the bytes that the file has. The first group is all that must be written together, and so on.
    pub originals: Vec<BTreeMap<u64, Vec<u8>>>,
    /// By instruction, where the jump to its copy is.
    pub doors: BTreeMap<u64, u64>,
    /// By instruction: the offset of its hooks, and that of its copy.
    pub copies: BTreeMap<u64, (u64, u64)>,
    /// The offsets of the jumps back, each with where it leads.
    exits: BTreeMap<u64, u64>,
}

#[derive(Default)]
struct Writer {
    detour: Detour,
    changes: Changes,
    /// Distances that are yet to be filled in: to instructions, and to the sites of posts.
    to_code: Vec<(usize, u64)>,
    to_sites: Vec<(usize, usize)>,
}

impl Detour {
    /// Fails with the place that has no room for a jump.
    pub fn new(image: &Image, posts: &[Post]) -> Result<Self, u64> {
        let places = Vec::from_iter(
            posts.iter().filter(|post| !post.is_return).map(|post| (post.address, post.piece.clone())),
        );
        let arrivals = Arrivals::around(image, &places);
        let Doors { moved, doors } = Doors::find(&arrivals, places.iter().map(|(place, _)| *place))?;
        let (mut writer, mut at) = (Writer::default(), BTreeMap::<_, Vec<_>>::new());
        writer.detour.hooks.resize(posts.len(), 0);
        for (number, post) in posts.iter().enumerate() {
            match post.is_return {
                true => writer.hook(number, &[0x48, 0x8D, 0x64, 0x24, 0xF8], &[0xC3]),
                false => at.entry(post.address).or_default().push(number),
            }
        }
        for instruction in moved
            .iter()
            .filter(|address| !arrivals.padding.contains(address))
            .map(|address| &arrivals.code[address])
        {
            let (address, next, start) = (instruction.ip(), instruction.next_ip(), writer.offset());
            at.get(&address).into_iter().flatten().for_each(|&number| writer.hook(number, &[], &[]));
            writer.changes.copies.insert(address, (start, writer.offset()));
            writer.copy(instruction, image.bytes(&(address..next)).ok_or(address)?);
            if falls_through(instruction) && !is_call(instruction) && !moved.contains(&next) {
                writer.changes.exits.insert(writer.offset(), next);
                writer.jump(&[NEAR_JUMP], next);
            }
        }
        let mut spans: BTreeMap<_, _> = doors.keys().map(|&door| (door, SHORT_JUMP_BYTES)).collect();
        spans.extend(doors.values().map(|&jump| (jump, NEAR_JUMP_BYTES)));
        // A moved instruction is checked too, since another tracer's breakpoint in it would be passed by.
        moved.iter().for_each(|address| {
            _ = spans
                .entry(*address)
                .and_modify(|bytes| *bytes = (*bytes).max(arrivals.code[address].len() as u64))
                .or_insert(arrivals.code[address].len() as u64)
        });
        let (originals, mut last) = (&mut writer.changes.originals, 0);
        for (start, bytes) in spans {
            let mut between = arrivals.code.range(last..=start).map(|(_, instruction)| instruction);
            if originals.is_empty()
                || !between
                    .clone()
                    .zip(between.by_ref().skip(1))
                    .all(|(first, second)| first.next_ip() == second.ip())
            {
                originals.push(BTreeMap::new());
            }
            let original = image.code_bytes(&(start..start + bytes)).ok_or(start)?;
            originals.last_mut().map(|group| group.insert(start, original.into()));
            last = arrivals.code.range(..=start).next_back().map_or(start, |(&address, _)| address);
        }
        writer.changes.doors = doors;
        Ok(writer.finish())
    }

    /// One hook that belongs to no file, and that ends in `ret 128`.
    pub fn lone_hook() -> Vec<u8> {
        let mut writer = Writer::default();
        writer.detour.hooks.push(0);
        writer.hook(0, &[], &[0xC2, RED_ZONE as u8, 0]);
        writer.finish().code
    }

    /// The code, for a region that is this far above the file's address zero.
    pub fn code(&self, distance: u64) -> Vec<u8> {
        let mut code = self.code.clone();
        self.distances.iter().for_each(|&place| add(&mut code, place, distance.wrapping_neg()));
        code
    }
}

fn add(code: &mut [u8], place: usize, amount: u64) {
    let word = code[place..].first_chunk_mut().expect("a distance has four bytes");
    *word = u32::from_le_bytes(*word).wrapping_add(amount as u32).to_le_bytes();
}

impl Changes {
    /// Each jump that is put in the file's code, by its address.
    pub fn jumps(&self, distance: u64) -> BTreeMap<u64, Vec<u8>> {
        let mut jumps = BTreeMap::new();
        for (&door, &jump) in &self.doors {
            let copy = self.copies.get(&door).map_or(0, |&(hooks, _)| hooks).wrapping_add(distance);
            jumps
                .insert(door, vec![SHORT_JUMP, jump.wrapping_sub(door.wrapping_add(SHORT_JUMP_BYTES)) as u8]);
            let distance = copy.wrapping_sub(jump.wrapping_add(NEAR_JUMP_BYTES)) as u32;
            jumps.insert(jump, [&[NEAR_JUMP][..], &distance.to_le_bytes()].concat());
        }
        jumps
    }

    pub fn covers(&self, address: u64) -> bool {
        let covers = |(start, bytes): (&u64, &Vec<u8>)| address - start < bytes.len() as u64;
        self.originals.iter().any(|group| group.range(..=address).next_back().is_some_and(covers))
    }

    /// The instruction that a thread at this offset would go on with in the file, if it is between two.
    pub fn original_of(&self, offset: u64) -> Option<u64> {
        let copied = self.copies.iter().find(|&(_, &(hooks, copy))| offset == hooks || offset == copy);
        copied.map(|(&address, _)| address).or(self.exits.get(&offset).copied())
    }
}

impl Writer {
    fn offset(&self) -> u64 {
        self.detour.code.len() as u64
    }

    /// Writes an instruction that ends in a distance, and returns where that is.
    fn put(&mut self, start: &[u8]) -> usize {
        self.detour.code.extend([start, &[0; 4]].concat());
        self.detour.code.len() - 4
    }

    fn jump(&mut self, opcode: &[u8], target: u64) {
        let place = self.put(opcode);
        self.to_code.push((place, target));
    }

    /// Makes the distance at `place` lead from the offset `from` to an address in the file.
    fn aim(&mut self, place: usize, from: u64, target: u64) {
        self.detour.code[place..place + 4].fill(0);
        add(&mut self.detour.code, place, target.wrapping_sub(from));
        self.detour.distances.push(place);
    }

    /// `lea rsp, [rsp - 128]`, `call [agent]`, and a `nop` that leads to the site.
    fn hook(&mut self, post: usize, before: &[u8], after: &[u8]) {
        self.detour.hooks[post] = self.offset();
        self.detour.code.extend([before, &[0x48, 0x8D, 0x64, 0x24, RED_ZONE.wrapping_neg() as u8]].concat());
        let call = self.put(&[0xFF, 0x15]);
        self.put(&[0x0F, 0x1F, 0x80]);
        self.to_sites.push((call, post));
        self.detour.code.extend(after);
    }

    fn copy(&mut self, instruction: &Instruction, bytes: &[u8]) {
        if is_call(instruction) {
            // The return address must be the original, for unwinders and for after the detach. A real call keeps the
            // processor's own stack of them in step: `call +1`, `int3`, `add [rsp], distance`.
            self.detour.code.extend([0xE8, 1, 0, 0, 0, BREAKPOINT]);
            let (pushed, place) = (self.offset() - 1, self.put(&[0x48, 0x81, 0x04, 0x24]));
            self.aim(place, pushed, instruction.next_ip());
        }
        match instruction.flow_control() {
            FlowControl::ConditionalBranch => {
                let opcode = bytes[bytes.len() - if instruction.is_jcc_short() { 2 } else { 5 }];
                return self.jump(&[0x0F, 0x80 | opcode & 0xF], instruction.near_branch_target());
            }
            _ if instruction.near_branch_target() != 0 => {
                return self.jump(&[NEAR_JUMP], instruction.near_branch_target());
            }
            _ => {}
        }
        let (start, mut decoder) = (self.detour.code.len(), Decoder::new(64, bytes, DecoderOptions::NONE));
        self.detour.code.extend(bytes);
        if instruction.is_ip_rel_memory_operand() {
            let decoded = decoder.decode();
            let place = start + decoder.get_constant_offsets(&decoded).displacement_offset();
            self.aim(place, self.offset(), instruction.ip_rel_memory_address());
        }
        // No prefix is 0xFF. In the byte after that opcode, 2 means `call` and 4 means `jmp`.
        if let Some(opcode) = bytes.iter().position(|&byte| byte == 0xFF).filter(|_| is_call(instruction)) {
            self.detour.code[start + opcode + 1] ^= (2 ^ 4) << 3;
        }
    }

    fn finish(mut self) -> Detour {
        for (place, target) in std::mem::take(&mut self.to_code) {
            match self.changes.copies.get(&target) {
                Some(&(hooks, _)) => add(&mut self.detour.code, place, hooks.wrapping_sub(place as u64 + 4)),
                None => self.aim(place, place as u64 + 4, target),
            }
        }
        let code = &mut self.detour.code;
        code.resize(code.len().next_multiple_of(64), BREAKPOINT);
        let agent = code.len();
        for (call, post) in self.to_sites {
            let nop = call + 4;
            add(code, call, (agent - nop) as u64);
            add(code, nop + 3, (agent + 8 + post * size_of::<Site>() - nop) as u64);
        }
        Detour { changes: self.changes.into(), ..self.detour }
    }
}
