//! A JVM's thread that waits for pltrace.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use pltrace_agent::message;
use pltrace_agent::pool::{Presence, verb};
use pltrace_agent::protocol::{Errand, Replies, Reply, TimedReply};
use pltrace_monitor::{Effect, EventId, Spec, Value, ValueType};

use super::calls::{Ability, Repertoire};
use super::hotspot;
use super::records::home;
use crate::boundary::shortcut::{MAX_PROMISES, Promise, Report};
use crate::boundary::{Outcome, Waiting};
use crate::pool::{TOO_LATE, Waiter};
use crate::report::console;
use crate::target::Roles;

const STOP_PATIENCE: Duration = Duration::from_secs(1);

struct WaitingThread {
    waiter: Waiter,
    machine: Rc<Abilities>,
    /// The kernel's id, even for a virtual thread.
    tid: u32,
    /// Absent for one of the agent's own.
    event: Option<EventId>,
    verdict: Option<Errand>,
    suspends: bool,
}

pub struct Abilities {
    pub pid: u32,
    pub roles: Roles,
    pub spec: Spec,
    pub repertoire: Rc<Repertoire>,
}

/// The threads of one JVM that wait, or are on a shortcut.
pub struct Threads {
    pub machine: Rc<Abilities>,
    /// By the kernel's id.
    pub promises: HashMap<u32, (EventId, Promise)>,
}

impl Threads {
    pub fn waiting(&self, waiter: Waiter, tid: u32, event: Option<EventId>) -> Box<dyn Waiting> {
        Box::new(WaitingThread {
            waiter,
            machine: self.machine.clone(),
            tid,
            event,
            verdict: None,
            suspends: false,
        })
    }

    pub fn hurried(&mut self, tid: u32, event: EventId) -> Box<dyn Waiting> {
        let (promise, thread) = Promise::new(self.machine.pid);
        (self.promises.len() < MAX_PROMISES).then(|| self.promises.insert(tid, (event, promise)));
        thread
    }

    pub fn take_report(&mut self, tid: u32, (has_enforced, bytes): (bool, &[u8]), waiter: Option<Waiter>) {
        if let (Some((event, promise)), Ok(replies)) =
            (self.promises.remove(&tid), postcard::from_bytes::<Replies>(bytes))
        {
            let answers = replies
                .into_iter()
                .map(|(call, (reply, nanos))| (call, value_of(reply, self.machine.pid), nanos))
                .collect();
            promise.keep(Report {
                answers,
                has_enforced,
                thread: waiter.map(|waiter| self.waiting(waiter, tid, Some(event))),
            });
        }
    }
}

fn value_of(reply: Reply, pid: u32) -> Result<Value, String> {
    let (mut values, (words, bytes)) = (Vec::new(), reply?);
    message::decode(&words, &bytes, home(pid), &mut values)
        .and_then(|_| values.pop())
        .ok_or_else(|| "its reply makes no sense".into())
}

impl WaitingThread {
    fn ability(&self, call: u32) -> Option<&Ability> {
        let is_meant = |ability: &&Ability| {
            self.event.map_or(ability.is_for_servants, |event| ability.events.contains(&event))
        };
        self.machine
            .repertoire
            .abilities
            .get(&call)
            .filter(|ability| ability.roles & self.machine.roles != 0)
            .filter(is_meant)
    }

    fn require_own(&self, values: &[Value]) -> Result<()> {
        let is_foreign = |value: &Value| matches!(value, Value::Object(object) if object.process != home(self.machine.pid));
        ensure!(!values.iter().any(is_foreign), "it was given an object of another process");
        Ok(())
    }

    /// With a debugger's agent, only the thread waits, since a JVM that is stopped cannot talk to `jdb`.
    fn suspend(&self) -> Result<u64> {
        let (pid, tid) = (self.machine.pid, self.tid);
        if hotspot::mapped_files(pid)?.any(|(path, _)| path.ends_with("libjdwp.so")) {
            console::note(&format!(
                "thread {tid} of JVM {pid} waits for a debugger; in jdb, `suspend` holds it, and `resume` lets it go on"
            ));
            return Ok(verb::SUSPEND);
        }
        // SAFETY: it only sends a signal, and only to a thread of that process.
        nix::errno::Errno::result(unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, libc::SIGSTOP) })?;
        let (start, thread) = (Instant::now(), procfs::process::Process::new(tid as i32)?);
        while thread.stat()?.state != 'T' && start.elapsed() < STOP_PATIENCE {
            std::thread::yield_now();
        }
        Ok(0)
    }
}

impl Waiting for WaitingThread {
    fn enforce(&mut self, effect: Effect, arguments: &[Value]) -> Result<()> {
        self.require_own(arguments)?;
        let text = |position: usize| arguments.get(position).map(Value::to_string).unwrap_or_default();
        match effect {
            Effect::Deny => _ = self.verdict.get_or_insert(Errand::Deny(arguments.first().cloned())),
            Effect::Throw => _ = self.verdict.get_or_insert(Errand::Throw { class: text(0), text: text(1) }),
            _ => self.suspends = true,
        }
        Ok(())
    }

    fn release(self: Box<Self>) -> Result<()> {
        let suspended = (self.suspends && !self.is_gone()).then(|| self.suspend()).transpose();
        let verbs = suspended.as_ref().map_or(0, |verbs| verbs.unwrap_or_default());
        let is_in_time = match &self.verdict {
            Some(verdict) => self.waiter.dismiss_with(verbs | verb::DENY, postcard::to_allocvec(verdict)?)?,
            None => self.waiter.dismiss(verbs, 0),
        };
        ensure!(is_in_time, TOO_LATE);
        suspended.map(drop).context("it cannot be suspended")
    }

    fn pid(&self) -> u32 {
        self.machine.pid
    }

    fn is_gone(&self) -> bool {
        self.waiter.presence() == Presence::Gone
    }

    fn can_make(&self, call: u32) -> bool {
        self.ability(call).is_some()
    }

    fn start(&mut self, call: u32, arguments: &[Value]) -> Result<()> {
        self.require_own(arguments)?;
        let (term, wants_identity) = (
            self.ability(call).context("the JVM cannot make it")?.term,
            self.machine.spec.call(call).result == Some(ValueType::Object),
        );
        self.waiter.call(|_| {
            Ok(postcard::to_allocvec(&Errand::Call { term, arguments: arguments.into(), wants_identity })?)
        })
    }

    fn poll(&mut self) -> Option<Outcome> {
        Some(match self.waiter.reply()?.and_then(|bytes| Ok(postcard::from_bytes::<TimedReply>(&bytes)?)) {
            Ok((reply, nanos)) => {
                (value_of(reply, self.machine.pid).map_err(|reason| anyhow!(reason)), nanos)
            }
            Err(error) => (Err(error), 0),
        })
    }
}
