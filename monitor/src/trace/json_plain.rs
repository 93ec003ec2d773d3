//! Reads the commonest lines of JSON outright: `event` first, the parameters in their order, and nothing
//! else but `time`, `pid` and `tid`.

use super::json::read_into;
use super::json_fields::{Kind, after_space, value};
use super::names::Names;
use super::{Batch, cells, words};

/// Adds the line at `start` if it has that form. Returns where the next line starts.
#[inline(always)]
pub(super) fn read_plain(text: &[u8], start: usize, names: &Names, batch: &mut Batch) -> Option<usize> {
    let name_start = after_space(text, start + text[start..].starts_with(b"{\"event\":").then_some(9)?) + 1;
    let name_end = words::end_of_plain(text, name_start, b'\\')
        .filter(|&end| text[name_start - 1] == b'"' && text[end] == b'"')?;
    let event = names.find_in(text, name_start, name_end)?;
    let (mut time, mut ids, mut at) = (batch.time, [0; 2], name_end + 1);
    let mut parameters = batch.arguments(event.parameters.len()).iter_mut().zip(&event.parameters).peekable();
    while text[at] == b',' {
        let start = after_space(text, at + 1) + 1;
        let end = words::end_of_plain(text, start, b'\\')
            .filter(|&end| text[start - 1] == b'"' && text[end..].starts_with(b"\":"))?;
        let (name, value_start) = (&text[start..end], after_space(text, end + 2));
        let parameter = parameters.next_if(|(_, parameter)| parameter.name.as_bytes() == name);
        if let Some((int, end)) =
            words::short_int(text, value_start).filter(|&(_, end)| matches!(text[end], b',' | b'}'))
            && parameter.as_ref().is_some_and(|(_, parameter)| parameter.value_type.takes_ints())
        {
            cells::set_int(parameter?.0, int);
            at = end;
            continue;
        }
        let (range, kind) = value(text, value_start)?;
        at = range.end + usize::from(kind == Kind::String);
        match (parameter, name) {
            (Some((place, parameter)), _) => read_into(place, (&text[range], kind), parameter, event).ok()?,
            (None, b"time") => time = cells::time(&text[range]).ok()?,
            (None, b"pid" | b"tid") => ids[usize::from(name == b"tid")] = cells::id(&text[range], "").ok()?,
            _ => return None,
        }
    }
    let next = match text[at..] {
        _ if parameters.next().is_some() => return None,
        [b'}', b'\n', ..] => at + 2,
        [b'}', b'\r', b'\n', ..] => at + 3,
        _ => return None,
    };
    batch.time = time;
    batch.push_event(event.id, event.parameters.len(), ids);
    Some(next)
}
