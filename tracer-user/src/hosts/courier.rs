//! Takes a monitor's orders to the hosts, and stands for the threads that wait there.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use pltrace_monitor::{Effect, Spec, Time, Value};
use tokio::sync::oneshot;

use super::link::{Link, PAUSE};
use super::roster::{Origin, Peer, Roster};
use super::wire::{self, Demand, Flat, Order, Reply, Terms, on_host};
use crate::boundary::{Outcome, Waiting};
use crate::clock;
use crate::pool::TOO_LATE;

/// An order is sent again if there is no reply within this.
const RESEND: Duration = Duration::from_millis(500);

pub struct Courier {
    pub spec: Spec,
    pub roster: Roster,
    link: Link,
    terms: Terms,
    next_id: Cell<u128>,
    /// Each order that is on its way has a share.
    underway: Arc<()>,
}

pub struct Request {
    host: u16,
    reply: oneshot::Receiver<Reply>,
}

pub struct RemoteThread {
    courier: Rc<Courier>,
    origin: Origin,
    peer: Peer,
    ticket: u64,
    deadline: Time,
    effects: Vec<(Effect, Vec<Flat>)>,
    request: Option<Request>,
}

/// The values as that host knows them.
pub fn for_host(values: &[Value], host: u16) -> Result<Vec<Flat>> {
    let is_foreign = |value: &Value| matches!(value, Value::Object(object) if object.process.host != host);
    ensure!(!values.iter().any(is_foreign), "it was given an object of another host");
    Ok(values.iter().map(|value| Flat(on_host(value.clone(), 0))).collect())
}

pub fn outcome_of((result, nanos): Reply, host: u16) -> (Result<Value, String>, u64) {
    (result.map(|Flat(value)| on_host(value, host)), nanos)
}

impl Courier {
    pub fn new(link: &Link, spec: &Spec, terms: Terms, roster: &Roster) -> Self {
        let first_id = (clock::wall().nanos as u128) << 64 | u128::from(std::process::id()) << 40;
        Self {
            spec: spec.clone(),
            roster: roster.clone(),
            link: link.clone(),
            terms,
            next_id: first_id.into(),
            underway: Arc::default(),
        }
    }

    /// It goes on trying until the order expires, even if the request is dropped.
    pub fn send(&self, host: u16, demand: Demand, expires: Time) -> Result<Request> {
        let subject = self.link.subject(format_args!(
            "orders.{}",
            self.roster.get(host).context("its event comes from no host")?.name
        ));
        let order =
            Order { terms: self.terms, id: self.next_id.replace(self.next_id.get() + 1), expires, demand };
        let (order, (sender, reply)) = (bytes::Bytes::from(wire::encode(&order)), oneshot::channel());
        let (link, underway) = (self.link.clone(), self.underway.clone());
        self.link.runtime.spawn(async move {
            while clock::wall() < expires {
                match tokio::time::timeout(RESEND, link.client.request(subject.clone(), order.clone())).await
                {
                    Ok(Ok(message)) => {
                        _ = postcard::from_bytes(&message.payload).map(|reply| sender.send(reply));
                        break;
                    }
                    Ok(Err(_)) => tokio::time::sleep(PAUSE).await,
                    Err(_) => {}
                }
            }
            drop(underway);
            link.pools.ring();
        });
        Ok(Request { host, reply })
    }

    pub fn is_idle(&self) -> bool {
        Arc::strong_count(&self.underway) == 1
    }

    /// The time limit from now.
    pub fn deadline(&self) -> Time {
        Time::from_nanos(clock::wall().nanos.saturating_add(self.link.pools.patience.nanos))
    }

    pub fn thread(self: &Rc<Self>, origin: Origin, time: Time, ticket: u64) -> Box<dyn Waiting> {
        let peer = self.roster.get(origin.host).unwrap_or_default();
        let deadline = Time::from_nanos(time.nanos.saturating_add(peer.patience.nanos));
        Box::new(RemoteThread {
            courier: self.clone(),
            origin,
            peer,
            ticket,
            deadline,
            effects: Vec::new(),
            request: None,
        })
    }
}

impl Request {
    pub fn poll(&mut self) -> Option<Outcome> {
        let (result, nanos) = match self.reply.try_recv() {
            Ok(reply) => outcome_of(reply, self.host),
            Err(oneshot::error::TryRecvError::Empty) => return None,
            Err(_) => (Err("its host did not answer within the time limit".into()), 0),
        };
        Some((result.map_err(|reason| anyhow!(reason)), nanos))
    }
}

impl Waiting for RemoteThread {
    fn enforce(&mut self, effect: Effect, arguments: &[Value]) -> Result<()> {
        for_host(arguments, self.origin.host).map(|arguments| self.effects.push((effect, arguments)))
    }

    /// Only its host can tell whether that came in time, and says so in its own events.
    fn release(self: Box<Self>) -> Result<()> {
        match self.is_gone() {
            true => Ok(()),
            false => self
                .courier
                .send(
                    self.origin.host,
                    Demand::Release { ticket: self.ticket, effects: self.effects },
                    self.deadline,
                )
                .map(drop),
        }
    }

    fn pid(&self) -> u32 {
        self.origin.pid
    }

    fn is_gone(&self) -> bool {
        clock::wall() >= self.deadline
    }

    fn can_make(&self, call: u32) -> bool {
        self.courier
            .spec
            .call(call)
            .side
            .as_ref()
            .is_some_and(|side| self.peer.plays(side.component.as_deref()))
    }

    fn start(&mut self, call: u32, arguments: &[Value]) -> Result<()> {
        ensure!(!self.is_gone(), TOO_LATE);
        let (Origin { host, pid, .. }, ticket) = (self.origin, Some(self.ticket));
        self.request = Some(self.courier.send(
            host,
            Demand::Call { call, arguments: for_host(arguments, host)?, ticket, pid },
            self.deadline,
        )?);
        Ok(())
    }

    fn poll(&mut self) -> Option<Outcome> {
        self.request.as_mut()?.poll()
    }
}
