//! Keeps up with the targets as they fork, start programs, load libraries and exit. Each waits until that is done.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::sys::epoll::EpollEvent;
use nix::sys::ptrace::Options;
use pltrace_agent::hooks::family::{EXECVE, PRCTL};
use pltrace_agent::hooks::layout::request;
use pltrace_monitor::Stamp;

use super::resident::{Part, Resident, allowed_by};
use super::{Hooks, Member};
use crate::inject::{Sandbox, Stop, Stopped, Tracee};
use crate::native::coverage::Coverage;
use crate::order::{Content, Item};
use crate::pool::{TOO_LATE, Waiter};
use crate::target::{CodeFile, Process};
use crate::{clock, privileges};

const CHECK_NANOS: i64 = 200_000_000;

pub struct Request {
    pub kind: u32,
    /// The process whose pool it came through, and the thread there. The stamp names any child that runs in its place.
    pub host: u32,
    pub parent: u32,
    pub stamp: Stamp,
    pub words: [u64; 4],
    pub waiter: Waiter,
}

/// A thread that is under ptrace until its `exec` is over.
pub struct Following {
    thread: Tracee,
    pid: u32,
    /// No hook will say if the call fails, so it has been told to stop in any case.
    is_interrupted: bool,
}

impl Following {
    /// After an `exec`, a thread has its process's id.
    fn poll(&mut self) -> Option<Stop> {
        match self.thread.poll()? {
            Stop::Gone if self.thread.0 != self.pid && Tracee(self.pid).is_ours() => {
                self.thread = Tracee(self.pid);
                self.poll()
            }
            stop => Some(stop),
        }
    }

    pub fn abandon(mut self) {
        _ = self.thread.halt();
        self.poll();
        self.thread.detach();
    }
}

impl Hooks {
    /// Sees to the executions and the exits. Those of which a hook tells come through [`Self::serve`].
    pub fn tend(&mut self, coverage: &mut Coverage) {
        if let Some(executions) = self.executions.take() {
            executions.serve(|thread, _| self.follow_stranger(thread));
            self.executions = Some(executions);
        }
        for mut following in std::mem::take(&mut self.following) {
            match following.poll() {
                Some(Stop::Executed) => self.welcome(following.pid, coverage),
                Some(Stop::Gone) => {}
                Some(_) if following.is_interrupted => following.abandon(),
                stop => {
                    stop.into_iter().for_each(|stop| following.thread.pass(stop));
                    self.following.push(following);
                }
            }
        }
        if !self.is_detached && clock::now().nanos - self.last_check.nanos > CHECK_NANOS {
            self.last_check = clock::now();
            self.check_programs();
        }
        (!self.is_detached && self.following.is_empty()).then(|| self.summon());
        let mut exits = [EpollEvent::empty(); 256];
        let count = self.exits.wait(&mut exits, 0u8).unwrap_or_default();
        for pid in exits[..count]
            .iter()
            .map(|exit| exit.data() as u32)
            .filter(|_| !self.is_detached)
            .collect::<Vec<_>>()
        {
            if self
                .members
                .get(&pid)
                .and_then(|member| member.process.as_ref())
                .is_some_and(Process::has_exited)
            {
                self.retire(pid, true);
            }
        }
    }

    /// A program can make the system call in a way that no hook sees.
    fn check_programs(&mut self) {
        let has_lost_agent = |(&pid, member): (&u32, &Member)| {
            let resident = member.resident.as_ref().filter(|_| !member.is_dark)?;
            (resident.memory.read::<u8>(resident.lodging.home).is_err()
                && self.following.iter().all(|following| following.pid != pid))
            .then_some(pid)
        };
        for pid in Vec::from_iter(self.members.iter().filter_map(has_lost_agent)) {
            self.darken(
                pid,
                &anyhow::anyhow!("it has started another program, in a way that pltrace cannot follow"),
            );
        }
    }

    fn follow_stranger(&mut self, thread: u32) {
        let Some(pid) = Process::of_thread(thread) else { return };
        let counts = self.executables.iter().any(|executable| executable.admission.admits_start(thread));
        let thread = Tracee(thread);
        if counts && self.following.iter().all(|following| following.thread != thread) {
            match thread.seize(Options::PTRACE_O_TRACEEXEC) {
                Ok(_) => {
                    thread.interrupt();
                    self.following.push(Following { thread, pid, is_interrupted: true });
                }
                Err(error) => self.news.push(Item::at(
                    clock::now(),
                    Content::Blind(format!("process {pid} runs unseen: {error:#}")),
                )),
            }
        }
    }

    /// A process has stopped at the start of a new program.
    fn welcome(&mut self, pid: u32, coverage: &mut Coverage) {
        let Ok(mut stopped) = Stopped::after_exec(pid, false) else { return };
        let inherited = self
            .executables
            .iter()
            .fold(self.members.get(&pid).map_or(0, |member| member.roles), |roles, executable| {
                roles & !executable.role
            });
        let own = self.executables.iter().filter(|executable| executable.is_run_by(pid));
        let roles = own.fold(inherited, |roles, executable| roles | executable.role);
        let executable = format!("/proc/{pid}/exe");
        let outcome = match CodeFile::open(executable.as_ref(), executable.as_ref()) {
            _ if roles == 0 => return self.retire(pid, true),
            // A 32-bit program, say, is none of the spec's business.
            Ok(file) if !crate::native::is_native_program(&file) => self.join(pid, roles).map(drop),
            _ => self.inject(pid, roles, &mut stopped, coverage),
        };
        outcome.unwrap_or_else(|error| self.darken(pid, &error));
    }

