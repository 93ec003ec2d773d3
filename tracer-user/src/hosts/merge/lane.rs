//! One host's records, which stay as they came until their turn.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use pltrace_monitor::{EventId, Object, Spec, Time, Value};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::hosts::roster::Peer;
use crate::hosts::wire::{Header, Plain, Record, object_on_host, on_host};

#[derive(Serialize, Deserialize)]
pub enum Content {
    Event {
        id: EventId,
        pid: u32,
        tid: u32,
        ticket: Option<u64>,
        arguments: SmallVec<[Value; 3]>,
    },
    GapBegins,
    Gap(Option<u64>),
    Death(Object),
    Warning(String),
    /// How its host stands from here on.
    Peer(Box<Peer>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Lane(VecDeque<Part>);

#[derive(Serialize, Deserialize)]
enum Part {
    Records(Records),
    Notice(Time, Content),
}

#[derive(Serialize, Deserialize)]
struct Records {
    bytes: Bytes,
    /// That of the last one taken, and the times that none may lie outside.
    time: Time,
    floor: Time,
    ceiling: Time,
    /// The monitor had got this far when they came, so any earlier event is lost.
    frontier: Time,
}

impl Lane {
    pub fn notify(&mut self, time: Time, notice: Content) {
        self.0.push_back(Part::Notice(time, notice));
    }

    pub fn add(&mut self, bytes: Bytes, header: &Header, floor: Time, frontier: Time) {
        let records =
            Records { bytes, time: header.start, floor, ceiling: header.watermark.max(floor), frontier };
        self.0.extend((!records.bytes.is_empty()).then_some(Part::Records(records)));
    }

    #[inline(always)]
    pub fn next_time(&self) -> Option<Time> {
        Some(match self.0.front()? {
            Part::Notice(time, _) => *time,
            Part::Records(records) => {
                records.after(postcard::from_bytes(&records.bytes).unwrap_or(0)).max(records.frontier)
            }
        })
    }

    #[inline(always)]
    pub fn take(&mut self, host: u16, spec: &Spec) -> Option<Content> {
        let Part::Records(records) = self.0.front_mut()? else {
            let Part::Notice(_, notice) = self.0.pop_front()? else { return None };
            return Some(notice);
        };
        let content = records.take(host, spec);
        if content.is_none() || records.bytes.is_empty() {
            let time = records.after(0).max(records.frontier);
            self.0.pop_front();
            if content.is_none() {
                self.0.push_front(Part::Notice(time, Content::Gap(None)));
            }
        }
        Some(content.unwrap_or_else(|| Content::Warning("it sent a record that makes no sense".into())))
    }
}

impl Records {
    #[inline(always)]
    fn after(&self, nanos: u64) -> Time {
        Time::from_nanos(self.time.nanos.saturating_add_unsigned(nanos)).clamp(self.floor, self.ceiling)
    }

    #[inline(always)]
    fn take(&mut self, host: u16, spec: &Spec) -> Option<Content> {
        let ((nanos, record), mut rest) = postcard::take_from_bytes::<(u64, Record)>(&self.bytes).ok()?;
        let content = match record {
            Record::Event { index, pid, tid, ticket } => {
                let (event, mut arguments) = (spec.input(index)?, SmallVec::new());
                for parameter in &event.parameters {
                    let plain: Plain;
                    (plain, rest) = postcard::take_from_bytes(rest).ok()?;
                    arguments.push(parameter.value_type.admit(on_host(plain.into(), host))?);
                }
                match self.after(nanos) < self.frontier {
                    true => Content::Gap(Some(1)),
                    false => Content::Event { id: event.id, pid, tid, ticket, arguments },
                }
            }
            Record::GapBegins => Content::GapBegins,
            Record::Gap(lost) => Content::Gap(lost),
            Record::Death(object) => Content::Death(object_on_host(object, host)),
            Record::Warning(warning) => Content::Warning(warning.into()),
        };
        self.bytes.advance(self.bytes.len() - rest.len());
        self.time.nanos = self.time.nanos.saturating_add_unsigned(nanos);
        Some(content)
    }
}
