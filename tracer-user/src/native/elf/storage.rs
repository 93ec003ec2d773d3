//! Maps files, and unpacks their compressed sections.

use std::fs::File;
use std::io::{self, BufWriter, Read};

use anyhow::{Context, Result, bail};
use memmap2::{Mmap, UncheckedAdvice};
use object::read::elf::ElfFile64;
use object::{Architecture, CompressedData, CompressionFormat, Object, ObjectSection};
use typed_arena::Arena;

/// A section that unpacks to more than this goes to an unnamed file, whose pages the kernel can take back.
const MAX_UNPACKED_IN_MEMORY: u64 = 16 << 20;
const MAX_SECTION_BYTES: u64 = 4 << 30;
const CHUNK_BYTES: u64 = 4 << 20;

/// Owns the bytes that everything read from files borrows.
#[derive(Default)]
pub struct Storage {
    mappings: Arena<Mmap>,
    unpacked: Arena<Vec<u8>>,
}

pub struct Elf<'a> {
    file: ElfFile64<'a, object::LittleEndian>,
    mapping: &'a Mmap,
}

#[derive(Clone, Copy, Default)]
pub struct Section<'a> {
    pub bytes: &'a [u8],
    mapping: Option<&'a Mmap>,
}

enum Unpacked {
    InMemory(Vec<u8>),
    InFile(Mmap),
}

impl<'a> std::ops::Deref for Elf<'a> {
    type Target = ElfFile64<'a, object::LittleEndian>;

    fn deref(&self) -> &Self::Target {
        &self.file
    }
}

impl Storage {
    /// None if the file is not x86-64 ELF.
    pub fn parse(&self, file: &File) -> Option<Elf<'_>> {
        let mapping = &*self.mappings.alloc(map(file).ok()?);
        let file = ElfFile64::parse(&**mapping).ok()?;
        (file.architecture() == Architecture::X86_64).then_some(Elf { file, mapping })
    }

    /// The sections with these names, unpacked side by side. One that is absent is empty.
    pub fn sections<'a>(&'a self, elf: &Elf<'a>, names: &[&str]) -> Result<Vec<Section<'a>>> {
        let find = |name: &&str| {
            let old_style = || elf.section_by_name(&name.replacen(".debug", ".zdebug", 1));
            let section = elf.section_by_name(name).or_else(old_style);
            section.map_or(Ok(CompressedData::none(&[])), |section| section.compressed_data())
        };
        let (packed, mapping) = (names.iter().map(find).collect::<Result<Vec<_>, _>>()?, Some(elf.mapping));
        std::thread::scope(|scope| {
            let start = |&data: &CompressedData<'a>| {
                (data.format != CompressionFormat::None).then(|| scope.spawn(move || unpack(data, mapping)))
            };
            let workers: Vec<_> = packed.iter().map(start).collect();
            let finish = |(data, worker): (&CompressedData<'a>, Option<std::thread::ScopedJoinHandle<_>>)| {
                match worker {
                    Some(worker) => {
                        Ok(self.keep(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))
                    }
                    None => anyhow::Ok(Section { bytes: data.data, mapping }),
                }
            };
            packed.iter().zip(workers).map(finish).collect()
        })
    }

    fn keep(&self, unpacked: Unpacked) -> Section<'_> {
        match unpacked {
            Unpacked::InMemory(bytes) => Section { bytes: self.unpacked.alloc(bytes), mapping: None },
            Unpacked::InFile(mapping) => {
                let mapping = &*self.mappings.alloc(mapping);
                Section { bytes: mapping, mapping: Some(mapping) }
            }
        }
    }
}

impl Section<'_> {
    /// Gives back the memory of a large section. Whatever is read again is then fetched again.
    pub fn release(self) {
        if let Some(mapping) = self.mapping.filter(|_| self.bytes.len() as u64 > MAX_UNPACKED_IN_MEMORY) {
            let start = self.bytes.as_ptr().addr() - mapping.as_ptr().addr();
            // SAFETY: the mapping is a read-only one of a file, so its pages come back as they were.
            _ = unsafe { mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, start, self.bytes.len()) };
        }
    }
}

fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: the bytes are only parsed, with bounds checks, so a change to the file cannot corrupt memory.
    unsafe { Mmap::map(file) }
}

fn unpack(packed: CompressedData, mapping: Option<&Mmap>) -> Result<Unpacked> {
    let reader: Box<dyn Read> = match packed.format {
        _ if packed.uncompressed_size > MAX_SECTION_BYTES => bail!("a section is larger than 4 GiB"),
        CompressionFormat::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(packed.data)),
        CompressionFormat::Zstandard => Box::new(Frames { input: packed.data, decoder: Default::default() }),
        _ => bail!("a section is compressed in a way that pltrace does not know"),
    };
    let mut reader = reader.take(packed.uncompressed_size);
    if packed.uncompressed_size <= MAX_UNPACKED_IN_MEMORY {
        let mut bytes = Vec::with_capacity(packed.uncompressed_size as usize);
        reader.read_to_end(&mut bytes)?;
        return Ok(Unpacked::InMemory(bytes));
    }
    let no_room = || {
        format!("cannot unpack it into {}; set TMPDIR to a folder with room", std::env::temp_dir().display())
    };
    let mut writer = BufWriter::with_capacity(256 << 10, tempfile::tempfile().with_context(no_room)?);
    while io::copy(&mut (&mut reader).take(CHUNK_BYTES), &mut writer).with_context(no_room)? > 0 {
        Section { bytes: packed.data, mapping }.release();
    }
    Ok(Unpacked::InFile(map(&writer.into_inner()?)?))
}

/// Linkers that compress in parallel write one zstd frame after another.
struct Frames<'a> {
    input: &'a [u8],
    decoder: ruzstd::decoding::FrameDecoder,
}

impl Read for Frames<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoder.can_collect() == 0 && !self.input.is_empty() {
            if self.decoder.is_finished() {
                self.decoder.reset(&mut self.input).map_err(io::Error::other)?;
            }
            let some = ruzstd::decoding::BlockDecodingStrategy::UptoBytes(buffer.len());
            self.decoder.decode_blocks(&mut self.input, some).map_err(io::Error::other)?;
        }
        self.decoder.read(buffer)
    }
}
