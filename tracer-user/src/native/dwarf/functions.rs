//! Finds every copy of the wanted functions, in one pass over the entries.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use anyhow::Result;
use gimli::AttributeValue;

use super::{DebugInfo, Entry};
use crate::native::ctype::CType;
use crate::native::image::Address;
use crate::native::location::Location;

#[derive(Default)]
pub struct FunctionIndex<'a> {
    /// The copies that have code of their own, by the address where they are entered.
    at: HashMap<Address, Definition<'a>>,
    /// By name, the functions that the source defines.
    defined: HashMap<&'a str, Vec<Entry<'a>>>,
    /// By name, the copies inside other functions.
    inlined: HashMap<&'a str, usize>,
}

/// One compiled copy of a function.
#[derive(Clone, Copy)]
pub struct Definition<'a>(pub Entry<'a>);

impl<'a> FunctionIndex<'a> {
    /// Indexes the functions that have one of these names, or start at one of these addresses.
    pub fn new(info: &'a DebugInfo<'a>, names: &HashSet<&str>, addresses: &HashSet<Address>) -> Result<Self> {
        let mut index = Self::default();
        let mut inlined_copies: HashMap<usize, usize> = HashMap::new();
        let mut attributes = Vec::new();
        for unit in &info.units {
            let mut entries = unit.entries_raw(None)?;
            while !entries.is_empty() {
                let entry = Entry { info, unit, offset: entries.next_offset() };
                let Some(abbreviation) = entries.read_abbreviation()? else { continue };
                if !matches!(abbreviation.tag(), gimli::DW_TAG_subprogram | gimli::DW_TAG_inlined_subroutine)
                {
                    entries.skip_attributes(abbreviation.attributes())?;
                    continue;
                }
                entries.read_attributes(abbreviation.attributes(), &mut attributes)?;
                let attribute = |name| {
                    attributes.iter().find(|attribute| attribute.name() == name).map(gimli::Attribute::value)
                };
                let has_code = attribute(gimli::DW_AT_low_pc).or(attribute(gimli::DW_AT_ranges)).is_some();
                if abbreviation.tag() == gimli::DW_TAG_inlined_subroutine {
                    let origin =
                        attribute(gimli::DW_AT_abstract_origin).and_then(|origin| entry.follow(origin));
                    origin
                        .filter(|_| has_code)
                        .into_iter()
                        .for_each(|origin| *inlined_copies.entry(origin.id()).or_default() += 1);
                } else if attribute(gimli::DW_AT_declaration).is_none() {
                    index.add(entry, attribute(gimli::DW_AT_name), has_code, names, addresses)?;
                }
            }
        }
        for (origin, copies) in inlined_copies {
            if let Some(name) = info.entry_at(origin).and_then(Entry::name) {
                *index.inlined.entry(name).or_default() += copies;
            }
        }
        Ok(index)
    }

    fn add(
        &mut self,
        entry: Entry<'a>,
        name: Option<AttributeValue<super::Reader<'a>>>,
        has_code: bool,
        names: &HashSet<&str>,
        addresses: &HashSet<Address>,
    ) -> Result<()> {
        let name = name.and_then(|name| entry.unit().attr_string(name).ok()?.to_string().ok());
        if let Some(name) = name.filter(|name| names.contains(name)) {
            self.defined.entry(name).or_default().push(entry);
        }
        // An assembler describes its functions too, but not their arguments.
        if has_code && !entry.is_assembly() {
            let mut ranges = entry.unit().die_ranges(&entry.unit.entry(entry.offset)?)?;
            while let Some(range) = ranges.next()? {
                self.at.extend(
                    addresses.get(&Address(range.begin)).map(|&address| (address, Definition(entry))),
                );
            }
        }
        Ok(())
    }

    pub fn at(&self, address: Address) -> Option<Definition<'a>> {
        self.at.get(&address).copied()
    }

    pub fn inlined_copies(&self, name: &str) -> usize {
        self.inlined.get(name).copied().unwrap_or_default()
    }

    /// Whether the source has a function of this name, rather than only another name for one.
    pub fn has_body(&self, name: &str) -> bool {
        self.defined.get(name).is_some_and(|entries| entries.iter().any(|entry| !entry.is_assembly()))
    }
}

impl Entry<'_> {
    fn is_assembly(self) -> bool {
        let root = Self { offset: self.unit.root_offset(), ..self };
        root.own(gimli::DW_AT_language) == Some(AttributeValue::Language(gimli::DW_LANG_Mips_Assembler))
    }
}

impl<'a> Definition<'a> {
    pub fn name(self) -> Option<&'a str> {
        self.0.name()
    }

    pub fn result_type(self) -> CType<'a> {
        self.0.value_type()
    }

    /// Whether other files can call it, so that it must follow the calling convention.
    pub fn is_external(self) -> bool {
        self.0.inherited(gimli::DW_AT_external).is_some()
    }

    /// Whether LLVM optimised it. LLVM drops unused arguments and results without renaming the function.
    pub fn is_optimised_by_llvm(self) -> bool {
        let root = Entry { offset: self.0.unit.root_offset(), ..self.0 };
        let producer =
            root.own(gimli::DW_AT_producer).and_then(|producer| root.unit().attr_string(producer).ok());
        let describes_calls = [gimli::DW_AT_call_all_calls, gimli::DW_AT_GNU_all_call_sites]
            .into_iter()
            .any(|name| self.0.own(name).is_some());
        describes_calls && producer.is_some_and(|producer| producer.to_string_lossy().contains("clang"))
    }

    /// Whether the compiler says that it changed how the function is called or what it returns.
    pub fn has_own_convention(self) -> bool {
        self.0.inherited(gimli::DW_AT_calling_convention).is_some_and(|(_, convention)| {
            convention != AttributeValue::CallingConvention(gimli::DW_CC_normal)
        })
    }

    /// The entry that lists the parameters as the source has them. A copy may drop or reorder them.
    fn source(self) -> Entry<'a> {
        self.0.origins().take_while(|entry| !entry.is_declaration()).last().unwrap_or(self.0)
    }

    /// In the source's order, each with what the debug information says of its place on entry.
    pub fn parameters(self, entry: &RangeInclusive<u64>) -> Vec<(CType<'a>, Option<Location>)> {
        let copies: Vec<_> = self.0.children_tagged(gimli::DW_TAG_formal_parameter).collect();
        let describe = |parameter: Entry<'a>| {
            let copy = copies.iter().find(|copy| copy.origins().any(|origin| origin.id() == parameter.id()));
            (
                parameter.value_type(),
                copy.map_or(Some(Location::optimised_out()), |copy| copy.location_on_entry(entry)),
            )
        };
        self.source().children_tagged(gimli::DW_TAG_formal_parameter).map(describe).collect()
    }

    pub fn is_variadic(self) -> bool {
        self.source().children_tagged(gimli::DW_TAG_unspecified_parameters).next().is_some()
    }
}
