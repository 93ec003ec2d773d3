//! Sends a host's events to the monitors, and holds the threads that wait for them.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroU32;
use std::time::Instant;

use anyhow::Result;
use async_nats::Message;
use pltrace_monitor::{Event, EventId, Input, Object, Share, Spec, Time};
use tokio::sync::mpsc;

use super::link::{Link, PATIENCE, PAUSE};
use super::orders::{Orders, reply_of};
use super::outbox::Outbox;
use super::stream::Publisher;
use super::wire::{self, Header, Plays, Record, Report};
use crate::boundary::{Boundary, Waiting};
use crate::clock;
use crate::live::{Destination, Pace};
use crate::order::Released;
use crate::pool::{Pools, TOO_LATE};
use crate::report::console;
use crate::service::{Figures, Nats, Task, Waits, Watcher};

/// A monitor that says nothing of a JVM's objects keeps them alive no longer than this.
const KEEPING_NANOS: i64 = 60 * Time::NANOS_PER_SECOND;
/// The wall clock counts as having stepped if it is off by more than this.
const STEP_NANOS: i64 = 10_000;
const MAX_WARNINGS: usize = 1000;

pub struct Tracer {
    pub(super) spec: Spec,
    pub(super) link: Link,
    pub(super) boundary: Boundary,
    pub(super) orders: Orders,
    plays: Plays,
    /// By share.
    outboxes: Vec<Outbox>,
    /// By event, the argument that picks its share, if it goes to only one.
    keys: BTreeMap<EventId, Option<usize>>,
    hurries: mpsc::Receiver<Message>,
    /// By ticket, and so by time.
    pub(super) waiting: BTreeMap<u64, Held>,
    /// Those of them that are on their shortcuts.
    unreported: Vec<u64>,
    next_ticket: u64,
    /// By share: of the objects that were sent before a time, it needs only these.
    pub(super) kept: Vec<(Time, Vec<Object>)>,
    keeps_objects: Cell<bool>,
    /// How far the wall clock has stepped from that of the events.
    pub(super) shift: i64,
    watermark: Time,
    pace: Pace,
    events: u64,
    /// On their way to the tracer.
    lost: u64,
    pub(super) waits: Waits,
    warned: HashSet<String>,
}

pub(super) struct Held {
    /// It is taken out when it is released.
    pub thread: Option<Box<dyn Waiting>>,
    pub event: EventId,
    pub time: Time,
    share: usize,
}

impl Tracer {
    pub fn new(task: &Task, settings: &Nats, pools: &Pools) -> Result<Self> {
        let (link, terms, shares) =
            (Link::open(task, settings, pools)?, wire::terms(task), task.entry.shares.get());
        let room = ((task.entry.buffer as usize) << 20) / shares as usize;
        Ok(Self {
            spec: task.spec.clone(),
            boundary: Boundary::system_side(&task.spec, pools),
            orders: Orders::new(&link, terms, &task.spec)?,
            plays: task.entry.target.is_none().then(|| task.entry.components.keys().cloned().collect()),
            outboxes: (0..shares)
                .map(|share| Outbox::new(Publisher::start(&link, share, &settings.host), terms, room))
                .collect(),
            keys: if shares == 1 {
                BTreeMap::new()
            } else {
                task.spec.partition().map_err(|mistake| task.spec.refuse(mistake))?
            },
            hurries: link.listen(link.subject("hurry"))?,
            link,
            waiting: BTreeMap::new(),
            unreported: Vec::new(),
            // So that no ticket of an earlier tracer's is given out again.
            next_ticket: clock::wall().nanos as u64,
            kept: vec![Default::default(); shares as usize],
            keeps_objects: false.into(),
            shift: 0,
            watermark: Time::default(),
            pace: Pace::default(),
            events: 0,
            lost: 0,
            waits: Waits::new(pools.patience),
            warned: HashSet::new(),
        })
    }

    /// Gives the last batches a moment to arrive.
    pub fn finish(self) {
        let start = Instant::now();
        while self.oldest_unsent().is_some() && start.elapsed() < PATIENCE {
            std::thread::sleep(PAUSE / 20);
        }
    }

    fn oldest_unsent(&self) -> Option<Time> {
        self.outboxes.iter().filter_map(|outbox| outbox.publisher.backlog().oldest()).min()
    }

    fn on_the_wall(&self, time: Time) -> Time {
        Time::from_nanos(time.nanos.saturating_add(self.shift))
    }

