//! Declares the program's types in C, as far as a block can see them.

use std::collections::BTreeSet;

use crate::native::ctype::CType;
use crate::native::dwarf::Record;

pub struct Declarations<'w> {
    /// The names in the block. Of a struct, only the fields among those are declared.
    words: &'w BTreeSet<&'w str>,
    /// By the name that C knows it by, once it has been begun.
    tags: BTreeSet<String>,
    /// In an order in which each struct comes after those that it holds.
    definitions: String,
}

impl<'w> Declarations<'w> {
    pub fn new(words: &'w BTreeSet<&'w str>) -> Self {
        Self { words, tags: BTreeSet::new(), definitions: String::new() }
    }

    /// `inner` is a name, with whatever has been put around it so far.
    pub fn declare(&mut self, value_type: &CType, inner: &str) -> String {
        match value_type {
            CType::Pointer(target) if matches!(**target, CType::Array { .. }) => {
                self.declare(target, &format!("(*{inner})"))
            }
            CType::Pointer(target) => self.declare(target, &format!("*{inner}")),
            CType::Array { element, length } => {
                self.declare(element, &format!("{inner}[{}]", length.unwrap_or_default()))
            }
            CType::Record(record) => format!("{} {inner}", self.define(*record)),
            CType::Int { bytes: 16, .. } => format!("__int128 {inner}"),
            CType::Opaque(_) => format!("void {inner}"),
            plain => format!("{plain} {inner}"),
        }
    }

    /// Each field lies in a union, behind as many bytes as its offset.
    fn define(&mut self, record: Record) -> String {
        let (name, fields, size) = (record.name(), record.fields().unwrap_or_default(), record.size());
        let tag = match name.split_once(' ') {
            Some(("struct" | "union", own))
                if own.chars().all(|letter| letter.is_alphanumeric() || letter == '_') =>
            {
                name.clone()
            }
            _ => {
                let shape = Vec::from_iter(fields.iter().map(|field| (field.name, field.bit_offset)));
                format!("struct pltrace_{:x}", crc32fast::hash(format!("{name}{shape:?}").as_bytes()))
            }
        };
        if let (true, Some(size)) = (self.tags.insert(tag.clone()), size) {
            let mut members = format!("char pltrace_size[{size}];");
            for field in fields.iter().filter(|field| {
                self.words.contains(field.name) && !matches!(field.field_type.innermost(), CType::Opaque(_))
            }) {
                let declared = self.declare(&field.field_type, field.name);
                let (bits, width) = (
                    field.bit_offset % 8,
                    field.bit_size.map(|bits| format!(" : {bits}")).unwrap_or_default(),
                );
                let skipped = if bits == 0 { String::new() } else { format!("unsigned char : {bits};") };
                members += &format!(
                    " struct __attribute__((packed)) {{ char pltrace_{}[{}]; {skipped} {declared}{width}; }};",
                    field.name,
                    field.bit_offset / 8
                );
            }
            self.definitions += &format!("{tag} {{ union {{ {members} }}; }}; ");
        }
        tag
    }

    pub fn finish(self) -> String {
        self.tags.iter().map(|tag| format!("{tag}; ")).chain([self.definitions]).collect()
    }
}
