//! Reads one value, or one time, from the text that a trace has for it.

use jiff::civil::DateTime;
use jiff::{Timestamp, tz::Offset};
use pltrace_evaluator::{Printable, Time, Value, text_from_bytes};

use super::Malformed;
use crate::{EventType, Parameter, ValueType};

/// Reads a cell into `place`, as its parameter's type. An untyped cell is an int if it is written as one.
#[inline(always)]
pub(super) fn read_into(
    place: &mut Value,
    text: &[u8],
    parameter: &Parameter,
    event: &EventType,
) -> Result<(), Malformed> {
    match plain_int(text) {
        Some(int) if parameter.value_type.takes_ints() => place.set(Value::Int(int)),
        _ => *place = read(text, parameter.value_type).ok_or_else(|| wrong_type(text, parameter, event))?,
    }
    Ok(())
}

/// Up to 18 digits with no sign and no leading zero, which is nearly every number in a trace.
#[inline(always)]
pub(super) fn plain_int(text: &[u8]) -> Option<i64> {
    if !matches!(text, [b'1'..=b'9', ..] | [b'0']) || text.len() > 18 {
        return None;
    }
    text.iter().try_fold(0, |int, &byte| byte.is_ascii_digit().then(|| int * 10 + i64::from(byte - b'0')))
}

#[inline(never)]
pub(super) fn read(bytes: &[u8], value_type: ValueType) -> Option<Value> {
    let may_be_int = matches!(bytes.first(), Some(b'-' | b'1'..=b'9'));
    let text = match value_type {
        ValueType::Any | ValueType::Object if may_be_int => str::from_utf8(bytes).unwrap_or_default(),
        ValueType::Any | ValueType::Object | ValueType::String => {
            return Some(Value::Text(text_from_bytes(bytes)));
        }
        _ => str::from_utf8(bytes).ok()?.trim(),
    };
    let int = || text.parse().ok().and_then(Value::from_wide);
    let any_int =
        || int().or_else(|| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok().map(Value::from));
    let boolean = || {
        [false, true]
            .into_iter()
            .find(|boolean| text.eq_ignore_ascii_case(&boolean.to_string()))
            .map(Value::from)
    };
    match value_type {
        // A spreadsheet may write 7 as 7.0.
        ValueType::Int => any_int().or_else(|| {
            let (whole, fraction) = text.split_once('.')?;
            fraction.bytes().all(|digit| digit == b'0').then(|| Value::from_wide(whole.parse().ok()?))?
        }),
        ValueType::Number => any_int().or_else(|| float(text)),
        ValueType::Float => float(text),
        ValueType::Flag => boolean().or_else(any_int),
        ValueType::Boolean => boolean().or_else(|| matches!(text, "0" | "1").then(|| (text == "1").into())),
        _ => Some(
            int().filter(|_| !text.starts_with("-0")).unwrap_or_else(|| Value::Text(text_from_bytes(bytes))),
        ),
    }
}

/// A number as large as a Unix time is held as one, since a binary float would lose its fraction.
pub(super) fn float(text: &str) -> Option<Value> {
    let float: f64 = text.parse().ok().filter(|float: &f64| float.is_finite())?;
    let exact = (float.abs() > 1e6 && float.fract() != 0.0).then(|| Time::parse(text.as_bytes())).flatten();
    Some(exact.map_or(Value::Float(float), Value::Time))
}

/// The start of `text`, safe to show.
pub(super) fn excerpt(text: &[u8]) -> String {
    let ellipsis = if text.len() > 60 { "..." } else { "" };
    format!("`{}{ellipsis}`", Printable(&text_from_bytes(&text[..text.len().min(60)])))
}

fn separator_hint(text: &[u8]) -> &'static str {
    let is_numeric =
        text.iter().any(u8::is_ascii_digit) && text.iter().all(|byte| b"0123456789,.-' ".contains(byte));
    let has_separator = text.iter().any(|byte| b",' ".contains(byte));
    if is_numeric && has_separator { "; write numbers with a decimal point and no grouping" } else { "" }
}

#[cold]
pub(super) fn wrong_type(text: &[u8], parameter: &Parameter, event: &EventType) -> Malformed {
    let wanted = if parameter.value_type == ValueType::Flag {
        "true, false or an int"
    } else {
        parameter.value_type.described()
    };
    let hint = match separator_hint(text) {
        "" if parameter.value_type == ValueType::Number => {
            "; if it is text, declare the parameter as a `string`"
        }
        hint => hint,
    };
    format!("field `{}` of `{}` must be {wanted}, but is {}{hint}", parameter.name, event.name, excerpt(text))
}

#[cold]
pub(super) fn missing(parameter: &Parameter, event: &EventType) -> Malformed {
    format!("field `{}` of `{}` is missing", parameter.name, event.name)
}

/// Reads a pid or a tid.
pub(super) fn id(text: &[u8], field: &str) -> Result<u32, Malformed> {
    let id = plain_int(text).or_else(|| i64::try_from(read(text, ValueType::Int)?.as_int()?).ok());
    id.and_then(|id| id.try_into().ok())
        .ok_or_else(|| format!("field `{field}` must be a process or thread id, but is {}", excerpt(text)))
}

/// Reads seconds, or a date and a time. One without a zone is in UTC.
#[inline]
pub(super) fn time(text: &[u8]) -> Result<Time, Malformed> {
    plain_int(text).and_then(Time::from_seconds).or_else(|| Time::parse(text)).map_or_else(|| date(text), Ok)
}

fn date(bytes: &[u8]) -> Result<Time, Malformed> {
    let text = str::from_utf8(bytes).unwrap_or_default().trim();
    if text.parse::<f64>().is_ok_and(f64::is_finite) {
        return Err(format!(
            "the time {} is too large to be seconds; convert it from milliseconds or finer",
            excerpt(bytes)
        ));
    }
    let iso = |text: &str| {
        text.parse::<Timestamp>()
            .ok()
            .or_else(|| Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok())
    };
    // A date that starts with its year has only one reading, however it is punctuated.
    let year_first = || {
        let (date, rest) = text.split_at_checked(10)?;
        let rest = rest.trim_end_matches("UTC").trim_end().replace(" +", "+").replace(" -", "-");
        iso(&(date.replace(['/', '.'], "-") + &rest))
    };
    let timestamp = iso(text)
        .or_else(year_first)
        .or_else(|| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok());
    timestamp.and_then(|timestamp| timestamp.as_nanosecond().try_into().ok()).map(Time::from_nanos).ok_or_else(|| {
        let hint = separator_hint(bytes);
        format!("the time {} is neither seconds nor a date that starts with its year, such as 2027-01-31T12:00:00Z{hint}", excerpt(bytes))
    })
}
