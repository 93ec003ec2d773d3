//! Reads class files, as chapter 4 of the JVM specification defines them, and adds hooks to their methods.

pub mod bytecode;
mod constants;
pub mod descriptor;
mod frames;
mod hooks;
mod intrinsics;
mod rewrite;

use alloc::vec::Vec;
use core::ops::Range;

pub use self::constants::{Constants, MethodName};
pub use self::hooks::{
    HOOK_METHOD, HOOK_WIDTHS, Hook, Local, VERDICT_METHODS, hook_class_file, native_methods,
};
pub use self::rewrite::Rewriter;

pub const OBJECT: &str = "java/lang/Object";

pub const PRIVATE: u16 = 0x2;
pub const STATIC: u16 = 0x8;
pub const BRIDGE: u16 = 0x40;
pub const NATIVE: u16 = 0x100;
pub const INTERFACE: u16 = 0x200;
pub const ABSTRACT: u16 = 0x400;
pub const SYNTHETIC: u16 = 0x1000;

/// Big-endian numbers, from the front of some bytes.
#[derive(Clone, Copy)]
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn u8(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn u16(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes(self.take(2)?.try_into().ok()?))
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_be_bytes(self.take(4)?.try_into().ok()?))
    }

    /// Bytes that follow their length.
    fn block(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()?;
        self.take(length as usize)
    }

    /// Items that follow their count.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.u16()?).map(|_| item(self)).collect()
    }

    /// Each with the index of its name.
    fn attributes(&mut self) -> Option<Vec<(u16, &'a [u8])>> {
        self.list(|reader| Some((reader.u16()?, reader.block()?)))
    }
}

pub struct ClassFile<'a> {
    bytes: &'a [u8],
    version: u16,
    pub constants: Constants<'a>,
    this: u16,
    pub flags: u16,
    pub name: &'a str,
    pub supertypes: Vec<&'a str>,
    pub fields: Vec<Member<'a>>,
    pub methods: Vec<Member<'a>>,
}

pub struct Member<'a> {
    pub flags: u16,
    pub name: &'a str,
    pub descriptor: &'a str,
    attributes: Vec<(u16, &'a [u8])>,
}

impl<'a> ClassFile<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(bytes.strip_prefix(b"\xCA\xFE\xBA\xBE")?);
        let (_minor, version, count) = (reader.u16()?, reader.u16()?, reader.u16()?);
        let constants = Constants::parse(count, reader.0)?;
        reader.take(constants.byte_length())?;
        let (flags, this, parent) = (reader.u16()?, reader.u16()?, reader.u16()?);
        let interfaces = reader.list(Reader::u16)?;
        let supertypes =
            [parent].into_iter().chain(interfaces).filter_map(|class| constants.class(class)).collect();
        let member = |reader: &mut Reader<'a>| {
            let (flags, name, descriptor) =
                (reader.u16()?, constants.text(reader.u16()?)?, constants.text(reader.u16()?)?);
            Some(Member { flags, name, descriptor, attributes: reader.attributes()? })
        };
        let (fields, methods) = (reader.list(member)?, reader.list(member)?);
        Some(Self {
            bytes,
            version,
            name: constants.class(this)?,
            constants,
            this,
            flags,
            supertypes,
            fields,
            methods,
        })
    }

    fn attribute(&self, member: &Member<'a>, name: &str) -> Option<&'a [u8]> {
        member
            .attributes
            .iter()
            .find(|(index, _)| self.constants.text(*index) == Some(name))
            .map(|&(_, body)| body)
    }

    pub fn instructions(&self, method: &Member<'a>) -> Option<&'a [u8]> {
        Reader(self.attribute(method, "Code")?.get(4..)?).block()
    }

    /// Where some of its own bytes lie.
    fn range_of(&self, part: &[u8]) -> Range<usize> {
        let start = part.as_ptr().addr() - self.bytes.as_ptr().addr();
        start..start + part.len()
    }
}
