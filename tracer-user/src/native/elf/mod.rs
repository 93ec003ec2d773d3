//! One ELF file: its symbols, its code, and where that code lies in the file.

pub mod debug_file;
mod frames;
pub mod libraries;
pub mod names;
mod storage;
mod symbols;
pub mod usdt;

use std::ops::Range;

use object::{
    Object, ObjectSection, ObjectSegment, ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget,
    elf,
};

pub use self::storage::{Elf, Section, Storage};
pub use self::symbols::Symbol;
use crate::target::{CodeFile, Root};

/// An address as the linker assigned it. Loading a file moves all of them by the same amount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

pub struct Image<'a> {
    pub elf: Elf<'a>,
    pub name: String,
    /// The separate file with its debug information, if there is one.
    pub debug_elf: Option<Elf<'a>>,
    /// In the order of their addresses.
    functions: Vec<Symbol<'a>>,
}

impl<'a> Image<'a> {
    /// None if the file is not x86-64 ELF.
    pub fn open(file: &CodeFile, root: &Root, may_download: bool, storage: &'a Storage) -> Option<Self> {
        let elf = storage.parse(&file.file)?;
        let debug_elf = debug_file::find(&elf, &file.path, root, may_download, storage);
        let image = Self { elf, name: file.name(), debug_elf, functions: Vec::new() };
        Some(Self { functions: image.read_functions(), ..image })
    }

    /// Whether it is a program rather than a library.
    pub fn is_program(&self) -> bool {
        let is_flagged = |flags: u64| flags & elf::DF_1_PIE.0 != 0;
        self.has_fixed_addresses() || libraries::dynamic_numbers(&self.elf, elf::DT_FLAGS_1).any(is_flagged)
    }

    pub fn has_fixed_addresses(&self) -> bool {
        self.elf.kind() == object::ObjectKind::Executable
    }

    pub fn has_debug_information(&self) -> bool {
        self.elf.has_debug_symbols() || self.debug_elf.is_some()
    }

    /// Whether it may be a shell or a wrapper, whose job is to start the program that matters.
    pub fn is_launcher(&self) -> bool {
        let starters = [
            "execve",
            "execv",
            "execvp",
            "execvpe",
            "execl",
            "execlp",
            "posix_spawn",
            "posix_spawnp",
            "system",
            "popen",
        ];
        let is_opaque = self.is_stripped() && self.elf.dynamic_symbols().all(|symbol| !symbol.is_undefined());
        !self.elf.has_debug_symbols() && (self.imports(&starters) || is_opaque)
    }

    pub fn is_stripped(&self) -> bool {
        self.elf.symbol_table().is_none() && self.debug_elf.is_none()
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.elf.section_by_name(name).is_some()
    }

    /// The table entry that holds the address of a variable, if another file may take its place.
    pub fn indirect_address(&self, variable: Address) -> Option<Address> {
        self.table_entries().find(|&(_, target)| target == variable).map(|(entry, _)| entry)
    }

    /// Each entry of the global offset table that names one of the file's own symbols, with that symbol.
    pub fn table_entries(&self) -> impl Iterator<Item = (Address, Address)> {
        self.elf.dynamic_relocations().into_iter().flatten().filter_map(|(entry, relocation)| {
            let RelocationTarget::Symbol(index) = relocation.target() else { return None };
            let symbol = self.elf.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
            let is_entry = relocation.flags() == RelocationFlags::Elf { r_type: elf::R_X86_64_GLOB_DAT };
            (is_entry && !symbol.is_undefined()).then_some((Address(entry), Address(symbol.address())))
        })
    }

    pub fn file_offset(&self, Address(address): Address) -> Option<u64> {
        self.elf.segments().find_map(|segment| {
            let (start, length) = segment.file_range();
            let within = address.checked_sub(segment.address()).filter(|&within| within < length)?;
            start.checked_add(within)
        })
    }

    pub fn bytes(&self, range: &Range<u64>) -> Option<&'a [u8]> {
        let start = self.file_offset(Address(range.start))?;
        self.elf.data().get(start as usize..)?.get(..range.end.checked_sub(range.start)? as usize)
    }

    /// Linkers leave the debug information of discarded code behind, with addresses near zero.
    pub fn has_code_at(&self, address: u64) -> bool {
        let mut code = self.elf.sections().filter(|section| section.kind() == object::SectionKind::Text);
        code.any(|section| address.wrapping_sub(section.address()) < section.size())
    }

    pub fn end_of_section(&self, address: u64) -> Option<u64> {
        let mut loaded = self.elf.sections().filter(|section| section.address() != 0);
        loaded
            .find(|section| address.wrapping_sub(section.address()) < section.size())
            .map(|section| section.address() + section.size())
    }

    /// Whether the address is in a gap after a section of code, or in what is left of the code's last page.
    pub fn is_spare(&self, address: u64) -> bool {
        self.end_of_section(address).is_none() && self.code_bytes(&(address..address + 1)).is_some()
    }

    /// Those that are mapped as code, which is done in whole pages.
    pub fn code_bytes(&self, range: &Range<u64>) -> Option<&'a [u8]> {
        let mut code = self.elf.segments().filter(|segment| segment.permissions().executable());
        code.find_map(|segment| {
            let ((start, length), within) =
                (segment.file_range(), range.start.checked_sub(segment.address())?);
            let pages = self
                .elf
                .data()
                .get(start as usize..)?
                .get(..(start.checked_add(length)?.checked_next_multiple_of(4096)? - start) as usize);
            pages
                .or_else(|| segment.data().ok())?
                .get(within as usize..)?
                .get(..(range.end - range.start) as usize)
        })
    }

    /// The piece of code around an address: a function, or a part of one that the compiler moved away.
    pub fn extent(&self, address: u64) -> Option<Range<u64>> {
        self.unwound_extent(address).or_else(|| self.function_around(address).map(Symbol::range))
    }
}
