//! What the unwind tables say of a function's extent and of its frame.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, FrameDescriptionEntry, LittleEndian, UnwindContext,
    UnwindSection,
};
use object::{Object, ObjectSection};
use pltrace_common::x86_64::{RIP, RSP};

use super::Image;
use crate::native::dwarf::Reader;
use crate::native::fetch::Fetch;

impl<'a> Image<'a> {
    pub(super) fn unwound_extent(&self, address: u64) -> Option<Range<u64>> {
        self.unwind_entry(address).map(|(entry, ..)| entry.initial_address()..entry.end_address())
    }

    /// Whether the function still has something on the stack at this address.
    pub fn has_open_frame(&self, address: u64) -> bool {
        self.frame_rule(address).is_some_and(|(register, offset)| register != RSP || offset > 8)
    }

    /// The stack pointer as it was when the function was entered, in terms of the registers at this address.
    pub fn frame_at(&self, address: u64) -> Option<Fetch> {
        self.frame_rule(address)
            .map(|(register, offset)| Fetch::Register(register).offset((offset - 8) as u64))
    }

    fn frame_rule(&self, address: u64) -> Option<(u8, i64)> {
        let ((entry, section, bases), mut context) = (self.unwind_entry(address)?, UnwindContext::new());
        match *entry.unwind_info_for_address(&section, &bases, &mut context, address).ok()?.cfa() {
            CfaRule::RegisterAndOffset { register, offset } if register.0 < RIP.into() => {
                Some((register.0 as u8, offset))
            }
            _ => None,
        }
    }

    fn unwind_entry(
        &self,
        address: u64,
    ) -> Option<(FrameDescriptionEntry<Reader<'a>>, EhFrame<Reader<'a>>, BaseAddresses)> {
        let (frames, index) =
            (self.elf.section_by_name(".eh_frame")?, self.elf.section_by_name(".eh_frame_hdr"));
        let bases = BaseAddresses::default()
            .set_eh_frame(frames.address())
            .set_eh_frame_hdr(index.as_ref().map_or(0, |index| index.address()));
        let section = EhFrame::new(frames.data().ok()?, LittleEndian);
        let entry = match index {
            Some(index) => {
                let index = EhFrameHdr::new(index.data().ok()?, LittleEndian).parse(&bases, 8).ok()?;
                index.table()?.fde_for_address(&section, &bases, address, EhFrame::cie_from_offset)
            }
            None => section.fde_for_address(&bases, address, EhFrame::cie_from_offset),
        };
        Some((entry.ok()?, section, bases))
    }
}
