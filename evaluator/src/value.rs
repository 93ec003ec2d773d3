//! What an event carries and what state holds.

use alloc::boxed::Box;
use alloc::string::String;
use core::fmt;
use core::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::{Map, Text, Time};

/// A value of the spec language. Equality is the language's `==`: numbers compare by value.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Value {
    #[default]
    Null,
    Boolean(bool),
    Int(i64),
    /// An `int` above `i64::MAX`. `Value::from(u64)` picks the right variant.
    LargeInt(u64),
    /// Always finite.
    Float(f64),
    /// A `float` that came from a time or a duration, and so is still exact.
    Time(Time),
    Text(Text),
    Object(Object),
    Clock(Clock),
    Map(Map),
    /// The key of `m[a, b]`.
    Tuple(Box<[Value]>),
    /// Stands in for a value that could not be captured. Any use of it is a fault.
    Unreadable(Unreadable),
}

/// One address space: a process between its start, or an `exec`, and the next `exec` or its exit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// Zero is the host that the monitor runs on.
    pub host: u16,
    /// Counts the earlier address spaces with this pid.
    pub epoch: u16,
}

/// An address in a process. Objects of two processes are never equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub address: u64,
    pub process: Process,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Clock {
    Stopped { elapsed: Time },
    Running { since: Time },
}

/// Why a value is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "kebab-case")]
pub enum Unreadable {
    #[error("it lies behind a null or invalid pointer, or its arithmetic has no result")]
    Memory,
    #[error("the string is longer than the limit")]
    TooLong,
    #[error("the record that held it was lost")]
    Lost,
    #[error("its call gave no answer")]
    NoAnswer,
    #[error("there is no such field or element, or its class is not yet initialised")]
    NoField,
    #[error("it is infinite or not a number")]
    NotFinite,
    #[error("it is null, or of another type than the spec needs")]
    WrongType,
    #[error("it is a lambda, which its own code cannot name")]
    Lambda,
}

impl Value {
    pub fn as_int(&self) -> Option<i128> {
        match *self {
            Self::Int(int) => Some(int.into()),
            Self::LargeInt(int) => Some(int.into()),
            _ => None,
        }
    }

    pub fn as_float(&self) -> Option<f64> {
        match *self {
            Self::Float(float) => Some(float),
            Self::Time(time) => Some(time.as_float()),
            _ => self.as_int().map(|int| int as f64),
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The `int` for `int`, if it is a signed or an unsigned 64-bit number.
    pub fn from_wide(int: i128) -> Option<Self> {
        i64::try_from(int).map(Self::Int).or_else(|_| u64::try_from(int).map(Self::LargeInt)).ok()
    }

    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean(_) => "boolean",
            Self::Int(_) | Self::LargeInt(_) => "int",
            Self::Float(_) | Self::Time(_) => "float",
            Self::Text(_) => "string",
            Self::Object(_) => "object",
            Self::Clock(_) => "clock",
            Self::Map(_) => "map",
            Self::Tuple(_) => "tuple",
            Self::Unreadable(_) => "unreadable",
        }
    }

    /// Whether no rule could tell the two apart. `1` and `1.0` are equal, but divide differently.
    #[inline]
    pub fn is_identical(&self, other: &Self) -> bool {
        core::mem::discriminant(self) == core::mem::discriminant(other) && self == other
    }

    #[inline(always)]
    pub fn owns_memory(&self) -> bool {
        matches!(self, Self::Map(_) | Self::Tuple(_))
            || matches!(self, Self::Text(text) if text.owns_memory())
    }

    /// `*self = value`, without the call that would find out that there is nothing to free.
    #[inline(always)]
    pub fn set(&mut self, value: Self) {
        if let (Self::Int(to), Self::Int(from)) = (&mut *self, &value) {
            *to = *from;
            return core::mem::forget(value);
        }
        if self.owns_memory() {
            self.release();
        }
        core::mem::forget(core::mem::replace(self, value));
    }

    #[inline(never)]
    fn release(&mut self) {
        *self = Self::Null;
    }

    /// `*self = other.clone()`, without any call where both are plain.
    #[inline(always)]
    pub fn assign(&mut self, other: &Self) {
        if let Self::Int(int) = *other {
            return self.set(Self::Int(int));
        }
        self.set(match other {
            Self::Null => Self::Null,
            Self::Boolean(boolean) => Self::Boolean(*boolean),
            Self::Time(time) => Self::Time(*time),
            Self::Text(text) => Self::Text(text.clone()),
            Self::Object(object) => Self::Object(*object),
            Self::Clock(clock) => Self::Clock(*clock),
            _ => other.clone(),
        });
    }

