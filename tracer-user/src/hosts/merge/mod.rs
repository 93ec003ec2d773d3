//! Puts all hosts' records in one order, by time and below the least watermark.
//!
//! It reads no clock, and takes the server's stamps for the passing of time. So its result depends on the stream alone, and
//! a replay gives the same.

mod lane;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};

use bytes::Bytes;
use pltrace_monitor::{Spec, Time};
use serde::{Deserialize, Serialize};

pub use self::lane::Content;
use self::lane::Lane;
use super::roster::{Peer, Standing};
use super::wire::{self, Header, Report, Terms};

/// A longer pause of the whole stream is the server's, and counts against no host.
const MAX_STEP_NANOS: i64 = Time::NANOS_PER_SECOND;
/// Two lives of one host that send within this of each other are two tracers.
const TWIN_NANOS: i64 = 2 * Time::NANOS_PER_SECOND;
const REVIEW_NANOS: i64 = 100_000_000;
/// Once so much has come in while one host holds it back, that host is silent.
const MAX_BACKLOG_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Default)]
pub struct Rules {
    pub terms: Terms,
    pub max_skew: Time,
    pub silence: Time,
    pub forget: Time,
}

#[derive(Serialize, Deserialize)]
pub struct Item {
    pub time: Time,
    pub host: u16,
    pub content: Content,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Merge {
    /// The first stands for all: it is silent while no order can be trusted.
    hosts: Vec<Host>,
    numbers: HashMap<String, u16>,
    /// Those of the hosts that are present.
    watermarks: BTreeSet<(Time, u16)>,
    /// Nothing earlier is still to come.
    pub frontier: Time,
    /// The time of each lane's next item.
    heads: BinaryHeap<Reverse<(Time, u16)>>,
    /// The server's last stamp, and the time for which the stream has flowed.
    stored: Time,
    age: i64,
    reviewed: i64,
    backlog: u64,
    /// The time of the last event whose thread waits.
    pub awaited: Time,
    #[serde(skip)]
    pub has_new_peers: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Host {
    peer: Peer,
    life: Time,
    /// Its life before that, and the stream's age when each of the two last sent a batch.
    earlier_life: Time,
    lives_heard: [i64; 2],
    is_refused: bool,
    next_number: u64,
    events: u64,
    watermark: Time,
    /// The stream's age when it last kept up.
    heard: i64,
    /// When the server stored its last batch, and the least and the most that its clock is ahead of the server's.
    stored: Time,
    offset: Option<(i64, i64)>,
    lane: Lane,
    /// The time of the last thing in its lane.
    last: Time,
    reports: BTreeMap<u64, Report>,
    reported: u64,
}

impl Merge {
    pub fn add(&mut self, name: &str, stored: Time, bytes: Bytes, rules: &Rules) {
        self.age += stored.nanos.saturating_sub(self.stored.nanos).clamp(0, MAX_STEP_NANOS);
        (self.stored, self.backlog) = (stored, self.backlog + bytes.len() as u64);
        let parsed = postcard::take_from_bytes::<(Terms, Header)>(&bytes)
            .ok()
            .filter(|((terms, _), _)| *terms == rules.terms);
        match (self.number(name), parsed) {
            (0, _) => self.notify(0, Content::Gap(None)),
            (number, None) => {
                self.refuse(number, "it has another spec, `sample`, `shares` or version of pltrace")
            }
            // It would take the monitor's time with it, and leave all others behind.
            (number, Some(((_, header), _)))
                if header.watermark.max(header.start).nanos.saturating_sub(stored.nanos)
                    > rules.silence.nanos =>
            {
                self.refuse(number, "its clock is far ahead of the server's")
            }
            (number, Some(((_, header), records))) => {
                self.add_batch(number, &header, bytes.slice_ref(records))
            }
        }
        if self.age - self.reviewed >= REVIEW_NANOS || self.backlog > MAX_BACKLOG_BYTES {
            self.reviewed = self.age;
            self.review_silence(rules);
            self.review_clocks(rules);
        }
        // With no host left to wait for, all that has come can go.
        let last = || {
            self.hosts
                .iter()
                .map(|host| Time::from_nanos(host.last.nanos.saturating_add(rules.max_skew.nanos + 1)))
                .max()
        };
        let least = self.watermarks.first().map(|&(least, _)| least).or_else(last).unwrap_or_default();
        if least > self.frontier {
            (self.frontier, self.backlog) = (least, 0);
        }
    }

    fn refuse(&mut self, number: u16, reason: &str) {
        let host = &mut self.hosts[usize::from(number)];
        host.heard = self.age;
        if !std::mem::replace(&mut host.is_refused, true) {
            self.notify(number, Content::Warning(format!("{reason}, so its events are missed")));
        }
        self.change(number, Standing::Silent, "");
    }

    /// Zero if it can have none.
    fn number(&mut self, name: &str) -> u16 {
        self.hosts.resize_with(self.hosts.len().max(1), Host::default);
        if let Some(&known) = self.numbers.get(name) {
            return known;
        }
        let Some(number) = u16::try_from(self.hosts.len()).ok().filter(|_| wire::is_name(name, true)) else {
            self.notify(
                0,
                Content::Warning(
                    "a host has an invalid name, or is one too many, so its events are missed".into(),
                ),
            );
            return 0;
        };
        self.hosts.push(Host { peer: Peer { name: name.into(), ..Peer::default() }, ..Host::default() });
        self.numbers.insert(name.into(), number);
        number
    }

    fn add_batch(&mut self, number: u16, header: &Header, records: Bytes) {
        let host = &mut self.hosts[usize::from(number)];
        let is_known = host.life != Time::default();
        if let Some(own) =
            [host.life, host.earlier_life].iter().position(|&life| is_known && life == header.life)
        {
            host.lives_heard[own] = self.age;
            if self.age - host.lives_heard[1 - own] < TWIN_NANOS {
                return self.refuse(number, "two tracers have this name");
            }
        }
        let (is_new, earlier) = (host.life != header.life, std::mem::replace(&mut host.life, header.life));
        host.is_refused = false;
        if is_new {
            (host.earlier_life, host.lives_heard) = (earlier, [self.age, -TWIN_NANOS]);
        }
        if !is_new && header.number < host.next_number {
            return;
        }
        let (expected, before) =
            (if is_new { (0, 0) } else { (host.next_number, host.events) }, host.peer.standing);
        let measured =
            header.round_trip.filter(|&(batch, ..)| !is_new && batch.wrapping_add(1) == host.next_number);
        let ahead = |time: Time| time.nanos.saturating_sub(host.stored.nanos);
        host.offset = measured
            .map(|(_, sent, answered)| (ahead(sent), ahead(answered)))
            .or(host.offset.filter(|_| !is_new));
        // After its clock has stepped back, its stamps stay ahead until that has caught up.
        let stamped = header.watermark.nanos.saturating_sub(self.stored.nanos);
        host.offset = host.offset.map(|(least, most)| (least.max(stamped), most.max(stamped)));
        (host.next_number, host.events, host.stored) = (
            header.number.saturating_add(1),
            header.events_before.saturating_add(header.events),
            self.stored,
        );
        let mut rest = &header.reports[..];
        while let Ok((report, later)) = postcard::take_from_bytes::<Report>(rest) {
            host.reports.insert(report.ticket, report);
            rest = later;
        }
        host.reported = header.reported;
        self.has_new_peers |=
            std::mem::replace(&mut host.peer.keeps_objects, header.keeps_objects) != header.keeps_objects;
        if is_new {
            (host.peer.plays, host.peer.patience, host.heard) =
                (header.plays.clone(), header.patience, self.age);
            // Its programs have run unseen since its last life, or for all that is known, since they started.
            if header.joined_late || is_known {
                self.change(
                    number,
                    Standing::Silent,
                    if before == Standing::Present { "its tracer has started again" } else { "" },
                );
                self.miss_until(number, header.start, None);
            }
        }
        if header.number != expected.0 {
            self.notify(number, Content::Warning("some of its batches were never read".into()));
            // Those from before the monitor knew of it may have been checked by an earlier one.
            let lost =
                Some(header.events_before.saturating_sub(expected.1)).filter(|&lost| lost > 0 && is_known);
            self.miss_until(number, header.start, lost);
        }
        let keeps_up = header.watermark > self.frontier;
        if is_new || keeps_up {
            self.change(
                number,
                Standing::Present,
                if before == Standing::Silent { "it is back" } else { "" },
            );
        }

        let (frontier, host) = (self.frontier, &mut self.hosts[usize::from(number)]);
        // Its clock may have stepped back.
        let (was_empty, floor) = (host.lane.next_time().is_none(), host.watermark);
        host.lane.add(records, header, floor, frontier);
        self.heads.extend(host.lane.next_time().filter(|_| was_empty).map(|time| Reverse((time, number))));
        let watermark = header.watermark.max(floor);
        if self.watermarks.remove(&(std::mem::replace(&mut host.watermark, watermark), number)) {
            self.watermarks.insert((watermark, number));
        }
        (host.last, host.heard) = (host.last.max(watermark), if keeps_up { self.age } else { host.heard });
        self.awaited = self.awaited.max(header.awaited.unwrap_or_default().min(watermark));
        if header.is_last {
            self.change(number, Standing::Silent, "its tracer has detached, so its events are missed");
        }
    }

    fn miss_until(&mut self, number: u16, end: Time, lost: Option<u64>) {
        self.notify(number, Content::GapBegins);
        let host = &mut self.hosts[usize::from(number)];
        host.last = host.last.max(end);
        self.notify(number, Content::Gap(lost));
    }

    fn change(&mut self, number: u16, standing: Standing, warning: &str) {
        let host = &mut self.hosts[usize::from(number)];
        if std::mem::replace(&mut host.peer.standing, standing) == standing {
            return;
        }
        match standing {
            Standing::Present => self.watermarks.insert((host.watermark, number)),
            _ => self.watermarks.remove(&(host.watermark, number)),
        };
        let peer = Content::Peer(host.peer.clone().into());
        (!warning.is_empty()).then(|| self.notify(number, Content::Warning(warning.into())));
        self.notify(number, peer);
        self.has_new_peers = true;
    }

    /// It comes after all that the host has sent so far.
    fn notify(&mut self, number: u16, notice: Content) {
        let host = &mut self.hosts[usize::from(number)];
        host.last = host.last.max(self.frontier);
        self.heads.extend(host.lane.next_time().is_none().then_some(Reverse((host.last, number))));
        host.lane.notify(host.last, notice);
    }

    fn review_silence(&mut self, rules: &Rules) {
        let laggard =
            self.watermarks.first().filter(|_| self.backlog > MAX_BACKLOG_BYTES).map(|&(_, number)| number);
        for number in 1..=(self.hosts.len() - 1) as u16 {
            let host = &self.hosts[usize::from(number)];
            match (host.peer.standing, self.age - host.heard) {
                (Standing::Present, quiet) if quiet > rules.silence.nanos || laggard == Some(number) => self
                    .change(
                        number,
                        Standing::Silent,
                        "it is silent or far behind, so the others go on without it",
                    ),
                (Standing::Silent, quiet) if quiet > rules.forget.nanos => {
                    self.change(number, Standing::Gone, "it has not come back, and is no longer expected")
                }
                _ => {}
            }
        }
    }

    /// A round trip can only prove that two clocks differ, and not that they agree.
    fn review_clocks(&mut self, rules: &Rules) {
        let present = self.hosts.iter().filter(|host| host.peer.standing == Standing::Present);
        let offsets = present.filter_map(|host| Some((host.offset?, &host.peer.name)));
        let (fastest, slowest) = (
            offsets.clone().max_by_key(|((least, _), _)| *least),
            offsets.min_by_key(|((_, most), _)| *most),
        );
        let warning = fastest.zip(slowest).and_then(|(((least, _), fast), ((_, most), slow))| {
            let skew = Time::from_nanos(least.saturating_sub(most));
            (skew > rules.max_skew).then(|| format!("the clock of {fast} is at least {skew} s ahead of that of {slow}, which is more than `max_skew`"))
        });
        match warning {
            Some(warning) => self.change(0, Standing::Silent, &warning),
            None => self.change(0, Standing::Gone, "the hosts' clocks are within `max_skew` again"),
        }
    }

    #[inline(always)]
    pub fn next_time(&self) -> Option<Time> {
        self.heads.peek().map(|&Reverse((time, _))| time).filter(|&time| time < self.frontier)
    }

    /// The item of [`Self::next_time`].
    #[inline(always)]
    pub fn take(&mut self, spec: &Spec) -> Option<Item> {
        let mut head = self.heads.peek_mut()?;
        let Reverse((time, host)) = *head;
        let lane = &mut self.hosts[usize::from(host)].lane;
        let content = lane.take(host, spec)?;
        match lane.next_time() {
            Some(next) => head.0.0 = next.max(time),
            None => _ = PeekMut::pop(head),
        }
        Some(Item { time, host, content })
    }

    /// Nothing while it may still come. One that never will is empty.
    pub fn take_report(&mut self, host: u16, ticket: u64) -> Option<Report> {
        let host = &mut self.hosts[usize::from(host)];
        let is_over = ticket < host.reported || host.peer.standing != Standing::Present;
        host.reports.remove(&ticket).or_else(|| is_over.then(Report::default))
    }

    /// Those of events that were lost.
    pub fn drop_reports_before(&mut self, host: u16, ticket: u64) {
        self.hosts[usize::from(host)].reports.extract_if(..ticket, |_, _| true).for_each(drop);
    }

    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.hosts.iter().map(|host| &host.peer)
    }
}
