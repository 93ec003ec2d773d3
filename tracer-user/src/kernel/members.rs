//! The processes that are targets, as the eBPF programs keep them.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Result, ensure};
use aya::maps::{HashMap, MapData};
use pltrace_common::kernel::audience;

use crate::target::{Executable, Executions, Process, Roles, Target};

/// How often processes or threads are listed again, in case new ones appeared meanwhile.
pub const LISTINGS: usize = 8;

pub struct Members {
    by_pid: HashMap<MapData, u32, Roles>,
    executables: HashMap<MapData, [u64; 3], Roles>,
    /// The kernel cannot tell a control group by its name, so pltrace admits each process of these.
    gate: Option<(Executions, Vec<Executable>)>,
}

impl Members {
    pub fn new(by_pid: HashMap<MapData, u32, Roles>, executables: HashMap<MapData, [u64; 3], Roles>) -> Self {
        Self { by_pid, executables, gate: None }
    }

    pub fn add(&mut self, target: &Target) -> Result<()> {
        let file = target.files[0].identity;
        if let Some(process) = &target.process {
            self.join(process.pid, target.role)?;
            // Its exit would never be seen.
            ensure!(!process.has_exited(), "process {} has exited", process.pid);
            return Ok(());
        }
        if target.admission.group.is_some() {
            let gate = self.gate.take().map_or_else(|| Executions::new().map(|new| (new, Vec::new())), Ok)?;
            let (executions, gated) = self.gate.insert(gate);
            gated.push(target.executable());
            executions.add(&target.files[0])?;
        } else {
            let key = [file.inode, file.size, target.admission.user.map_or(audience::ALL, audience::user)];
            self.executables.insert(
                key,
                self.executables.get(&key, 0).unwrap_or_default() | target.role,
                0,
            )?;
        }
        for _ in 0..LISTINGS {
            let fresh: Vec<_> =
                target.pids()?.into_iter().filter(|&pid| self.roles(pid) & target.role == 0).collect();
            for &pid in &fresh {
                let before = self.roles(pid);
                self.join(pid, target.role)?;
                if before == 0 && !Process::runs(pid, file) {
                    _ = self.by_pid.remove(&pid);
                }
            }
            if fresh.is_empty() {
                break;
            }
        }
        Ok(())
    }

    pub fn gate(&self) -> Option<BorrowedFd<'_>> {
        self.gate.as_ref().map(|(executions, _)| executions.as_fd())
    }

    pub fn open_gate(&mut self) {
        self.gate = None;
    }

    pub fn admit(&mut self) {
        let Some((executions, gated)) = &self.gate else { return };
        executions.serve(|thread, file| {
            let admitting = gated.iter().filter(|gated| {
                file.is_some_and(|file| file.inode == gated.file.inode)
                    && gated.admission.admits_start(thread)
            });
            if let Some((file, pid)) = file.zip(Process::of_thread(thread)) {
                // An earlier `exec` with this pid may have failed, and left its entry.
                let key = [file.inode, file.size, audience::process(pid)];
                _ = match admitting.fold(0, |roles, gated| roles | gated.role) {
                    0 => self.executables.remove(&key),
                    roles => self.executables.insert(key, roles, 0),
                };
            }
        });
    }

    fn join(&mut self, pid: u32, roles: Roles) -> Result<()> {
        Ok(self.by_pid.insert(pid, self.roles(pid) | roles, 0)?)
    }

    pub fn roles(&self, pid: u32) -> Roles {
        self.by_pid.get(&pid, 0).unwrap_or_default()
    }

    pub fn threads_with(&self, roles: Roles) -> Vec<u32> {
        let processes = self.by_pid.iter().flatten().filter(|(_, own)| own & roles != 0);
        processes.flat_map(|(pid, _)| Process::threads(pid).unwrap_or_default()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.by_pid.keys().next().is_none()
    }
}
