//! A thread that waits in a hook.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use libc::user_regs_struct;
use pltrace_agent::hooks::layout::{RED_ZONE, Registers, STOP_CALL, STOP_MARK};
use pltrace_agent::pool::{Presence, verb};
use pltrace_monitor::{Effect, EventId, Stamp, Supplied, Value};
use smallvec::SmallVec;

use crate::boundary::{Outcome, Waiting};
use crate::inject::{Memory, Stop, Stopped};
use crate::native::calls::{Execution, Linkage, Routine};
use crate::native::denial::Denial;
use crate::pool::{TOO_LATE, Waiter};
use crate::target::Process;

/// No hook makes more system calls than this after its last answer, unless it waits again.
const MAX_CALLS: usize = 10_000;

pub struct WaitingThread {
    waiter: Waiter,
    memory: Rc<Memory>,
    linkage: Rc<RefCell<Linkage>>,
    handover: Handover,
    execution: Option<Box<Execution>>,
    /// The verbs and the value of its last order.
    verdict: (u64, u64),
}

/// What a thread has brought with it.
pub struct Handover {
    pub stamp: Stamp,
    /// Absent for one of the agent's own.
    pub event: Option<(EventId, Denial)>,
    /// The addresses that the program cannot have freed, since this thread still waits.
    pub objects: SmallVec<[u64; 4]>,
    /// By position, where the event's strings are.
    pub strings: SmallVec<[(usize, u64); 2]>,
}

impl Handover {
    pub fn of_servant(stamp: Stamp) -> Self {
        Self { stamp, event: None, objects: SmallVec::new(), strings: SmallVec::new() }
    }

    pub fn note(&mut self, value: &Value) {
        if let (Value::Object(object), Some(_)) = (value, self.event) {
            self.objects.push(object.address);
        }
    }
}

impl WaitingThread {
    pub fn boxed(
        waiter: Waiter,
        (memory, linkage): (&Rc<Memory>, &Rc<RefCell<Linkage>>),
        handover: Handover,
    ) -> Box<dyn Waiting> {
        Box::new(Self {
            waiter,
            memory: memory.clone(),
            linkage: linkage.clone(),
            handover,
            execution: None,
            verdict: (0, 0),
        })
    }
}

impl Waiting for WaitingThread {
    fn enforce(&mut self, effect: Effect, arguments: &[Value]) -> Result<()> {
        match effect {
            Effect::Suspend => self.verdict.0 |= verb::SUSPEND,
            Effect::Deny if self.verdict.0 & verb::DENY != 0 => {}
            Effect::Deny => {
                let (verbs, value) = self
                    .handover
                    .event
                    .map_or(Denial::NO_CALL, |(_, denial)| denial)
                    .order(arguments.first())
                    .map_err(anyhow::Error::msg)?;
                self.verdict = (self.verdict.0 | verbs, value);
            }
            _ => bail!("native code has no exceptions that pltrace can throw"),
        }
        Ok(())
    }

    fn pid(&self) -> u32 {
        self.handover.stamp.pid
    }

    fn is_gone(&self) -> bool {
        self.waiter.presence() == Presence::Gone
    }

    fn can_make(&self, call: u32) -> bool {
        let is_meant = |routine: &Rc<Routine>| {
            self.handover.event.map_or(routine.is_for_servants, |(event, _)| routine.events.contains(&event))
        };
        self.linkage.borrow().library.routines.get(&call).is_some_and(is_meant)
    }

    fn start(&mut self, call: u32, arguments: &[Value]) -> Result<()> {
        let linkage = self.linkage.borrow();
        let is_stale = |value: &Value| matches!(value, Value::Object(object) if object.process.pid != self.handover.stamp.pid || !self.handover.objects.contains(&object.address));
        ensure!(
            !arguments.iter().any(is_stale),
            "it was given an address whose event no longer blocks, and which may have been freed"
        );
        let address = |supplied: &Supplied| {
            let (_, position) = supplied
                .origin
                .filter(|&(event, _)| self.handover.event.is_some_and(|(own, _)| own == event))?;
            self.handover.strings.iter().find(|&&(other, _)| other == position).map(|&(_, address)| address)
        };
        let supplied = linkage.library.routines.get(&call).map_or(&[][..], |routine| &routine.call.supplied);
        self.execution =
            Some(Execution::new(&linkage, call, arguments, supplied.iter().map(address).collect())?.into());
        Ok(())
    }

    fn poll(&mut self) -> Option<Outcome> {
        let outcome = self
            .execution
            .as_mut()?
            .advance(&mut self.waiter, &self.memory, &mut self.linkage.borrow_mut())
            .transpose()?;
        outcome.iter().for_each(|value| self.handover.note(value));
        Some((outcome, self.execution.take()?.cpu_nanos))
    }

    fn release(self: Box<Self>) -> Result<()> {
        let ((verbs, value), Stamp { pid, tid, .. }) = (self.verdict, self.handover.stamp);
        let stopped =
            (verbs & verb::SUSPEND != 0 && Process::has_thread(pid, tid)).then(|| Stopped::one(tid));
        let verbs = if matches!(stopped, Some(Ok(_))) { verbs } else { verbs & !verb::SUSPEND };
        ensure!(self.waiter.dismiss(verbs, value), TOO_LATE);
        stopped.map_or(Ok(()), |stopped| self.suspend(&stopped?)).context("it cannot be suspended")
    }
}

impl WaitingThread {
    /// Follows the thread out of the agent, puts it back where the event was, and stops its process there.
    fn suspend(&self, stopped: &Stopped) -> Result<()> {
        let (thread, mut signal) = (stopped.threads[0].0, 0);
        for _ in 0..MAX_CALLS {
            let (stop, registers) = (thread.run_to_call(signal)?, thread.registers()?);
            signal = if let Stop::Signal(signal) = stop { signal } else { 0 };
            if stop == Stop::AtCall && (registers.orig_rax, registers.rdi) == (STOP_CALL, STOP_MARK) {
                thread.run_to_call(0)?;
                let Registers { general, door, pass_once, flags: eflags, next, .. } =
                    self.memory.read(registers.rsi)?;
                let [rax, rdx, rcx, rbx, rsi, rdi, rbp, _, r8, r9, r10, r11, r12, r13, r14, r15] = general;
                let (rip, rsp) = (
                    if door == 0 { next } else { door },
                    registers.rsi + size_of::<Registers>() as u64 + RED_ZONE,
                );
                self.memory.write(pass_once, door)?;
                thread.set_registers(user_regs_struct {
                    rax,
                    rdx,
                    rcx,
                    rbx,
                    rsi,
                    rdi,
                    rbp,
                    rsp,
                    r8,
                    r9,
                    r10,
                    r11,
                    r12,
                    r13,
                    r14,
                    r15,
                    rip,
                    eflags,
                    orig_rax: u64::MAX,
                    ..registers
                })?;
                // SAFETY: it only sends a signal, to a thread that cannot have been replaced while it is held.
                unsafe { libc::syscall(libc::SYS_tkill, thread.0, libc::SIGSTOP) };
                return Ok(());
            }
        }
        bail!("its thread did not leave the agent")
    }
}
