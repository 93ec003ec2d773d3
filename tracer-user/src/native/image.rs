//! One ELF file: its symbols, its code, and where that code lies in the file.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use gimli::{BaseAddresses, CfaRule, EhFrame, EhFrameHdr, LittleEndian, UnwindContext, UnwindSection};
use memmap2::Mmap;
use object::read::elf::ElfFile64;
use object::{
    Architecture, Object, ObjectSection, ObjectSegment, ObjectSymbol, ObjectSymbolTable, RelocationTarget,
    SymbolKind, elf,
};
use typed_arena::Arena;

use super::dwarf::Reader;

pub type Elf<'a> = ElfFile64<'a, object::LittleEndian>;

/// An address as the linker assigned it. Loading a file moves all of them by the same amount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

/// Owns the bytes that everything read from files borrows.
#[derive(Default)]
pub struct Storage {
    mappings: Arena<Mmap>,
    pub decompressed: Arena<Vec<u8>>,
}

impl Storage {
    /// None if the file is not x86-64 ELF.
    pub fn parse(&self, file: &File) -> Option<Elf<'_>> {
        // SAFETY: the bytes are only parsed, with bounds checks, so a change to the file cannot corrupt memory.
        let bytes = self.mappings.alloc(unsafe { Mmap::map(file) }.ok()?);
        Elf::parse(&**bytes).ok().filter(|elf| elf.architecture() == Architecture::X86_64)
    }
}

#[derive(Clone, Copy)]
pub struct Symbol<'a> {
    pub name: &'a str,
    pub address: Address,
    pub size: u64,
    /// The address is that of code that chooses the function when the file is loaded.
    pub is_indirect: bool,
}

impl<'a> Symbol<'a> {
    /// The function's name in the source, without what the compiler adds to a copy or a part of it.
    pub fn source_name(&self) -> &'a str {
        self.name.split(['.', '@']).next().unwrap_or(self.name)
    }
}

pub struct Image<'a> {
    pub elf: Elf<'a>,
    pub name: String,
    /// The separate file with its debug information, if there is one.
    pub debug_elf: Option<Elf<'a>>,
    functions: OnceCell<Vec<Symbol<'a>>>,
}

impl<'a> Image<'a> {
    pub fn new(elf: Elf<'a>, name: String, debug_elf: Option<Elf<'a>>) -> Self {
        Self { elf, name, debug_elf, functions: OnceCell::new() }
    }

    /// The functions that it defines. Versions of a function that only old programs get are left out.
    pub fn functions(&self) -> &[Symbol<'a>] {
        self.functions.get_or_init(|| {
            let (endian, data) = (self.elf.endian(), self.elf.data());
            let versions = self.elf.elf_section_table().versions(endian, data).ok().flatten();
            let is_current = |index| {
                versions.as_ref().is_none_or(|versions| !versions.version_index(endian, index).is_hidden())
            };
            let exported = self.elf.dynamic_symbols().filter(|symbol| is_current(symbol.index()));
            let all =
                exported.chain(self.elf.symbols()).chain(self.debug_elf.iter().flat_map(|elf| elf.symbols()));
            let defined = all.filter(|symbol| symbol.kind() == SymbolKind::Text && !symbol.is_undefined());
            let described = defined.filter_map(|symbol| {
                let name = symbol.name().ok().filter(|name| !name.contains('@') || name.contains("@@"))?;
                let is_indirect = symbol.elf_symbol().st_type() == elf::STT_GNU_IFUNC;
                Some(Symbol { name, address: Address(symbol.address()), size: symbol.size(), is_indirect })
            });
            described.collect()
        })
    }

    /// Whether it is a shared library that exports this function.
    pub fn offers_to_programs(&self, name: &str) -> bool {
        self.name.contains(".so")
            && self.elf.dynamic_symbols().any(|symbol| !symbol.is_undefined() && symbol.name() == Ok(name))
    }

    /// Whether its own symbol table has a static function of this name, which no other file can replace.
    pub fn has_static(&self, name: &str) -> bool {
        self.elf
            .symbols()
            .any(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_local() && symbol.name() == Ok(name))
    }

    pub fn is_stripped(&self) -> bool {
        self.elf.symbol_table().is_none() && self.debug_elf.is_none()
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.elf.section_by_name(name).is_some()
    }

    /// Whether it defines or imports any of these symbols.
    pub fn mentions(&self, names: &[&str]) -> bool {
        self.elf
            .dynamic_symbols()
            .chain(self.elf.symbols())
            .any(|symbol| symbol.name().is_ok_and(|name| names.contains(&name)))
    }

    /// The table entry that holds the address of a variable, if another file may take its place.
    pub fn indirect_address(&self, name: &str) -> Option<Address> {
        let symbols = self.elf.dynamic_symbol_table()?;
        self.elf.dynamic_relocations()?.find_map(|(entry, relocation)| {
            let RelocationTarget::Symbol(index) = relocation.target() else { return None };
            let is_entry =
                relocation.flags() == object::RelocationFlags::Elf { r_type: elf::R_X86_64_GLOB_DAT };
            (is_entry && symbols.symbol_by_index(index).ok()?.name() == Ok(name)).then_some(Address(entry))
        })
    }

    pub fn file_offset(&self, Address(address): Address) -> Option<u64> {
        self.elf.segments().find_map(|segment| {
            let (start, length) = segment.file_range();
            address
                .checked_sub(segment.address())
                .filter(|&within| within < length)
                .map(|within| start + within)
        })
    }

    pub fn code(&self, range: &Range<u64>) -> Option<&'a [u8]> {
        let start = self.file_offset(Address(range.start))?;
        self.elf.data().get(start as usize..)?.get(..range.end.checked_sub(range.start)? as usize)
    }

    /// The piece of code around an address: a function, or a part of one that the compiler moved away.
    pub fn extent(&self, address: u64) -> Option<Range<u64>> {
        let by_symbol = || {
            let mut ranges = self
                .functions()
                .iter()
                .map(|symbol| symbol.address.0..symbol.address.0.saturating_add(symbol.size));
            ranges.find(|range| range.contains(&address))
        };
        self.unwind_entry(address)
            .map(|(entry, ..)| entry.initial_address()..entry.end_address())
            .or_else(by_symbol)
    }

    /// Whether the unwind tables show that the function still has something on the stack at this address.
    pub fn has_open_frame(&self, address: u64) -> bool {
        self.unwind_entry(address).is_some_and(|(entry, section, bases)| {
            let mut context = UnwindContext::new();
            let row = entry.unwind_info_for_address(&section, &bases, &mut context, address);
            row.is_ok_and(|row| matches!(*row.cfa(), CfaRule::RegisterAndOffset { register, offset } if register != gimli::X86_64::RSP || offset > 8))
        })
    }

    fn unwind_entry(
        &self,
        address: u64,
    ) -> Option<(gimli::FrameDescriptionEntry<Reader<'a>>, EhFrame<Reader<'a>>, BaseAddresses)> {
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

/// The program that loads an executable's libraries.
pub fn loader_of(elf: &Elf) -> Option<PathBuf> {
    let path = elf.section_by_name(".interp")?.data().ok()?.strip_suffix(b"\0")?;
    Some(OsStr::from_bytes(path).into())
}
