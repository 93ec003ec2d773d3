//! The constant pool, and additions to it.

use alloc::vec::Vec;

use super::Reader;

const TEXT: u8 = 1;
const INTEGER: u8 = 3;
const CLASS: u8 = 7;
const METHOD: u8 = 10;
const NAME_AND_TYPE: u8 = 12;

pub struct Constants<'a> {
    /// By index, each entry with its tag.
    entries: Vec<&'a [u8]>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct MethodName<'a> {
    pub class: &'a str,
    pub name: &'a str,
    pub descriptor: &'a str,
}

impl<'a> Constants<'a> {
    /// `bytes` may go on after the pool.
    pub fn parse(count: u16, bytes: &'a [u8]) -> Option<Self> {
        let (mut reader, mut entries) = (Reader(bytes), Vec::from([&bytes[..0]]));
        while entries.len() < count.into() {
            let mut entry = reader;
            let length = match entry.u8()? {
                TEXT => 2 + usize::from(entry.u16()?),
                CLASS | 8 | 16 | 19 | 20 => 2,
                15 => 3,
                INTEGER | 4 | 9..=NAME_AND_TYPE | 17 | 18 => 4,
                5 | 6 => 8,
                _ => return None,
            };
            let entry = reader.take(1 + length)?;
            entries.push(entry);
            // A long or a double takes two indexes.
            entries.extend(matches!(entry, [5 | 6, ..]).then_some(&bytes[..0]));
        }
        Some(Self { entries })
    }

    pub(super) fn byte_length(&self) -> usize {
        self.entries.iter().map(|entry| entry.len()).sum()
    }

    fn body(&self, index: u16) -> Option<Reader<'a>> {
        self.entries.get(usize::from(index))?.get(1..).map(Reader)
    }

    /// Text with a NUL or a surrogate in it, which the JVM encodes in its own way, reads as empty.
    pub fn text(&self, index: u16) -> Option<&'a str> {
        Some(str::from_utf8(self.body(index)?.0.get(2..)?).unwrap_or_default())
    }

    pub fn class(&self, index: u16) -> Option<&'a str> {
        self.text(self.body(index)?.u16()?)
    }

    pub fn method(&self, index: u16) -> Option<MethodName<'a>> {
        let mut method = self.body(index)?;
        let (class, mut name_and_type) = (self.class(method.u16()?)?, self.body(method.u16()?)?);
        Some(MethodName {
            class,
            name: self.text(name_and_type.u16()?)?,
            descriptor: self.text(name_and_type.u16()?)?,
        })
    }
}

/// Each method returns an index, unless the pool is full.
pub(super) struct Additions {
    first: usize,
    entries: Vec<Vec<u8>>,
}

impl Additions {
    pub fn after(constants: &Constants) -> Self {
        Self { first: constants.entries.len(), entries: Vec::new() }
    }

    fn add(&mut self, tag: u8, parts: &[&[u8]]) -> Option<u16> {
        let entry = [&[tag], &parts.concat()[..]].concat();
        let position = self.entries.iter().position(|known| *known == entry).unwrap_or(self.entries.len());
        let index = u16::try_from(self.first + position + 1).ok()? - 1;
        self.entries.extend((position == self.entries.len()).then_some(entry));
        Some(index)
    }

    pub fn text(&mut self, text: &str) -> Option<u16> {
        self.add(TEXT, &[&u16::try_from(text.len()).ok()?.to_be_bytes(), text.as_bytes()])
    }

    pub fn integer(&mut self, number: u32) -> Option<u16> {
        self.add(INTEGER, &[&number.to_be_bytes()])
    }

    pub fn class(&mut self, name: &str) -> Option<u16> {
        let name = self.text(name)?;
        self.add(CLASS, &[&name.to_be_bytes()])
    }

    pub fn method(&mut self, method: MethodName) -> Option<u16> {
        let (class, name, descriptor) =
            (self.class(method.class)?, self.text(method.name)?, self.text(method.descriptor)?);
        let name_and_type = self.add(NAME_AND_TYPE, &[&name.to_be_bytes(), &descriptor.to_be_bytes()])?;
        self.add(METHOD, &[&class.to_be_bytes(), &name_and_type.to_be_bytes()])
    }

    /// The count that the class file must state, and the entries.
    pub fn finish(self) -> ([u8; 2], Vec<u8>) {
        (((self.first + self.entries.len()) as u16).to_be_bytes(), self.entries.concat())
    }
}
