//! The types that a spec gives to single values.

use serde::{Deserialize, Serialize};

use crate::Value;

/// A parameter's declared type, or as much as its uses show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ValueType {
    Any,
    /// Used as a condition: a boolean, an int or an object.
    Flag,
    /// An int or a float.
    Number,
    Int,
    Float,
    Boolean,
    String,
    Object,
    Clock,
}

impl ValueType {
    #[inline(always)]
    pub fn takes_ints(self) -> bool {
        !matches!(self, Self::Float | Self::Boolean | Self::String)
    }

    /// The value as a parameter of this type holds it, unless it has another type.
    pub fn admit(self, value: Value) -> Option<Value> {
        match (self, &value) {
            (_, Value::Map(_) | Value::Tuple(_) | Value::Clock(_)) => None,
            (Self::Float, Value::Int(_) | Value::LargeInt(_)) => value.as_float().map(Value::Float),
            (Self::Any | Self::Object, _)
            | (_, Value::Unreadable(_))
            | (Self::Flag | Self::String, Value::Null)
            | (Self::Flag | Self::Boolean, Value::Boolean(_))
            | (Self::Flag | Self::Number | Self::Int, Value::Int(_) | Value::LargeInt(_))
            | (Self::Number | Self::Float, Value::Float(_) | Value::Time(_))
            | (Self::Flag, Value::Object(_))
            | (Self::String, Value::Text(_)) => Some(value),
            _ => None,
        }
    }

    /// The type's name with its article, for messages.
    pub fn described(self) -> &'static str {
        match self {
            Self::Any => "a value",
            Self::Flag => "a condition",
            Self::Number => "a number",
            Self::Int => "an int",
            Self::Float => "a float",
            Self::Boolean => "a boolean",
            Self::String => "a string",
            Self::Object => "an object",
            Self::Clock => "a clock",
        }
    }
}
