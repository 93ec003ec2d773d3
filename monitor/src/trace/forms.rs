//! What the readers of plain lines know of each event, and finds that from its name without a branch.

use std::ops::Range;

use pltrace_evaluator::Value;

use super::batch::PLAIN_ARGUMENTS;
use super::window::{Literal, Window};
use crate::{EventId, EventType, ValueType};

const SLOTS: usize = 256;

pub(super) struct Forms {
    /// By [`slot`]. An event whose slot is taken is left out.
    by_name: Box<[Form; SLOTS]>,
    multiplier: u64,
}

#[repr(align(64))]
pub(super) struct Form {
    name: Literal,
    pub id: EventId,
    pub parameters: Box<[ParameterForm]>,
}

#[repr(align(32))]
pub(super) struct ParameterForm {
    /// Its name in JSON, with the quotes and the colon.
    pub label: Literal,
    pub takes_ints: bool,
    pub value_type: ValueType,
}

/// `word` starts with a name of that length.
#[inline(always)]
fn slot(word: u64, length: usize, multiplier: u64) -> usize {
    const MASKS: [u64; 16] = {
        let (mut masks, mut length) = ([u64::MAX; 16], 1);
        while length < 8 {
            masks[length] = (1 << (8 * length)) - 1;
            length += 1;
        }
        masks
    };
    (((word & MASKS[length % 16]) ^ length as u64).wrapping_mul(multiplier) >> 56) as usize
}

impl Forms {
    pub fn new<'a>(events: impl Iterator<Item = &'a EventType> + Clone) -> Self {
        let events = events.filter(|event| event.parameters.len() <= PLAIN_ARGUMENTS);
        let slot_of = |event: &EventType, multiplier: u64| {
            let word = std::array::from_fn(|at| event.name.as_bytes().get(at).copied().unwrap_or(0));
            slot(u64::from_le_bytes(word), event.name.len(), multiplier)
        };
        let slots_used = |&multiplier: &u64| {
            let mut is_used = [false; SLOTS];
            events
                .clone()
                .filter(|event| !std::mem::replace(&mut is_used[slot_of(event, multiplier)], true))
                .count()
        };
        let multipliers = (1..=16).map(|power| 0x9E37_79B9_7F4A_7C15u64.wrapping_pow(power));
        let multiplier = multipliers.max_by_key(slots_used).unwrap_or_default();
        let absent = |_| Form { name: Literal::new(&[0; 17]), id: EventId::END, parameters: Box::new([]) };
        let mut by_name = Box::new(std::array::from_fn(absent));
        events.for_each(|event| by_name[slot_of(event, multiplier)] = Form::new(event));
        Self { by_name, multiplier }
    }

    #[inline(always)]
    pub fn find(&self, window: Window, name: Range<usize>) -> Option<&Form> {
        let form = &self.by_name[slot(window.word(name.start), name.end - name.start, self.multiplier)];
        (window.after_literal(name.start, &form.name)? == name.end).then_some(form)
    }
}

impl Form {
    fn new(event: &EventType) -> Self {
        let parameters = event.parameters.iter().map(|parameter| ParameterForm {
            label: Literal::new(format!("\"{}\":", parameter.name).as_bytes()),
            takes_ints: parameter.value_type.takes_ints(),
            value_type: parameter.value_type,
        });
        Self { name: Literal::new(event.name.as_bytes()), id: event.id, parameters: parameters.collect() }
    }
}

impl ParameterForm {
    /// Reads a plain int into `place` if the parameter takes one and `is_end` accepts the byte after it.
    /// Returns where it ends.
    #[inline(always)]
    pub fn read_int(
        &self,
        place: &mut Value,
        window: Window,
        at: usize,
        is_end: impl Fn(u8) -> bool,
    ) -> Option<usize> {
        let (int, end) =
            self.takes_ints.then(|| window.int(at))?.filter(|&(_, end)| is_end(window.byte(end)))?;
        match place {
            Value::Int(previous) => *previous = int,
            _ => replace(place, int),
        }
        Some(end)
    }

    #[inline(always)]
    pub fn takes_text(&self) -> bool {
        matches!(self.value_type, ValueType::String | ValueType::Any | ValueType::Object)
    }
}

#[cold]
fn replace(place: &mut Value, int: i64) {
    *place = int.into();
}
