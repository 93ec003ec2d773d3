//! Gathers one share's records into batches.

use std::collections::BTreeSet;

use pltrace_monitor::{Event, Time};

use super::stream::Publisher;
use super::wire::{self, Header, Plain, Record, Report, Terms};

const BATCH_BYTES: usize = 256 << 10;
/// With a full batch, a larger record would pass what a server takes by default.
const MAX_RECORD_BYTES: usize = 700 << 10;
/// A batch goes this often even if it is empty, since the other hosts' events wait for its watermark.
const BEAT_NANOS: i64 = 200_000_000;

pub struct Outbox {
    pub publisher: Publisher,
    terms: Terms,
    /// That of the batch which is being filled.
    pub header: Header,
    records: Vec<u8>,
    reports: Vec<u8>,
    /// The most bytes that may wait for the server, and whether that many do.
    room: (usize, bool),
    /// There is a gap that has yet to be written, since a time and of so many events as far as that is known.
    missed: Option<(Time, u64)>,
    /// The events that found no room.
    pub dropped: u64,
    /// By the clock that does not step.
    next_beat: Time,
    /// A batch is due as soon as the watermark has passed one of these.
    pub hurries: BTreeSet<Time>,
}

impl Outbox {
    pub fn new(publisher: Publisher, terms: Terms, room: usize) -> Self {
        let (header, records, reports, missed, dropped, next_beat, hurries) = Default::default();
        Self {
            publisher,
            terms,
            header,
            records,
            reports,
            room: (room, false),
            missed,
            dropped,
            next_beat,
            hurries,
        }
    }

    /// Returns whether there was room for it.
    #[inline(always)]
    pub fn event(
        &mut self,
        &Event { id, arguments, stamp }: &Event,
        time: Time,
        ticket: Option<u64>,
    ) -> bool {
        if !self.room.1 {
            self.write_gap(time);
            let (length, before) = (self.records.len(), self.header.watermark);
            self.write(time, &Record::Event { index: id.index(), pid: stamp.pid, tid: stamp.tid, ticket });
            arguments.iter().for_each(|value| wire::append(&mut self.records, &Plain::from(value)));
            if self.records.len() - length <= MAX_RECORD_BYTES {
                self.header.events += 1;
                self.seal_if_full();
                return true;
            }
            self.records.truncate(length);
            self.header.watermark = before;
        }
        self.dropped += 1;
        self.gap(time, Some(1));
        false
    }

    /// It lasts until whatever is written next.
    pub fn gap(&mut self, since: Time, lost: Option<u64>) {
        self.missed.get_or_insert((since, 0)).1 += lost.unwrap_or_default();
    }

    /// One that the verdict can do without.
    pub fn other(&mut self, time: Time, record: &Record) {
        if !self.room.1 {
            // While a gap is open, time must not move past its start.
            self.write(self.missed.map_or(time, |(since, _)| since.min(time)), record);
            self.seal_if_full();
        }
    }

    pub fn report(&mut self, report: &Report) {
        wire::append(&mut self.reports, report);
        self.seal_if_full();
    }

    /// A thread waits for the answer to an event of this time.
    pub fn hurry(&mut self, time: Time) {
        self.header.awaited = self.header.awaited.max(Some(time));
        self.hurries.insert(time);
    }

    #[inline(always)]
    fn write_gap(&mut self, until: Time) {
        if let Some((since, lost)) = self.missed.take() {
            self.write(since, &Record::GapBegins);
            self.write(until, &Record::Gap(Some(lost).filter(|&lost| lost > 0)));
        }
    }

    #[inline(always)]
    fn write(&mut self, time: Time, record: &Record) {
        let since = time.nanos.saturating_sub(self.header.watermark.nanos).max(0);
        self.header.watermark.nanos += since;
        wire::append(&mut self.records, &(since as u64, record));
    }

    #[inline(always)]
    fn seal_if_full(&mut self) {
        if self.records.len() + self.reports.len() >= BATCH_BYTES && self.missed.is_none() {
            self.seal(self.header.watermark);
        }
    }

    /// Sends what it has if that is due, unless the last batch is still on its way. `reported` is as in the header.
    pub fn tend(&mut self, (now, watermark): (Time, Time), reported: u64) {
        let is_hurried = self.hurries.first().is_some_and(|&due| due < watermark);
        let is_due = is_hurried || self.header.number == 0 || now >= self.next_beat;
        if is_due || self.room.1 {
            let waiting = self.publisher.backlog().bytes;
            self.room.1 = waiting >= self.room.0;
            if is_due && waiting == 0 {
                (self.header.reported, self.next_beat) = (reported, Time::from_nanos(now.nanos + BEAT_NANOS));
                self.seal(watermark);
            }
        }
    }

    #[inline(never)]
    pub fn seal(&mut self, watermark: Time) {
        self.write_gap(watermark);
        let (header, backlog) = (&mut self.header, self.publisher.backlog());
        (header.watermark, header.reports) =
            (header.watermark.max(watermark), std::mem::take(&mut self.reports).into());
        header.round_trip = backlog.round_trip;
        let mut batch = wire::encode(&(self.terms, &*header));
        batch.append(&mut self.records);
        self.room.1 = backlog.bytes + batch.len() >= self.room.0;
        drop(backlog);
        self.publisher.add(header.number, batch.into());
        self.hurries = self.hurries.split_off(&header.watermark);
        header.events_before += std::mem::take(&mut header.events);
        (header.number, header.start, header.awaited) = (header.number + 1, header.watermark, None);
    }
}
