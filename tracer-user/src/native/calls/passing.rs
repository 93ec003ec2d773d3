//! How one of the spec's values becomes one of C's.

use pltrace_monitor::Value;

use crate::native::ctype::CType;

#[derive(Clone, Copy, PartialEq)]
pub enum Passing {
    Integer {
        bytes: u8,
        is_signed: bool,
    },
    Boolean,
    Pointer,
    Float32,
    Float64,
    /// Nothing says what the program expects, so the value decides.
    Untyped,
}

impl Passing {
    pub fn of(value_type: &CType) -> Option<Self> {
        match (value_type, value_type.as_integer()) {
            (CType::Boolean, _) => Some(Self::Boolean),
            (_, Some((bytes, is_signed))) => Some(Self::Integer { bytes, is_signed }),
            (CType::Pointer(_), _) => Some(Self::Pointer),
            (CType::Float { bytes: 4 }, _) => Some(Self::Float32),
            (CType::Float { bytes: 8 }, _) => Some(Self::Float64),
            _ => None,
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Integer { bytes, .. } => bytes.into(),
            Self::Boolean => 1,
            Self::Float32 => 4,
            _ => 8,
        }
    }

    /// Its bits, and whether they go in a vector register. Nothing if it does not fit, or is a string.
    pub fn word(self, value: &Value) -> Option<(u64, bool)> {
        let whole = if let Value::Boolean(flag) = value { Some(i128::from(*flag)) } else { value.as_int() };
        match (self, value, whole) {
            // As in C, -1 stands for the largest unsigned number.
            (Self::Integer { bytes, is_signed }, _, Some(whole)) => {
                let mask = if is_signed { u64::MAX } else { u64::MAX >> (64 - 8 * bytes) };
                (-1 << (8 * bytes - 1)..1 << (8 * bytes - u8::from(is_signed)))
                    .contains(&whole)
                    .then_some((whole as u64 & mask, false))
            }
            (Self::Boolean, _, Some(whole @ 0..=1))
            | (Self::Pointer, _, Some(whole @ -1..=0))
            | (Self::Untyped, _, Some(whole)) => Some((whole as u64, false)),
            (Self::Pointer | Self::Untyped, Value::Null, _) => Some((0, false)),
            (Self::Pointer | Self::Untyped, Value::Object(object), _) => Some((object.address, false)),
            (Self::Float32, ..) => value.as_float().map(|number| ((number as f32).to_bits().into(), true)),
            (Self::Float64 | Self::Untyped, ..) => value.as_float().map(|number| (number.to_bits(), true)),
            _ => None,
        }
    }
}