    fn follow_the_wall(&mut self) {
        let (before, wall, after) = (clock::now().nanos, clock::wall().nanos, clock::now().nanos);
        if !(wall - after - STEP_NANOS..=wall - before + STEP_NANOS).contains(&self.shift) {
            self.shift = self.shift.clamp(wall - after, wall - before);
        }
    }

    #[inline(always)]
    fn forward(&mut self, event: &Event, thread: Option<Box<dyn Waiting>>) {
        let declared = self.spec.event_type(event.id);
        if !declared.is_declared || declared.leaves_out(event.arguments) {
            return;
        }
        self.events += 1;
        self.orders.note(event.stamp);
        let (time, count, has_shortcut) =
            (self.on_the_wall(event.stamp.time), self.outboxes.len(), declared.shortcut.is_some());
        let own = self
            .keys
            .get(&event.id)
            .map_or(Some(0), |key| Share(NonZeroU32::new(count as u32)?).part_of(&event.arguments[(*key)?]));
        let (share, ticket) = (own.unwrap_or_default() as usize, thread.as_ref().map(|_| self.next_ticket));
        self.outboxes[1..]
            .iter_mut()
            .filter(|_| own.is_none())
            .for_each(|outbox| _ = outbox.event(event, time, None));
        if let (true, Some(ticket)) = (self.outboxes[share].event(event, time, ticket), ticket) {
            self.next_ticket += 1;
            self.waiting.insert(ticket, Held { thread, event: event.id, time: event.stamp.time, share });
            if has_shortcut { self.unreported.push(ticket) } else { self.outboxes[share].hurry(time) }
        }
    }

    fn send_reports(&mut self) {
        for ticket in std::mem::take(&mut self.unreported) {
            let Some(Held { thread: Some(thread), share, time, .. }) = self.waiting.get_mut(&ticket) else {
                continue;
            };
            if !thread.is_ready() {
                self.unreported.push(ticket);
                continue;
            }
            let mut report = Report {
                ticket,
                answers: Vec::new(),
                has_enforced: thread.has_enforced(),
                waits: !thread.has_gone_on(),
            };
            for call in self.spec.interventions().iter().filter_map(|intervention| intervention.effect.call())
            {
                report.answers.extend(
                    std::iter::from_fn(|| thread.take_answer(call)).map(|outcome| (call, reply_of(outcome))),
                );
            }
            let outbox = &mut self.outboxes[*share];
            outbox.report(&report);
            if report.waits {
                outbox.hurry(Time::from_nanos(time.nanos + self.shift))
            } else {
                _ = self.waiting.remove(&ticket)
            }
        }
    }

    /// The gap comes before whatever those threads go on to do.
    #[inline(always)]
    fn give_up_before(&mut self, time: Time) {
        let latest = time.nanos.saturating_sub(self.boundary.patience.nanos);
        if self.waiting.first_key_value().is_some_and(|(_, held)| held.time.nanos <= latest) {
            self.send_reports();
            while let Some(overdue) =
                self.waiting.first_entry().filter(|first| first.get().time.nanos <= latest)
            {
                let held = overdue.remove();
                self.fail_to_answer(&held, TOO_LATE);
            }
        }
    }

    #[cold]
    pub(super) fn fail_to_answer(&mut self, held: &Held, reason: &str) {
        self.waits.add(held.time);
        self.fail(&format!("`{}` was not answered: {reason}", self.spec.event_type(held.event).name));
    }

    /// The program has not done what the rules take it to have done.
    pub(super) fn fail(&mut self, reason: &str) {
        self.warn(reason);
        self.gap(self.watermark, None);
    }

    fn gap(&mut self, since: Time, lost: Option<u64>) {
        let since = self.on_the_wall(since);
        self.lost += lost.unwrap_or_default();
        self.outboxes.iter_mut().for_each(|outbox| outbox.gap(since, lost));
    }

    pub(super) fn warn(&mut self, warning: &str) {
        if self.warned.len() < MAX_WARNINGS && self.warned.insert(warning.into()) {
            console::warning(warning);
            self.outboxes
                .iter_mut()
                .for_each(|outbox| outbox.other(Time::default(), &Record::Warning(warning)));
        }
    }

