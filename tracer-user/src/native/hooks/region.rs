//! A mapping that pltrace has added to a process, and what it has changed there to lead threads to it.
//!
//! The mapping starts with this record, so that its hooks can be removed by a later pltrace, too.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use procfs::process::{MMapPath, MemoryMap};
use serde::{Deserialize, Serialize};

use super::hooking::Hooking;
use crate::inject::{Memory, Remote, Stopped};
use crate::native::x86_64::detour::Changes;

pub const PAGE_BYTES: u64 = 4096;
const MAX_RECORD_BYTES: u64 = 16 << 20;
/// A jump reaches this far.
const REACH: u64 = i32::MAX as u64;
/// No mapping may start below `vm.mmap_min_addr`.
const LOWEST: u64 = 1 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Region {
    pub start: u64,
    pub bytes: u64,
    /// Where its contents start.
    pub code: u64,
    /// How far the hooked file is from where it was linked.
    pub bias: u64,
    changes: Rc<Changes>,
    semaphores: Vec<u64>,
}

impl Region {
    /// One that changes nothing. Its contents start on a page.
    pub fn plain(remote: &mut Remote, memory: &Memory, bytes: u64, rights: i32) -> Result<Self> {
        let bytes = PAGE_BYTES + bytes.next_multiple_of(PAGE_BYTES);
        let start = remote.map((0, bytes), rights, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)?;
        let region = Self { start, bytes, code: start + PAGE_BYTES, ..Self::default() };
        memory.write_all(start, &region.record()?).map(|()| region)
    }

    /// One with a file's hooks, which no thread can reach yet.
    pub fn hooking(
        (remote, memory, maps): (&mut Remote, &Memory, &[MemoryMap]),
        (hooking, bias): (&Hooking, u64),
        (home, agent): (u64, u64),
    ) -> Result<Self> {
        let semaphores = Vec::from_iter(hooking.hooks.iter().filter_map(|hook| hook.semaphore));
        let changes = hooking.detour.changes.clone();
        let mut region = Self { start: u64::MAX, bytes: u64::MAX, code: u64::MAX, bias, changes, semaphores };
        ensure!(
            region.groups(memory).all(|group| group.is_ok_and(|group| group.now == group.original)),
            "its code is not what {} has; another tracer may have a breakpoint there",
            hooking.name
        );
        let ahead = (region.record()?.len() as u64).next_multiple_of(64);
        region.bytes = (ahead + hooking.contents(0, 0, 0, 0).len() as u64).next_multiple_of(PAGE_BYTES);
        let file = hooking.span.start.wrapping_add(bias)..hooking.span.end.wrapping_add(bias);
        let wanted = room_near(maps, &file, region.bytes)
            .with_context(|| format!("it has no room near {}", hooking.name))?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        region.start = remote.map((wanted, region.bytes), libc::PROT_READ | libc::PROT_EXEC, flags, -1)?;
        region.code = region.start + ahead;
        let mut contents = region.record()?;
        contents.resize(ahead as usize, 0);
        contents.extend(hooking.contents(region.code, bias, home, agent));
        memory.write_all(region.start, &contents).map(|()| region)
    }

    fn record(&self) -> Result<Vec<u8>> {
        let record = postcard::to_allocvec(self)?;
        Ok([&record.len().to_le_bytes(), &record[..]].concat())
    }

