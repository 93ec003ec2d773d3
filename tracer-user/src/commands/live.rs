//! Monitors running programs: attaches, moves their events to the monitor, and detaches.

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use pltrace_agent::pool::CLOSE_NANOS;
use pltrace_monitor::{Ending, Observer, Spec, Time, Verdict};

use super::sink::Sink;
use crate::boundary::Boundary;
use crate::cli::{Live, Shared};
use crate::clock;
use crate::launch::Launched;
use crate::order::Merger;
use crate::pool::Pools;
use crate::privileges::Identity;
use crate::report::{Reporter, Status};
use crate::session::Session;
use crate::target::Target;
use crate::technology::{self, Buffers, Condition, Source, Technology};

/// Probes wake the reader only when their buffer fills up, so this is how late a violation can be reported.
const DRAIN_MILLISECONDS: u16 = 20;

/// After this long without an event, pltrace has the next one wake it, and otherwise looks only this often.
const DOZE_MILLISECONDS: u16 = 1000;

/// After answers that follow each other closely, the next blocking event is awaited for this long without sleeping.
const SPIN_NANOS: i64 = 20_000;
/// While they keep coming, all else is seen to this often.
const TURN_NANOS: i64 = 1_000_000;

const RELEASE_NANOS: i64 = 250_000_000;

pub struct LiveRun<'a> {
    pools: Pools,
    sources: Vec<Box<dyn Source>>,
    merger: Merger,
    sink: Sink<'a>,
    signals: SignalFd,
    deadline: Option<Time>,
    /// As it was a moment ago.
    now: Time,
    next_release: Time,
    last_answer: Time,
    /// How many events there have been, and since when.
    last_activity: (u64, Time),
    status: Option<Status>,
}