    fn take_hurries(&mut self) {
        const MAX_HURRIES: usize = 1 << 12;
        while let Ok(message) = self.hurries.try_recv() {
            if let Ok((share, due)) = postcard::from_bytes::<(usize, Time)>(&message.payload)
                && let Some(outbox) = self.outboxes.get_mut(share)
                && due >= outbox.header.start
                && due.nanos - clock::wall().nanos < self.boundary.patience.nanos
                && outbox.hurries.len() < MAX_HURRIES
            {
                outbox.hurries.insert(due);
            }
        }
    }
}

impl Destination for Tracer {
    #[inline(always)]
    fn take(&mut self, released: Released) -> bool {
        match released {
            Released::Input(Input::Event(event)) => {
                self.give_up_before(event.stamp.time);
                self.forward(&event, None);
            }
            Released::Blocking(event, thread) => {
                self.give_up_before(event.stamp.time);
                self.forward(&event, Some(thread));
            }
            Released::Input(Input::Gap(since, lost)) => self.gap(since, lost),
            Released::Input(Input::Death(time, object)) => {
                let time = self.on_the_wall(time);
                self.outboxes.iter_mut().for_each(|outbox| outbox.other(time, &Record::Death(object)));
            }
            Released::Input(Input::Time(time)) => {
                self.give_up_before(time);
                self.watermark = time;
            }
            Released::Input(_) => {}
            Released::Servant(servant) => self.boundary.servants.push(servant),
            Released::Warning(warning) => self.warn(warning),
        }
        true
    }

    fn poll(&mut self) {
        self.send_reports();
        self.obey();
        self.take_hurries();
        let (watermark, reported) =
            (self.on_the_wall(self.watermark), self.unreported.first().copied().unwrap_or(self.next_ticket));
        for outbox in &mut self.outboxes {
            outbox.header.keeps_objects = self.keeps_objects.get();
            outbox.tend((self.watermark, watermark), reported);
        }
    }

    fn tend(&mut self) -> bool {
        self.follow_the_wall();
        self.orders.forget_the_past();
        true
    }

    fn is_idle(&self) -> bool {
        self.orders.is_idle()
    }

    fn is_full(&self) -> bool {
        false
    }

    fn holds_a_thread(&self) -> bool {
        let is_coming = |outbox: &Outbox| {
            outbox.hurries.last().is_some_and(|&due| due >= self.on_the_wall(self.watermark))
        };
        !self.unreported.is_empty() || !self.is_idle() || self.outboxes.iter().any(is_coming)
    }

    fn pace(&mut self) -> &mut Pace {
        &mut self.pace
    }

    fn events(&self) -> u64 {
        self.events
    }

    /// The next batch is always due soon.
    fn next_deadline(&self) -> Option<Time> {
        Some(self.watermark)
    }

    fn needed_objects(&self) -> (Time, Vec<Object>) {
        self.keeps_objects.set(true);
        let before = self
            .kept
            .iter()
            .map(|(before, _)| before.nanos.saturating_sub(self.shift))
            .min()
            .unwrap_or_default();
        let stored = self.kept.iter().flat_map(|(_, objects)| objects.clone()).collect();
        (Time::from_nanos(before.max(clock::now().nanos - KEEPING_NANOS)), stored)
    }
}

impl Watcher for Tracer {
    fn begin(&mut self, joined_late: bool) {
        self.follow_the_wall();
        self.watermark = clock::now();
        let (start, patience) = (self.on_the_wall(self.watermark), self.boundary.patience);
        for outbox in &mut self.outboxes {
            outbox.header = Header {
                life: start,
                start,
                watermark: start,
                plays: self.plays.clone(),
                joined_late,
                patience,
                ..Header::default()
            };
        }
    }

    fn end(&mut self) {
        self.send_reports();
        std::mem::take(&mut self.waiting)
            .values()
            .for_each(|held| self.fail_to_answer(held, "its tracer has detached"));
        let watermark = self.on_the_wall(self.watermark);
        for outbox in &mut self.outboxes {
            (outbox.header.is_last, outbox.header.reported) = (true, self.next_ticket);
            outbox.seal(watermark);
        }
    }

    fn figures(&mut self) -> Figures {
        Figures {
            events: self.events,
            lost: self.lost + self.outboxes.iter().map(|outbox| outbox.dropped).sum::<u64>(),
            lag: Time::from_nanos(clock::now().nanos - self.oldest_unsent().unwrap_or(self.watermark).nanos)
                .as_float(),
            waits: self.waits.clone(),
            doubts: self.link.trouble().into_iter().collect(),
            ..Figures::default()
        }
    }
}
