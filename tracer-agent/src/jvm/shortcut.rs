//! Sees to a blocking event on its own thread, as far as that can go without pltrace.

use alloc::string::ToString;
use alloc::vec::Vec;

use pltrace_evaluator::{Effect, Process, Value, ValueType};

use super::calls::Evaluation;
use super::classes::Vm;
use super::session::Session;
use super::threads::{Scratch, Thread};
use crate::message::{self, MAX_TEXT_BYTES};
use crate::protocol::{Errand, Pattern, Replies};

#[derive(Default)]
pub struct Outcome {
    /// [`Replies`], packed.
    pub report: Vec<u8>,
    /// The first `deny` or `throw`.
    pub verdict: Option<Errand>,
    pub goes_on: bool,
}

impl Session {
    /// The event's message is in `scratch`.
    #[inline(never)]
    pub fn take_shortcut(
        &self,
        (vm, thread): (Vm, &Thread),
        pattern: &Pattern,
        scratch: &mut Scratch,
    ) -> Outcome {
        let (mut replies, mut verdict) = (Replies::new(), None);
        let mut perform = |effect, arguments: &[Value]| {
            let text = |position: usize| arguments.get(position).map(Value::to_string).unwrap_or_default();
            let errand = match effect {
                Effect::Deny => Errand::Deny(arguments.first().cloned()),
                Effect::Throw => Errand::Throw { class: text(0), text: text(1) },
                Effect::Call(call) => return thread.muted(|| self.make(vm, call, arguments, &mut replies)),
                _ => return None,
            };
            verdict.get_or_insert(errand);
            Some(Value::Null)
        };
        let taken = pattern.shortcut.as_ref().and_then(|(shortcut, reads)| {
            Some(shortcut.take(&arguments(pattern, reads, scratch)?, &mut perform))
        });
        Outcome {
            report: postcard::to_allocvec(&replies).unwrap_or_default(),
            verdict,
            goes_on: taken == Some(true),
        }
    }

    fn make(&self, vm: Vm, call: u32, arguments: &[Value], replies: &mut Replies) -> Option<Value> {
        let &(term, wanted) = self.terms.own.get(&call)?;
        let evaluation = Evaluation { vm, session: self, arguments, is_in_hook: true };
        let reply = evaluation.reply(term, wanted == Some(ValueType::Object));
        let length = |reply: &crate::protocol::Reply| {
            reply.as_ref().map_or_else(|reason| reason.len(), |(_, bytes)| bytes.len())
        };
        let is_too_long = replies.iter().map(|(_, earlier)| length(earlier)).sum::<usize>() + length(&reply)
            > MAX_TEXT_BYTES;
        let mut values = Vec::new();
        match &reply {
            // An action must not be repeated, and nothing needs its result.
            Ok(_) if wanted.is_none() => {
                return (replies.push((call, Ok(message::null()))), Some(Value::Null)).1;
            }
            _ if is_too_long => return (replies.push((call, Err("its result is too long".into()))), None).1,
            Ok((words, bytes)) => _ = message::decode(words, bytes, Process::default(), &mut values),
            Err(_) => {}
        }
        replies.push((call, reply));
        wanted?.admit(values.pop()?)
    }
}

/// Nothing unless `when` surely lets the event through.
fn arguments(pattern: &Pattern, reads: &[(usize, ValueType)], scratch: &mut Scratch) -> Option<Vec<Value>> {
    let Scratch { message, values, evaluator, .. } = scratch;
    values.clear();
    message::decode(&message.words, &message.bytes, Process::default(), values)?;
    pattern
        .filter
        .as_ref()
        .is_none_or(|(filter, _)| evaluator.compute(filter, values, &()) == Ok(true.into()))
        .then_some(())?;
    reads.iter().map(|&(read, wanted)| wanted.admit(values.get(read)?.clone())).collect()
}
