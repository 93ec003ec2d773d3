//! One thread under ptrace.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use procfs::process::Status;

use crate::target::Process;

/// A thread in an uninterruptible sleep stops only when that is over.
const PATIENCE: Duration = Duration::from_secs(5);
const SPINNING: Duration = Duration::from_millis(1);

/// What an interrupted system call leaves in `rax`, for the kernel to decide whether it restarts.
const ERESTARTSYS: i64 = -512;
const ERESTARTNOINTR: i64 = -513;
const ERESTARTNOHAND: i64 = -514;
const ERESTART_RESTARTBLOCK: i64 = -516;
pub const SYSCALL_BYTES: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
pub struct Tracee(pub u32);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// By pltrace, or with its whole process.
    Interrupted {
        is_by_signal: bool,
    },
    /// On its way into a system call, or out of it.
    AtCall,
    Executed,
    Signal(i32),
    Gone,
}

impl Tracee {
    fn pid(self) -> Pid {
        Pid::from_raw(self.0 as i32)
    }

    fn status(self) -> Option<Status> {
        procfs::process::Process::new(self.0 as i32).and_then(|thread| thread.status()).ok()
    }

    pub fn is_ours(self) -> bool {
        self.status().is_some_and(|status| status.tracerpid as u32 == std::process::id())
    }

    fn is_dead(self) -> bool {
        self.status().is_none_or(|status| status.state.starts_with(['Z', 'X']))
    }

    /// Returns false if the thread has exited. It runs on.
    pub fn seize(self, options: Options) -> Result<bool> {
        let Err(error) = ptrace::seize(self.pid(), options | Options::PTRACE_O_TRACESYSGOOD) else {
            return Ok(true);
        };
        match self.status().map(|status| status.tracerpid as u32) {
            _ if self.is_dead() => Ok(false),
            Some(tracer) if tracer == std::process::id() => Ok(true),
            Some(tracer @ 1..) => {
                bail!("process {tracer} is tracing it, and a process can have only one tracer")
            }
            _ if error == Errno::EPERM => {
                bail!("permission denied: ptrace needs CAP_SYS_PTRACE; run pltrace with sudo")
            }
            _ => Err(error.into()),
        }
    }

    /// A request fails only if the thread has been killed, which the next wait shows.
    fn request(self, request: libc::c_uint, signal: i32) -> bool {
        // SAFETY: none of these requests touches memory.
        unsafe { libc::ptrace(request, self.0, 0usize, signal as usize) == 0 }
    }

    pub fn interrupt(self) {
        self.request(libc::PTRACE_INTERRUPT, 0);
    }

    pub fn mark_calls(self) {
        self.request(libc::PTRACE_SETOPTIONS, libc::PTRACE_O_TRACESYSGOOD);
    }

    /// Lets it go on from a stop as it would have without pltrace.
    pub fn pass(self, stop: Stop) {
        match stop {
            Stop::Signal(signal) => self.request(libc::PTRACE_CONT, signal),
            Stop::Interrupted { is_by_signal: true } => self.request(libc::PTRACE_LISTEN, 0),
            _ => self.request(libc::PTRACE_CONT, 0),
        };
    }

    pub fn run_to_call(self, signal: i32) -> Result<Stop> {
        self.request(libc::PTRACE_SYSCALL, signal);
        self.wait()
    }

    pub fn detach(self) {
        // Its parent hears of its death only once its tracer has.
        if !self.request(libc::PTRACE_DETACH, 0) && self.halt().is_ok_and(|registers| registers.is_some()) {
            self.request(libc::PTRACE_DETACH, 0);
        }
    }

    fn wait_once(self, options: i32) -> Result<Option<(i32, i32)>, Errno> {
        // SAFETY: the structure is plain data, which the kernel fills for a child.
        unsafe {
            let mut info = std::mem::zeroed::<libc::siginfo_t>();
            let options = options | libc::WEXITED | libc::WNOHANG | libc::__WALL;
            Errno::result(libc::waitid(libc::P_PID, self.0, &raw mut info, options))?;
            Ok((info.si_pid() != 0).then(|| (info.si_code, info.si_status())))
        }
    }

    /// Returns whether it has exited. The status of a program that pltrace started is left for `run` to collect.
    pub fn bury(self) -> bool {
        match self.wait_once(libc::WNOWAIT) {
            Ok(None | Some((libc::CLD_TRAPPED | libc::CLD_STOPPED, _))) => return false,
            Ok(_)
                if self.status().is_some_and(|status| {
                    status.ppid as u32 == std::process::id() && status.tgid == status.pid
                }) => {}
            _ => _ = self.wait_once(0),
        }
        true
    }

