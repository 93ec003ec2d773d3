//! The monitoring boundary as a monitor on another host has it. Nothing that the journal has is done again.

use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use pltrace_monitor::{Effect, Stamp, Value};

use super::courier::{Courier, Request, for_host};
use super::journal::{Deed, Journal};
use super::roster::{Origin, Standing};
use super::wire::{Demand, Flat};
use crate::boundary::{Errand, Outcome, Waiting};

pub struct Remote {
    pub(super) courier: Rc<Courier>,
    pub(super) journal: Journal,
    pub(super) signals: Vec<Request>,
}

fn deed(errand: &Errand) -> Deed {
    Deed::new(Effect::Call(errand.call), &errand.arguments, errand.stamp)
}

impl Remote {
    /// Gives the outcome of a call that is not to be made.
    pub fn recall(&mut self, errand: &Errand, thread: Option<&dyn Waiting>) -> Option<Outcome> {
        let (is_action, is_awaited) = (
            self.courier.spec.call(errand.call).result.is_none(),
            thread.is_some_and(|thread| !thread.is_gone()),
        );
        let result = match self.journal.recall(deed(errand)) {
            Some(Some(result)) => result.map_err(|reason| anyhow!(reason)),
            Some(None) => Err(anyhow!("the monitor stopped during it, so it may not have been carried out")),
            None if !is_action => return None,
            None if !is_awaited && self.journal.is_before_its_time(errand.stamp.time) => Ok(Value::Null),
            // No thread waits for as long as a machine takes to start again, so its own call need not wait for the disk.
            None => Err(self
                .journal
                .begin(deed(errand), !thread.is_some_and(|thread| thread.can_make(errand.call)))
                .err()?),
        };
        Some((result, 0))
    }

    pub fn remember(&mut self, errand: &Errand, (result, _): &Outcome) {
        self.journal.end(deed(errand), result.as_ref().cloned().map_err(|error| format!("{error:#}")));
    }

    /// Returns false in a replay.
    pub fn may_perform(&mut self, effect: Effect, arguments: &[Value], stamp: Stamp) -> Result<bool> {
        let deed = Deed::new(effect, arguments, stamp);
        let is_new = self.journal.recall(deed).is_none() && !self.journal.is_before_its_time(stamp.time);
        is_new.then(|| self.journal.begin(deed, true)).transpose().map(|_| is_new)
    }

    pub fn signal(&mut self, name: &Value, stamp: Stamp) -> Result<()> {
        let Origin { host, pid, .. } = Origin::of(stamp);
        ensure!(pid != 0, "its event comes from no process");
        let demand = Demand::Signal { name: Flat(name.clone()), pid, time: stamp.time };
        self.signals.push(self.courier.send(host, demand, self.courier.deadline())?);
        Ok(())
    }

    /// The signals that have not reached their hosts. A host reports any other failure itself.
    pub fn failures(&mut self) -> Vec<String> {
        let mut errors = Vec::new();
        self.signals
            .retain_mut(|request| request.poll().map(|(result, _)| errors.extend(result.err())).is_none());
        errors.iter().map(|error| format!("`signal` could not be carried out: {error}")).collect()
    }

    /// An object has a meaning only on its own host. Without one, the event's host is preferred.
    pub fn call(&self, Errand { call, arguments, stamp, .. }: &Errand) -> Result<Request> {
        let (origin, roster) = (Origin::of(*stamp), self.courier.roster.0.borrow());
        let component =
            self.courier.spec.call(*call).side.as_ref().and_then(|side| side.component.as_deref());
        let is_able = |&host: &u16| {
            roster
                .get(usize::from(host))
                .is_some_and(|peer| peer.standing == Standing::Present && peer.plays(component))
        };
        let of_object = arguments.iter().find_map(|value| {
            if let Value::Object(object) = value { Some(object.process.host) } else { None }
        });
        let required = of_object.or(Some(origin.host).filter(|&host| host != 0 && component.is_none()));
        let host = required.or_else(|| {
            [origin.host].into_iter().chain((1..roster.len()).map(|host| host as u16)).find(is_able)
        });
        let host = host.context("no host has its component")?;
        let demand = Demand::Call {
            call: *call,
            arguments: for_host(arguments, host)?,
            ticket: None,
            pid: if host == origin.host { origin.pid } else { 0 },
        };
        self.courier.send(host, demand, self.courier.deadline())
    }
}
