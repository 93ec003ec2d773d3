//! Starts a program, and holds it before its first instruction.
//!
//! If it only starts the programs that matter, as a shell does, it stays under ptrace until then, so that each of
//! those is held too. The kernel lets go of them all when pltrace ends, however that happens.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, bail};
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{ForkResult, Pid, fork, setgid, setgroups, setuid};

use crate::privileges::Identity;
use crate::target::Target;

/// If it is dropped before it is released, the program is ended without ever having run.
pub struct Launched {
    pid: Pid,
    is_held: bool,
    /// The threads that are under ptrace.
    followed: BTreeSet<Pid>,
    status: Option<ExitStatus>,
}

impl Launched {
    /// pltrace must have no other threads yet.
    pub fn start(
        arguments: &[OsString],
        environment: Vec<(&str, OsString)>,
        identity: Option<&Identity>,
    ) -> Result<(Self, Target)> {
        let mut command = command_as(&arguments[0], identity);
        command.args(&arguments[1..]).envs(environment);
        let ((mut permission, mut permit), (mut failure, mut fail)) = (io::pipe()?, io::pipe()?);
        // SAFETY: there is no other thread, whose locks the child could find taken.
        let ForkResult::Parent { child: pid } = (unsafe { fork() })? else {
            drop(permit);
            let error = permission.read_exact(&mut [0]).map_or_else(|error| error, |()| command.exec());
            _ = write!(fail, "{error}");
            // SAFETY: this ends the child without running what belongs to the parent.
            unsafe { libc::_exit(127) }
        };
        drop(fail);
        let mut launched = Self { pid, is_held: true, followed: BTreeSet::new(), status: None };
        let name = arguments[0].display();
        ptrace::seize(pid, Options::PTRACE_O_TRACEEXEC)
            .with_context(|| format!("cannot hold {name} with ptrace"))?;
        permit.write_all(&[1])?;
        let status = wait(pid, 0)?.unwrap_or_default();
        if status >> 16 != libc::PTRACE_EVENT_EXEC {
            launched.is_held = libc::WIFSTOPPED(status);
            drop(launched);
            let mut reason = String::new();
            failure.read_to_string(&mut reason)?;
            bail!("cannot run {name}: {}", if reason.is_empty() { "it was interrupted" } else { &reason });
        }
        Ok((launched, Target { is_held: true, ..Target::of_process(pid.as_raw() as u32)? }))
    }

    /// Unless it `is_followed`, it is an ordinary process from here on, which a debugger can attach to.
    pub fn release(&mut self, is_followed: bool) -> Result<()> {
        self.is_held = false;
        if !is_followed {
            return ptrace::detach(self.pid, None).context("cannot release the program");
        }
        let descendants =
            Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK | Options::PTRACE_O_TRACECLONE;
        ptrace::setoptions(self.pid, descendants | Options::PTRACE_O_TRACEEXEC)?;
        self.followed.insert(self.pid);
        Ok(ptrace::cont(self.pid, None)?)
    }

    /// Lets every followed thread that has stopped go on. `adopt` is given each process that has started a
    /// program, and says whether to follow it further.
    pub fn tend(&mut self, adopt: &mut dyn FnMut(u32) -> Result<bool>) -> Result<()> {
        let mut open = Vec::from_iter(self.followed.clone());
        while let Some(thread) = open.pop() {
            let status = match wait(thread, libc::WNOHANG) {
                Ok(None) => continue,
                Ok(Some(status)) if libc::WIFSTOPPED(status) => status,
                // After an `exec`, a thread has its process's id.
                ended => {
                    self.followed.remove(&thread);
                    self.status = self.status.or(ended
                        .ok()
                        .flatten()
                        .filter(|_| thread == self.pid)
                        .map(ExitStatus::from_raw));
                    continue;
                }
            };
            let (request, signal) = match status >> 16 {
                0 => (libc::PTRACE_CONT, libc::WSTOPSIG(status)),
                libc::PTRACE_EVENT_STOP if libc::WSTOPSIG(status) != libc::SIGTRAP => {
                    (libc::PTRACE_LISTEN, 0)
                }
                libc::PTRACE_EVENT_EXEC if !adopt(thread.as_raw() as u32)? => {
                    self.followed.remove(&thread);
                    (libc::PTRACE_DETACH, 0)
                }
                libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE => {
                    let child = ptrace::getevent(thread).map(|child| Pid::from_raw(child as i32));
                    open.extend(child.ok().filter(|&child| self.followed.insert(child)));
                    (libc::PTRACE_CONT, 0)
                }
                _ => (libc::PTRACE_CONT, 0),
            };
            // SAFETY: none of these requests touches memory. One fails only if the thread has been killed.
            unsafe { libc::ptrace(request, thread.as_raw(), 0usize, signal as usize) };
        }
        Ok(())
    }

    /// How it ended, if it has. With `is_ending`, this waits for that.
    pub fn status(&mut self, is_ending: bool) -> Result<Option<ExitStatus>> {
        loop {
            self.tend(&mut |_| Ok(false))?;
            if self.status.is_none() && !self.followed.contains(&self.pid) {
                self.status =
                    wait(self.pid, if is_ending { 0 } else { libc::WNOHANG })?.map(ExitStatus::from_raw);
            }
            if self.status.is_some() || !is_ending {
                return Ok(self.status);
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        if self.is_held && kill(self.pid, Signal::SIGKILL).is_ok() {
            _ = wait(self.pid, 0);
        }
    }
}

/// The raw status, since nix cannot describe a stop for a real-time signal.
fn wait(thread: Pid, options: i32) -> io::Result<Option<i32>> {
    let mut status = 0;
    // SAFETY: the status outlives the call.
    match unsafe { libc::waitpid(thread.as_raw(), &raw mut status, options | libc::__WALL) } {
        ..0 => Err(io::Error::last_os_error()),
        found => Ok((found > 0).then_some(status)),
    }
}

pub fn command_as(program: &OsStr, identity: Option<&Identity>) -> Command {
    let mut command = Command::new(program);
    if let Some(Identity { user, .. }) = identity {
        command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
    }
    let identity = identity.cloned();
    let prepare = move || {
        if let Some(Identity { user, groups }) = &identity {
            setgroups(groups).and_then(|()| setgid(user.gid)).and_then(|()| setuid(user.uid))?;
        }
        // pltrace blocks the signals that it waits for, and a program would inherit that.
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(prepare) };
    command
}
