//! Threads of one process that are held still. They go on when this is dropped, or pltrace dies.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libc::user_regs_struct;
use nix::sys::ptrace::Options;
use procfs::process::{MemoryMap, Process as Proc};

use super::tracee::{SYSCALL_BYTES, may_restart};
use super::{Memory, Stop, Tracee};
use crate::target::Process;

/// How much of a stack is searched for the frames of signals.
const SEARCHED_STACK_BYTES: u64 = 1 << 20;
/// `cs`, `gs`, `fs` and `ss`, as they follow `rip` and the flags in such a frame.
const SEGMENTS: u64 = 0x002B_0000_0000_0033;

pub struct Stopped {
    pub threads: Vec<(Tracee, user_regs_struct)>,
    /// Whoever stopped the thread will also let it go.
    is_borrowed: bool,
}

impl Stopped {
    pub fn all(pid: u32) -> Result<Self> {
        let (mut stopped, seized) =
            (Self { threads: Vec::new(), is_borrowed: false }, Mutex::new(Vec::new()));
        let (working, work) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            // An `exec` waits for its tracer to bury the other threads, and meanwhile keeps that from seizing any.
            let seized = &seized;
            scope.spawn(move || {
                while work.recv_timeout(Duration::from_millis(100)) == Err(mpsc::RecvTimeoutError::Timeout) {
                    seized
                        .lock()
                        .into_iter()
                        .for_each(|seized| seized.iter().for_each(|&thread| _ = Tracee::bury(thread)));
                }
            });
            let _working = working;
            stopped.catch_up(pid, seized)
        })?;
        ensure!(!stopped.threads.is_empty(), "it has exited");
        Ok(stopped)
    }

    /// Threads that still run can start others.
    fn catch_up(&mut self, pid: u32, seized: &Mutex<Vec<Tracee>>) -> Result<()> {
        loop {
            self.threads.retain(|(thread, _)| thread.registers().is_ok());
            let is_running = |thread: &Tracee| self.threads.iter().all(|(stopped, _)| stopped != thread);
            let running =
                Process::threads(pid).unwrap_or_default().into_iter().map(Tracee).filter(is_running);
            let (mut fresh, mut failure) = (Vec::new(), Ok(()));
            for thread in Vec::from_iter(running) {
                match thread.seize(Options::empty()) {
                    Ok(true) => {
                        seized.lock().into_iter().for_each(|mut seized| seized.push(thread));
                        thread.interrupt();
                        fresh.push(thread);
                    }
                    outcome => failure = failure.and(outcome.map(drop)),
                }
            }
            for &thread in &fresh {
                let halted = thread.halt();
                self.threads.extend(halted.iter().flatten().map(|&registers| (thread, registers)));
                failure = failure.and(halted.map(drop));
            }
            if failure.is_err() || fresh.is_empty() {
                return failure;
            }
        }
    }

    pub fn one(thread: u32) -> Result<Self> {
        let thread = Tracee(thread);
        let registers = thread.seize(Options::empty())?.then(|| thread.halt()).transpose()?.flatten();
        Ok(Self { threads: vec![(thread, registers.context("it has exited")?)], is_borrowed: false })
    }

    /// A process that has stopped in its `exec`. It is first taken to the end of that call.
    pub fn after_exec(pid: u32, is_borrowed: bool) -> Result<Self> {
        let thread = Tracee(pid);
        let mut stopped = Self { threads: vec![(thread, thread.registers()?)], is_borrowed };
        thread.mark_calls();
        ensure!(thread.run_to_call(0)? == Stop::AtCall, "it has exited");
        stopped.threads[0].1 = thread.registers()?;
        Ok(stopped)
    }

    pub fn id(&self) -> u32 {
        self.threads[0].0.0
    }

    pub fn maps(&self) -> Result<Vec<MemoryMap>> {
        Ok(Proc::new(self.id() as i32)?.maps()?.0)
    }

    /// Lets `choose` change each place at which a thread will go on, now or when a signal handler returns.
    /// It is told if that is a system call which has begun, and may be restarted.
    pub fn redirect(
        &mut self,
        memory: &Memory,
        mut choose: impl FnMut(u64, bool) -> Option<u64>,
    ) -> Result<()> {
        let maps = self.maps()?;
        for (thread, registers) in &mut self.threads {
            let back = if may_restart(registers) { SYSCALL_BYTES } else { 0 };
            if let Some(place) = choose(registers.rip - back, back != 0) {
                registers.rip = place + back;
                thread.set_registers(*registers)?;
            }
            let start = registers.rsp & !7;
            let Some(stack) = maps.iter().find(|map| (map.address.0..map.address.1).contains(&start)) else {
                continue;
            };
            let words = memory
                .read_all::<u64>(start, (stack.address.1 - start).min(SEARCHED_STACK_BYTES) as usize / 8)?;
            for (address, frame) in (start..).step_by(8).zip(words.windows(3)) {
                (frame[2] == SEGMENTS)
                    .then(|| choose(frame[0], false))
                    .flatten()
                    .map_or(Ok(()), |place| memory.write(address, place))?;
            }
        }
        Ok(())
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // The main thread's death shows only after the others'.
        self.threads.iter().rev().filter(|_| !self.is_borrowed).for_each(|(thread, _)| thread.detach());
    }
}
