//! Instants and durations, exact to the nanosecond.

use core::fmt;

use serde::{Deserialize, Serialize};

/// An instant or a duration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time {
    pub nanos: i64,
}

impl Time {
    pub const NANOS_PER_SECOND: i64 = 1_000_000_000;

    pub const fn from_nanos(nanos: i64) -> Self {
        Self { nanos }
    }

    pub fn from_seconds(seconds: i64) -> Option<Self> {
        seconds.checked_mul(Self::NANOS_PER_SECOND).map(Self::from_nanos)
    }

    /// The nearest time to `seconds`, if it is in range.
    pub fn from_float(seconds: f64) -> Option<Self> {
        // The whole seconds are split off first: their product with 1e9 would not be exact.
        let whole = seconds as i64;
        let fraction = (seconds - whole as f64) * 1e9;
        let rounded = (fraction + 0.5f64.copysign(fraction)) as i64;
        Self::from_seconds(whole)?.nanos.checked_add(rounded).map(Self::from_nanos)
    }

    /// Reads decimal seconds such as `12.5` or `1.2e3`, without passing through a float.
    #[inline]
    pub fn parse(text: &[u8]) -> Option<Self> {
        Self::parse_plain(text).or_else(|| Self::parse_scaled(text, 1))
    }

    /// The usual form, which needs no wide arithmetic: up to ten digits, a point, and up to nine more.
    #[inline]
    fn parse_plain(text: &[u8]) -> Option<Self> {
        let (whole, fraction) = text
            .split_at(text.iter().position(|&byte| byte == b'.').filter(|point| (1..=10).contains(point))?);
        let number = |digits: &[u8]| {
            digits.iter().try_fold(0, |number, &byte| {
                byte.is_ascii_digit().then(|| 10 * number + i64::from(byte - b'0'))
            })
        };
        let scale = 10i64.pow(10usize.checked_sub(fraction.len())? as u32);
        Self::from_seconds(number(whole)?)?
            .nanos
            .checked_add(number(&fraction[1..])? * scale)
            .map(Self::from_nanos)
    }

    /// Reads a number with a unit, such as `250ms` or `1.5h`.
    pub fn parse_duration(text: &str) -> Option<Self> {
        let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic())?);
        let (suffix, seconds) = match unit {
            "ns" => ("e-9", 1),
            "us" => ("e-6", 1),
            "ms" => ("e-3", 1),
            "s" => ("", 1),
            "m" => ("", 60),
            "h" => ("", 3600),
            "d" => ("", 86400),
            _ => return None,
        };
        Self::parse_scaled([number, suffix].concat().as_bytes(), seconds)
    }

    #[inline]
    fn parse_scaled(text: &[u8], unit_seconds: u128) -> Option<Self> {
        let (negative, text) = text.strip_prefix(b"-").map_or((false, text), |rest| (true, rest));
        let (mut digits, mut any_digit, mut in_fraction) = (0u128, false, false);
        let mut exponent = 9i32;
        for (at, &byte) in text.iter().enumerate() {
            match byte {
                // Digits past the thirtieth are far below a nanosecond.
                b'0'..=b'9' if digits >= 10u128.pow(30) => exponent += i32::from(!in_fraction),
                b'0'..=b'9' => {
                    digits = digits * 10 + u128::from(byte - b'0');
                    exponent -= i32::from(in_fraction);
                    any_digit = true;
                }
                b'.' if !in_fraction => in_fraction = true,
                b'e' | b'E' => {
                    exponent += i32::from(core::str::from_utf8(&text[at + 1..]).ok()?.parse::<i16>().ok()?);
                    break;
                }
                _ => return None,
            }
        }
        let digits = any_digit.then_some(digits * unit_seconds)?;
        let nanos = match 10u128.checked_pow(exponent.unsigned_abs()) {
            Some(scale) if exponent >= 0 => digits.checked_mul(scale)?,
            Some(scale) => (digits + scale / 2) / scale,
            None if exponent < 0 => 0,
            None => return None,
        };
        let nanos = i64::try_from(nanos).ok()?;
        Some(Self::from_nanos(if negative { -nanos } else { nanos }))
    }

    pub fn as_float(self) -> f64 {
        (self.nanos / Self::NANOS_PER_SECOND) as f64 + (self.nanos % Self::NANOS_PER_SECOND) as f64 / 1e9
    }
}

/// Decimal seconds, with no trailing zeros.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.nanos < 0 { "-" } else { "" };
        let seconds = (self.nanos / Self::NANOS_PER_SECOND).unsigned_abs();
        let (mut fraction, mut width) = ((self.nanos % Self::NANOS_PER_SECOND).unsigned_abs(), 9);
        if fraction == 0 {
            return write!(f, "{sign}{seconds}");
        }
        while fraction % 10 == 0 {
            fraction /= 10;
            width -= 1;
        }
        write!(f, "{sign}{seconds}.{fraction:0width$}")
    }
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;

    #[test]
    fn an_epoch_stamp_keeps_every_digit() {
        for text in ["1798891234.123456789", "0.000000001", "-2.5", "12"] {
            assert_eq!(Time::parse(text.as_bytes()).unwrap().to_string(), text);
        }
    }

    #[test]
    fn exponents_and_units_are_exact() {
        assert_eq!(Time::parse(b"1.5e3"), Time::from_seconds(1500));
        assert_eq!(Time::parse(b"1e-9"), Some(Time::from_nanos(1)));
        assert_eq!(Time::parse(b"0.30000000000000004"), Some(Time::from_nanos(300_000_000)));
        assert_eq!(Time::parse_duration("250ms"), Time::parse(b"0.25"));
        assert_eq!(Time::parse_duration("1.5h"), Time::from_seconds(5400));
    }

    #[test]
    fn nonsense_and_overflow_are_refused() {
        for text in ["", ".", "-", "e3", "1..2", "1e", "1e400", "1798891234123"] {
            assert_eq!(Time::parse(text.as_bytes()), None, "{text}");
        }
    }
}
