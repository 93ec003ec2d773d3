//! The JVMs of a run, from when each is hooked until it exits or is restored.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use pltrace_agent::channel::Channel;

use pltrace_agent::protocol::{Calls, Command, Report, Term};
use pltrace_monitor::{Diagnostic, Object, Printable, Spec, Time};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use super::Java;
use super::agent::{Agent, Greeting};
use super::blocks;
use super::calls::Repertoire;
use super::diagnosis::obstacle;
use super::newcomers::{Newcomers, has_token};
use super::patterns::Wanted;
use super::records::{Decoder, Reception, home};
use super::stage::Stage;
use super::waiting::{Abilities, Threads};
use crate::clock;
use crate::order::{Content, Item, Lane};
use crate::pool::{PoolReader, Size};
use crate::relay::SharedRelay;
use crate::target::{Process, Roles, Target};
use crate::technology::{Buffers, Condition, Source, Unresolved, describe};

/// Each JVM numbers its objects from a multiple of this.
const OBJECTS_IN_A_MACHINE: u64 = 1 << 44;
const MAX_SILENT_CALLERS: usize = 256;
const UNSEEN_MACHINE: &str = "a JVM ran unseen, since pltrace did not answer it in time";
const OBJECTS_IN_A_COMMAND: usize = 4096;
const SENDING_NANOS: u64 = 500_000_000;
const REPORTS_IN_A_DRAIN: usize = 4;
/// A process closes its files a moment before it counts as having exited.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

pub struct Attached {
    java: Java,
    spec: Spec,
    wanted: Vec<Wanted>,
    repertoire: Rc<Repertoire>,
    decoder: Decoder,
    buffers: Buffers,
    machines: Vec<Machine>,
    started: u64,
    /// The roles of the JVMs that come to the stage, and those of them that have yet to say who they are.
    launched: (Roles, Vec<Channel>),
    newcomers: Newcomers,
    loading: Vec<(u32, JoinHandle<Result<Agent>>)>,
    /// Loaded late, and waiting for the kernel to probe their libraries.
    loaded: Vec<Agent>,
    /// These two have patterns' numbers.
    matched: HashSet<u16>,
    known_exceptions: HashSet<u16>,
    waker: Epoll,
    /// Each takes its place in the order once the watermark has passed it.
    later: VecDeque<Item>,
    watermark: Time,
    is_enabled: bool,
    is_detached: bool,
    /// Some JVM could not be hooked, which has been said, and explains any pattern that found nothing.
    has_failed: bool,
}

struct Machine {
    agent: Agent,
    pool: Option<PoolReader>,
    threads: Threads,
    /// It ran unseen until it answered `Start`.
    is_catching_up: bool,
    has_answered: bool,
    has_left: bool,
}

impl Attached {
    pub fn new(
        java: Java,
        (spec, wanted, repertoire): (Spec, Vec<Wanted>, Repertoire),
        agents: Vec<Agent>,
        targets: &[Target],
        buffers: &Buffers,
    ) -> Result<Self> {
        let roles = wanted.iter().fold(repertoire.roles(), |roles, wanted| roles | wanted.roles);
        let mut attached = Self {
            decoder: Decoder::new(&spec, &wanted),
            java,
            spec,
            wanted,
            repertoire: repertoire.into(),
            buffers: buffers.clone(),
            machines: Vec::new(),
            started: 0,
            launched: (roles, Vec::new()),
            newcomers: Newcomers::new(targets, roles),
            loading: Vec::new(),
            loaded: Vec::new(),
            matched: HashSet::new(),
            known_exceptions: HashSet::new(),
            waker: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            later: VecDeque::new(),
            watermark: clock::now(),
            is_enabled: false,
            is_detached: false,
            has_failed: false,
        };
        if let Some(relay) = attached.relay() {
            let mut decoder = Decoder::new(&attached.spec, &attached.wanted);
            relay.borrow_mut().reader = Some(Box::new(move |stamp, words, bytes, values| {
                decoder.decode(stamp, words, bytes, values)
            }));
        }
        if let Some(stage) = &attached.java.stage {
            attached.watch(stage)?;
            attached.relay().iter().try_for_each(|relay| {
                stage.library().map(|library| relay.borrow_mut().libraries.push((library, roles)))
            })?;
        }
        let mut errors = Vec::new();
        for agent in agents {
            attached.have_probed(&agent)?;
            attached.start(agent, false)?;
            let matches = attached.machines.last().map(|machine| machine.agent.answer()).transpose()?;
            attached.machines.iter_mut().for_each(|machine| machine.has_answered = true);
            errors.extend(matches.into_iter().flatten().filter_map(|found| attached.note(&found)));
        }
        Unresolved::check(&attached.spec, errors)?;
        Ok(attached)
    }

