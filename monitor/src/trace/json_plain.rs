//! Reads the commonest lines of JSON outright: `event` first, the parameters in their order, nothing else but
//! `time`, `pid` and `tid`, and only plain ints and ASCII strings as values.

use super::batch::PlainEvent;
use super::forms::Forms;
use super::window::{Literal, Window};

const OPENING: Literal = Literal::new(b"{\"event\":");
const TIME: Literal = Literal::new(b"\"time\":");
const IDS: [Literal; 2] = [Literal::new(b"\"pid\":"), Literal::new(b"\"tid\":")];

/// Reads the window's line if it has that form, and returns where its object ends.
#[inline(always)]
pub(super) fn read_plain(window: Window, forms: &Forms, event: PlainEvent) -> Option<usize> {
    let after_label =
        |at: usize, label: &Literal| Some(window.after_any_space(window.after_literal(at, label)?));
    let string = |at: usize| {
        let start = window.after(at, b'"')?;
        let end = window.end_of_plain(start, b' ', [b'"', b'\\']);
        Some((start..end, window.after(end, b'"')?))
    };
    let (name, mut at) = string(after_label(0, &OPENING)?)?;
    let form = forms.find(window, name)?;
    let stamp = &mut event.entry.stamp;
    let mut parameters = event.arguments.iter_mut().zip(&form.parameters);
    let mut awaited = parameters.next();
    while let Some(field) = window.after(at, b',').map(|at| window.after_any_space(at)) {
        if let Some((place, parameter)) = &mut awaited
            && let Some(start) = after_label(field, &parameter.label)
        {
            at = parameter.read_int(place, window, start, |_| true).or_else(|| {
                let (text, end) = string(start).filter(|_| parameter.takes_text())?;
                window.read_text(text, place).map(|()| end)
            })?;
            awaited = parameters.next();
        } else if let Some(start) = after_label(field, &TIME) {
            (stamp.time, at) = window.time(start)?;
        } else {
            let (id, start) = [&mut stamp.pid, &mut stamp.tid]
                .into_iter()
                .zip(&IDS)
                .find_map(|(id, label)| Some((id, after_label(field, label)?)))?;
            let (number, end) = window.int(start)?;
            (*id, at) = (number.try_into().ok()?, end);
        }
    }
    (event.entry.kind, event.entry.count) = (form.id.0, form.parameters.len() as u32);
    window.after(at, b'}').filter(|_| awaited.is_none())
}