    /// The events of a process are missed from here on, unless it has been killed.
    fn darken(&mut self, pid: u32, error: &anyhow::Error) {
        let Some(member) = self.members.get_mut(&pid).filter(|_| !Process::is_dying(pid)) else { return };
        let reason = format!("process {pid} runs unseen: {error:#}");
        let content = if std::mem::replace(&mut member.is_dark, true) {
            Content::Blind(reason)
        } else {
            Content::SightEnds(reason)
        };
        self.news.push(Item::at(clock::now(), content));
    }

    /// Returns whether there were any requests.
    pub fn serve(&mut self, coverage: &mut Coverage) -> bool {
        let requests = std::mem::take(&mut self.requests);
        for request in requests.iter().filter(|_| !self.is_detached).collect::<Vec<_>>() {
            let answer = self.answer(request, coverage);
            let is_in_time = request.waiter.dismiss(0, answer.as_ref().map_or(0, |&value| value));
            match answer {
                Err(error) => self.darken(request.stamp.pid, &error),
                Ok(_) if is_in_time => {}
                Ok(_) => self.darken(request.stamp.pid, &anyhow::anyhow!(TOO_LATE)),
            }
        }
        !requests.is_empty()
    }

    fn answer(
        &mut self,
        &Request { kind, host, parent, stamp, words, .. }: &Request,
        coverage: &mut Coverage,
    ) -> Result<u64> {
        let (pools, Some(member)) = (self.pools.clone(), self.members.get_mut(&host)) else { return Ok(0) };
        let (part, Some(resident)) = (
            Part { pid: host, roles: member.roles, generation: member.generation, pools: &pools },
            &mut member.resident,
        ) else {
            return Ok(0);
        };
        // A target could name any thread on the host.
        if !Process::has_thread(stamp.pid, stamp.tid) && kind != request::VFORKED
            || !Process::has_thread(host, parent)
        {
            bail!("it named a thread that it does not have");
        }
        match kind {
            request::LOADED if stamp.pid != host => {}
            request::LOADED => resident.keep_up((stamp.tid, part), coverage, || Stopped::one(stamp.tid))?,
            request::SANDBOXING => return Ok(remaining_rights(resident, words)?.into()),
            request::EXECUTING => {
                if words[0] == EXECVE
                    && !privileges::can_trace_all()
                    && gains_rights(resident, stamp.tid, words[1])
                {
                    bail!("it starts a program with other rights, which only root can follow");
                }
                let following =
                    Following { thread: Tracee(stamp.tid), pid: stamp.pid, is_interrupted: false };
                self.following
                    .extend(following.thread.seize(Options::PTRACE_O_TRACEEXEC)?.then_some(following));
            }
            request::EXECUTION_FAILED => self
                .following
                .extract_if(.., |following| following.thread.0 == stamp.tid)
                .for_each(Following::abandon),
            request::VFORKED => {
                let Some(child) = self.newest_child(parent) else { return Ok(0) };
                self.join(child, part.roles)?;
                self.members.get_mut(&host).map(|member| member.guests.insert(parent, child));
            }
            _ => self.adopt(stamp.tid, part),
        }
        Ok(0)
    }

    /// Nothing if it has been killed, and has gone already.
    fn newest_child(&self, thread: u32) -> Option<u32> {
        let is_known = |child: &u32| {
            self.members
                .get(child)
                .and_then(|member| member.process.as_ref())
                .is_some_and(|process| !process.has_exited())
        };
        Process::children(thread).pop().filter(|child| !is_known(child))
    }

    fn adopt(&mut self, thread: u32, parent: Part) {
        let Some(pid) = self.newest_child(thread) else {
            let reason = format!("process {} forked a child that could not be found", parent.pid);
            return self.news.push(Item::at(clock::now(), Content::Blind(reason)));
        };
        let mut adopt = || {
            let part = Part { pid, generation: self.join(pid, parent.roles)?.generation, ..parent };
            let resident = self
                .members
                .get(&parent.pid)
                .and_then(|member| member.resident.as_ref())
                .context("it has no agent")?;
            let mut resident = resident.fork(part, self.is_enabled)?;
            resident.decoder.note_fork(pid);
            self.members
                .entry(pid)
                .and_modify(|member| (member.resident, member.is_forked) = (Some(resident), true));
            Ok(())
        };
        adopt().unwrap_or_else(|error| self.darken(pid, &error));
    }
}

/// What the agent may do after this call of `prctl` or `seccomp`.
fn remaining_rights(resident: &Resident, [number, first, second, third]: [u64; 4]) -> Result<u32> {
    // `seccomp` counts its modes from zero.
    match if number == PRCTL { second as u32 } else { (first as u32).wrapping_add(1) } {
        libc::SECCOMP_MODE_STRICT if number == PRCTL || (second, third) == (0, 0) => {
            bail!("it has entered seccomp's strict mode")
        }
        // Libraries try what the kernel supports with a null filter.
        libc::SECCOMP_MODE_FILTER if third != 0 => {
            Ok(allowed_by(&Sandbox::described_at(&resident.memory, third)?))
        }
        _ => Ok(u32::MAX),
    }
}

/// Under a tracer without privileges, such a program would run without its own.
fn gains_rights(resident: &Resident, thread: u32, path: u64) -> bool {
    let mut bytes = [0; libc::PATH_MAX as usize];
    resident.memory.read_some(path, &mut bytes);
    let path =
        Path::new(std::ffi::OsStr::from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default()));
    let (start, rest) = path.strip_prefix("/").map_or(("cwd", path), |rest| ("root", rest));
    let path = Path::new(&format!("/proc/{thread}/{start}")).join(rest);
    path.metadata().is_ok_and(|metadata| metadata.mode() & (libc::S_ISUID | libc::S_ISGID) != 0)
        || rustix::fs::getxattr(&path, "security.capability", &mut [0u8; 0]).is_ok()
}