impl<'a> LiveRun<'a> {
    /// Once this returns, every probe is live.
    pub fn start(
        technologies: Vec<Box<dyn Technology>>,
        spec: &Spec,
        targets: &[Target],
        shared: &'a Shared,
        live: &Live,
        joined_late: impl FnOnce() -> bool,
    ) -> Result<Self> {
        let resolved = technology::resolve(technologies, spec, targets)?;
        // A blocked signal is queued even if it is ignored, which would defeat `nohup`.
        let survives_hangup =
            procfs::process::Process::myself()?.status()?.sigign >> (Signal::SIGHUP as u32 - 1) & 1 == 1;
        let awaited = SigSet::from_iter(
            [Signal::SIGINT, Signal::SIGTERM, Signal::SIGCHLD]
                .into_iter()
                .chain((!survives_hangup).then_some(Signal::SIGHUP)),
        );
        awaited.thread_block()?;
        let signals = SignalFd::with_flags(&awaited, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let buffers = Buffers {
            bytes: live.buffer.next_power_of_two() << 20,
            pools: Pools::new(live.time_limit, shared.record.is_some())?,
        };
        let boundary = Boundary::new(spec, Identity::to_run_as(live)?, &buffers.pools)?;
        let attached = resolved.into_iter().map(|resolved| resolved.attach(targets, &buffers));
        let mut sources = attached.collect::<Result<Vec<_>>>()?;
        let mut session = Session::new(spec, shared, joined_late(), Reporter::new(spec, shared)?)?;

        let start = clock::now();
        sources.iter_mut().try_for_each(|source| source.set_enabled(true))?;
        session.reporter().ready(targets);
        for event in
            spec.events().filter(|event| event.sources.is_empty() && !event.is_emitted && spec.uses(event.id))
        {
            session.reporter().warning(&format!(
                "`{}` has no pattern and nothing emits it, so it cannot occur",
                event.name
            ));
        }
        session.flush();
        let deadline =
            live.duration.map(|duration| Time::from_nanos(start.nanos.saturating_add(duration.nanos)));
        let (sink, pools) = (Sink::new(session, boundary), buffers.pools);
        Ok(Self {
            pools,
            merger: Merger::new(sources.len(), start),
            sources,
            sink,
            signals,
            deadline,
            now: start,
            next_release: start,
            last_answer: start,
            last_activity: (0, start),
            status: None,
        })
    }

    pub fn show_status(&mut self) {
        self.status = Some(Status::new(self.sink.session.reporter()));
    }

    /// Runs until the targets exit or there is a reason to detach.
    pub fn watch(mut self, mut launched: Option<&mut Launched>) -> Result<(Verdict, Ending)> {
        let is_followed = self.sources.iter().any(|source| source.awaits_programs());
        launched.iter_mut().try_for_each(|launched| launched.release(is_followed))?;
        let ending = self.follow(launched)?;
        // Read first, so that no clock is due at a time when the event that stops it could not be seen.
        self.merger.end = clock::now();
        self.sources.iter_mut().try_for_each(|source| source.set_enabled(false))?;
        // The threads that wait get their verdicts first.
        self.catch_up()?;
        self.sink.is_leaving = true;
        self.sources.iter_mut().for_each(|source| source.detach());
        self.catch_up()?;
        if self.sink.session.flush() {
            self.merger.finish(|released| self.sink.take(released));
        }
        Ok((self.sink.finish(ending, self.pools.patience)?, ending))
    }

    /// A target can make requests without end, so this stops once the events before the end are in.
    fn catch_up(&mut self) -> Result<()> {
        loop {
            let is_behind = self.drain(false)? == Condition::Behind;
            self.merger.release(self.merger.end, |released| self.sink.take(released));
            let has_all = !is_behind || !self.sink.is_leaving && self.merger.watermark() > self.merger.end;
            if has_all && self.sink.is_idle() || !self.sink.session.flush() {
                return Ok(());
            }
            self.sink.poll();
            (!is_behind).then(|| std::thread::sleep(std::time::Duration::from_micros(100)));
        }
    }

    fn follow(&mut self, mut launched: Option<&mut Launched>) -> Result<Ending> {
        let waiter = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        waiter.add(&self.signals, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        let on_edge = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        let descriptors = self.sources.iter().flat_map(|source| source.wake_descriptors());
        descriptors.chain([self.pools.bell()]).try_for_each(|descriptor| waiter.add(descriptor, on_edge))?;
        loop {
            let signals: Vec<_> = self.signals.by_ref().map(|signal| signal.ssi_signo).collect();
            launched.iter_mut().try_for_each(|launched| launched.tend(&mut |pid| self.adopt(pid)))?;
            let condition = self.drain(false)?;
            let now = clock::now();
            self.merger.release(now, |released| self.sink.take(released));
            self.sink.poll();
            self.sink.tend();
            self.release_objects(now);
            if !self.sink.session.flush() || condition == Condition::MustDetach {
                return Ok(Ending::Detached);
            }
            if condition == Condition::Ended {
                return Ok(Ending::Complete);
            }
            if signals.iter().any(|&signal| signal != Signal::SIGCHLD as u32)
                || self.deadline.is_some_and(|deadline| now >= deadline)
            {
                return Ok(Ending::Detached);
            }
            self.status.iter_mut().for_each(|status| status.update(&self.sink.session.monitor));
            if self.serve_hastily(now)? || condition == Condition::Behind {
                continue;
            }
            // A thread that has not seen the flag has published its event by now.
            self.sources.iter().for_each(|source| source.set_asleep(true));
            let (events, is_dozing) = (self.sink.session.monitor.events(), self.doze(now));
            let is_needed = self.turn_hastily()? == Condition::Behind || self.sink.has_answered;
            let patience = if is_needed {
                0
            } else if self.merger.holds_a_thread() || self.sink.holds_a_thread() {
                1
            } else if is_dozing && events == self.sink.session.monitor.events() {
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
        let (monitor, nanos) = (&self.sink.session.monitor, i64::from(DOZE_MILLISECONDS) * 1_000_000);
        if self.last_activity.0 != monitor.events() {
            self.last_activity = (monitor.events(), now);
        }
        now.nanos - self.last_activity.1.nanos > nanos
            && self
                .deadline
                .into_iter()
                .chain(monitor.next_deadline())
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
            if std::mem::take(&mut self.sink.has_answered) {
                let is_close = self.now.nanos - std::mem::replace(&mut self.last_answer, self.now).nanos
                    < CLOSE_NANOS as i64;
                until = Time::from_nanos(self.now.nanos + if is_close { SPIN_NANOS } else { 0 });
            }
            if self.now >= until || self.now.nanos - start.nanos > TURN_NANOS {
                self.sink.has_answered = self.now < until;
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
            let stored = self.sink.session.monitor.stored_objects();
            self.sources
                .iter_mut()
                .for_each(|source| source.release_objects(self.sink.settled_until(), &stored));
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
