//! Finds types, global variables and enumeration constants by name.

use gimli::{AttributeValue, DwTag, Operation};

use super::{DebugInfo, Definition, Entry, MAX_HOPS, Reader, Record};
use crate::native::ctype::CType;
use crate::native::elf::Address;

const RECORDS: [DwTag; 3] =
    [gimli::DW_TAG_structure_type, gimli::DW_TAG_class_type, gimli::DW_TAG_union_type];

/// Units repeat what their headers declare, and this many of those are compared.
const MAX_COMPARED: usize = 32;

pub enum Global<'a> {
    Constant(i128),
    Variable {
        address: Address,
        value_type: CType<'a>,
    },
    /// Several files each have a variable or a constant of this name.
    Ambiguous,
}

impl<'a> DebugInfo<'a> {
    fn named(&'a self, name: &str, tags: &[DwTag]) -> impl Iterator<Item = Entry<'a>> {
        let entries = self.index.family(name).into_iter().filter_map(|id| self.entry(id));
        entries.filter(move |entry| tags.contains(&entry.tag()) && entry.name() == Some(name))
    }

    /// Every struct, class and union that has a name, some of them more than once.
    pub fn records(&'a self) -> impl Iterator<Item = Record<'a>> {
        let entries = self.index.all_named().filter_map(|id| self.entry(id));
        entries.filter_map(|entry| match entry.tag() {
            tag if RECORDS.contains(&tag) => Some(Record::new(entry, None)),
            gimli::DW_TAG_typedef => match entry.as_type(MAX_HOPS)? {
                CType::Record(record) => Some(record),
                _ => None,
            },
            _ => None,
        })
    }

    /// None if files define it in ways that differ in size, since the wrong one would give wrong values.
    pub(super) fn record_named(&'a self, name: &str, declared: Option<Entry<'a>>) -> Option<Entry<'a>> {
        let wanted = declared.map(Entry::qualified_name);
        let is_meant = |entry: &Entry| wanted.as_ref().is_none_or(|wanted| entry.qualified_name() == *wanted);
        let mut definitions = self
            .named(name, &RECORDS)
            .filter(|entry| !entry.is_declaration())
            .filter(is_meant)
            .take(MAX_COMPARED);
        let first = definitions.next()?;
        definitions
            .all(|other| other.number(gimli::DW_AT_byte_size) == first.number(gimli::DW_AT_byte_size))
            .then_some(first)
    }

    /// How a caller has declared a function that is defined elsewhere.
    pub fn declaration(&'a self, name: &str) -> Option<Definition<'a>> {
        let is_full = |entry: &Entry| entry.is_declaration() && entry.own(gimli::DW_AT_prototyped).is_some();
        self.named(name, &[gimli::DW_TAG_subprogram]).find(is_full).map(Definition)
    }

    pub fn type_named(&'a self, name: &str) -> Option<CType<'a>> {
        let aliases = [gimli::DW_TAG_typedef, gimli::DW_TAG_enumeration_type];
        self.named(name, &aliases).next().or_else(|| self.record_named(name, None))?.as_type(MAX_HOPS)
    }

    /// As in C, a static of `function` comes first, then a name in its file, then one elsewhere.
    pub fn global(&'a self, name: &str, function: Option<Entry<'a>>) -> Option<Global<'a>> {
        let value = |entry: Entry<'a>| match entry.own(gimli::DW_AT_const_value) {
            Some(constant) => constant_value(constant).map(|constant| (entry, Ok(constant))),
            None => entry.fixed_address().map(|address| (entry, Err(address))),
        };
        let mut found: Vec<_> =
            self.named(name, &[gimli::DW_TAG_variable, gimli::DW_TAG_enumerator]).filter_map(value).collect();
        let locals = function
            .into_iter()
            .flat_map(Entry::origins)
            .flat_map(|entry| entry.children_tagged(gimli::DW_TAG_variable));
        let statics = locals.filter(|local| local.name() == Some(name) && local.fixed_address().is_some());
        if let Some(own) = statics.filter_map(value).next() {
            found = vec![own];
        }
        let source_unit = |entry: Entry<'a>| entry.origins().last().map(|origin| origin.lazy.first_id());
        let is_local = |entry: Entry<'a>| source_unit(entry) == function.and_then(source_unit);
        if found.iter().any(|&(entry, _)| is_local(entry)) {
            found.retain(|&(entry, _)| is_local(entry));
        }
        Some(match *found.first()? {
            (_, first) if found.iter().any(|(_, other)| *other != first) => Global::Ambiguous,
            (_, Ok(constant)) => Global::Constant(constant),
            (entry, Err(address)) => Global::Variable { address, value_type: entry.value_type() },
        })
    }
}

/// Compilers write a negative constant in the signed form, so the forms of fixed size are unsigned.
pub(super) fn constant_value(constant: AttributeValue<Reader>) -> Option<i128> {
    constant.udata_value().map(i128::from).or_else(|| constant.sdata_value().map(i128::from))
}

impl Entry<'_> {
    fn fixed_address(self) -> Option<Address> {
        let mut operations =
            self.own(gimli::DW_AT_location)?.exprloc_value()?.operations(self.unit.encoding());
        let address = match operations.next().ok()?? {
            Operation::Address { address } => address,
            Operation::AddressIndex { index } => self.unit().address(index).ok()?,
            _ => return None,
        };
        (address != 0 && operations.next().ok()?.is_none()).then_some(Address(address))
    }
}