    #[inline(never)]
    fn equals_other_than_int(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Text(left), Self::Text(right)) => left == right,
            (Self::Object(left), Self::Object(right)) => left == right,
            (Self::Time(left), Self::Time(right)) => left == right,
            _ => self.equals_slowly(other),
        }
    }

    #[inline(never)]
    fn equals_slowly(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) => true,
            (Self::Boolean(left), Self::Boolean(right)) => left == right,
            (Self::Clock(left), Self::Clock(right)) => left == right,
            (Self::Map(left), Self::Map(right)) => left == right,
            (Self::Tuple(left), Self::Tuple(right)) => left == right,
            (Self::Unreadable(left), Self::Unreadable(right)) => left == right,
            _ => crate::arithmetic::order_numbers(self, other).is_some_and(|order| order.is_eq()),
        }
    }

    #[inline(never)]
    fn hash_slowly<H: Hasher>(&self, state: &mut H) {
        // Numbers that are equal must hash alike, whichever variant holds them.
        let hash_time = |time: Time, state: &mut H| match time.nanos % Time::NANOS_PER_SECOND {
            0 => state.write_i64(time.nanos / Time::NANOS_PER_SECOND),
            _ => state.write_i64(time.nanos),
        };
        match self {
            Self::Null | Self::Map(_) | Self::Unreadable(_) => state.write_u8(2),
            Self::Boolean(boolean) => boolean.hash(state),
            Self::Int(int) => state.write_i64(*int),
            Self::LargeInt(int) => state.write_i64(*int as i64),
            Self::Float(float) => match Time::from_float(*float) {
                Some(time) => hash_time(time, state),
                None if float.abs() < 2e19 => state.write_i64(*float as i128 as i64),
                None => state.write_u64(float.to_bits()),
            },
            Self::Time(time) => hash_time(*time, state),
            Self::Text(text) => text.hash(state),
            Self::Object(object) => (object.address, object.process.pid).hash(state),
            Self::Clock(clock) => clock.hash(state),
            Self::Tuple(items) => items.iter().for_each(|item| item.hash(state)),
        }
    }
}

impl PartialEq for Value {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Int(left), Self::Int(right)) => left == right,
            _ => self.equals_other_than_int(other),
        }
    }
}

impl Eq for Value {}

impl Hash for Value {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        if let Self::Int(int) = self {
            return state.write_i64(*int);
        }
        if let Self::Text(text) = self { text.hash(state) } else { self.hash_slowly(state) }
    }
}

/// The value as it appears inside a message: strings have no quotes.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = |position: usize| if position == 0 { "" } else { ", " };
        match self {
            Self::Null => f.write_str("null"),
            Self::Boolean(boolean) => boolean.fmt(f),
            Self::Int(int) => int.fmt(f),
            Self::LargeInt(int) => int.fmt(f),
            Self::Float(float) => float.fmt(f),
            Self::Time(time) => time.fmt(f),
            Self::Text(text) => f.write_str(text),
            Self::Object(object) => write!(f, "{:#x}", object.address),
            Self::Clock(_) => f.write_str("<clock>"),
            Self::Unreadable(_) => f.write_str("<unreadable>"),
            Self::Map(map) => {
                f.write_str("{")?;
                for (position, (key, value)) in map.entries().into_iter().enumerate() {
                    write!(f, "{}{key}: {value}", separator(position))?;
                }
                f.write_str("}")
            }
            Self::Tuple(items) => {
                f.write_str("(")?;
                for (position, item) in items.iter().enumerate() {
                    write!(f, "{}{item}", separator(position))?;
                }
                f.write_str(")")
            }
        }
    }
}

macro_rules! convert {
    ($($from:ty: $value:ident => $converted:expr;)*) => {$(
        impl From<$from> for Value {
            #[inline]
            fn from($value: $from) -> Self {
                $converted
            }
        }
    )*};
}

convert! {
    bool: value => Self::Boolean(value);
    i32: value => Self::Int(value.into());
    u32: value => Self::Int(value.into());
    i64: value => Self::Int(value);
    u64: value => i64::try_from(value).map_or(Self::LargeInt(value), Self::Int);
    usize: value => Self::from(value as u64);
    f64: value => if value.is_finite() { Self::Float(value) } else { Self::Unreadable(Unreadable::NotFinite) };
    Time: value => Self::Time(value);
    &str: value => Self::Text(value.into());
    String: value => Self::Text(value.into());
    Object: value => Self::Object(value);
}
