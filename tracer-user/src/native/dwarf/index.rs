//! Finds entries by name, by address, and by what they are a copy of. One pass over all of them builds it.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use foldhash::fast::FixedState;
use gimli::{Abbreviation, DebuggingInformationEntry, DwAt, UnitRef};

use super::{DebugInfo, Id, LazyUnit, Reader};

/// More threads than this gain little, and would take the processors from the programs being watched.
const MAX_THREADS: usize = 4;
/// Scanned entries are let go of after every so many bytes.
const RELEASE_BYTES: usize = 16 << 20;

/// Each list is sorted pairs of a key and an entry.
#[derive(Default)]
pub(super) struct Index {
    /// Functions and their declarations, and types, constants and variables outside functions, by [`hash`].
    names: Vec<(u32, Id)>,
    /// Definitions and out-of-line copies, by the entry that they complete.
    completions: Vec<(Id, Id)>,
    /// Inlined copies, likewise.
    inlined: Vec<(Id, Id)>,
    /// Functions, by the start of each piece of their code.
    code: Vec<(u64, Id)>,
}

fn hash(name: &[u8]) -> u32 {
    // A template's entry has its arguments in its name.
    let end = memchr::memchr(b'<', name).filter(|_| !name.starts_with(b"operator"));
    FixedState::default().hash_one(&name[..end.unwrap_or(name.len())]) as u32
}

fn with_key<K: Ord + Copy>(list: &[(K, Id)], key: K) -> impl Iterator<Item = Id> {
    list[list.partition_point(|&(other, _)| other < key)..]
        .iter()
        .take_while(move |(other, _)| *other == key)
        .map(|&(_, id)| id)
}

impl Index {
    pub fn new(info: &DebugInfo) -> Result<Self> {
        let next = AtomicUsize::new(0);
        let work = || {
            let (mut index, mut scanned) = (Self::default(), 0);
            while let Some(unit) = info.units.get(next.fetch_add(1, Ordering::Relaxed)) {
                index.scan(info, unit)?;
                scanned += unit.header.length_including_self();
                if scanned > RELEASE_BYTES {
                    unit.part.entries.release();
                    scanned = 0;
                }
            }
            index.sort(|list| list.sort_unstable());
            anyhow::Ok(index)
        };
        let threads = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MAX_THREADS)
            .min(info.units.len());
        let mut whole = std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
            let mut whole = work()?;
            for helper in helpers {
                let part = helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                whole.names.extend(part.names);
                whole.completions.extend(part.completions);
                whole.inlined.extend(part.inlined);
                whole.code.extend(part.code);
            }
            anyhow::Ok(whole)
        })?;
        // This sort merges the runs that are there.
        whole.sort(|list| list.sort());
        whole.code.sort_unstable();
        Ok(whole)
    }

    fn sort(&mut self, sort: fn(&mut Vec<(u32, Id)>)) {
        [&mut self.names, &mut self.completions, &mut self.inlined].into_iter().for_each(sort);
    }

    fn scan(&mut self, info: &DebugInfo, lazy: &LazyUnit) -> Result<()> {
        let parsed = lazy.parse()?;
        let (unit, mut entries) = (parsed.unit_ref(&lazy.part.dwarf), parsed.entries_raw(None)?);
        let (mut function_depth, mut entry) = (isize::MAX, DebuggingInformationEntry::null());
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            if depth <= function_depth {
                function_depth =
                    if abbreviation.tag() == gimli::DW_TAG_subprogram { depth } else { isize::MAX };
            }
            if !is_indexed(abbreviation, depth > function_depth) {
                entries.skip_attributes(abbreviation.attributes())?;
                continue;
            }
            let (id, mut has_code, mut origin) = (lazy.first_id() + offset.0 as Id, false, None);
            for &specification in abbreviation.attributes() {
                let attribute = entries.read_attribute_inline(specification)?;
                match attribute.name() {
                    gimli::DW_AT_name => self
                        .names
                        .extend(unit.attr_string(attribute.raw_value()).ok().map(|name| (hash(&name), id))),
                    gimli::DW_AT_abstract_origin | gimli::DW_AT_specification => {
                        origin = info.id_of(lazy, attribute.raw_value())
                    }
                    gimli::DW_AT_low_pc | gimli::DW_AT_ranges | gimli::DW_AT_entry_pc => has_code = true,
                    _ => {}
                }
            }
            if abbreviation.tag() == gimli::DW_TAG_inlined_subroutine {
                self.inlined.extend(origin.filter(|_| has_code).map(|origin| (origin, id)));
                continue;
            }
            self.completions.extend(origin.map(|origin| (origin, id)));
            if has_code {
                parsed.entries_raw(Some(offset))?.read_entry(&mut entry)?;
                self.add_code(unit, &entry, id)?;
            }
        }
        Ok(())
    }

    fn add_code<'a>(
        &mut self,
        unit: UnitRef<Reader<'a>>,
        entry: &DebuggingInformationEntry<Reader<'a>>,
        id: Id,
    ) -> Result<()> {
        unit.die_ranges(entry)?.try_for_each(|range| range.map(|range| self.code.push((range.begin, id))))?;
        Ok(())
    }

    /// Entries that may have this name.
    pub fn named(&self, name: &str) -> impl Iterator<Item = Id> {
        with_key(&self.names, hash(name.as_bytes()))
    }

    pub fn all_named(&self) -> impl Iterator<Item = Id> {
        // Units repeat the types of their headers, and one of each is enough.
        self.names
            .chunk_by(|left, right| left.0 == right.0)
            .flat_map(|same| same.iter().take(4).map(|&(_, id)| id))
    }

    /// The same, and the entries that complete them.
    pub fn family(&self, name: &str) -> Vec<Id> {
        let (mut family, mut start): (Vec<_>, _) = (self.named(name).collect(), 0);
        for _ in 0..4 {
            let more: Vec<_> =
                family[start..].iter().flat_map(|&id| with_key(&self.completions, id)).collect();
            start = family.len();
            family.extend(more);
        }
        family.sort_unstable();
        family.dedup();
        family
    }

    pub fn inlined_from(&self, origin: Id) -> impl Iterator<Item = Id> {
        with_key(&self.inlined, origin)
    }

    pub fn inlined_origins(&self) -> impl Iterator<Item = Id> {
        self.inlined.chunk_by(|left, right| left.0 == right.0).map(|same| same[0].0)
    }

    pub fn starting_at(&self, address: u64) -> impl Iterator<Item = Id> {
        with_key(&self.code, address)
    }
}

fn is_indexed(abbreviation: &Abbreviation, is_in_function: bool) -> bool {
    let has = |name: DwAt| abbreviation.attributes().iter().any(|attribute| attribute.name() == name);
    match abbreviation.tag() {
        gimli::DW_TAG_subprogram | gimli::DW_TAG_inlined_subroutine | gimli::DW_TAG_enumerator => true,
        gimli::DW_TAG_variable | gimli::DW_TAG_typedef => !is_in_function,
        gimli::DW_TAG_structure_type
        | gimli::DW_TAG_class_type
        | gimli::DW_TAG_union_type
        | gimli::DW_TAG_enumeration_type => !has(gimli::DW_AT_declaration),
        _ => false,
    }
}