    fn watch(&self, socket: impl AsFd) -> Result<()> {
        Ok(self.waker.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, 0))?)
    }

    /// Present if any event takes the kernel's way.
    fn relay(&self) -> Option<&SharedRelay> {
        self.wanted.iter().any(|wanted| !wanted.pattern.is_pooled).then_some(&self.java.relay)
    }

    fn have_probed(&self, agent: &Agent) -> Result<()> {
        self.relay().iter().try_for_each(|relay| {
            agent.library().map(|library| relay.borrow_mut().libraries.push((library, agent.roles)))
        })
    }

    /// With the descriptor that the agent is to map. The memory is pltrace's, so it does not count against the JVM's limit.
    fn new_pool(&self, pid: u32) -> Result<(PoolReader, OwnedFd)> {
        let (file, bytes) = (
            memfd_create("pltrace", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?,
            self.buffers.bytes.into(),
        );
        fallocate(&file, FallocateFlags::empty(), 0, bytes)?;
        Ok((PoolReader::new(&self.buffers.pools, pid, file.as_fd(), Size::new(bytes, 0))?, file))
    }

    fn start(&mut self, agent: Agent, is_catching_up: bool) -> Result<()> {
        let is_pooled =
            self.wanted.iter().any(|wanted| wanted.pattern.is_pooled) || self.repertoire.serves(agent.roles);
        let (pool, file) = is_pooled.then(|| self.new_pool(agent.process.pid)).transpose()?.unzip();
        pool.iter().for_each(|pool| pool.set_enabled(self.is_enabled));
        let (patterns, first_object) =
            (Wanted::patterns_for(&self.wanted, agent.roles), 1 + self.started * OBJECTS_IN_A_MACHINE);
        let mut calls = Calls {
            serves: self.repertoire.serves(agent.roles),
            own: self.repertoire.own(&self.spec, agent.roles),
            ..self.repertoire.calls.clone()
        };
        let own = self
            .repertoire
            .blocks
            .iter()
            .filter(|(call, _)| self.repertoire.abilities[call].roles & agent.roles != 0);
        let (numbers, terms): (Vec<_>, Vec<_>) = own.copied().unzip();
        if !numbers.is_empty() {
            let classes =
                blocks::compile((&self.spec, &self.wanted), &numbers, &agent, self.java.run_as.as_ref())?;
            terms.into_iter().zip(classes).for_each(|(term, files)| calls.terms[term] = Term::Defined(files));
        }
        let abilities = Abilities {
            pid: agent.process.pid,
            roles: agent.roles,
            spec: self.spec.clone(),
            repertoire: self.repertoire.clone(),
        }
        .into();
        agent.send(&Command::Start { patterns, first_object, calls }, file.as_ref().map(AsFd::as_fd))?;
        _ = self.watch(&agent.channel);
        self.started += 1;
        self.machines.push(Machine {
            agent,
            pool,
            threads: Threads { machine: abilities, promises: HashMap::new() },
            is_catching_up,
            has_answered: false,
            has_left: false,
        });
        Ok(())
    }

    fn note(&mut self, report: &Report) -> Option<Diagnostic> {
        if let Report::KnowsException(pattern) = report {
            self.known_exceptions.insert(*pattern);
        }
        let Report::Found(found) = report else { return None };
        self.matched.insert(found.pattern);
        obstacle(self.wanted.get(usize::from(found.pattern))?, found)
    }

    /// Takes in the JVMs that have appeared. `darken` says that events are being missed from now on.
    fn welcome(&mut self, darken: &mut impl FnMut(String)) {
        if let Some(stage) = &self.java.stage {
            let callers = Vec::from_iter(
                std::iter::from_fn(|| stage.accept()).inspect(|channel| _ = self.watch(channel)),
            );
            let callers = std::mem::take(&mut self.launched.1).into_iter().chain(callers);
            for greeting in
                Vec::from_iter(callers.map(|channel| Agent::greet(channel, &stage.token, self.launched.0)))
            {
                match greeting {
                    Greeting::Ready(agent) => {
                        self.has_failed |=
                            self.start(agent, false).map_err(|error| darken(format!("{error:#}"))).is_err()
                    }
                    Greeting::NotYet(channel) if self.launched.1.len() < MAX_SILENT_CALLERS => {
                        self.launched.1.push(channel)
                    }
                    Greeting::NotYet(_) | Greeting::Gone => darken(UNSEEN_MACHINE.into()),
                    Greeting::Busy | Greeting::Stranger => {}
                }
            }
        }
        for agent in std::mem::take(&mut self.loaded) {
            self.start(agent, true).unwrap_or_else(|error| darken(format!("{error:#}")));
        }
        for (pid, roles) in self.newcomers.look() {
            let has_agent = self.machines.iter().any(|machine| machine.agent.process.pid == pid);
            if !has_agent
                && !self.java.stage.as_ref().is_some_and(|stage| has_token(pid, &stage.token))
                && Process::find(pid).is_ok_and(|process| !process.has_exited())
            {
                darken(format!(
                    "JVM {pid} started without the agent, so its first events are missed; `pltrace run` sees them all"
                ));
                self.loading.push((pid, std::thread::spawn(move || Agent::load(pid, roles))));
            }
        }
        for (pid, thread) in Vec::from_iter(self.loading.extract_if(.., |(_, thread)| thread.is_finished())) {
            let agent = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            match agent.and_then(|agent| self.have_probed(&agent).map(|()| agent)) {
                Ok(agent) => self.loaded.push(agent),
                Err(_) if !Process::find(pid).is_ok_and(|process| !process.has_exited()) => {
                    self.later.push_back(Item::at(clock::now(), Content::SightReturns))
                }
                Err(error) => {
                    self.later.push_back(Item::at(clock::now(), Content::Blind(format!("{error:#}"))))
                }
            }
        }
    }

    /// Returns whether it has more to say.
    fn listen(&mut self, position: usize, darken: &mut impl FnMut(String)) -> bool {
        for _ in 0..REPORTS_IN_A_DRAIN {
            let machine = &mut self.machines[position];
            match machine.agent.channel.receive(RecvFlags::DONTWAIT).map(|(report, _)| report) {
                Err(Errno::AGAIN) => return false,
                Ok(Report::Deaths(objects)) => self.later.push_back(Item::at(
                    clock::now(),
                    Content::Deaths(home(machine.agent.process.pid), objects),
                )),
                Ok(found @ (Report::Found(_) | Report::KnowsException(_))) => {
                    self.note(&found).into_iter().for_each(|error| darken(describe(&self.spec, &error)))
                }
                Ok(Report::Trouble(reason)) => {
                    self.later.push_back(Item::at(clock::now(), Content::Blind(trouble(&reason))))
                }
                Ok(Report::Failed(reason)) => {
                    darken(format!("{} cannot be monitored: {}", machine.agent, Printable(&reason)))
                }
                Ok(Report::Done)
                    if !std::mem::replace(&mut machine.has_answered, true) && machine.is_catching_up =>
                {
                    self.later.push_back(Item::at(clock::now(), Content::SightReturns))
                }
                Ok(_) => {}
                Err(_) => {
                    machine.has_left = true;
                    _ = self.waker.delete(&machine.agent.channel);
                    if !machine.agent.process.exits_within(EXIT_PATIENCE) {
                        darken(format!(
                            "the agent in {} has given up, after pltrace kept it waiting",
                            machine.agent
                        ));
                    } else if !machine.has_answered {
                        (!machine.is_catching_up).then(|| darken(UNSEEN_MACHINE.into()));
                        self.later.push_back(Item::at(clock::now(), Content::SightReturns));
                    }
                    return false;
                }
            }
        }
        true
    }

    fn expects_more(&self) -> bool {
        !self.machines.is_empty()
            || !self.loading.is_empty()
            || !self.loaded.is_empty()
            || self.newcomers.expects_more()
            || self.java.stage.as_ref().is_some_and(is_inherited)
    }
}

