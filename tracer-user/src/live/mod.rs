//! Watches running programs: attaches, moves their events to a destination, and detaches.

mod signals;
mod sink;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use pltrace_agent::pool::CLOSE_NANOS;
use pltrace_monitor::{Ending, Object, Time};

pub use self::signals::Signals;
pub use self::sink::Sink;
use crate::cli::Live;
use crate::clock;
use crate::launch::Launched;
use crate::order::{Merger, Released};
use crate::pool::Pools;
use crate::target::Target;
use crate::technology::{Buffers, Condition, Resolved, Source};

/// Probes wake the reader only when their buffer fills up, so this is how late a violation can be reported.
const DRAIN_MILLISECONDS: u16 = 20;

/// After this long without an event, pltrace has the next one wake it, and otherwise looks only this often.
const DOZE_MILLISECONDS: u16 = 1000;

/// After answers that follow each other closely, the next blocking event is awaited for this long without sleeping.
const SPIN_NANOS: i64 = 20_000;
/// While they keep coming, all else is seen to this often.
const TURN_NANOS: i64 = 1_000_000;

const RELEASE_NANOS: i64 = 250_000_000;

/// Where events go once they are in order: to the monitor, or to another host.
pub trait Destination {
    /// Returns whether it wants more.
    fn take(&mut self, released: Released) -> bool;

    /// Goes on with whatever has been waiting.
    fn poll(&mut self);

    /// Does what can wait a moment. Returns whether it wants more.
    fn tend(&mut self) -> bool;

    /// No call is under way.
    fn is_idle(&self) -> bool;

    /// Whether further events should stay where they are.
    fn is_full(&self) -> bool;

    /// Whether a thread waits for something that can come about without a ring.
    fn holds_a_thread(&self) -> bool;

    fn pace(&mut self) -> &mut Pace;

    fn events(&self) -> u64;

    /// It has nothing to do before this, unless an event comes.
    fn next_deadline(&self) -> Option<Time>;

    /// Of the objects that were sent before a time, only these are still needed.
    fn needed_objects(&self) -> (Time, Vec<Object>);
}

#[derive(Default)]
pub struct Pace {
    /// A thread has been given an order since this was cleared.
    pub has_answered: bool,
    /// The threads have all been let go.
    pub is_leaving: bool,
}

/// It is called in each turn, and returns whether to stay.
type Tick<'t, D> = &'t mut dyn FnMut(&mut Attachment<D>) -> bool;

pub struct Attachment<'a, D> {
    pools: Pools,
    sources: Vec<Box<dyn Source>>,
    merger: Merger,
    pub sink: &'a mut D,
    deadline: Option<Time>,
    /// As it was a moment ago.
    now: Time,
    next_release: Time,
    last_answer: Time,
    /// How many events there have been, and since when.
    last_activity: (u64, Time),
}

/// Installs the probes, muted.
pub fn install(
    resolved: Vec<Box<dyn Resolved>>,
    targets: &[Target],
    live: &Live,
    pools: &Pools,
) -> Result<Vec<Box<dyn Source>>> {
    let buffers = Buffers { bytes: live.buffer.next_power_of_two() << 20, pools: pools.clone() };
    resolved.into_iter().map(|resolved| resolved.attach(targets, &buffers)).collect()
}

impl<'a, D: Destination> Attachment<'a, D> {
    /// Once this returns, every probe is live.
    pub fn start(
        mut sources: Vec<Box<dyn Source>>,
        sink: &'a mut D,
        live: &Live,
        pools: &Pools,
    ) -> Result<Self> {
        let start = clock::now();
        sources.iter_mut().try_for_each(|source| source.set_enabled(true))?;
        *sink.pace() = Pace::default();
        Ok(Self {
            pools: pools.clone(),
            merger: Merger::new(sources.len(), start),
            sources,
            sink,
            deadline: live
                .duration
                .map(|duration| Time::from_nanos(start.nanos.saturating_add(duration.nanos))),
            now: start,
            next_release: start,
            last_answer: start,
            last_activity: (0, start),
        })
    }

    pub fn covers(&self, pid: u32) -> bool {
        self.sources.iter().any(|source| source.covers(pid))
    }

    /// Runs until the targets exit or there is a reason to detach.
    pub fn watch(
        mut self,
        signals: &mut Signals,
        mut launched: Option<&mut Launched>,
        tick: Tick<D>,
    ) -> Result<Ending> {
        let is_followed = self.sources.iter().any(|source| source.awaits_programs());
        launched.iter_mut().try_for_each(|launched| launched.release(is_followed))?;
        let ending = self.follow(signals, launched, tick)?;
        // Read first, so that no clock is due at a time when the event that stops it could not be seen.
        self.merger.end = clock::now();
        self.sources.iter_mut().try_for_each(|source| source.set_enabled(false))?;
        // The threads that wait get their verdicts first.
        self.catch_up()?;
        self.sink.pace().is_leaving = true;
        self.sources.iter_mut().for_each(|source| source.detach());
        self.catch_up()?;
        if self.sink.tend() {
            self.merger.finish(|released| self.sink.take(released));
        }
        Ok(ending)
    }

