//! Where a C value is at a probe.

use std::ops::Range;

use super::fetch::Fetch;

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    /// In the low bits of this word. The other bits are arbitrary.
    Value(Fetch),
    /// At this address.
    Memory(Fetch),
    /// Each range of its bits is in a place of its own.
    Pieces(Vec<(Range<u64>, Self)>),
    /// With the reason, as a phrase that follows the value's name.
    Unavailable(&'static str),
}

impl Location {
    pub fn optimised_out() -> Self {
        Self::Unavailable("was optimised out at this point; leave it out, or build with less optimisation")
    }

    pub fn vector_register(register: u8) -> Self {
        Self::Value(Fetch::Vector { register, half: 0 })
    }

    /// From the places of a value's words, in order.
    pub fn words(words: impl IntoIterator<Item = Self>) -> Self {
        Self::Pieces((0..).zip(words).map(|(word, place)| (64 * word..64 * (word + 1), place)).collect())
    }

    pub fn is_available(&self) -> bool {
        match self {
            Self::Pieces(pieces) => pieces.iter().any(|(_, piece)| piece.is_available()),
            other => !matches!(other, Self::Unavailable(_)),
        }
    }

    /// A bit for each register that it depends on.
    pub fn registers(&self) -> u32 {
        match self {
            Self::Value(fetch) | Self::Memory(fetch) => fetch.registers(),
            Self::Pieces(pieces) => {
                pieces.iter().fold(0, |registers, (_, piece)| registers | piece.registers())
            }
            Self::Unavailable(_) => 0,
        }
    }

    /// Changes the value itself, which is first loaded if it is that many bytes in memory.
    pub fn map_whole(self, change: impl FnOnce(Fetch) -> Fetch, bytes: u8) -> Self {
        match self {
            Self::Value(word) => Self::Value(change(word)),
            Self::Memory(address) => Self::Value(change(address.load(bytes))),
            other => other,
        }
    }

    pub fn map(self, change: &mut impl FnMut(Fetch) -> Fetch) -> Self {
        match self {
            Self::Value(word) => Self::Value(change(word)),
            Self::Memory(address) => Self::Memory(change(address)),
            Self::Pieces(pieces) => {
                Self::Pieces(pieces.into_iter().map(|(bits, piece)| (bits, piece.map(change))).collect())
            }
            unavailable => unavailable,
        }
    }
}
