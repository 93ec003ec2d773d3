//! Merges the sources' events into one order.
//!
//! Each source fills a [`Lane`] and promises, by its watermark, that nothing earlier is still to come.
//! The [`Merger`] releases events in stamp order below the least watermark.

use std::collections::VecDeque;
use std::ops::Range;

use pltrace_monitor::{Event, EventId, Input, Object, Process, Stamp, Time, Value};

use crate::boundary::Waiting;

/// A source whose watermark stands still for this long stops holding the others, and the clocks, back.
pub const STUCK_NANOS: i64 = 5 * Time::NANOS_PER_SECOND;

pub struct Item {
    pub stamp: Stamp,
    /// How many events its source had lost by then.
    pub lost: u64,
    pub content: Content,
}

pub enum Content {
    /// With the place of its arguments among its lane's values.
    Event(EventId, Range<usize>),
    /// The same, with the thread that waits until its rules are done.
    Blocking(EventId, Range<usize>, Box<dyn Waiting>),
    /// One of an agent's own threads, which offers to make calls.
    Servant(Box<dyn Waiting>),
    /// Events may have been missed, for this reason.
    Blind(String),
    /// The same from here on, until sight returns.
    SightEnds(String),
    SightReturns,
    Lost(u64),
    /// Objects that have been collected.
    Deaths(Process, Vec<u64>),
    /// It only carries the count of losses.
    Nothing,
}

impl Content {
    pub fn damaged(pid: u32) -> Self {
        Self::Blind(format!("process {pid} sent a record that makes no sense"))
    }

    pub fn exit(pid: u32, values: &mut Vec<Value>) -> Self {
        values.push(pid.into());
        Self::Event(EventId::EXIT, values.len() - 1..values.len())
    }
}

impl Item {
    pub fn at(time: Time, content: Content) -> Self {
        Self { stamp: Stamp { time, ..Stamp::default() }, lost: 0, content }
    }
}

