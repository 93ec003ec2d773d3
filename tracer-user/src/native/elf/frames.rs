//! What the unwind tables say of a function's extent and of its frame.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, FrameDescriptionEntry, LittleEndian, Reader as _,
    UnwindContext, UnwindSection,
};
use object::{Object, ObjectSection};
use pltrace_common::x86_64::{RIP, RSP};

use super::{Address, Image};
use crate::native::dwarf::Reader;
use crate::native::fetch::Fetch;

impl<'a> Image<'a> {
    pub(super) fn unwound_extent(&self, address: u64) -> Option<Range<u64>> {
        self.unwind_entry(address).map(|(entry, ..)| entry.initial_address()..entry.end_address())
    }

    /// Where exceptions are caught in the piece of code that starts here, by the Itanium C++ ABI's table of call sites.
    pub fn landing_pads(&self, start: u64) -> Vec<u64> {
        let mut pads = Vec::new();
        let mut read = || {
            let table = self.unwind_entry(start)?.0.lsda()?.direct().ok()?;
            let mut reader =
                Reader::new(self.elf.data().get(self.file_offset(Address(table))? as usize..)?, LittleEndian);
            (reader.read_u8().ok()? == gimli::DW_EH_PE_omit.0).then_some(())?;
            (reader.read_u8().ok()? != gimli::DW_EH_PE_omit.0).then(|| reader.read_uleb128());
            let (encoding, length) = (reader.read_u8().ok()?, reader.read_uleb128().ok()?);
            reader.truncate(length as usize).ok()?;
            loop {
                let mut number = || match encoding == gimli::DW_EH_PE_uleb128.0 {
                    true => reader.read_uleb128().ok(),
                    false => reader.read_u32().ok().map(u64::from),
                };
                let (_, _, pad) = (number()?, number()?, number()?);
                pads.push(start.wrapping_add(pad));
                reader.read_uleb128().ok()?;
            }
        };
        let _ends: Option<()> = read();
        pads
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
