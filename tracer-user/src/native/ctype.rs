//! C types, from debug information or as a spec writes them.

use std::fmt;
use std::rc::Rc;

use super::dwarf::{DebugInfo, Record};

#[derive(Clone)]
pub enum CType<'a> {
    Void,
    Boolean,
    /// Plain `char`, to which a pointer is a string.
    Char {
        is_signed: bool,
    },
    Int {
        bytes: u8,
        is_signed: bool,
    },
    Float {
        bytes: u8,
    },
    Pointer(Rc<Self>),
    Array {
        element: Rc<Self>,
        length: Option<u64>,
    },
    Record(Record<'a>),
    /// Only a pointer to it is of any use.
    Opaque(String),
}

impl<'a> CType<'a> {
    pub fn pointer(self) -> Self {
        Self::Pointer(Rc::new(self))
    }

    /// The type of an array's elements, through all of its dimensions.
    pub fn innermost(&self) -> &Self {
        if let Self::Array { element, .. } = self { element.innermost() } else { self }
    }

    pub fn size(&self) -> Option<u64> {
        match self {
            Self::Boolean | Self::Char { .. } => Some(1),
            Self::Int { bytes, .. } | Self::Float { bytes } => Some((*bytes).into()),
            Self::Pointer(_) => Some(8),
            Self::Array { element, length } => element.size()?.checked_mul((*length)?),
            Self::Record(record) => record.size(),
            Self::Void | Self::Opaque(_) => None,
        }
    }

    /// The width in bytes and the signedness, if it is a whole number that fits a register.
    pub fn as_integer(&self) -> Option<(u8, bool)> {
        match *self {
            Self::Boolean => Some((1, false)),
            Self::Char { is_signed } => Some((1, is_signed)),
            Self::Int { bytes: bytes @ 1..=8, is_signed } => Some((bytes, is_signed)),
            _ => None,
        }
    }

    /// Reads a type such as `const char *`. Other names than C's own are looked up in `debug_info`.
    pub fn parse(text: &str, debug_info: Option<&'a DebugInfo<'a>>) -> Self {
        let is_meaningful = |word: &&str| {
            !matches!(*word, "" | "const" | "volatile" | "restrict" | "struct" | "union" | "class")
        };
        let words: Vec<_> = text
            .split(|character: char| matches!(character, '*' | '&') || character.is_whitespace())
            .filter(is_meaningful)
            .collect();
        let named = || debug_info?.type_named(words.last()?.rsplit("::").next()?);
        let base = Self::built_in(&words).or_else(named).unwrap_or_else(|| match words[..] {
            ["enum", ..] => Self::Int { bytes: 4, is_signed: true },
            _ => Self::Opaque(words.join(" ")),
        });
        text.replace("&&", "&").matches(['*', '&']).fold(base, |inner, _| inner.pointer())
    }

    fn built_in(words: &[&str]) -> Option<Self> {
        let has = |word| words.contains(&word);
        let int = |bytes, is_signed| Some(Self::Int { bytes, is_signed });
        match *words {
            ["void"] => Some(Self::Void),
            ["bool" | "_Bool"] => Some(Self::Boolean),
            ["char"] => Some(Self::Char { is_signed: true }),
            ["float"] => Some(Self::Float { bytes: 4 }),
            ["double"] => Some(Self::Float { bytes: 8 }),
            ["long", "double"] => Some(Self::Float { bytes: 16 }),
            ["size_t" | "uintptr_t" | "uintmax_t" | "pthread_t"] => int(8, false),
            ["ssize_t" | "off_t" | "off64_t" | "intptr_t" | "intmax_t" | "ptrdiff_t" | "time_t"] => {
                int(8, true)
            }
            ["mode_t" | "uid_t" | "gid_t" | "socklen_t"] => int(4, false),
            ["pid_t"] => int(4, true),
            [name] if name.ends_with("_t") => {
                let bits: u8 =
                    name.trim_start_matches('u').strip_prefix("int")?.strip_suffix("_t")?.parse().ok()?;
                int([8, 16, 32, 64].contains(&bits).then_some(bits / 8)?, !name.starts_with('u'))
            }
            [_, ..]
                if words
                    .iter()
                    .all(|word| ["signed", "unsigned", "char", "short", "int", "long"].contains(word)) =>
            {
                let bytes = [("char", 1), ("short", 2), ("long", 8)]
                    .into_iter()
                    .find(|(word, _)| has(word))
                    .map_or(4, |(_, bytes)| bytes);
                int(bytes, !has("unsigned"))
            }
            _ => None,
        }
    }
}

impl fmt::Display for CType<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Void => f.write_str("void"),
            Self::Boolean => f.write_str("bool"),
            Self::Char { .. } => f.write_str("char"),
            Self::Int { bytes, is_signed } => {
                write!(f, "{}int{}_t", if *is_signed { "" } else { "u" }, 8 * u32::from(*bytes))
            }
            Self::Float { bytes: 4 } => f.write_str("float"),
            Self::Float { bytes: 8 } => f.write_str("double"),
            Self::Float { .. } => f.write_str("long double"),
            Self::Pointer(target) if matches!(**target, Self::Pointer(_)) => write!(f, "{target}*"),
            Self::Pointer(target) => write!(f, "{target} *"),
            Self::Array { element, .. } => write!(f, "{element}[]"),
            Self::Record(record) => f.write_str(&record.name()),
            Self::Opaque(name) => f.write_str(name),
        }
    }
}