    /// The process could have written anything there, but all that is done with it is done to that process.
    pub fn read(memory: &Memory, start: u64) -> Result<Self> {
        let length = memory.read::<u64>(start)?.min(MAX_RECORD_BYTES);
        Ok(postcard::from_bytes(&memory.read_all(start.wrapping_add(8), length as usize)?)?)
    }

    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.bytes
    }

    /// Each stretch of the file's code that has changes which depend on each other.
    fn groups(&self, memory: &Memory) -> impl Iterator<Item = Result<Group>> {
        let jumps = self.changes.jumps(self.code.wrapping_sub(self.bias));
        self.changes.originals.iter().map(move |originals| {
            let start = *originals.keys().next().context("a hook's record is damaged")?;
            let end = originals
                .iter()
                .map(|(address, bytes)| address.saturating_add(bytes.len() as u64))
                .max()
                .unwrap_or(start);
            let now = memory
                .read_all(start.wrapping_add(self.bias), (end - start).min(MAX_RECORD_BYTES) as usize)?;
            let overlay = |mut bytes: Vec<u8>, parts: &BTreeMap<u64, Vec<u8>>| {
                for (address, part) in parts.range(start..end) {
                    bytes
                        .iter_mut()
                        .skip((address - start) as usize)
                        .zip(part)
                        .for_each(|(byte, new)| *byte = *new);
                }
                bytes
            };
            let original = overlay(now.clone(), originals);
            Ok(Group {
                address: start.wrapping_add(self.bias),
                hooked: overlay(original.clone(), &jumps),
                now,
                original,
            })
        })
    }

    /// The copies behave as the originals do, so threads can be moved there first.
    pub fn open(&self, stopped: &mut Stopped, memory: &Memory) -> Result<()> {
        stopped.redirect(memory, |place, has_begun| {
            let address = place.wrapping_sub(self.bias);
            let &(hooks, copy) = self.changes.copies.get(&address)?;
            (has_begun || !self.changes.doors.contains_key(&address))
                .then_some(self.code + if has_begun { copy } else { hooks })
        })?;
        self.count(memory, 1);
        self.groups(memory).try_for_each(|group| group.and_then(|group| group.replace(memory, &group.hooked)))
    }

    /// Gives the file its code back, and takes the threads there that are between two copies.
    pub fn close(&mut self, stopped: &mut Stopped, memory: &Memory) -> Result<()> {
        if self.changes.doors.is_empty() {
            return Ok(());
        }
        stopped.redirect(memory, |place, _| {
            let mut doors = self.changes.doors.iter().filter(|(door, jump)| door != jump);
            doors
                .find(|(_, jump)| jump.wrapping_add(self.bias) == place)
                .map(|(door, _)| door.wrapping_add(self.bias))
        })?;
        // A file that has been unloaded meanwhile has none of the jumps.
        let groups = Vec::from_iter(self.groups(memory).flatten().filter(Group::has_jumps));
        groups.iter().try_for_each(|group| group.replace(memory, &group.original))?;
        (!groups.is_empty()).then(|| self.count(memory, -1));
        stopped.redirect(memory, |place, _| {
            let original =
                self.contains(place).then(|| self.changes.original_of(place.wrapping_sub(self.code)))??;
            Some(original.wrapping_add(self.bias))
        })
    }

    /// A USDT probe is passed only while its semaphore is not zero.
    fn count(&self, memory: &Memory, change: i16) {
        for address in self.semaphores.iter().map(|semaphore| semaphore.wrapping_add(self.bias)) {
            _ = memory
                .read::<u16>(address)
                .and_then(|count| memory.write(address, count.saturating_add_signed(change)));
        }
    }
}

struct Group {
    address: u64,
    now: Vec<u8>,
    original: Vec<u8>,
    hooked: Vec<u8>,
}

impl Group {
    /// A debugger may have put a breakpoint on a few.
    fn has_jumps(&self) -> bool {
        let changed = || (0..self.now.len()).filter(|&place| self.hooked[place] != self.original[place]);
        2 * changed().filter(|&place| self.now[place] == self.hooked[place]).count() > changed().count()
    }

    /// A kill can end a write between two pages. Copying them first leaves next to no time for that.
    fn replace(&self, memory: &Memory, bytes: &[u8]) -> Result<()> {
        let crosses_pages = self.address % PAGE_BYTES + bytes.len() as u64 > PAGE_BYTES;
        [&self.now[..], bytes]
            .iter()
            .skip((!crosses_pages).into())
            .try_for_each(|bytes| memory.write_all(self.address, bytes))
    }
}

/// Below the file if that can be, since the heap and the stack grow into the room above.
fn room_near(maps: &[MemoryMap], file: &Range<u64>, bytes: u64) -> Option<u64> {
    let ends = [LOWEST].into_iter().chain(maps.iter().map(|map| map.address.1));
    let gaps =
        Vec::from_iter(ends.zip(maps).filter(|(start, next)| next.address.0.saturating_sub(*start) >= bytes));
    let below = gaps
        .iter()
        .rev()
        .filter(|(_, next)| next.address.0 <= file.start)
        .map(|(_, next)| next.address.0 - bytes);
    let heap = maps.iter().find(|map| map.pathname == MMapPath::Heap).map_or(u64::MAX, |heap| heap.address.1);
    let above = gaps.iter().map(|&(start, _)| start).filter(|&start| start >= file.end && file.start > heap);
    below.chain(above).find(|&start| file.end.max(start + bytes) - file.start.min(start) < REACH)
}