pub enum Released<'a> {
    Input(Input<'a>),
    Blocking(Event<'a>, Box<dyn Waiting>),
    Servant(Box<dyn Waiting>),
    Warning(&'a str),
}

pub struct Lane {
    items: VecDeque<Item>,
    /// An event's arguments are written here once, and never moved while it is on its way.
    pub values: Vec<Value>,
    /// If this is set, items are only sorted when the watermark is next advanced.
    pub is_unsorted: bool,
    watermark: Time,
    /// When the source last made progress, or none if it has done so since the merger last looked.
    still_since: Option<Time>,
    reported_lost: u64,
}

impl Lane {
    /// Items arrive nearly in order: a thread can be preempted between taking its place and its stamp.
    #[inline(always)]
    pub fn push(&mut self, item: Item) {
        self.still_since = None;
        match self.items.back() {
            Some(last) if last.stamp.time > item.stamp.time && !self.is_unsorted => {
                self.items.insert(
                    self.items.partition_point(|earlier| earlier.stamp.time <= item.stamp.time),
                    item,
                );
            }
            _ => self.items.push_back(item),
        }
    }

    /// [`Self::push`] for an event whose arguments are the last values. It builds the item in its place.
    #[inline(always)]
    pub fn push_event(&mut self, stamp: Stamp, id: EventId, arguments: usize) {
        let item = || Item {
            stamp,
            lost: 0,
            content: Content::Event(id, self.values.len() - arguments..self.values.len()),
        };
        if self.items.len() == self.items.capacity()
            || self.items.back().is_some_and(|last| last.stamp.time > stamp.time) && !self.is_unsorted
        {
            return self.push(item());
        }
        self.items.push_back(item());
        self.still_since = None;
    }

    pub fn push_exit(&mut self, time: Time, pid: u32) {
        let content = Content::exit(pid, &mut self.values);
        self.push(Item { stamp: Stamp { time, pid, tid: pid }, lost: 0, content });
    }

    /// Passes on the plain events at its front, and gives their number unless `take` has had enough.
    #[inline(always)]
    fn release_events(
        &mut self,
        limit: Time,
        time: &mut Time,
        take: &mut impl FnMut(Released) -> bool,
    ) -> Option<usize> {
        let (mut count, mut goes_on) = (0, true);
        while goes_on
            && let Some(&Item { stamp, lost, content: Content::Event(id, Range { start, end }) }) =
                self.items.front()
            && stamp.time < limit
            && lost <= self.reported_lost
        {
            (*time, count) = (stamp.time.max(*time), count + 1);
            goes_on = take(Released::Input(Input::Event(Event {
                id,
                arguments: &self.values[start..end],
                stamp: Stamp { time: *time, ..stamp },
            })));
            // It owns nothing, and this saves finding that out.
            std::mem::forget(self.items.pop_front());
        }
        goes_on.then_some(count)
    }

    /// Drops the values of the events that have gone, once those are most of them.
    fn compact(&mut self) {
        if self.values.len() > 16 * self.items.len() {
            let mut kept = Vec::new();
            for item in &mut self.items {
                if let Content::Event(_, arguments) | Content::Blocking(_, arguments, _) = &mut item.content {
                    kept.extend(self.values[arguments.clone()].iter_mut().map(std::mem::take));
                    *arguments = kept.len() - arguments.len()..kept.len();
                }
            }
            self.values.drain(..).filter(|value| !value.owns_memory()).for_each(std::mem::forget);
            self.values.append(&mut kept);
        }
    }

    /// Every item stamped before `watermark` has been pushed, and `lost` events have been lost by then.
    pub fn advance(&mut self, watermark: Time, lost: u64) {
        let stamp = Stamp { time: Time::from_nanos(watermark.nanos - 1), ..Stamp::default() };
        self.push(Item { stamp, lost, content: Content::Nothing });
        self.watermark = watermark;
        if std::mem::take(&mut self.is_unsorted) {
            self.items.make_contiguous().sort_by_key(|item| item.stamp.time);
        }
    }
}

pub struct Merger {
    pub lanes: Vec<Lane>,
    /// The time of the last input. Nothing is released with an earlier one.
    time: Time,
    /// When the probes were muted. Only an event takes time further.
    pub end: Time,
    /// How many things are unseen at present. Then there is a gap before every event.
    blind_spots: usize,
}

impl Merger {
    pub fn new(sources: usize, start: Time) -> Self {
        let lane = |_| Lane {
            items: VecDeque::new(),
            values: Vec::new(),
            is_unsorted: false,
            watermark: start,
            still_since: None,
            reported_lost: 0,
        };
        Self {
            lanes: (0..sources).map(lane).collect(),
            time: start,
            end: Time::from_nanos(i64::MAX),
            blind_spots: 0,
        }
    }

    /// Passes on what is safe to order, for as long as `take` returns true.
    pub fn release(&mut self, now: Time, mut take: impl FnMut(Released) -> bool) -> bool {
        for lane in &mut self.lanes {
            if now.nanos - lane.still_since.get_or_insert(now).nanos > STUCK_NANOS {
                let content = Content::Blind("a source is stuck, so its events may be out of order".into());
                lane.push(Item::at(self.time, content));
                lane.watermark = now;
            }
        }
        self.release_before(self.watermark(), self.watermark().min(self.end), &mut take)
    }

    /// The sources are not being drained, which is no fault of theirs.
    pub fn excuse(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.still_since = None);
    }

    pub fn watermark(&self) -> Time {
        self.lanes.iter().map(|lane| lane.watermark).min().unwrap_or(self.time)
    }

    /// Whether a thread waits for an event that some source's watermark holds back.
    pub fn holds_a_thread(&self) -> bool {
        self.lanes
            .iter()
            .flat_map(|lane| &lane.items)
            .any(|item| matches!(item.content, Content::Blocking(..)))
    }

    /// Passes on everything.
    pub fn finish(&mut self, mut take: impl FnMut(Released) -> bool) -> bool {
        self.release_before(Time::from_nanos(i64::MAX), self.end, &mut take)
    }

    fn release_before(&mut self, limit: Time, end: Time, take: &mut impl FnMut(Released) -> bool) -> bool {
        let first_time = |lane: &Lane| lane.items.front().map_or(limit, |item| item.stamp.time);
        while let Some((chosen, _)) = self.lanes.iter().enumerate().min_by_key(|(_, lane)| first_time(lane)) {
            let others = self.lanes.iter().enumerate().filter(|&(other, _)| other != chosen);
            let (rival, lane) =
                (others.map(|(_, lane)| first_time(lane)).fold(limit, Time::min), &mut self.lanes[chosen]);
            match (self.blind_spots == 0).then(|| lane.release_events(rival, &mut self.time, take)) {
                Some(None) => return false,
                Some(Some(1..)) => continue,
                _ => {}
            }
            let Some(item) = lane.items.pop_front_if(|item| item.stamp.time < limit) else { break };
            // A gap goes in before time moves on, since a lost event could have stopped a clock.
            let lost = item.lost.saturating_sub(lane.reported_lost);
            lane.reported_lost += lost;
            let (before, is_blind) = (self.time, self.blind_spots > 0);
            let mut event = |id, arguments| {
                self.time = self.time.max(item.stamp.time);
                Event {
                    id,
                    arguments: &lane.values[arguments],
                    stamp: Stamp { time: self.time, ..item.stamp },
                }
            };
            let gap = |lost| Released::Input(Input::Gap(before, lost));
            let goes_on = (lost == 0 || take(gap(Some(lost))))
                && match item.content {
                    Content::Event(id, arguments) => {
                        (!is_blind || take(gap(None)))
                            && take(Released::Input(Input::Event(event(id, arguments))))
                    }
                    Content::Blocking(id, arguments, thread) => {
                        (!is_blind || take(gap(None)))
                            && take(Released::Blocking(event(id, arguments), thread))
                    }
                    Content::Servant(servant) => take(Released::Servant(servant)),
                    Content::Blind(reason) => take(Released::Warning(&reason)) && take(gap(None)),
                    Content::SightEnds(reason) => {
                        self.blind_spots += 1;
                        take(Released::Warning(&reason)) && take(gap(None))
                    }
                    Content::SightReturns => {
                        self.blind_spots = self.blind_spots.saturating_sub(1);
                        take(gap(None))
                    }
                    Content::Lost(count) => take(gap(Some(count))),
                    Content::Deaths(process, objects) => objects.into_iter().all(|address| {
                        take(Released::Input(Input::Death(before, Object { address, process })))
                    }),
                    Content::Nothing => true,
                };
            if !goes_on {
                return false;
            }
        }
        self.lanes.iter_mut().for_each(Lane::compact);
        let goes_on = self.blind_spots == 0 || take(Released::Input(Input::Gap(self.time, None)));
        self.time = self.time.max(end);
        goes_on && take(Released::Input(Input::Time(self.time)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(nanos: i64) -> Time {
        Time::from_nanos(nanos)
    }

    fn event(nanos: i64, lost: u64) -> Item {
        Item {
            stamp: Stamp { time: at(nanos), ..Stamp::default() },
            lost,
            content: Content::Event(EventId::EXIT, 0..0),
        }
    }

    fn release(merger: &mut Merger, now: i64) -> Vec<String> {
        let mut released = Vec::new();
        merger.release(at(now), |item| {
            released.push(match item {
                Released::Input(Input::Event(event)) => format!("event {}", event.stamp.time.nanos),
                Released::Input(Input::Gap(time, lost)) => format!("gap {} {lost:?}", time.nanos),
                Released::Input(Input::Time(time)) => format!("time {}", time.nanos),
                _ => "warning".into(),
            });
            true
        });
        released
    }

    #[test]
    fn events_go_in_stamp_order_below_the_least_watermark() {
        let mut merger = Merger::new(2, at(0));
        [30, 10, 60].into_iter().for_each(|nanos| merger.lanes[0].push(event(nanos, 0)));
        merger.lanes[1].push(event(20, 0));
        merger.lanes[0].advance(at(100), 0);
        merger.lanes[1].advance(at(50), 0);
        assert_eq!(release(&mut merger, 100), ["event 10", "event 20", "event 30", "time 50"]);
        merger.lanes[1].push(event(55, 0));
        merger.lanes[1].advance(at(200), 0);
        assert_eq!(release(&mut merger, 200), ["event 55", "event 60", "time 100"]);
    }

    #[test]
    fn a_gap_comes_before_time_moves_past_it() {
        let mut merger = Merger::new(1, at(0));
        merger.lanes[0].push(event(10, 0));
        merger.lanes[0].push(event(90, 3));
        merger.lanes[0].advance(at(100), 5);
        assert_eq!(
            release(&mut merger, 100),
            ["event 10", "gap 10 Some(3)", "event 90", "gap 90 Some(2)", "time 100"]
        );
    }

    #[test]
    fn a_stuck_source_becomes_a_gap() {
        let mut merger = Merger::new(2, at(0));
        merger.lanes[0].push(event(10, 0));
        assert_eq!(release(&mut merger, 20), ["time 0"]);
        let later = STUCK_NANOS + 100;
        merger.lanes[0].advance(at(later), 0);
        assert_eq!(
            release(&mut merger, later),
            ["warning", "gap 0 None", "event 10", &format!("time {later}")]
        );
    }
}
