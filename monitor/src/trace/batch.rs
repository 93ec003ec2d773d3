//! A run of inputs, kept in flat arrays.

use pltrace_evaluator::{Time, Value};

use crate::{Answer, Event, EventId, Input, Stamp};

/// Some inputs, in order.
#[derive(Default)]
pub struct Batch {
    /// These two are reused from batch to batch; only the first `length` and `used` belong to this one.
    entries: Vec<Entry>,
    arguments: Vec<Value>,
    length: usize,
    used: usize,
    others: Vec<Input<'static>>,
    answers: Vec<Answer>,
    warnings: Vec<String>,
    /// The time of the last input. One without a stamp keeps it.
    pub(super) time: Time,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Entry {
    pub stamp: Stamp,
    /// An event's id, or [`FIRST_OTHER`] plus a position among the other inputs.
    pub kind: u32,
    /// Where its arguments start.
    pub start: usize,
    pub count: u32,
}

/// The most arguments that a reader of plain lines takes.
pub(super) const PLAIN_ARGUMENTS: usize = 7;

/// Room for one event, with the last stamp's time.
pub(super) struct PlainEvent<'a> {
    pub entry: &'a mut Entry,
    pub arguments: &'a mut [Value; PLAIN_ARGUMENTS],
}

const FIRST_OTHER: u32 = 1 << 31;
const FIRST_ANSWER: u32 = 3 << 30;

impl Batch {
    /// Enough for a monitor to overlap cache misses, few enough to stay in cache. One line can add more.
    pub(crate) const CAPACITY: usize = 256;

    pub fn inputs(&self) -> impl Iterator<Item = Input<'_>> {
        (0..self.length).map(|position| self.input(position))
    }

    /// What the reader noticed that may make the verdict differ from the one intended.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.warnings.iter().map(String::as_str)
    }

    #[inline(always)]
    pub(crate) fn input(&self, position: usize) -> Input<'_> {
        let Entry { stamp, kind, start, count } = self.entries[position];
        if let Some(other) = kind.checked_sub(FIRST_OTHER) {
            return kind.checked_sub(FIRST_ANSWER).map_or_else(
                || self.others[other as usize],
                |answer| Input::Answer(stamp.time, &self.answers[answer as usize]),
            );
        }
        Input::Event(Event {
            id: EventId(kind),
            arguments: &self.arguments[start..][..count as usize],
            stamp,
        })
    }

    #[inline(always)]
    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries[..self.length]
    }

    #[inline(always)]
    pub(crate) fn all_arguments(&self) -> &[Value] {
        &self.arguments
    }

    pub fn clear(&mut self) {
        self.others.clear();
        self.answers.clear();
        self.warnings.clear();
        (self.length, self.used) = (0, 0);
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0 && self.warnings.is_empty()
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.length < Self::CAPACITY
    }

    /// The event must have as many arguments as its declaration.
    #[inline(always)]
    pub fn add(&mut self, &Event { id, arguments, stamp }: &Event) {
        for (place, value) in self.arguments(arguments.len()).iter_mut().zip(arguments) {
            place.assign(value);
        }
        self.time = stamp.time;
        self.push_event(id, arguments.len(), [stamp.pid, stamp.tid]);
    }

    /// The places for the next event's arguments.
    #[inline(always)]
    pub(super) fn arguments(&mut self, count: usize) -> &mut [Value] {
        let end = self.used + count;
        if self.arguments.len() < end {
            self.grow(end);
        }
        &mut self.arguments[self.used..end]
    }

    #[cold]
    fn grow(&mut self, arguments: usize) {
        self.arguments.resize(arguments, Value::Null);
    }

    /// Adds the event whose `count` arguments have been filled in.
    #[inline(always)]
    pub(super) fn push_event(&mut self, id: EventId, count: usize, [pid, tid]: [u32; 2]) {
        let stamp = Stamp { time: self.time, pid, tid };
        let entry = Entry { stamp, kind: id.0, start: self.used, count: count as u32 };
        match self.entries.get_mut(self.length) {
            Some(place) => *place = entry,
            None => self.entries.push(entry),
        }
        (self.length, self.used) = (self.length + 1, self.used + count);
    }

    /// Adds events for as long as there is room and `read` fills one in. Returns how many.
    #[inline(always)]
    pub(super) fn extend_plainly(&mut self, mut read: impl FnMut(PlainEvent) -> Option<()>) -> usize {
        let (room, mut time, mut start) = (Self::CAPACITY.saturating_sub(self.length), self.time, self.used);
        self.entries.resize(self.entries.len().max(Self::CAPACITY), Entry::default());
        self.arguments(room * PLAIN_ARGUMENTS);
        let entries = self.entries[self.length..][..room].iter_mut();
        for (entry, arguments) in entries.zip(self.arguments[start..].as_chunks_mut().0) {
            (entry.stamp, entry.start) = (Stamp { time, pid: 0, tid: 0 }, start);
            if read(PlainEvent { entry, arguments }).is_none() {
                break;
            }
            (time, start) = (entry.stamp.time, start + PLAIN_ARGUMENTS);
        }
        let added = (start - self.used) / PLAIN_ARGUMENTS;
        (self.length, self.used, self.time) = (self.length + added, start, time);
        added
    }

    pub(super) fn push(&mut self, input: Input<'static>) {
        self.push_event(EventId(FIRST_OTHER + self.others.len() as u32), 0, [0; 2]);
        self.others.push(input);
    }

    pub(super) fn push_answer(&mut self, answer: Answer) {
        self.push_event(EventId(FIRST_ANSWER + self.answers.len() as u32), 0, [0; 2]);
        self.answers.push(answer);
    }

    pub(super) fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }
}
