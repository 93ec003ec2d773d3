//! Keeps a spec attached to its programs for as long as the service runs.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::Result;
use pltrace_monitor::{Input, Time};

use super::finder::{self, Finder, Survey};
use super::{Figures, Pulse, Task};
use crate::clock;
use crate::live::{self, Attachment, Destination, Signals, Sink};
use crate::order::Released;
use crate::pool::Pools;
use crate::report::console;
use crate::target::Target;
use crate::technology::Source;

const WAITING_INTERVAL: Duration = Duration::from_millis(50);
const WATCHING_INTERVAL: Duration = Duration::from_secs(1);
/// Looking through all processes takes no more than one part in so many of the time.
const LOOKING_SHARE: u32 = 50;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A destination that outlasts an attachment.
pub trait Watcher: Destination {
    /// Comes before each attachment.
    fn begin(&mut self, joined_late: bool);

    fn end(&mut self) {}

    fn figures(&mut self) -> Figures;
}

struct Search<'a> {
    task: &'a Task,
    finder: Finder<'a>,
    pulse: Pulse,
    /// The last thing that was said of why it is not attached.
    said: String,
}

/// `open` makes the destination at the first attach, and is told whether the programs were running by then.
pub fn watch<D: Watcher>(
    task: &Task,
    pools: &Pools,
    signals: &mut Signals,
    mut open: impl FnMut(bool) -> Result<D>,
) -> Result<Option<D>> {
    let mut search =
        Search { task, finder: Finder::new(task)?, pulse: Pulse::default(), said: String::new() };
    let mut destination: Option<D> = None;
    while let Some((targets, sources)) = search.attach(pools, signals, destination.as_mut())? {
        let joined_late = targets.iter().any(Target::is_running);
        let sink = destination
            .take()
            .map_or_else(|| open(joined_late && !task.entry.assume_fresh || task.has_lost_state), Ok)?;
        let sink = destination.insert(sink);
        sink.begin(joined_late);
        let attachment = Attachment::start(sources, sink, &task.live, pools)?;
        console::note(&format!(
            "watching {}",
            Vec::from_iter(targets.iter().map(Target::to_string)).join(", ")
        ));
        let (mut next_look, mut outcome) = (Instant::now() + WATCHING_INTERVAL, Ok(()));
        attachment.watch(signals, None, &mut |attachment| {
            let (start, mut missed) = (Instant::now(), None);
            if start >= next_look {
                missed = search.finder.find_missed(|pid| attachment.covers(pid));
                next_look = Instant::now()
                    + WATCHING_INTERVAL.max(start.elapsed() * LOOKING_SHARE).min(LONGEST_PAUSE);
            }
            missed.iter().for_each(|reason| {
                _ = attachment.sink.take(Released::Warning(&format!("{reason}, so pltrace attaches anew")))
            });
            outcome = search.pulse.beat("watching", || attachment.sink.figures());
            missed.is_none() && outcome.is_ok()
        })?;
        outcome?;
        sink.end();
        if !sink.tend() {
            break;
        }
        // Whoever made it let go needs a moment.
        (!signals.say_stop()).then(|| signals.wait(None, WATCHING_INTERVAL));
    }
    Ok(destination)
}

fn figures(destination: &mut Option<&mut impl Watcher>) -> Figures {
    destination.as_mut().map(|destination| destination.figures()).unwrap_or_default()
}

type Attached = (Vec<Target>, Vec<Box<dyn Source>>);

impl Search<'_> {
    /// Tries until it has installed the probes, or is told to stop.
    fn attach(
        &mut self,
        pools: &Pools,
        signals: &mut Signals,
        mut destination: Option<&mut impl Watcher>,
    ) -> Result<Option<Attached>> {
        let (mut failed, mut pause) = (None::<(Survey, Instant)>, WATCHING_INTERVAL);
        while !signals.say_stop() {
            let (start, survey) = (Instant::now(), self.finder.survey());
            let interval = WAITING_INTERVAL.max(start.elapsed() * LOOKING_SHARE).min(WATCHING_INTERVAL);
            let state = if survey.is_ok() { "failing" } else { "waiting" };
            match survey {
                Err(awaited) => {
                    self.is_news(format!("waiting for {awaited}")).then(|| console::note(&self.said))
                }
                Ok(survey)
                    if failed
                        .as_ref()
                        .is_some_and(|(same, when)| *same == survey && when.elapsed() < pause) =>
                {
                    None
                }
                Ok(survey) => match self
                    .pulse
                    .beat("starting", || figures(&mut destination))
                    .and_then(|()| self.install(&survey, pools))
                {
                    Ok(attached) => return Ok(Some(attached)).inspect(|_| self.said.clear()),
                    Err(error) => {
                        (failed, pause) = (Some((survey, Instant::now())), LONGEST_PAUSE.min(pause * 2));
                        self.is_news(format!("{error:#}")).then(|| console::error(&error))
                    }
                },
            };
            self.pulse.beat(state, || Figures {
                reason: Some(self.said.clone()),
                lag: 0.0,
                ..figures(&mut destination)
            })?;
            destination.iter_mut().for_each(|destination| _ = destination.tend());
            signals.wait(None, interval);
        }
        Ok(None)
    }

    fn is_news(&mut self, reason: String) -> bool {
        std::mem::replace(&mut self.said, reason) != self.said
    }

    fn install(&mut self, survey: &Survey, pools: &Pools) -> Result<Attached> {
        let targets = self.finder.targets(survey)?;
        let resolved = finder::resolve(&self.task.host_spec(), &targets, &self.task.live)?;
        // Each looks for another's hooks before it adds a probe, which only works if they take turns.
        let turn = File::create(self.task.state.join("attach.lock"))?;
        turn.lock()?;
        let sources = live::install(resolved, &targets, &self.task.live, pools);
        turn.unlock()?;
        Ok((targets, sources?))
    }
}

impl Watcher for Sink<'_> {
    fn begin(&mut self, _: bool) {
        if self.session.monitor.now() != Time::default() {
            self.take(Released::Input(Input::Gap(self.session.monitor.now(), None)));
        }
    }

    fn figures(&mut self) -> Figures {
        let (summary, monitor) = (self.session.monitor.summary(), &self.session.monitor);
        let (instances, lag) = (
            monitor.live_instances() as u64,
            Time::from_nanos(clock::now().nanos - monitor.now().nanos).as_float(),
        );
        let (by_rule, unwritten) = self
            .session
            .reporter()
            .service
            .as_ref()
            .map(|log| (log.by_rule.clone(), log.unwritten))
            .unwrap_or_default();
        let pltrace_monitor::Summary { events, violations, suspects, lost, doubts, .. } = summary;
        let waits = self.waits.clone().unwrap_or_default();
        Figures {
            events,
            violations,
            suspects,
            lost,
            doubts,
            instances,
            lag,
            waits,
            by_rule,
            unwritten,
            ..Figures::default()
        }
    }
}
