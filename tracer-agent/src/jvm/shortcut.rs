//! Sees to a blocking event on its own thread, as far as that can go without pltrace.

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use pltrace_evaluator::{Effect, Process, Value, ValueType};

use super::calls::Evaluation;
use super::classes::Vm;
use super::session::Session;
use super::threads::{Scratch, Thread};
use crate::message::{self, MAX_TEXT_BYTES};
use crate::protocol::{Errand, Pattern, Replies, Reply};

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
        let (reply, nanos) = evaluation.reply(term, wanted == Some(ValueType::Object));
        let length = |reply: &Reply| reply.as_ref().map_or_else(String::len, |(_, bytes)| bytes.len());
        let reported = replies.iter().map(|(_, (earlier, _))| length(earlier)).sum::<usize>();
        let reply = match reply {
            Ok(_) if wanted.is_none() => Ok(message::null()),
            reply if reported + length(&reply) > MAX_TEXT_BYTES => Err("its result is too long".into()),
            reply => reply,
        };
        let mut values = Vec::new();
        reply
            .iter()
            .for_each(|(words, bytes)| _ = message::decode(words, bytes, Process::default(), &mut values));
        replies.push((call, (reply, nanos)));
        wanted.unwrap_or(ValueType::Any).admit(values.pop()?)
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
