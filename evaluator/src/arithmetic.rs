//! The operators. Each gives the exact result or a [`Fault`], never a wrapped or made-up value.

use core::cmp::Ordering;

use serde::{Deserialize, Serialize};

use crate::{Time, Unreadable, Value};

/// The longest string that a rule can build.
pub const MAX_TEXT_BYTES: usize = 16 << 20;

/// Why a rule stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Fault {
    #[error("a number overflowed")]
    Overflow,
    #[error("it divided by zero")]
    DivisionByZero,
    #[error("a string grew past {} MiB", MAX_TEXT_BYTES >> 20)]
    TextTooLong,
    #[error("a value could not be read: {0}")]
    Unreadable(Unreadable),
    #[error("a value was null, or of a type that the operation cannot take")]
    WrongType,
}

impl Fault {
    /// The fault for operands that an operator cannot take.
    #[cold]
    pub(crate) fn of(operands: &[&Value]) -> Self {
        let reason = operands.iter().find_map(|operand| readable(operand).err());
        reason.unwrap_or(Self::WrongType)
    }
}

#[inline(always)]
pub(crate) fn readable(value: &Value) -> Result<&Value, Fault> {
    match value {
        Value::Unreadable(reason) => Err(Fault::Unreadable(*reason)),
        _ => Ok(value),
    }
}

