//! Reads DWARF: the entries of one file, and handles on them.

mod functions;
mod locations;
mod names;
mod types;

use std::borrow::Cow;

use anyhow::Result;
use gimli::{AttributeValue, DwAt, DwTag, Dwarf, EndianSlice, LittleEndian, Unit, UnitOffset, UnitRef};
use object::{Object, ObjectSection};

pub use self::functions::{Definition, FunctionIndex};
pub use self::names::Global;
pub use self::types::Record;
use super::image::{Elf, Storage};

pub type Reader<'a> = EndianSlice<'a, LittleEndian>;

/// A longer chain of references than any compiler writes, and so a loop in a damaged file.
const MAX_HOPS: usize = 32;

pub struct DebugInfo<'a> {
    dwarf: Dwarf<Reader<'a>>,
    /// In the order of their offsets.
    units: Vec<Unit<Reader<'a>>>,
}

impl<'a> DebugInfo<'a> {
    /// None if the file has none, or shares part of it with other files.
    pub fn load<'e: 'a>(elf: &Elf<'e>, storage: &'a Storage) -> Result<Option<Self>> {
        if !elf.has_debug_symbols() || elf.gnu_debugaltlink()?.is_some() {
            return Ok(None);
        }
        let dwarf = Dwarf::load(|id| {
            let is_needed = !matches!(
                id,
                gimli::SectionId::DebugMacro
                    | gimli::SectionId::DebugMacinfo
                    | gimli::SectionId::DebugAranges
            );
            let data = elf
                .section_by_name(id.name())
                .filter(|_| is_needed)
                .map(|section| section.uncompressed_data())
                .transpose()?;
            let bytes: &[u8] = match data.unwrap_or_default() {
                Cow::Borrowed(bytes) => bytes,
                Cow::Owned(bytes) => storage.decompressed.alloc(bytes),
            };
            anyhow::Ok(Reader::new(bytes, LittleEndian))
        })?;
        let units = dwarf.units().map(|header| dwarf.unit(header?)).collect::<Result<_, _>>()?;
        Ok(Some(Self { dwarf, units }))
    }

    /// The entry at an offset from the start of all units.
    fn entry_at(&'a self, offset: usize) -> Option<Entry<'a>> {
        let unit =
            &self.units[self.units.partition_point(|unit| unit.offset().0 <= offset).checked_sub(1)?];
        Some(Entry { info: self, unit, offset: UnitOffset(offset - unit.offset().0) })
    }
}

/// One debugging information entry. Damaged data reads as absent.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    info: &'a DebugInfo<'a>,
    unit: &'a Unit<Reader<'a>>,
    offset: UnitOffset,
}

impl<'a> Entry<'a> {
    /// Unique in its file.
    fn id(self) -> usize {
        self.unit.offset().0 + self.offset.0
    }

    fn unit(self) -> UnitRef<'a, Reader<'a>> {
        self.unit.unit_ref(&self.info.dwarf)
    }

    fn tag(self) -> DwTag {
        let tag = || {
            self.unit
                .entries_raw(Some(self.offset))
                .ok()?
                .read_abbreviation()
                .ok()?
                .map(|abbreviation| abbreviation.tag())
        };
        tag().unwrap_or(gimli::DW_TAG_null)
    }

    fn own(self, name: DwAt) -> Option<AttributeValue<Reader<'a>>> {
        self.unit.entry(self.offset).ok()?.attr_value(name)
    }

    fn number(self, name: DwAt) -> Option<u64> {
        self.own(name)?.udata_value()
    }

    fn reference(self, name: DwAt) -> Option<Self> {
        self.follow(self.own(name)?)
    }

    fn follow(self, reference: AttributeValue<Reader<'a>>) -> Option<Self> {
        match reference {
            AttributeValue::UnitRef(offset) => Some(Self { offset, ..self }),
            AttributeValue::DebugInfoRef(offset) => self.info.entry_at(offset.0),
            _ => None,
        }
    }

    /// Itself, then the entries that it is a copy or the definition of.
    fn origins(self) -> impl Iterator<Item = Self> {
        let origin = |entry: &Self| {
            entry
                .reference(gimli::DW_AT_abstract_origin)
                .or_else(|| entry.reference(gimli::DW_AT_specification))
        };
        std::iter::successors(Some(self), origin).take(MAX_HOPS)
    }

    /// An attribute, with the one of its origins that has it.
    fn inherited(self, name: DwAt) -> Option<(Self, AttributeValue<Reader<'a>>)> {
        self.origins().find_map(|entry| Some((entry, entry.own(name)?)))
    }

    fn name(self) -> Option<&'a str> {
        let (entry, name) = self.inherited(gimli::DW_AT_name)?;
        entry.unit().attr_string(name).ok()?.to_string().ok()
    }

    fn is_declaration(self) -> bool {
        self.own(gimli::DW_AT_declaration).is_some()
    }

    fn children(self) -> Vec<Self> {
        let mut children = Vec::new();
        if let Ok(mut tree) = self.unit.entries_tree(Some(self.offset))
            && let Ok(root) = tree.root()
        {
            let mut nodes = root.children();
            while let Ok(Some(node)) = nodes.next() {
                children.push(Self { offset: node.entry().offset(), ..self });
            }
        }
        children
    }

    fn children_tagged(self, tag: DwTag) -> impl Iterator<Item = Self> {
        self.children().into_iter().filter(move |child| child.tag() == tag)
    }
}
