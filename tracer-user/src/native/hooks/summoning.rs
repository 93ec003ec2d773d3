//! Starts the agent's first thread in a process.
//!
//! `pthread_create` takes the C library's locks, so it cannot be called from just anywhere. A thread that waits for input,
//! or for time to pass, holds none of those. It is sent through a hook, and then goes back to its wait.

use anyhow::Result;
use bytemuck::bytes_of;
use pltrace_agent::hooks::layout::{Duty, RED_ZONE, Site, Threading};

use super::region::Region;
use super::resident::Resident;
use crate::inject::{Remote, Stopped, may_restart, restarted};
use crate::native::x86_64::detour::Detour;
use crate::target::Process;

const WAITS: [i64; 19] = {
    use libc::*;
    [
        SYS_read,
        SYS_readv,
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_accept,
        SYS_accept4,
        SYS_poll,
        SYS_ppoll,
        SYS_select,
        SYS_pselect6,
        SYS_epoll_wait,
        SYS_epoll_pwait,
        SYS_epoll_pwait2,
        SYS_nanosleep,
        SYS_clock_nanosleep,
        SYS_wait4,
        SYS_pause,
        SYS_rt_sigsuspend,
        SYS_restart_syscall,
    ]
};

impl Resident {
    /// Returns false if no thread is idle at present, or the C library has yet to be loaded.
    pub fn summon(&mut self, pid: u32) -> Result<bool> {
        let linkage = self.linkage.borrow().clone();
        let Some([Ok(create), Ok(detach)]) =
            linkage.library.threading.map(|symbols| symbols.map(|symbol| linkage.address(symbol, 0)))
        else {
            return Ok(false);
        };
        // The dynamic loader reads files too, but never has to wait for them in this way.
        let is_idle = |thread: &u32| {
            let (call, stat) = (
                std::fs::read_to_string(format!("/proc/{thread}/syscall")),
                procfs::process::Process::new(*thread as i32).and_then(|thread| thread.stat()),
            );
            let number = call.ok().and_then(|call| call.split(' ').next()?.parse().ok());
            number.is_some_and(|number| WAITS.contains(&number)) && stat.is_ok_and(|stat| stat.state == 'S')
        };
        let Some(thread) = Process::threads(pid)?.into_iter().find(is_idle) else { return Ok(false) };
        let mut stopped = Stopped::one(thread)?;
        let (thread, before) = stopped.threads[0];
        if !may_restart(&before)
            || !WAITS.contains(&(before.orig_rax as i64))
            || !self.lodging.is_in(&stopped.maps()?)
        {
            return Ok(false);
        }
        let region = Region::plain(
            &mut Remote::new(&mut stopped, &self.memory, self.lodging.vdso)?,
            &self.memory,
            1,
            libc::PROT_READ | libc::PROT_EXEC,
        )?;
        let (start, code) = (region.code, Detour::lone_hook());
        self.lodging.add(&self.memory, region)?;
        let address = start + code.len() as u64 + 8;
        let site = Site {
            plain_roles: 0,
            plain_sources: 0,
            duty: Duty::Summon,
            home: self.lodging.home,
            address,
            door: 0,
            ops: address + size_of::<Site>() as u64,
            first_op: 0,
            diversion: 0,
        };
        let threading = Threading { create, detach, errno_location: linkage.errno_location() };
        self.memory.write_all(
            start,
            &[&code, bytes_of(&self.entry), bytes_of(&site), bytes_of(&threading)].concat(),
        )?;
        // If a signal came meanwhile, the thread is now in its handler.
        if stopped.threads[0].1 != before {
            return Ok(false);
        }
        let (home, rsp) = (restarted(&before), before.rsp - RED_ZONE - 8);
        self.memory.write(rsp, home.rip)?;
        thread.set_registers(libc::user_regs_struct { rip: start, rsp, ..home }).map(|()| true)
    }
}
