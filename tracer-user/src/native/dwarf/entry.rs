//! A handle on one debugging information entry. Damaged data reads as absent.

use std::ops::Range;

use gimli::{AttributeValue, DwAt, DwLang, DwTag, Unit, UnitOffset, UnitRef};

use super::{DebugInfo, Id, LazyUnit, MAX_HOPS, Reader};
use crate::native::elf::names;

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub(super) info: &'a DebugInfo<'a>,
    pub(super) lazy: &'a LazyUnit<'a>,
    pub(super) unit: &'a Unit<Reader<'a>>,
    pub(super) offset: UnitOffset,
}

impl DebugInfo<'_> {
    #[inline]
    pub(super) fn id_of(&self, unit: &LazyUnit, reference: AttributeValue<Reader>) -> Option<Id> {
        let (base, offset) = match reference {
            AttributeValue::UnitRef(offset) => (unit.first_id(), offset.0),
            AttributeValue::DebugInfoRef(offset) => (unit.base, offset.0),
            AttributeValue::DebugInfoRefSup(offset) => (self.shared_base?, offset.0),
            AttributeValue::DebugTypesRef(signature) => (*self.by_signature.get(&signature.0)?, 0),
            _ => return None,
        };
        base.checked_add(offset.try_into().ok()?)
    }
}

impl PartialEq for Entry<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl<'a> Entry<'a> {
    pub(super) fn id(self) -> Id {
        self.lazy.first_id().wrapping_add(self.offset.0 as Id)
    }

    pub(super) fn unit(self) -> UnitRef<'a, Reader<'a>> {
        self.unit.unit_ref(&self.lazy.part.dwarf)
    }

    pub(super) fn root(self) -> Self {
        Self { offset: self.unit.root_offset(), ..self }
    }

    pub(super) fn tag(self) -> DwTag {
        let tag = || Some(self.unit.entries_raw(Some(self.offset)).ok()?.read_abbreviation().ok()??.tag());
        tag().unwrap_or(gimli::DW_TAG_null)
    }

    pub(super) fn own(self, name: DwAt) -> Option<AttributeValue<Reader<'a>>> {
        self.unit.entry(self.offset).ok()?.attr_value(name)
    }

    pub(super) fn number(self, name: DwAt) -> Option<u64> {
        self.own(name)?.udata_value()
    }

    pub(super) fn reference(self, name: DwAt) -> Option<Self> {
        self.follow(self.own(name)?)
    }

    pub(super) fn follow(self, reference: AttributeValue<Reader<'a>>) -> Option<Self> {
        self.info.entry(self.info.id_of(self.lazy, reference)?)
    }

    /// Itself, then the entries that it is a copy or the definition of.
    pub(super) fn origins(self) -> impl Iterator<Item = Self> {
        let origin = |entry: &Self| {
            entry
                .reference(gimli::DW_AT_abstract_origin)
                .or_else(|| entry.reference(gimli::DW_AT_specification))
        };
        std::iter::successors(Some(self), origin).take(MAX_HOPS)
    }

    /// An attribute, with the one of its origins that has it.
    pub(super) fn inherited(self, name: DwAt) -> Option<(Self, AttributeValue<Reader<'a>>)> {
        self.origins().find_map(|entry| Some((entry, entry.own(name)?)))
    }

    pub(super) fn text(self, name: DwAt) -> Option<&'a str> {
        let (entry, text) = self.inherited(name)?;
        entry.unit().attr_string(text).ok()?.to_string().ok()
    }

    pub fn name(self) -> Option<&'a str> {
        self.text(gimli::DW_AT_name)
    }

    /// As [`names::qualified`] gives it for a symbol.
    pub fn qualified_name(self) -> String {
        if let Some(symbol) = self
            .text(gimli::DW_AT_linkage_name)
            .filter(|symbol| symbol.starts_with("_Z") || symbol.starts_with("_R"))
        {
            return names::qualified(symbol).into();
        }
        let declaration = self.origins().last().unwrap_or(self);
        let outer = if declaration.is_plain_c() { Vec::new() } else { declaration.ancestors() };
        let path = outer.into_iter().skip(1).chain([self]).filter_map(Self::name);
        names::plain(&path.collect::<Vec<_>>().join("::"))
    }

    pub(super) fn language(self) -> Option<DwLang> {
        if let AttributeValue::Language(language) = self.root().own(gimli::DW_AT_language)? {
            Some(language)
        } else {
            None
        }
    }

    pub(super) fn is_plain_c(self) -> bool {
        matches!(
            self.language(),
            Some(
                gimli::DW_LANG_C
                    | gimli::DW_LANG_C89
                    | gimli::DW_LANG_C99
                    | gimli::DW_LANG_C11
                    | gimli::DW_LANG_C17
            )
        )
    }

    pub(super) fn is_declaration(self) -> bool {
        self.own(gimli::DW_AT_declaration).is_some()
    }

    pub fn ranges(self) -> Vec<Range<u64>> {
        let ranges = self.unit.entry(self.offset).and_then(|entry| self.unit().die_ranges(&entry));
        ranges.into_iter().flatten().map_while(Result::ok).map(|range| range.begin..range.end).collect()
    }

    pub fn covers(self, address: u64) -> bool {
        self.ranges().iter().any(|range| range.contains(&address))
    }

    pub(super) fn children(self) -> Vec<Self> {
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

    pub(super) fn children_tagged(self, tag: DwTag) -> impl Iterator<Item = Self> {
        self.children().into_iter().filter(move |child| child.tag() == tag)
    }

    /// The entries around it, from its unit's inwards.
    pub(super) fn ancestors(self) -> Vec<Self> {
        let inward = |outer: &Self| {
            let mut tree = self.unit.entries_tree(Some(outer.offset)).ok()?;
            let (mut nodes, mut last) = (tree.root().ok()?.children(), None);
            while let Some(offset) =
                nodes.next().ok()?.map(|node| node.entry().offset()).filter(|&offset| offset <= self.offset)
            {
                last = Some(Self { offset, ..self });
            }
            last.filter(|&last| last != self)
        };
        std::iter::successors(Some(self.root()), inward).collect()
    }
}
