//! Chooses the instructions to move so that a hook can go before some of them.
//!
//! Wherever control can come to a moved instruction from one that stays, there must be a *door*: a jump to its copy. A door
//! takes five bytes, which must be those of moved instructions and no other door's. Where there are only two, a short
//! jump leads to a door nearby. Where there is only one, the instructions that lead there are moved too.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Code, FlowControl, Instruction, Register};

use super::arrivals::{Arrivals, REACH, is_call};

pub const NEAR_JUMP_BYTES: u64 = 5;
pub const SHORT_JUMP_BYTES: u64 = 2;

#[derive(Default)]
pub struct Doors {
    pub moved: BTreeSet<u64>,
    /// By instruction, where the jump to its copy is.
    pub doors: BTreeMap<u64, u64>,
}

struct Search<'a> {
    arrivals: &'a Arrivals,
    moved: BTreeSet<u64>,
    /// The doors for which no room is to be found nearby.
    isolated: BTreeSet<u64>,
}

fn can_move(instruction: &Instruction) -> bool {
    match instruction.flow_control() {
        FlowControl::ConditionalBranch => instruction.is_jcc_short_or_near(),
        FlowControl::UnconditionalBranch => instruction.is_jmp_short_or_near(),
        FlowControl::IndirectCall => {
            instruction.code() == Code::Call_rm64
                && ![instruction.memory_base(), instruction.op0_register()].contains(&Register::RSP)
        }
        FlowControl::XbeginXabortXend | FlowControl::Interrupt => false,
        _ => true,
    }
}

impl Doors {
    /// Fails with the place that has no room.
    pub fn find(arrivals: &Arrivals, places: impl IntoIterator<Item = u64>) -> Result<Self, u64> {
        let mut search = Search { arrivals, moved: places.into_iter().collect(), isolated: BTreeSet::new() };
        search.moved.iter().find(|&&place| !search.can_move(place)).map_or(Ok(()), |&place| Err(place))?;
        loop {
            let known = (search.moved.len(), search.isolated.len());
            let rooms = search.make_room()?;
            let doors = (search.moved.len() == known.0).then(|| search.place(&rooms));
            if let Some(doors) = doors.filter(|_| (search.moved.len(), search.isolated.len()) == known) {
                return Ok(Self { moved: search.moved, doors });
            }
        }
    }
}

impl Search<'_> {
    fn can_move(&self, address: u64) -> bool {
        self.arrivals.padding.contains(&address) || self.arrivals.code.get(&address).is_some_and(can_move)
    }

    fn staying_jumps(&self, to: u64) -> impl Iterator<Item = u64> {
        self.arrivals.jumps_to(to).filter(|jump| !self.moved.contains(jump))
    }

    /// Whether it needs a door even if the instruction before it moves.
    fn is_entered(&self, address: u64) -> bool {
        self.arrivals.fixed.contains(&address) || self.staying_jumps(address).next().is_some()
    }

    fn staying_before(&self, address: u64) -> Option<u64> {
        self.arrivals.fallen_into.get(&address).copied().filter(|before| !self.moved.contains(before))
    }

    /// How many bytes from an instruction on can be freed without a further door, as far as `wanted`.
    fn room(&self, start: u64, wanted: u64) -> u64 {
        let mut end = start;
        while end < start + wanted && self.can_move(end) && (end == start || !self.is_entered(end)) {
            end = self.arrivals.code[&end].next_ip();
        }
        wanted.min(end - start)
    }

    fn free(&mut self, start: u64, bytes: u64) {
        self.moved.extend(self.arrivals.code.range(start..start + bytes).map(|(&address, _)| address));
    }

    /// Makes a door needless by moving what leads to it. Returns whether that can be done.
    fn close(&mut self, door: u64) -> bool {
        let leading = Vec::from_iter(self.staying_jumps(door).chain(self.staying_before(door)));
        let is_possible = self.can_move(door)
            && !self.arrivals.fixed.contains(&door)
            && leading.iter().all(|&address| self.can_move(address));
        self.moved.extend(leading.into_iter().filter(|_| is_possible));
        is_possible
    }

    /// Gives each door with the length of its jump. They hold only if nothing more had to be moved.
    fn make_room(&mut self) -> Result<Vec<(u64, u64)>, u64> {
        let mut rooms = Vec::new();
        for door in self.moved.clone() {
            if !self.is_entered(door) && self.staying_before(door).is_none() {
                continue;
            }
            let bytes = match self.room(door, NEAR_JUMP_BYTES) {
                NEAR_JUMP_BYTES => NEAR_JUMP_BYTES,
                SHORT_JUMP_BYTES.. if !self.isolated.contains(&door) => SHORT_JUMP_BYTES,
                room if self.close(door + room) || self.close(door) => continue,
                _ => return Err(door),
            };
            self.free(door, bytes);
            rooms.push((door, bytes));
        }
        Ok(rooms)
    }

    /// Finds room for the doors that short jumps lead to, or moves more so that there will be some.
    fn place(&mut self, rooms: &[(u64, u64)]) -> BTreeMap<u64, u64> {
        let mut taken: BTreeSet<_> = rooms.iter().flat_map(|&(door, bytes)| door..door + bytes).collect();
        let (code, mut doors) = (&self.arrivals.code, BTreeMap::new());
        for &(door, bytes) in rooms {
            let is_free = |byte: u64| {
                let owner = code.range(..=byte).next_back().filter(|(_, owner)| byte < owner.next_ip());
                !taken.contains(&byte)
                    && owner.is_some_and(|(owner, _)| {
                        self.moved.contains(owner) || self.arrivals.padding.contains(owner)
                    })
            };
            let near = (door + SHORT_JUMP_BYTES).saturating_sub(REACH)
                ..door + SHORT_JUMP_BYTES + REACH - 2 * NEAR_JUMP_BYTES;
            let spare = || near.clone().find(|&start| (start..start + NEAR_JUMP_BYTES).all(is_free));
            match (bytes == NEAR_JUMP_BYTES).then_some(door).or_else(spare) {
                Some(jump) => {
                    taken.extend(jump..jump + NEAR_JUMP_BYTES);
                    doors.insert(door, jump);
                }
                None => {
                    // Ten bytes have room for a door of their own, and for this one. A moved call would be slower.
                    let is_spacious = |&start: &u64| {
                        let mut run = code.range(start..start + 2 * NEAR_JUMP_BYTES);
                        self.room(start, 2 * NEAR_JUMP_BYTES) == 2 * NEAR_JUMP_BYTES
                            && run.clone().any(|(address, _)| !self.moved.contains(address))
                            && run.all(|(_, instruction)| {
                                !is_call(instruction) && instruction.code() != Code::Syscall
                            })
                    };
                    match code.range(near).map(|(&start, _)| start).find(is_spacious) {
                        Some(start) => self.free(start, 2 * NEAR_JUMP_BYTES),
                        None => _ = self.isolated.insert(door),
                    }
                }
            }
        }
        doors
    }
}
