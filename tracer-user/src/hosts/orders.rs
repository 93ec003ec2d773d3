//! Carries out the monitors' orders, as far as this host's own copy of the spec could have given them.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::Message;
use pltrace_monitor::{Effect, EventId, Intervention, Spec, Stamp, Time, Value};
use tokio::sync::mpsc;

use super::link::Link;
use super::tracer::Tracer;
use super::wire::{self, Demand, Flat, Order, Reply, Terms};
use crate::boundary::{self, Errand, Outcome};
use crate::clock;
use crate::live::Destination;
use crate::pool::TOO_LATE;

const NOT_IN_THE_SPEC: &str = "a monitor ordered something that this host's spec does not have";
/// No order is good for longer, so none need be remembered for longer.
const MAX_LIFE_NANOS: i64 = 3600 * Time::NANOS_PER_SECOND;
const MAX_SIGNALLABLE: usize = 1 << 16;

pub struct Orders {
    terms: Terms,
    incoming: mpsc::Receiver<Message>,
    /// By id: where to reply, or the reply that was given.
    known: HashMap<u128, Result<Vec<u8>, String>>,
    expiries: BTreeSet<(Time, u128)>,
    calls: Vec<(u128, Option<u64>, Errand)>,
    /// If the spec signals: the processes that have raised events, each with the time of its last.
    signallable: Option<HashMap<u32, Time>>,
}

pub fn reply_of((result, nanos): Outcome) -> Reply {
    (result.map(Flat).map_err(|error| format!("{error:#}")), nanos)
}

impl Orders {
    pub fn new(link: &Link, terms: Terms, spec: &Spec) -> Result<Self> {
        let incoming = link.listen(link.subject(format_args!("orders.{}", link.settings.host)))?;
        let signallable =
            spec.interventions().iter().any(|action| action.effect == Effect::Signal).then(HashMap::new);
        Ok(Self {
            terms,
            incoming,
            known: HashMap::new(),
            expiries: BTreeSet::new(),
            calls: Vec::new(),
            signallable,
        })
    }

    #[inline(always)]
    pub fn note(&mut self, stamp: Stamp) {
        self.signallable.iter_mut().for_each(|processes| _ = processes.insert(stamp.pid, stamp.time));
    }

    pub fn is_idle(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn forget_the_past(&mut self) {
        let now = clock::wall();
        while self.expiries.first().is_some_and(|&(expires, _)| expires < now) {
            self.expiries.pop_first().into_iter().for_each(|(_, id)| _ = self.known.remove(&id));
        }
        if let Some(processes) =
            self.signallable.as_mut().filter(|processes| processes.len() > MAX_SIGNALLABLE)
        {
            let median =
                *Vec::from_iter(processes.values().copied()).select_nth_unstable(MAX_SIGNALLABLE / 2).1;
            processes.retain(|_, &mut time| time > median);
        }
    }
}

impl Tracer {
    pub(super) fn obey(&mut self) {
        while let Ok(message) = self.orders.incoming.try_recv() {
            let order = postcard::from_bytes::<Order>(&message.payload)
                .ok()
                .filter(|order| order.terms == self.orders.terms);
            order
                .zip(message.reply)
                .into_iter()
                .for_each(|(order, sender)| self.receive(order, sender.to_string()));
        }
        for (id, ticket, mut errand) in std::mem::take(&mut self.orders.calls) {
            let outcome = match ticket.map(|ticket| self.waiting.get_mut(&ticket)) {
                Some(Some(held)) => self.boundary.attempt(&mut errand, &mut held.thread),
                Some(None) => Some((Err(anyhow!(TOO_LATE)), 0)),
                None => self.boundary.attempt(&mut errand, &mut None),
            };
            match outcome {
                Some(outcome) => self.answer(id, outcome),
                None => self.orders.calls.push((id, ticket, errand)),
            }
        }
    }

