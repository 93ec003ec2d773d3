//! Starts a program, and holds it before its first instruction.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use nix::sys::ptrace;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{Pid, setgid, setgroups, setuid};

use crate::native;
use crate::privileges::Identity;
use crate::target::{CodeFile, Target};

/// If it is dropped before it is released, the program is ended without ever having run.
pub struct Launched {
    child: Child,
    is_held: bool,
}

impl Launched {
    pub fn start(arguments: &[OsString], identity: Option<&Identity>) -> Result<(Self, Target)> {
        let mut command = command_as(&arguments[0], identity);
        // SAFETY: the closure makes one system call.
        unsafe { command.args(&arguments[1..]).pre_exec(|| Ok(ptrace::traceme()?)) };
        let child = command.spawn().with_context(|| format!("cannot run {}", arguments[0].display()))?;
        let launched = Self { child, is_held: true };
        // A traced program stops at the end of its `exec`.
        if waitpid(launched.pid(), None)? != WaitStatus::Stopped(launched.pid(), Signal::SIGTRAP) {
            bail!("{} was interrupted as it started", arguments[0].display());
        }
        let mut target = Target::find(launched.child.id(), None)?;
        add_libraries(&mut target, identity)?;
        Ok((launched, target))
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// From here on it is an ordinary process, which a debugger can attach to.
    pub fn release(&mut self) -> Result<()> {
        self.is_held = false;
        ptrace::detach(self.pid(), None).context("cannot release the program")
    }

    /// How it ended, if it has. With `is_ending`, this waits for that.
    pub fn status(&mut self, is_ending: bool) -> Result<Option<ExitStatus>> {
        Ok(if is_ending { Some(self.child.wait()?) } else { self.child.try_wait()? })
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        if self.is_held && self.child.kill().is_ok() {
            _ = self.child.wait();
        }
    }
}

fn command_as(program: &OsStr, identity: Option<&Identity>) -> Command {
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

/// The libraries are not mapped yet, so the program's own loader is asked which it will take.
fn add_libraries(target: &mut Target, identity: Option<&Identity>) -> Result<()> {
    let Some(loader) = native::loader_of(&target.files[0]) else { return Ok(()) };
    let listing = command_as(loader.as_os_str(), identity)
        .arg("--list")
        .arg(&target.files[0].path)
        .stdin(Stdio::null())
        .output();
    let listing = listing.with_context(|| format!("cannot run the loader {}", loader.display()))?;
    for line in String::from_utf8_lossy(&listing.stdout).lines() {
        let path = line.rsplit(" => ").next().and_then(|found| found.trim().rsplit_once(" (0x"));
        if let Some(path) = path.map(|(path, _)| Path::new(path)).filter(|path| path.is_file()) {
            let library =
                CodeFile::open(path, path).with_context(|| format!("cannot read {}", path.display()))?;
            target.files.extend(
                target.files.iter().all(|known| known.identity != library.identity).then_some(library),
            );
        }
    }
    Ok(())
}
