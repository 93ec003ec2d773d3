//! A thread that has taken its event's shortcut. It sends the event first, and a report when it has made its calls.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow};
use pltrace_monitor::{Effect, Value};

use super::{Outcome, Waiting};

/// A process has no more threads than this on their shortcuts, unless it lies.
pub const MAX_PROMISES: usize = 1 << 16;

#[derive(Default)]
pub struct Report {
    /// By call, each with its processor time.
    pub answers: Vec<(u32, Result<Value, String>, u64)>,
    /// It has carried out a `deny` or a `throw`.
    pub has_enforced: bool,
    /// Present if it has come to something that it must wait for.
    pub thread: Option<Box<dyn Waiting>>,
}

/// Where the report is to be put. If this is dropped, there will be none.
pub struct Promise(Rc<Cell<Option<Report>>>);

struct Hurried {
    pid: u32,
    promised: Option<Rc<Cell<Option<Report>>>>,
    report: Report,
}

impl Promise {
    /// With what stands for the thread in its event.
    pub fn new(pid: u32) -> (Self, Box<dyn Waiting>) {
        let place = Rc::new(Cell::new(None));
        (Self(place.clone()), Box::new(Hurried { pid, promised: Some(place), report: Report::default() }))
    }

    pub fn keep(self, report: Report) {
        self.0.set(Some(report));
    }
}

impl Hurried {
    fn thread(&mut self) -> Result<&mut Box<dyn Waiting>> {
        let is_late = self.promised.is_some();
        self.report.thread.as_mut().context(if is_late {
            "it took longer than the time limit"
        } else {
            "its thread's report was lost"
        })
    }
}

impl Waiting for Hurried {
    fn is_ready(&mut self) -> bool {
        if let Some(place) = self.promised.take_if(|place| Rc::strong_count(place) == 1) {
            self.report = place.take().unwrap_or_default();
        }
        self.promised.is_none()
    }

    fn has_gone_on(&self) -> bool {
        self.report.thread.is_none()
    }

    fn has_enforced(&self) -> bool {
        self.report.has_enforced
    }

    fn take_answer(&mut self, call: u32) -> Option<Outcome> {
        let position = self.report.answers.iter().position(|&(made, ..)| made == call)?;
        let (_, result, nanos) = self.report.answers.swap_remove(position);
        Some((result.map_err(|reason| anyhow!(reason)), nanos))
    }

    fn enforce(&mut self, effect: Effect, arguments: &[Value]) -> Result<()> {
        match self.report.has_enforced && self.has_gone_on() {
            true => Ok(()),
            false => self.thread()?.enforce(effect, arguments),
        }
    }

    fn release(self: Box<Self>) -> Result<()> {
        self.report.thread.map_or(Ok(()), Waiting::release)
    }

    fn pid(&self) -> u32 {
        self.pid
    }

    fn is_gone(&self) -> bool {
        self.report.thread.as_ref().is_none_or(|thread| thread.is_gone())
    }

    /// If it has gone on, a call for which it has no answer fails at once.
    fn can_make(&self, call: u32) -> bool {
        self.report.thread.as_ref().is_none_or(|thread| thread.can_make(call))
    }

    fn start(&mut self, call: u32, arguments: &[Value]) -> Result<()> {
        self.thread()?.start(call, arguments)
    }

    fn poll(&mut self) -> Option<Outcome> {
        self.report.thread.as_mut()?.poll()
    }
}