fn trouble(reason: &str) -> String {
    format!("a `deny` or `throw` could not be carried out: {}", Printable(reason))
}

/// Whether some process would still tell a JVM to use the stage.
fn is_inherited(stage: &Stage) -> bool {
    Process::all().into_iter().flatten().any(|pid| has_token(pid, &stage.token))
}

impl Source for Attached {
    fn set_enabled(&mut self, enabled: bool) -> Result<()> {
        self.is_enabled = enabled;
        self.machines.iter().flat_map(|machine| &machine.pool).for_each(|pool| pool.set_enabled(enabled));
        Ok(())
    }

    fn set_asleep(&self, is_asleep: bool) {
        self.machines.iter().flat_map(|machine| &machine.pool).for_each(|pool| pool.set_asleep(is_asleep));
    }

    fn wake_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.waker.0.as_fd()]
    }

    fn drain(&mut self, lane: &mut Lane, is_hasty: bool) -> Result<Condition> {
        // An agent tells of an obstacle before the class can run, so whatever it has said by now is early enough.
        let (before, mut watermark, mut is_behind) = (self.watermark, clock::now(), false);
        let mut darken = |reason| lane.push(Item::at(before, Content::SightEnds(reason)));
        if !self.is_detached && !is_hasty {
            self.welcome(&mut darken);
            for position in 0..self.machines.len() {
                is_behind |= !self.machines[position].has_left && self.listen(position, &mut darken);
            }
        }
        let (now, followed) = (watermark, self.java.relay.borrow().followed);
        // Sorting once beats putting each item in its place.
        lane.is_unsorted = self.machines.len() > 1;
        self.machines.retain_mut(|machine| {
            let (is_last, mut has_more) = (machine.has_left || self.is_detached, false);
            if let Some(pool) = &mut machine.pool {
                has_more = pool.drain(
                    (now, is_last),
                    lane,
                    &mut Reception { decoder: &mut self.decoder, threads: &mut machine.threads },
                );
                (watermark, is_behind) = (watermark.min(pool.watermark), is_behind || has_more);
                let reports_exit = self.java.is_inline && machine.agent.roles & followed == 0;
                if reports_exit && machine.has_left && !has_more && machine.agent.process.has_exited() {
                    lane.push_exit(clock::now(), machine.agent.process.pid);
                }
            }
            !is_last || has_more
        });
        self.watermark = watermark.max(before);
        let is_over = self.is_detached && !is_behind;
        std::iter::from_fn(|| self.later.pop_front_if(|item| is_over || item.stamp.time < watermark))
            .for_each(|item| lane.push(item));
        lane.advance(self.watermark, 0);
        Ok(match is_behind {
            true => Condition::Behind,
            false if is_hasty || !self.machines.is_empty() || self.java.is_inline && self.expects_more() => {
                Condition::Watching
            }
            false => Condition::Ended,
        })
    }

    fn covers(&self, pid: u32) -> bool {
        self.newcomers.is_target(pid)
    }

    fn keeps_objects(&self) -> bool {
        self.repertoire.calls.keeps_objects
    }

    fn release_objects(&mut self, before: Time, stored: &[Object]) {
        for Machine { agent, pool, .. } in self.machines.iter().filter(|machine| machine.has_answered) {
            let own = Vec::from_iter(
                stored
                    .iter()
                    .filter(|object| object.process == home(agent.process.pid))
                    .map(|object| object.address),
            );
            // An object is sent a moment before its event is stamped.
            let release = pool
                .as_ref()
                .map(|pool| Command::Release(pool.nanos_at(before).saturating_sub(SENDING_NANOS)));
            let mut commands =
                own.chunks(OBJECTS_IN_A_COMMAND).map(|some| Command::Keep(some.into())).chain(release);
            _ = commands.try_for_each(|command| agent.channel.send_with(&command, None, SendFlags::DONTWAIT));
        }
    }

    fn detach(&mut self) {
        self.machines.iter().flat_map(|machine| &machine.pool).for_each(PoolReader::disown);
        self.machines.iter().for_each(|machine| _ = machine.agent.send(&Command::Stop, None));
        for found in Vec::from_iter(self.machines.iter().flat_map(|machine| machine.agent.last_reports())) {
            if let Report::Trouble(reason) = &found {
                self.later.push_back(Item::at(self.watermark, Content::Blind(trouble(reason))));
            }
            let obstacle = self.note(&found).map(|error| Content::SightEnds(describe(&self.spec, &error)));
            self.later.extend(obstacle.map(|content| Item::at(self.watermark, content)));
        }
        for Wanted { pattern, span, written, .. } in &self.wanted {
            let error = match written.throwing.as_ref().and_then(|thrown| thrown.written_type.as_ref()) {
                _ if self.has_failed => continue,
                _ if !self.matched.contains(&pattern.number) => {
                    Diagnostic::error(*span, "no class that a JVM loaded had a method that fits this pattern")
                }
                Some(class) if !self.known_exceptions.contains(&pattern.number) => {
                    Diagnostic::error(class.span, format!("no JVM loaded a class `{}`", class.text))
                }
                _ => continue,
            };
            self.later.push_back(Item::at(clock::now(), Content::Blind(describe(&self.spec, &error))));
        }
        self.is_detached = true;
        self.java.stage.iter_mut().for_each(|stage| stage.is_still_needed = is_inherited(stage));
    }
}
