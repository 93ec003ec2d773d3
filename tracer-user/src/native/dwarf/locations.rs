//! Where the debug information says that a parameter is when its function is entered.

use std::ops::RangeInclusive;

use gimli::{AttributeValue, Expression, Operation};
use pltrace_common::x86_64::{REGISTERS, RSP};

use super::names::constant_value;
use super::{Entry, Reader};
use crate::native::fetch::Fetch;
use crate::native::image::Address;
use crate::native::location::Location;
use crate::native::x86_64::abi;

impl<'a> Entry<'a> {
    /// None if it only gives a place that holds once the function has set up its frame.
    pub(super) fn location_on_entry(self, entry: &RangeInclusive<u64>) -> Option<Location> {
        if let Some(constant) = self.own(gimli::DW_AT_const_value) {
            return Some(constant_value(constant).map_or_else(Location::optimised_out, |value| {
                Location::Value(Fetch::Constant(value as u64))
            }));
        }
        match self.own(gimli::DW_AT_location) {
            None => Some(Location::optimised_out()),
            // One place for the whole function says nothing of its first instructions, unless callers fill it.
            Some(AttributeValue::Exprloc(expression)) => {
                self.evaluate(expression).filter(|location| match location {
                    Location::Value(Fetch::Register(register)) => abi::ARGUMENT_REGISTERS.contains(register),
                    Location::Value(fetch) => fetch.is_fixed(),
                    _ => false,
                })
            }
            Some(list) => {
                let mut list = self.unit().attr_locations(list).ok()??;
                while let Some(item) = list.next().ok()? {
                    // gcc writes an empty range for a place that the first instruction ends.
                    if entry.contains(&item.range.begin)
                        || (item.range.begin..item.range.end).contains(entry.start())
                    {
                        return self.evaluate(item.data);
                    }
                }
                Some(Location::optimised_out())
            }
        }
    }

    fn evaluate(self, expression: Expression<Reader<'a>>) -> Option<Location> {
        let operations: Vec<_> =
            expression.operations(self.unit.encoding()).collect::<Result<_, _>>().ok()?;
        let register = |register: gimli::Register| {
            u8::try_from(register.0).ok().filter(|&number| usize::from(number) < REGISTERS - 1)
        };
        Some(match operations[..] {
            [Operation::Register { register: number }] => register(number)
                .map_or_else(Location::vector_register, |slot| Location::Value(Fetch::Register(slot))),
            [Operation::UnsignedConstant { value }, Operation::StackValue] => {
                Location::Value(Fetch::Constant(value))
            }
            [Operation::SignedConstant { value }, Operation::StackValue] => {
                Location::Value(Fetch::Constant(value as u64))
            }
            [Operation::Address { address }, Operation::StackValue] => {
                Location::Value(Fetch::Linked(Address(address)))
            }
            [Operation::RegisterOffset { register: number, offset: offset @ 8.., .. }]
                if register(number) == Some(RSP) =>
            {
                Location::Memory(Fetch::Register(RSP).offset(offset as u64))
            }
            _ => return None,
        })
    }
}