/// As in C: zero and null are false.
#[inline(always)]
pub(crate) fn truth(value: &Value) -> Result<bool, Fault> {
    match value {
        Value::Boolean(boolean) => Ok(*boolean),
        Value::Int(int) => Ok(*int != 0),
        Value::Null => Ok(false),
        Value::LargeInt(_) | Value::Object(_) | Value::Text(_) => Ok(true),
        _ => Err(Fault::of(&[value])),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Comparison {
    #[inline(always)]
    pub fn apply(self, left: &Value, right: &Value) -> Result<bool, Fault> {
        match (left, right) {
            (Value::Int(left), Value::Int(right)) => Ok(self.accepts(left.cmp(right))),
            _ => self.apply_slowly(left, right),
        }
    }

    fn apply_slowly(self, left: &Value, right: &Value) -> Result<bool, Fault> {
        match (self, readable(left)?, readable(right)?) {
            (Self::Equal, ..) => Ok(left == right),
            (Self::NotEqual, ..) => Ok(left != right),
            (_, Value::Text(left), Value::Text(right)) => Ok(self.accepts(str::cmp(left, right))),
            _ => order_numbers(left, right).map(|order| self.accepts(order)).ok_or(Fault::WrongType),
        }
    }

    #[inline(always)]
    pub fn accepts(self, order: Ordering) -> bool {
        // One bit each for less, equal and greater: a table lookup instead of a branch.
        let accepted: u8 = match self {
            Self::Equal => 0b010,
            Self::NotEqual => 0b101,
            Self::Less => 0b001,
            Self::LessOrEqual => 0b011,
            Self::Greater => 0b100,
            Self::GreaterOrEqual => 0b110,
        };
        accepted >> (order as i8 + 1) & 1 == 1
    }
}

pub(crate) fn order_numbers(left: &Value, right: &Value) -> Option<Ordering> {
    if let Some((left, right)) = as_nanos(left, right) {
        return Some(left.cmp(&right));
    }
    // A float's whole part is compared as an integer, since large integers have no exact float.
    let against_float =
        |int: i128, float: f64| int.cmp(&(float as i128)).then(0f64.total_cmp(&(float % 1.0 + 0.0)));
    match (left.as_int(), right.as_int()) {
        (Some(left), Some(right)) => Some(left.cmp(&right)),
        (Some(left), None) => Some(against_float(left, right.as_float()?)),
        (None, Some(right)) => Some(against_float(right, left.as_float()?).reverse()),
        (None, None) => left.as_float()?.partial_cmp(&right.as_float()?),
    }
}

/// Both numbers in nanoseconds, if one of them is a time.
fn as_nanos(left: &Value, right: &Value) -> Option<(i128, i128)> {
    let nanos = |value: &Value| match *value {
        Value::Time(time) => Some(time.nanos.into()),
        Value::Float(float) => Time::from_float(float).map(|time| time.nanos.into()),
        _ => value.as_int().map(|int| int * i128::from(Time::NANOS_PER_SECOND)),
    };
    if !matches!(left, Value::Time(_)) && !matches!(right, Value::Time(_)) {
        return None;
    }
    Some((nanos(left)?, nanos(right)?))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    BitAnd,
    BitOr,
    BitXor,
    ShiftLeft,
    ShiftRight,
    Contains,
    StartsWith,
    EndsWith,
    Minimum,
    Maximum,
}

impl Binary {
    #[inline(always)]
    pub fn apply(self, left: &Value, right: &Value) -> Result<Value, Fault> {
        let quick = match (self, left, right) {
            (Self::Add, Value::Int(left), Value::Int(right)) => left.checked_add(*right),
            (Self::Subtract, Value::Int(left), Value::Int(right)) => left.checked_sub(*right),
            _ => None,
        };
        match quick {
            Some(int) => Ok(Value::Int(int)),
            None => self.apply_slowly(left, right),
        }
    }

    fn apply_slowly(self, left: &Value, right: &Value) -> Result<Value, Fault> {
        match (self, readable(left)?, readable(right)?) {
            (Self::Minimum | Self::Maximum, ..) => {
                let left_is_less = Comparison::Less.apply(left, right)?;
                Ok(if left_is_less == (self == Self::Minimum) { left } else { right }.clone())
            }
            (Self::Contains, Value::Text(text), Value::Text(part)) => Ok(text.contains(&**part).into()),
            (Self::StartsWith, Value::Text(text), Value::Text(part)) => Ok(text.starts_with(&**part).into()),
            (Self::EndsWith, Value::Text(text), Value::Text(part)) => Ok(text.ends_with(&**part).into()),
            (Self::Add, Value::Text(_), _) | (Self::Add, _, Value::Text(_)) => {
                let text = alloc::format!("{left}{right}");
                if text.len() > MAX_TEXT_BYTES { Err(Fault::TextTooLong) } else { Ok(text.into()) }
            }
            _ => self.on_numbers(left, right),
        }
    }

    fn on_numbers(self, left: &Value, right: &Value) -> Result<Value, Fault> {
        if let (Some(left), Some(right)) = (left.as_int(), right.as_int()) {
            return Value::from_wide(self.on_ints(left, right)?).ok_or(Fault::Overflow);
        }
        let exact = match (self, left, right) {
            (Self::Add | Self::Subtract | Self::Remainder, ..) => as_nanos(left, right),
            (Self::Multiply, Value::Time(time), factor) | (Self::Multiply, factor, Value::Time(time)) => {
                factor.as_int().map(|factor| (time.nanos.into(), factor))
            }
            _ => None,
        };
        if let Some((left, right)) = exact
            && let Ok(nanos) = i64::try_from(self.on_ints(left, right)?)
        {
            return Ok(Time::from_nanos(nanos).into());
        }
        self.on_floats(left.as_float().ok_or(Fault::WrongType)?, right.as_float().ok_or(Fault::WrongType)?)
    }

    fn on_ints(self, left: i128, right: i128) -> Result<i128, Fault> {
        let shift = || u32::try_from(right).ok().filter(|&bits| bits < 64).ok_or(Fault::Overflow);
        match self {
            Self::Add => Ok(left + right),
            Self::Subtract => Ok(left - right),
            Self::Multiply => left.checked_mul(right).ok_or(Fault::Overflow),
            Self::Divide => left.checked_div(right).ok_or(Fault::DivisionByZero),
            Self::Remainder => left.checked_rem(right).ok_or(Fault::DivisionByZero),
            Self::BitAnd => Ok(left & right),
            Self::BitOr => Ok(left | right),
            Self::BitXor => Ok(left ^ right),
            Self::ShiftLeft => Ok(left << shift()?),
            Self::ShiftRight => Ok(left >> shift()?),
            _ => Err(Fault::WrongType),
        }
    }

    fn on_floats(self, left: f64, right: f64) -> Result<Value, Fault> {
        let result = match self {
            Self::Divide | Self::Remainder if right == 0.0 => return Err(Fault::DivisionByZero),
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide => left / right,
            Self::Remainder => left % right,
            _ => return Err(Fault::WrongType),
        };
        if result.is_finite() { Ok(Value::Float(result)) } else { Err(Fault::Overflow) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unary {
    Negate,
    BitNot,
    Absolute,
    /// The characters in a string.
    Length,
    /// Rounds towards zero.
    ToInt,
    ToFloat,
}

impl Unary {
    pub fn apply(self, value: &Value) -> Result<Value, Fault> {
        let zero = Value::Int(0);
        match (self, readable(value)?) {
            (Self::Negate, _) => Binary::Subtract.apply(&zero, value),
            (Self::BitNot, _) => Binary::BitXor.apply(&Value::Int(-1), value),
            (Self::Absolute, _) if Comparison::Less.apply(value, &zero)? => Self::Negate.apply(value),
            (Self::Length, Value::Text(text)) => Ok(text.chars().count().into()),
            (Self::ToInt, Value::Float(float)) => Value::from_wide(*float as i128).ok_or(Fault::Overflow),
            (Self::ToInt, Value::Time(time)) => Ok((time.nanos / Time::NANOS_PER_SECOND).into()),
            (Self::Absolute, _)
            | (Self::ToInt, Value::Int(_) | Value::LargeInt(_))
            | (Self::ToFloat, Value::Time(_)) => Ok(value.clone()),
            (Self::ToFloat, _) => value.as_float().map(Value::Float).ok_or(Fault::WrongType),
            _ => Err(Fault::WrongType),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ints_span_both_64_bit_ranges() {
        let above = Binary::Add.apply(&i64::MAX.into(), &1.into()).unwrap();
        assert_eq!(above.as_int(), Some(1 << 63));
        assert_eq!(Binary::Subtract.apply(&above, &1.into()), Ok(Value::Int(i64::MAX)));
        assert_eq!(Binary::Add.apply(&u64::MAX.into(), &1.into()), Err(Fault::Overflow));
        assert_eq!(Binary::Subtract.apply(&i64::MIN.into(), &1.into()), Err(Fault::Overflow));
        assert_eq!(Binary::Multiply.apply(&u64::MAX.into(), &u64::MAX.into()), Err(Fault::Overflow));
        assert_ne!(Value::from(u64::MAX), Value::from(-1));
    }

    #[test]
    fn a_large_int_is_not_equal_to_its_nearest_float() {
        let (int, float) = (Value::Int((1 << 53) + 1), Value::Float((1u64 << 53) as f64));
        assert_eq!(Comparison::Greater.apply(&int, &float), Ok(true));
        assert_eq!(Value::Int(-2), Value::Float(-2.0));
        assert_eq!(Comparison::Less.apply(&Value::Float(-2.5), &Value::Int(-2)), Ok(true));
    }

    #[test]
    fn times_stay_exact_beside_floats() {
        let stamp = |text: &str| Value::Time(Time::parse(text.as_bytes()).unwrap());
        let difference = Binary::Subtract.apply(&stamp("1798891234.3"), &stamp("1798891234.2")).unwrap();
        assert_eq!(difference, Value::Float(0.1));
    }

    #[test]
    fn an_unreadable_operand_is_a_fault_even_for_equality() {
        let unreadable = Value::Unreadable(Unreadable::Memory);
        assert_eq!(
            Comparison::NotEqual.apply(&unreadable, &1.into()),
            Err(Fault::Unreadable(Unreadable::Memory))
        );
    }
}
