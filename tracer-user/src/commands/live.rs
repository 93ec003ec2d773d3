//! Monitors running programs: attaches, moves their events to the monitor, and detaches.

use std::collections::HashSet;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use pltrace_monitor::{Ending, EventId, Input, Observer, Spec, Time, Verdict};

use crate::cli::{Live, Shared};
use crate::clock;
use crate::launch::Launched;
use crate::order::{Merger, Released};
use crate::report::{Reporter, Status};
use crate::session::Session;
use crate::target::Target;
use crate::technology::{self, Condition, Source, Technology};

/// Probes wake the reader only when their buffer fills up, so this is how late a violation can be reported.
const DRAIN_MILLISECONDS: u16 = 20;

pub struct LiveRun<'a> {
    sources: Vec<Box<dyn Source>>,
    merger: Merger,
    sink: Sink<'a>,
    signals: SignalFd,
    deadline: Option<Time>,
    status: Option<Status>,
}

struct Sink<'a> {
    session: Session<'a>,
    uses_exits: bool,
    warned: HashSet<String>,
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
        let attached = resolved
            .into_iter()
            .map(|resolved| resolved.attach(targets, live.buffer.next_power_of_two() << 20));
        let mut sources = attached.collect::<Result<Vec<_>>>()?;
        let mut session = Session::new(spec, shared, joined_late(), Reporter::new(spec, shared)?)?;

        let start = clock::now();
        sources.iter_mut().try_for_each(|source| source.set_enabled(true))?;
        session.monitor.observer_mut().ready(targets);
        for event in
            spec.events().filter(|event| event.sources.is_empty() && !event.is_emitted && spec.uses(event.id))
        {
            session.monitor.observer_mut().warning(&format!(
                "`{}` has no pattern and nothing emits it, so it cannot occur",
                event.name
            ));
        }
        session.flush();
        let deadline =
            live.duration.map(|duration| Time::from_nanos(start.nanos.saturating_add(duration.nanos)));
        let sink = Sink { session, uses_exits: spec.uses(EventId::EXIT), warned: HashSet::new() };
        Ok(Self { merger: Merger::new(sources.len(), start), sources, sink, signals, deadline, status: None })
    }

    pub fn show_status(&mut self) {
        self.status = Some(Status::new(self.sink.session.monitor.observer_mut()));
    }

    /// Runs until the targets exit or there is a reason to detach.
    pub fn watch(mut self, mut launched: Option<&mut Launched>) -> Result<(Verdict, Ending)> {
        let is_followed = self.sources.iter().any(|source| source.awaits_programs());
        launched.iter_mut().try_for_each(|launched| launched.release(is_followed))?;
        let ending = self.follow(launched)?;
        // Read first, so that no clock is due at a time when the event that stops it could not be seen.
        let end = clock::now();
        self.sources.iter_mut().try_for_each(|source| source.set_enabled(false))?;
        self.sources.iter_mut().for_each(|source| source.detach());
        while self.drain()? == Condition::Behind && self.sink.session.flush() {
            self.merger.release(end, |released| self.sink.take(released));
        }
        if self.sink.session.flush() {
            self.merger.finish(end, |released| self.sink.take(released));
        }
        Ok((self.sink.session.finish(ending, None)?.0, ending))
    }

    fn follow(&mut self, mut launched: Option<&mut Launched>) -> Result<Ending> {
        let waiter = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        waiter.add(&self.signals, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        let on_edge = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        self.sources.iter().try_for_each(|source| waiter.add(source.wake_descriptor(), on_edge))?;
        loop {
            let signals: Vec<_> = self.signals.by_ref().map(|signal| signal.ssi_signo).collect();
            launched.iter_mut().try_for_each(|launched| launched.tend(&mut |pid| self.adopt(pid)))?;
            let condition = self.drain()?;
            let now = clock::now();
            self.merger.release(now, |released| self.sink.take(released));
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
            let patience = if condition == Condition::Behind { 0 } else { DRAIN_MILLISECONDS };
            match waiter.wait(&mut [EpollEvent::empty(); 4], patience) {
                Err(Errno::EINTR) => {}
                woken => _ = woken?,
            }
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

    fn drain(&mut self) -> Result<Condition> {
        let mut sources = self.sources.iter_mut().zip(&mut self.merger.lanes);
        sources.try_fold(Condition::Ended, |condition, (source, lane)| Ok(source.drain(lane)?.max(condition)))
    }
}

impl Sink<'_> {
    fn take(&mut self, released: Released) -> bool {
        match released {
            Released::Input(Input::Event(event)) if event.id == EventId::EXIT && !self.uses_exits => {}
            Released::Input(input) => {
                if let Input::Gap(_, Some(_)) = input {
                    self.warn_once("events were lost because pltrace fell behind; filter them with `when`, or raise --buffer");
                }
                return self.session.apply(&input);
            }
            Released::Warning(warning) => self.warn_once(warning),
        }
        true
    }

    fn warn_once(&mut self, warning: &str) {
        if !self.warned.contains(warning) {
            self.warned.insert(warning.into());
            self.session.monitor.observer_mut().warning(warning);
        }
    }
}
