//! Turns the agent's messages into events, whichever way they came.

use pltrace_agent::message;
use pltrace_agent::pool::{REPORTING, SERVING};
use pltrace_common::record::FEW_VALUES;
use pltrace_monitor::{Evaluator, Process, Spec, Stamp, Value};

use super::patterns::Wanted;
use super::waiting::Threads;
use crate::order::{Content, Item, Lane};
use crate::pool::{Record, Taker};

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

/// Takes what one JVM has written to its pool.
pub struct Reception<'a> {
    pub decoder: &'a mut Decoder,
    pub threads: &'a mut Threads,
}

impl Taker for Reception<'_> {
    #[inline(always)]
    fn take_plain(&mut self, kind: u32, mut stamp: Stamp, words: [u64; FEW_VALUES], lane: &mut Lane) -> bool {
        match (kind == 0).then(|| self.decoder.decode(&mut stamp, &words, &[], &mut lane.values)) {
            Some(Content::Event(id, arguments)) => lane.push_event(stamp, id, arguments.len()),
            Some(content) => lane.push(Item { stamp, lost: 0, content }),
            None => return false,
        }
        true
    }

    fn take(&mut self, Record { header, envelope, mut stamp, body, waiter }: Record, lane: &mut Lane) {
        let (words, bytes) = body.split_first_chunk().unwrap_or((&[0; _], &[]));
        let bytes = bytemuck::cast_slice(bytes).get(..header.detail as usize).unwrap_or_default();
        let (tid, threads) = (stamp.tid, &mut *self.threads);
        let content = match waiter {
            Some(waiter) if header.kind == SERVING => Content::Servant(threads.waiting(waiter, tid, None)),
            waiter if header.kind == REPORTING => {
                return threads.take_report(tid, (words[0] != 0, bytes), waiter);
            }
            waiter => match (self.decoder.decode(&mut stamp, words, bytes, &mut lane.values), waiter) {
                (Content::Event(id, arguments), Some(waiter)) => {
                    Content::Blocking(id, arguments, threads.waiting(waiter, tid, Some(id)))
                }
                (Content::Event(id, arguments), None) if envelope.takes_shortcut => {
                    Content::Blocking(id, arguments, threads.hurried(tid, id))
                }
                (content, _) => content,
            },
        };
        lane.push(Item { stamp, lost: 0, content });
    }
}
