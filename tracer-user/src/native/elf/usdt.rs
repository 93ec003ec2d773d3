//! The USDT probes that a file declares, in the notes of `sys/sdt.h`.

use object::read::elf::SectionHeader;
use object::{Object, ObjectSection};

use super::{Address, Image};

const NOTE_TYPE: u32 = 3;

/// One site of a probe.
pub struct Usdt<'a> {
    pub provider: &'a str,
    pub name: &'a str,
    pub address: Address,
    /// The program prepares the arguments only while this counter is not zero.
    pub semaphore: Option<Address>,
    /// Each is a size, `@`, and an operand as the assembler writes it.
    pub arguments: Vec<&'a str>,
}

impl Usdt<'_> {
    /// DTrace writes a probe's `__` as `-`, and either may be in a note.
    pub fn is(&self, provider: &str, name: &str) -> bool {
        self.provider == provider && self.name.replace('-', "__") == name
    }
}

impl<'a> Image<'a> {
    pub fn usdt_probes(&self) -> Vec<Usdt<'a>> {
        let (endian, mut probes) = (self.elf.endian(), Vec::new());
        let base = self.elf.section_by_name(".stapsdt.base").map(|section| section.address());
        let section = self.elf.section_by_name(".note.stapsdt");
        let mut notes =
            section.and_then(|section| section.elf_section_header().notes(endian, self.elf.data()).ok()?);
        while let Some(Ok(Some(note))) = notes.as_mut().map(|notes| notes.next()) {
            probes.extend(
                parse(note.desc(), base)
                    .filter(|_| note.name() == b"stapsdt" && note.n_type(endian).0 == NOTE_TYPE),
            );
        }
        probes.retain(|probe| self.has_code_at(probe.address.0));
        probes
    }
}

fn parse(note: &[u8], base: Option<u64>) -> Option<Usdt<'_>> {
    let (numbers, texts) = note.split_first_chunk::<24>()?;
    let [address, noted_base, semaphore] = bytemuck::cast::<_, [u64; 3]>(*numbers);
    // A tool that moves the file's addresses leaves the notes as they were.
    let moved =
        |address: u64| Address(address.wrapping_add(base.map_or(0, |base| base.wrapping_sub(noted_base))));
    let mut texts = texts.split(|&byte| byte == 0).map_while(|text| str::from_utf8(text).ok());
    Some(Usdt {
        provider: texts.next()?,
        name: texts.next()?,
        address: moved(address),
        semaphore: (semaphore != 0).then(|| moved(semaphore)),
        arguments: texts.next()?.split_whitespace().collect(),
    })
}
