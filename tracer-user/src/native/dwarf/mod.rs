//! Reads DWARF: the entries of one file, and handles on them.

mod entry;
mod expressions;
mod functions;
mod index;
mod lines;
mod load;
mod locations;
mod names;
mod types;

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use gimli::{Dwarf, EndianSlice, LittleEndian, Unit, UnitHeader, UnitOffset, UnitRef};

pub use self::entry::Entry;
pub use self::functions::{Definition, Parameter};
use self::index::Index;
pub use self::lines::{Lines, Row};
pub use self::locations::Point;
pub use self::names::Global;
pub use self::types::Record;
use super::elf::Section;

pub type Reader<'a> = EndianSlice<'a, LittleEndian>;

/// A longer chain of references than any compiler writes, and so a loop in a damaged file.
const MAX_HOPS: usize = 32;

/// An entry's offset, as if the entries of all files stood in one section.
type Id = u32;

#[derive(Default)]
pub struct DebugInfo<'a> {
    /// In the order of their ids.
    units: Vec<LazyUnit<'a>>,
    /// The id of the start of the file that `dwz` shares between programs.
    shared_base: Option<Id>,
    by_signature: HashMap<u64, Id>,
    index: Index,
    /// The files of split debug information that could not be found.
    pub missing: Vec<String>,
}

/// The sections of one file: the main one, the shared one, or a split unit's.
struct Part<'a> {
    dwarf: Arc<Dwarf<Reader<'a>>>,
    entries: Section<'a>,
    /// The location lists as DWARF 4 and 5 have them, for gcc's views, which gimli does not read.
    location_lists: [&'a [u8]; 2],
}

struct LazyUnit<'a> {
    part: Arc<Part<'a>>,
    header: UnitHeader<Reader<'a>>,
    /// The id of the start of its section.
    base: Id,
    /// For a split unit, the one in the main file that has its addresses and its lines.
    skeleton: Option<Box<(Arc<Part<'a>>, Unit<Reader<'a>>)>>,
    parsed: OnceLock<Option<Box<Unit<Reader<'a>>>>>,
}

impl<'a> LazyUnit<'a> {
    fn first_id(&self) -> Id {
        self.base + self.header.offset().0 as Id
    }

    /// A unit is large once it is parsed, so one that is only scanned is not kept.
    fn parse(&self) -> gimli::Result<Unit<Reader<'a>>> {
        let mut unit = self.part.dwarf.unit(self.header)?;
        self.skeleton.iter().for_each(|skeleton| unit.copy_relocated_attributes(&skeleton.1));
        Ok(unit)
    }

    fn get(&self) -> Option<&Unit<Reader<'a>>> {
        self.parsed.get_or_init(|| self.parse().ok().map(Box::new)).as_deref()
    }

    /// The unit that has the line table, given this one's parsed form.
    fn with_lines<'u>(&'u self, parsed: &'u Unit<Reader<'a>>) -> UnitRef<'u, Reader<'a>> {
        self.skeleton
            .as_ref()
            .map_or(parsed.unit_ref(&self.part.dwarf), |skeleton| skeleton.1.unit_ref(&skeleton.0.dwarf))
    }
}

impl<'a> DebugInfo<'a> {
    fn entry(&'a self, id: Id) -> Option<Entry<'a>> {
        let lazy = &self.units[self.units.partition_point(|unit| unit.first_id() <= id).checked_sub(1)?];
        Some(Entry {
            info: self,
            lazy,
            unit: lazy.get()?,
            offset: UnitOffset((id - lazy.first_id()) as usize),
        })
    }
}
