//! Turns the agent's messages into events, whichever way they came.

use pltrace_agent::message;
use pltrace_common::record::FEW_VALUES;
use pltrace_monitor::{Evaluator, Process, Spec, Stamp, Value};

use super::patterns::Wanted;
use crate::order::Content;

/// Linux has no thread id this large.
const FIRST_VIRTUAL_THREAD: u32 = 1 << 31;

pub struct Decoder {
    spec: Spec,
    wanted: Vec<Wanted>,
    evaluator: Evaluator,
}

/// A run gives each JVM its own numbers for objects. The epoch keeps those from being taken for addresses.
pub fn home(pid: u32) -> Process {
    Process { pid, host: 0, epoch: u16::MAX }
}

impl Decoder {
    pub fn new(spec: &Spec, wanted: &[Wanted]) -> Self {
        Self { spec: spec.clone(), wanted: wanted.into(), evaluator: Evaluator::default() }
    }

    /// The stamp gets the number of a virtual thread.
    #[inline(always)]
    pub fn decode(
        &mut self,
        stamp: &mut Stamp,
        words: &[u64; FEW_VALUES],
        bytes: &[u8],
        values: &mut Vec<Value>,
    ) -> Content {
        let start = values.len();
        let decoded = message::decode(words, bytes, home(stamp.pid), values);
        let wanted = decoded.and_then(|(number, _)| self.wanted.get(usize::from(number)));
        let Some(Wanted { event, extraction, .. }) =
            wanted.filter(|wanted| wanted.extraction.reads.len() == values.len() - start)
        else {
            return Content::damaged(stamp.pid);
        };
        stamp.tid =
            decoded.and_then(|(_, thread)| thread).map_or(stamp.tid, |thread| thread | FIRST_VIRTUAL_THREAD);
        let event = self.spec.event_type(*event);
        match extraction.apply(event, values, (&self.spec, *stamp), &mut self.evaluator) {
            Ok(true) => Content::Event(event.id, start..values.len()),
            Ok(false) => Content::Nothing,
            Err(fault) => {
                Content::Blind(format!("the `when` of `{}` could not be decided: {fault}", event.name))
            }
        }
    }
}
