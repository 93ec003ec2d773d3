//! The processes that are targets, as the eBPF programs keep them.

use anyhow::{Result, ensure};
use aya::maps::{HashMap, MapData};

use crate::target::{Process, Roles, Target};

/// How often processes or threads are listed again, in case new ones appeared meanwhile.
pub const LISTINGS: usize = 8;

pub struct Members {
    pub by_pid: HashMap<MapData, u32, Roles>,
    pub executables: HashMap<MapData, [u64; 2], Roles>,
}

impl Members {
    pub fn add(&mut self, target: &Target) -> Result<()> {
        let file = target.files[0].identity;
        if let Some(process) = &target.process {
            self.join(process.pid, target.role)?;
            // Its exit would never be seen.
            ensure!(!process.has_exited(), "process {} has exited", process.pid);
            return Ok(());
        }
        self.executables.insert([file.inode, file.size], target.role, 0)?;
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