    /// A stop is left uncollected, so that a signal is not lost if pltrace dies.
    pub fn poll(self) -> Option<Stop> {
        match self.wait_once(libc::WNOWAIT) {
            Ok(None) => None,
            Ok(Some((libc::CLD_TRAPPED, status))) => Some(match (status >> 8, status & 0xFF) {
                // If the thread has changed its id, the kernel takes no request until this stop has been collected.
                (libc::PTRACE_EVENT_EXEC, _) => self.wait_once(0).map_or(Stop::Gone, |_| Stop::Executed),
                (1.., signal) => Stop::Interrupted { is_by_signal: signal != libc::SIGTRAP },
                (_, signal) if signal == libc::SIGTRAP | 0x80 => Stop::AtCall,
                (_, signal) => Stop::Signal(signal),
            }),
            _ => self.bury().then_some(Stop::Gone),
        }
    }

    /// The exit of a main thread is not reported while other threads live, so this cannot block.
    fn wait(self) -> Result<Stop> {
        let start = Instant::now();
        loop {
            match self.poll() {
                Some(stop) => return Ok(stop),
                None if start.elapsed() < SPINNING => std::thread::yield_now(),
                None if self.is_dead() && Process::threads(self.0).is_ok_and(|threads| threads.len() > 1) => {
                    return Ok(Stop::Gone);
                }
                None if start.elapsed() < PATIENCE => std::thread::sleep(SPINNING / 5),
                None => bail!("thread {} did not stop within {} s", self.0, PATIENCE.as_secs()),
            }
        }
    }

    /// Waits until it has stopped with no signal to take. Gives nothing if it has exited.
    pub fn halt(self) -> Result<Option<user_regs_struct>> {
        let mut known = self.poll();
        known.is_none().then(|| self.interrupt());
        loop {
            let stop = known.take().map_or_else(|| self.wait(), Ok)?;
            let Some(registers) =
                Some(stop).filter(|&stop| stop != Stop::Gone).map(|_| self.hide_interruption())
            else {
                return Ok(None);
            };
            match (stop, registers) {
                (Stop::Signal(_), _) => {
                    self.interrupt();
                    self.pass(stop);
                }
                (_, Ok(registers)) => return Ok(Some(registers)),
                (_, Err(_)) => {}
            }
        }
    }

    /// Some calls, such as `epoll_wait`, fail with `EINTR` after any stop. Here they restart, unless a handler runs.
    fn hide_interruption(self) -> Result<user_regs_struct> {
        let before = self.registers()?;
        let after = match before.rax as i64 {
            _ if (before.orig_rax as i64) < 0 || before.orig_rax == libc::SYS_close as u64 => {
                return Ok(before);
            }
            ERESTARTNOINTR => restarted(&before),
            result if result == -i64::from(libc::EINTR) => {
                user_regs_struct { rax: ERESTARTNOHAND as u64, ..before }
            }
            _ => return Ok(before),
        };
        self.set_registers(after).map(|()| after)
    }

    pub fn registers(self) -> Result<user_regs_struct> {
        ptrace::getregs(self.pid()).map_err(|_| anyhow!("it has been killed"))
    }

    pub fn set_registers(self, registers: user_regs_struct) -> Result<()> {
        ptrace::setregs(self.pid(), registers).map_err(|_| anyhow!("it has been killed"))
    }
}

/// Whether the kernel may yet step back to the system call.
pub fn may_restart(registers: &user_regs_struct) -> bool {
    registers.orig_rax as i64 >= 0
        && matches!(
            registers.rax as i64,
            ERESTARTSYS | ERESTARTNOINTR | ERESTARTNOHAND | ERESTART_RESTARTBLOCK
        )
}

/// The registers with which a thread would go on if no handler ran.
pub fn restarted(registers: &user_regs_struct) -> user_regs_struct {
    let outside = user_regs_struct { orig_rax: u64::MAX, ..*registers };
    let rax = match registers.rax as i64 {
        _ if !may_restart(registers) => return outside,
        ERESTART_RESTARTBLOCK => libc::SYS_restart_syscall as u64,
        _ => registers.orig_rax,
    };
    user_regs_struct { rax, rip: registers.rip - SYSCALL_BYTES, ..outside }
}