    /// A target can make requests without end, so this stops once the events before the end are in.
    fn catch_up(&mut self) -> Result<()> {
        loop {
            let is_behind = self.drain(false)? == Condition::Behind;
            self.merger.release(self.merger.end, |released| self.sink.take(released));
            let has_all =
                !is_behind || !self.sink.pace().is_leaving && self.merger.watermark() > self.merger.end;
            if has_all && self.sink.is_idle() || !self.sink.tend() {
                return Ok(());
            }
            self.sink.poll();
            (!is_behind).then(|| std::thread::sleep(std::time::Duration::from_micros(100)));
        }
    }

    fn follow(
        &mut self,
        signals: &mut Signals,
        mut launched: Option<&mut Launched>,
        tick: Tick<D>,
    ) -> Result<Ending> {
        let waiter = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        waiter.add(&*signals, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        let on_edge = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        let descriptors = self.sources.iter().flat_map(|source| source.wake_descriptors());
        descriptors.chain([self.pools.bell()]).try_for_each(|descriptor| waiter.add(descriptor, on_edge))?;
        loop {
            let is_told_to_stop = signals.say_stop();
            launched.iter_mut().try_for_each(|launched| launched.tend(&mut |pid| self.adopt(pid)))?;
            let condition = self.drain(false)?;
            let now = clock::now();
            self.merger.release(now, |released| self.sink.take(released));
            self.sink.poll();
            self.release_objects(now);
            if !self.sink.tend() || condition == Condition::MustDetach {
                return Ok(Ending::Detached);
            }
            if condition == Condition::Ended {
                return Ok(Ending::Complete);
            }
            if is_told_to_stop || self.deadline.is_some_and(|deadline| now >= deadline) || !tick(self) {
                return Ok(Ending::Detached);
            }
            if self.serve_hastily(now)? || condition == Condition::Behind {
                continue;
            }
            // A thread that has not seen the flag has published its event by now.
            self.sources.iter().for_each(|source| source.set_asleep(true));
            let (events, is_dozing) = (self.sink.events(), self.doze(now));
            let is_needed = self.turn_hastily()? == Condition::Behind || self.sink.pace().has_answered;
            let patience = if is_needed {
                0
            } else if self.merger.holds_a_thread() || self.sink.holds_a_thread() {
                1
            } else if is_dozing && events == self.sink.events() {
                DOZE_MILLISECONDS
            } else {
                DRAIN_MILLISECONDS
            };
            match waiter.wait(&mut [EpollEvent::empty(); 4], patience) {
                Err(Errno::EINTR) => {}
                woken => _ = woken?,
            }
            self.sources.iter().for_each(|source| source.set_asleep(false));
            self.turn_hastily()?;
        }
    }

    /// Returns whether nothing needs to be looked at for a while.
    fn doze(&mut self, now: Time) -> bool {
        let nanos = i64::from(DOZE_MILLISECONDS) * 1_000_000;
        if self.last_activity.0 != self.sink.events() {
            self.last_activity = (self.sink.events(), now);
        }
        now.nanos - self.last_activity.1.nanos > nanos
            && self
                .deadline
                .into_iter()
                .chain(self.sink.next_deadline())
                .all(|due| due.nanos - now.nanos > nanos)
            && self.sink.is_idle()
            && self.sources.iter_mut().all(|source| source.doze())
    }

    fn turn_hastily(&mut self) -> Result<Condition> {
        let condition = self.drain(true)?;
        self.merger.release(self.now, |released| self.sink.take(released));
        self.sink.poll();
        Ok(condition)
    }

    /// Answers blocking events for as long as they follow each other closely. Returns whether they still do.
    fn serve_hastily(&mut self, start: Time) -> Result<bool> {
        let mut until = start;
        loop {
            self.now = clock::now();
            if std::mem::take(&mut self.sink.pace().has_answered) {
                let is_close = self.now.nanos - std::mem::replace(&mut self.last_answer, self.now).nanos
                    < CLOSE_NANOS as i64;
                until = Time::from_nanos(self.now.nanos + if is_close { SPIN_NANOS } else { 0 });
            }
            if self.now >= until || self.now.nanos - start.nanos > TURN_NANOS {
                self.sink.pace().has_answered = self.now < until;
                return Ok(self.now < until);
            }
            self.turn_hastily()?;
        }
    }

    /// Returns whether to follow the process further.
    fn adopt(&mut self, pid: u32) -> Result<bool> {
        // It can be killed even while it is held.
        let Ok(started) = Target::of_process(pid).map(|target| Target { is_held: true, ..target }) else {
            return Ok(false);
        };
        self.sources.iter_mut().try_fold(false, |follows, source| Ok(source.adopt(&started)? || follows))
    }

    /// An agent keeps the objects that it has sent alive, until it hears which of them are stored.
    fn release_objects(&mut self, now: Time) {
        if now > self.next_release && self.sources.iter().any(|source| source.keeps_objects()) {
            let (before, stored) = self.sink.needed_objects();
            self.sources.iter_mut().for_each(|source| source.release_objects(before, &stored));
            // That looks at every instance, and so may take only a small share of the time.
            self.next_release =
                Time::from_nanos(now.nanos + RELEASE_NANOS.max(20 * (clock::now().nanos - now.nanos)));
        }
    }

    fn drain(&mut self, is_hasty: bool) -> Result<Condition> {
        if self.sink.is_full() {
            self.merger.excuse();
            return Ok(Condition::Watching);
        }
        let mut sources = self.sources.iter_mut().zip(&mut self.merger.lanes);
        sources.try_fold(Condition::Ended, |condition, (source, lane)| {
            Ok(source.drain(lane, is_hasty)?.max(condition))
        })
    }
}
