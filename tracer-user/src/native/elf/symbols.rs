//! The functions and variables that a file's symbol tables name.

use std::ops::Range;

use object::read::elf::ElfSymbol64;
use object::{Object, ObjectSymbol, SymbolKind, elf};

use super::{Address, Image};

#[derive(Clone, Copy)]
pub struct Symbol<'a> {
    /// Without its version.
    pub name: &'a str,
    pub address: Address,
    pub size: u64,
    /// The address is that of code that chooses the function when the file is loaded.
    pub is_indirect: bool,
    pub is_exported: bool,
    /// Its version, if only programs that ask for that version get it.
    pub old_version: Option<&'a str>,
}

impl Symbol<'_> {
    pub fn range(&self) -> Range<u64> {
        self.address.0..self.address.0.saturating_add(self.size)
    }

    /// Whether the compiler added one of these to the name of a copy or a part of the function.
    pub fn has_suffix(&self, suffixes: &[&str]) -> bool {
        self.name.split('.').skip(1).any(|suffix| suffixes.contains(&suffix))
    }
}

type Raw<'a, 'f> = ElfSymbol64<'a, 'f, object::LittleEndian>;

impl<'a> Image<'a> {
    pub fn functions(&self) -> &[Symbol<'a>] {
        &self.functions
    }

    pub(super) fn read_functions(&self) -> Vec<Symbol<'a>> {
        let describe = |symbol: Raw<'a, '_>, version: Option<Option<&'a str>>| {
            let full =
                symbol.name().ok().filter(|_| symbol.kind() == SymbolKind::Text && !symbol.is_undefined())?;
            let (name, written) =
                full.split_once('@').map_or((full, None), |(name, version)| (name, Some(version)));
            Some(Symbol {
                name,
                address: Address(symbol.address()),
                size: symbol.size(),
                is_indirect: symbol.elf_symbol().st_type() == elf::STT_GNU_IFUNC,

                is_exported: version.is_some(),
                old_version: version.unwrap_or(written.filter(|version| !version.starts_with('@'))),
            })
        };
        let exported = self
            .versioned_symbols()
            .filter_map(|(symbol, version, is_old)| describe(symbol, Some(version.filter(|_| is_old))));
        let mut all: Vec<_> =
            exported.chain(self.own_symbols().filter_map(|symbol| describe(symbol, None))).collect();
        all.sort_by_key(|symbol| symbol.address);
        all
    }

    fn own_symbols(&self) -> impl Iterator<Item = Raw<'a, '_>> {
        self.elf.symbols().chain(self.debug_elf.iter().flat_map(|elf| elf.symbols()))
    }

    /// Each dynamic symbol with its version, and whether that is hidden from new programs.
    fn versioned_symbols(&self) -> impl Iterator<Item = (Raw<'a, '_>, Option<&'a str>, bool)> {
        let endian = self.elf.endian();
        let versions =
            self.elf.elf_section_table().versions(endian, self.elf.data()).ok().flatten().unwrap_or_default();
        self.elf.dynamic_symbols().map(move |symbol| {
            let index = versions.version_index(endian, symbol.index());
            let version = versions
                .version(index.index())
                .ok()
                .flatten()
                .and_then(|version| str::from_utf8(version.name()).ok());
            (symbol, version, index.is_hidden())
        })
    }

    pub fn functions_at(&self, address: Address) -> &[Symbol<'a>] {
        let from = &self.functions()[self.functions().partition_point(|symbol| symbol.address < address)..];
        &from[..from.partition_point(|symbol| symbol.address == address)]
    }

    pub fn function_around(&self, address: u64) -> Option<&Symbol<'a>> {
        let before =
            &self.functions()[..self.functions().partition_point(|symbol| symbol.address.0 <= address)];
        self.functions_at(before.last()?.address).iter().find(|symbol| symbol.range().contains(&address))
    }

    /// The version of each import of this name.
    pub fn imported_versions(&self, name: &str) -> impl Iterator<Item = Option<&'a str>> {
        let imports = self
            .versioned_symbols()
            .filter(move |(symbol, ..)| symbol.is_undefined() && symbol.name() == Ok(name));
        imports.map(|(_, version, _)| version)
    }

    pub fn imports(&self, names: &[&str]) -> bool {
        let mut imports = self.elf.dynamic_symbols().filter(|symbol| symbol.is_undefined());
        imports.any(|symbol| symbol.name().is_ok_and(|name| names.contains(&name)))
    }

    /// Whether it defines or imports any of these symbols.
    pub fn mentions(&self, names: &[&str]) -> bool {
        self.elf
            .dynamic_symbols()
            .chain(self.own_symbols())
            .any(|symbol| symbol.name().is_ok_and(|name| names.contains(&name)))
    }

    /// None if it has no variable of this name, or several.
    pub fn variable(&self, name: &str) -> Option<Address> {
        let is_named = |symbol: &Raw| symbol.name().is_ok_and(|full| full.split('@').next() == Some(name));
        let defined =
            self.elf.dynamic_symbols().chain(self.own_symbols()).filter(|symbol| !symbol.is_undefined());
        let mut addresses = defined
            .filter(|symbol| symbol.kind() != SymbolKind::Tls)
            .filter(is_named)
            .map(|symbol| symbol.address());
        addresses.next().filter(|&first| addresses.all(|other| other == first)).map(Address)
    }
}
