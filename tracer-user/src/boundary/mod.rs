//! The monitoring boundary: what rules do to the monitored system, and what they ask of it.

pub mod c_block;
mod commands;
mod errands;
mod placement;
pub mod shortcut;
mod workers;

use std::collections::{HashSet, VecDeque};

use anyhow::{Result, anyhow};
use pltrace_monitor::{Action, Answer, Effect, Spec, Stamp, Time, Value};

use self::commands::Commands;
pub use self::commands::signal;
pub use self::errands::Errand;
pub use self::placement::{Placement, mistakes, mistakes_of_all};
use self::workers::Workers;
use crate::hosts::Remote;
use crate::pool::Pools;
use crate::privileges::Identity;

/// A call's result, and the processor time that it took if calls are timed.
pub type Outcome = (Result<Value>, u64);

/// A thread that waits for pltrace: until its event's rules are done, or as an agent's own, for calls to make.
/// If this is dropped, it simply goes on.
pub trait Waiting {
    /// False while it makes the calls of its shortcut. Nothing else may be asked of it until then.
    fn is_ready(&mut self) -> bool {
        true
    }

    /// Its shortcut has left it nothing to wait for.
    fn has_gone_on(&self) -> bool {
        false
    }

    /// The outcome of a call that it has made on its shortcut.
    fn take_answer(&mut self, _call: u32) -> Option<Outcome> {
        None
    }

    /// Its shortcut has carried out a `deny` or a `throw`.
    fn has_enforced(&self) -> bool {
        false
    }

    /// Notes a `deny`, `throw` or `suspend`, which takes effect when it is released.
    fn enforce(&mut self, effect: Effect, arguments: &[Value]) -> Result<()>;

    fn release(self: Box<Self>) -> Result<()>;

    fn pid(&self) -> u32;

    fn is_gone(&self) -> bool;

    /// Whether its program is one that the call is meant for.
    fn can_make(&self, call: u32) -> bool;

    fn start(&mut self, call: u32, arguments: &[Value]) -> Result<()>;

    /// The outcome of that call, once there is one.
    fn poll(&mut self) -> Option<Outcome>;
}

pub struct Boundary {
    spec: Spec,
    pub patience: Time,
    /// The thread of the event at hand, and the calls that its rules have ordered.
    pub waiting: Option<Box<dyn Waiting>>,
    pub errands: VecDeque<Errand>,
    /// The agents' threads that have nothing to do, and those whose call took too long.
    pub servants: Vec<Box<dyn Waiting>>,
    late_servants: Vec<Box<dyn Waiting>>,
    /// The calls whose last servant has gone.
    orphaned: HashSet<u32>,
    deadlocking: HashSet<u32>,
    workers: Option<Workers>,
    /// What could not be done. Each makes the verdict inconclusive.
    pub failures: Vec<String>,
    pub commands: Commands,
    /// Present if there is a recording: the outcomes that it has yet to get.
    pub answers: Option<Vec<Answer>>,
    /// Present if the programs are on other hosts.
    pub remote: Option<Box<Remote>>,
}

impl Boundary {
    /// Compiles the monitor-side blocks.
    pub fn new(spec: &Spec, run_as: Option<Identity>, pools: &Pools) -> Result<Self> {
        let workers = Workers::compile(spec, run_as.as_ref(), pools)?;
        Ok(Self { workers, commands: Commands::new(run_as), ..Self::system_side(spec, pools) })
    }

    pub fn system_side(spec: &Spec, pools: &Pools) -> Self {
        Self {
            spec: spec.clone(),
            patience: pools.patience,
            waiting: None,
            errands: VecDeque::new(),
            servants: Vec::new(),
            late_servants: Vec::new(),
            orphaned: HashSet::new(),
            deadlocking: HashSet::new(),
            workers: None,
            remote: None,
            failures: Vec::new(),
            answers: pools.is_recorded.then(Vec::new),
            commands: Commands::new(None),
        }
    }

    pub fn act(&mut self, &Action { effect, arguments, stamp, .. }: &Action) {
        let outcome = match (effect, &mut self.waiting) {
            (Effect::Call(call), _) => return self.errands.push_back(Errand::new(call, arguments, stamp)),
            (Effect::Signal | Effect::Exec, _) => self.perform(effect, arguments, stamp),
            (_, Some(thread)) => thread.enforce(effect, arguments),
            (_, None) => Err(anyhow!("no thread waits for it")),
        };
        self.failures.extend(outcome.err().map(|error| not_carried_out(effect, &error)));
    }

    fn perform(&mut self, effect: Effect, arguments: &[Value], stamp: Stamp) -> Result<()> {
        let is_new =
            self.remote.as_mut().map_or(Ok(true), |remote| remote.may_perform(effect, arguments, stamp))?;
        match (effect, &mut self.remote) {
            _ if !is_new => Ok(()),
            (Effect::Exec, _) => self.commands.start(arguments),
            (_, Some(remote)) => remote.signal(&arguments[0], stamp),
            (_, None) => signal(&arguments[0], stamp),
        }
    }
}

pub fn not_carried_out(effect: Effect, error: &anyhow::Error) -> String {
    format!("`{}` could not be carried out: {error:#}", format!("{effect:?}").to_lowercase())
}
