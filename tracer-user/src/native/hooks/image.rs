//! Lays out a shared object as a dynamic loader would. The target's own loader takes locks, and a static program has none.

use anyhow::{Context, Result, bail};
use object::read::elf::ElfFile64;
use object::{
    Object, ObjectSegment, ObjectSymbol, ObjectSymbolTable, Relocation, RelocationFlags, RelocationTarget,
    elf,
};

pub static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hooks.so"));

/// A word that is to hold an address: where it is, the address in the object or else a name, and what is added.
type Reference<'a> = (u64, Result<u64, &'a str>, i64);

pub struct Loadable<'a>(ElfFile64<'a, object::LittleEndian>);

impl<'a> Loadable<'a> {
    /// The ELF reader needs its bytes aligned.
    pub fn parse(words: &'a [u64]) -> Result<Self> {
        Ok(Self(ElfFile64::parse(bytemuck::cast_slice(words))?))
    }

    /// Where its variables start, after its code.
    pub fn writable_from(&self) -> Option<u64> {
        self.0
            .segments()
            .filter(|segment| segment.permissions().writable())
            .map(|segment| segment.address())
            .min()
    }

    pub fn bytes(&self) -> u64 {
        self.0.segments().map(|segment| segment.address() + segment.size()).max().unwrap_or_default()
    }

    pub fn offset_of(&self, name: &str) -> Result<u64> {
        let symbol = self.0.dynamic_symbols().find(|symbol| symbol.name() == Ok(name));
        Ok(symbol.with_context(|| format!("there is no `{name}`"))?.address())
    }

    fn relocations(&self) -> Result<Vec<Reference<'a>>> {
        let resolve = |(place, relocation): (u64, Relocation)| {
            let target = match (relocation.flags(), relocation.target()) {
                (RelocationFlags::Elf { r_type: elf::R_X86_64_RELATIVE }, _) => Ok(0),
                (
                    RelocationFlags::Elf {
                        r_type: elf::R_X86_64_64 | elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT,
                    },
                    RelocationTarget::Symbol(index),
                ) => {
                    let symbol =
                        self.0.dynamic_symbol_table().context("it has no symbols")?.symbol_by_index(index)?;
                    if symbol.is_undefined() { Err(symbol.name()?) } else { Ok(symbol.address()) }
                }
                _ => bail!(
                    "it uses thread-local storage, or something else that only the system's loader can link"
                ),
            };
            Ok((place, target, relocation.addend()))
        };
        self.0.dynamic_relocations().into_iter().flatten().map(resolve).collect()
    }

    pub fn imports(&self) -> Result<Vec<(u64, &'a str, i64)>> {
        Ok(self
            .relocations()?
            .into_iter()
            .filter_map(|(place, target, addend)| Some((place, target.err()?, addend)))
            .collect())
    }

    /// Its memory, if that starts at `base`, without its imports.
    pub fn at(&self, base: u64) -> Result<Vec<u8>> {
        let mut memory = vec![0; self.bytes() as usize];
        for segment in self.0.segments() {
            memory[segment.address() as usize..][..segment.data()?.len()].copy_from_slice(segment.data()?);
        }
        for (place, target, addend) in self.relocations()? {
            let address = target.map_or(0, |own| (base + own).wrapping_add_signed(addend));
            memory[place as usize..][..8].copy_from_slice(&address.to_le_bytes());
        }
        Ok(memory)
    }
}
