//! Where the debug information says that a variable is at some point of its function.

use gimli::{AttributeValue, Expression, LittleEndian, RawLocListEntry, Reader as _};

use super::names::constant_value;
use super::{Definition, Entry, Reader};
use crate::native::elf::Address;
use crate::native::fetch::Fetch;
use crate::native::location::Location;

/// A place in the code, just before an instruction runs.
#[derive(Clone)]
pub struct Point<'a> {
    pub address: u64,
    /// Which of the statements that begin there is meant. gcc describes the variables for each.
    pub view: u64,
    /// The function that has the frame, and its entry.
    pub function: (Definition<'a>, Address),
    /// See [`Image::frame_at`](crate::native::elf::Image::frame_at).
    pub frame: Option<Fetch>,
}

impl<'a> Entry<'a> {
    /// Whether one place is given for all of its scope. That says nothing of the function's first instructions.
    pub fn has_one_location(self) -> bool {
        matches!(self.own(gimli::DW_AT_location), Some(AttributeValue::Exprloc(_)))
    }

    pub fn has_location(self) -> bool {
        self.own(gimli::DW_AT_location).is_some()
    }

    pub fn location(self, point: &Point<'a>) -> Location {
        if let Some((_, constant)) = self.inherited(gimli::DW_AT_const_value) {
            let word = constant_value(constant).map(|value| Fetch::Constant(value as u64));
            return word.map_or_else(Location::optimised_out, Location::Value);
        }
        // A static variable has its address in the entry that all copies share.
        let described = self.origins().find(|entry| entry.has_location());
        let evaluate =
            |entry: Self| Some(entry.evaluate(entry.expression_at(gimli::DW_AT_location, point)?, point));
        described.and_then(evaluate).unwrap_or_else(Location::optimised_out)
    }

    pub(super) fn expression_at(self, name: gimli::DwAt, point: &Point) -> Option<Expression<Reader<'a>>> {
        let attribute = self.own(name)?;
        if let Some(expression) = attribute.exprloc_value() {
            return Some(expression);
        }
        let (mut list, mut views) = (self.unit().attr_locations(attribute).ok()??, self.views());
        while let Some(mut raw) = list.next_raw().ok()? {
            // gimli drops an empty range, but it holds for some views.
            let widened = match &mut raw {
                RawLocListEntry::BaseAddress { .. } | RawLocListEntry::BaseAddressx { .. } => None,
                RawLocListEntry::AddressOrOffsetPair { end, .. }
                | RawLocListEntry::OffsetPair { end, .. }
                | RawLocListEntry::StartEnd { end, .. }
                | RawLocListEntry::StartLength { length: end, .. }
                | RawLocListEntry::StartxLength { length: end, .. } => {
                    *end = end.saturating_add(1);
                    Some(1)
                }
                _ => Some(0),
            };
            let item = list.convert_raw(raw).ok()?;
            let Some(widened) = widened else { continue };
            let pair = views
                .as_mut()
                .and_then(|views| Some((views.read_uleb128().ok()?, views.read_uleb128().ok()?)));
            let Some((begin, end, data)) =
                item.map(|item| (item.range.begin, item.range.end - widened, item.data))
            else {
                continue;
            };
            let holds = match pair {
                Some((first, last)) => ((begin, first)..(end, last)).contains(&(point.address, point.view)),
                None => begin == point.address || (begin..end).contains(&point.address),
            };
            if holds {
                return Some(data);
            }
        }
        None
    }

    /// A first and a last view for each range of its list.
    fn views(self) -> Option<Reader<'a>> {
        let section = self.lazy.part.location_lists[usize::from(self.unit.version() >= 5)];
        // In a split unit the offset leaves out the section's header.
        let header = if self.lazy.skeleton.is_some() { self.unit.loclists_base.0 } else { 0 };
        let start = self.own(gimli::DW_AT_GNU_locviews)?.offset_value()?.checked_add(header)?;
        Some(Reader::new(section.get(start..)?, LittleEndian))
    }
}