    fn receive(&mut self, Order { id, expires, demand, .. }: Order, sender: String) {
        match self.orders.known.get_mut(&id) {
            Some(Ok(reply)) => return self.link.tell(sender, reply.clone()),
            Some(Err(earlier)) => return *earlier = sender,
            None if !(0..MAX_LIFE_NANOS).contains(&expires.nanos.saturating_sub(clock::wall().nanos)) => {
                return;
            }
            None => {}
        }
        self.orders.known.insert(id, Err(sender));
        self.orders.expiries.insert((expires, id));
        self.pace().has_answered = true;
        match demand {
            Demand::Call { call, arguments, ticket, pid } => {
                let errand =
                    |arguments: Vec<Value>| Errand::new(call, &arguments, Stamp { pid, ..Stamp::default() });
                return match self.admit_call(call, arguments).map(errand) {
                    Ok(errand) => self.orders.calls.push((id, ticket, errand)),
                    Err(error) => self.answer(id, (Err(error), 0)),
                };
            }
            Demand::Release { ticket, effects } => self.release(ticket, effects),
            Demand::Signal { name, pid, time } => self
                .signal(name, pid, time)
                .unwrap_or_else(|error| self.fail(&boundary::not_carried_out(Effect::Signal, &error))),
            Demand::Keep { share, before, objects } => {
                _ = self.kept.get_mut(share as usize).map(|kept| *kept = (before, objects))
            }
        }
        self.answer(id, (Ok(Value::Null), 0));
    }

    fn answer(&mut self, id: u128, outcome: Outcome) {
        let reply = wire::encode(&reply_of(outcome));
        if let Some(Err(sender)) =
            self.orders.known.get_mut(&id).map(|known| std::mem::replace(known, Ok(reply.clone())))
        {
            self.link.tell(sender, reply);
        }
    }

    /// Where the spec has a constant, the order must have the same.
    fn require(&self, effect: Effect, arguments: &[Value], event: Option<EventId>) -> Result<()> {
        let fits = |action: &Intervention| {
            let agrees = |(constant, given): (&Option<Value>, &Value)| {
                constant.as_ref().is_none_or(|constant| constant == given)
            };
            action.effect == effect
                && event.is_none_or(|event| action.causes.contains(&event))
                && action.arguments.len() == arguments.len()
                && action.arguments.iter().zip(arguments).all(agrees)
        };
        self.spec.interventions().iter().any(fits).then_some(()).context(NOT_IN_THE_SPEC)
    }

    fn admit_call(&self, number: u32, arguments: Vec<Flat>) -> Result<Vec<Value>> {
        let arguments = Vec::from_iter(arguments.into_iter().map(|Flat(value)| value));
        self.require(Effect::Call(number), &arguments, None)?;
        let call = self.spec.call(number);
        ensure!(call.side.is_some() && call.supplied.len() == arguments.len(), NOT_IN_THE_SPEC);
        let admitted =
            call.supplied.iter().zip(arguments).map(|(supplied, value)| supplied.value_type.admit(value));
        admitted.collect::<Option<_>>().context(NOT_IN_THE_SPEC)
    }

    /// A ticket that is not known has been answered before, or given up.
    fn release(&mut self, ticket: u64, effects: Vec<(Effect, Vec<Flat>)>) {
        let Some(mut held) = self.waiting.remove(&ticket) else { return };
        let Some(mut thread) = held.thread.take() else { return };
        for (effect, arguments) in effects {
            let arguments = Vec::from_iter(arguments.into_iter().map(|Flat(value)| value));
            let is_verdict = matches!(effect, Effect::Deny | Effect::Throw | Effect::Suspend);
            let outcome = is_verdict
                .then_some(())
                .context(NOT_IN_THE_SPEC)
                .and_then(|()| self.require(effect, &arguments, Some(held.event)));
            if let Err(error) = outcome.and_then(|()| thread.enforce(effect, &arguments)) {
                self.fail(&boundary::not_carried_out(effect, &error));
            }
        }
        match thread.release() {
            Ok(()) => self.waits.add(held.time),
            Err(error) => self.fail_to_answer(&held, &format!("{error:#}")),
        }
    }

    fn signal(&self, Flat(name): Flat, pid: u32, time: Time) -> Result<()> {
        self.require(Effect::Signal, std::slice::from_ref(&name), None)?;
        let last = self
            .orders
            .signallable
            .as_ref()
            .and_then(|processes| processes.get(&pid))
            .context("its process has raised no event here")?;
        boundary::signal(
            &name,
            Stamp {
                time: Time::from_nanos(time.nanos.saturating_sub(self.shift).clamp(0, last.nanos)),
                pid,
                tid: pid,
            },
        )
    }
}
