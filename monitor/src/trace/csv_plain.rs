//! Reads the commonest CSV rows outright: positional, of a declared event, with exactly its cells, all plain.

use pltrace_evaluator::Value;

use super::batch::PlainEvent;
use super::cells;
use super::forms::{Forms, ParameterForm};
use super::window::Window;
use crate::ValueType;

/// Reads the window's row if it has that form, and returns where its last cell ends.
#[inline(always)]
pub(super) fn read_plain<const TIMED: bool>(
    window: Window,
    delimiter: u8,
    forms: &Forms,
    event: PlainEvent,
) -> Option<usize> {
    let mut at = end_of_cell(window, 0, delimiter);
    let form = forms.find(window, 0..at)?;
    (event.entry.kind, event.entry.count) = (form.id.0, form.parameters.len() as u32);
    for (parameter, place) in form.parameters.iter().zip(event.arguments) {
        let start = window.after(at, delimiter)?;
        at = match parameter.read_int(place, window, start, |next| next < b' ' || next == delimiter) {
            Some(end) => end,
            None => read_cell(window, start, delimiter, parameter, place)?,
        };
    }
    if TIMED {
        (event.entry.stamp.time, at) = window.time(window.after(at, delimiter)?)?;
    }
    Some(at)
}

#[inline(always)]
fn end_of_cell(window: Window, start: usize, delimiter: u8) -> usize {
    window.end_of_plain(start, b'"' + 1, [delimiter])
}

/// Out of line, it leaves the registers to the reading of ints.
#[inline(never)]
fn read_cell(
    window: Window,
    start: usize,
    delimiter: u8,
    parameter: &ParameterForm,
    place: &mut Value,
) -> Option<usize> {
    let end = Some(end_of_cell(window, start, delimiter)).filter(|&end| end > start)?;
    if parameter.value_type == ValueType::String || parameter.takes_text() && window.byte(start) > b'9' {
        window.read_text(start..end, place)?;
    } else {
        *place = cells::read(window.bytes(start..end)?, parameter.value_type)?;
    }
    Some(end)
}
