//! Where a C value is at a probe.

use super::fetch::Fetch;

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    /// In the low bits of this word. The other bits are arbitrary.
    Value(Fetch),
    /// At this address.
    Memory(Fetch),
    /// A small struct, with each eight bytes of it in a place of their own.
    Pieces(Vec<Self>),
    /// With the reason, as a phrase that follows the value's name.
    Unavailable(&'static str),
}

impl Location {
    pub fn optimised_out() -> Self {
        Self::Unavailable("was optimised out of this function")
    }

    pub fn vector_register() -> Self {
        Self::Unavailable("is a floating-point value in a register, which eBPF cannot read")
    }

    pub fn map(self, change: &mut impl FnMut(Fetch) -> Fetch) -> Self {
        match self {
            Self::Value(word) => Self::Value(change(word)),
            Self::Memory(address) => Self::Memory(change(address)),
            Self::Pieces(pieces) => Self::Pieces(pieces.into_iter().map(|piece| piece.map(change)).collect()),
            unavailable => unavailable,
        }
    }
}
