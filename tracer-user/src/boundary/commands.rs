//! The actions `signal` and `exec`.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use nix::time::{ClockId, clock_gettime};
use pltrace_monitor::{Printable, Stamp, Time, Value, bytes_from_text};

use crate::clock;
use crate::launch::command_as;
use crate::privileges::Identity;
use crate::target::Process;

const MAX_RUNNING: usize = 16;
const MAX_QUEUED: usize = 10_000;

pub fn signal_named(name: &Value) -> Result<Signal> {
    let text = name.to_string().to_uppercase();
    let signal = text
        .parse::<i32>()
        .map_or_else(|_| format!("SIG{}", text.trim_start_matches("SIG")).parse(), Signal::try_from);
    signal.ok().with_context(|| format!("`{name}` is not a signal; write one such as \"TERM\""))
}

/// A process that has exited needs none, and one that has been given its pid since must get none.
pub fn signal(name: &Value, Stamp { pid, time, .. }: Stamp) -> Result<()> {
    let signal = rustix::process::Signal::from_named_raw(signal_named(name)? as i32)
        .context("there is no such signal")?;
    ensure!(pid != 0, "its event comes from no process");
    let Ok(process) = Process::find(pid) else { return Ok(()) };
    let Ok(stat) = procfs::process::Process::new(pid as i32).and_then(|process| process.stat()) else {
        return Ok(());
    };
    let since_boot = std::time::Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?).as_nanos() as i64;
    let age =
        since_boot - stat.starttime as i64 * (Time::NANOS_PER_SECOND / procfs::ticks_per_second() as i64);
    if age < clock::now().nanos - time.nanos {
        Ok(())
    } else {
        process.signal(signal).or_else(|error| if process.has_exited() { Ok(()) } else { Err(error.into()) })
    }
}

/// The programs of `exec`. They run beside the monitor, a few at a time.
pub struct Commands {
    identity: Option<Identity>,
    running: Vec<(String, Child)>,
    queued: VecDeque<Command>,
}

impl Commands {
    pub fn new(identity: Option<Identity>) -> Self {
        Self { identity, running: Vec::new(), queued: VecDeque::new() }
    }

    pub fn start(&mut self, arguments: &[Value]) -> Result<()> {
        ensure!(self.queued.len() < MAX_QUEUED, "{MAX_QUEUED} programs are already waiting for their turn");
        let word = |value: &Value| OsString::from_vec(bytes_from_text(&value.to_string()));
        let mut command = command_as(&word(&arguments[0]), self.identity.as_ref());
        // Standard output is for the results.
        command.args(arguments[1..].iter().map(word)).stdin(Stdio::null()).stdout(std::io::stderr());
        self.queued.push_back(command);
        self.start_queued()
    }

    fn start_queued(&mut self) -> Result<()> {
        while self.running.len() < MAX_RUNNING
            && let Some(mut command) = self.queued.pop_front()
        {
            let name = Printable(&command.get_program().to_string_lossy()).to_string();
            self.running.push((name.clone(), command.spawn().with_context(|| format!("cannot run {name}"))?));
        }
        Ok(())
    }

    /// Returns what has gone wrong since the last time.
    pub fn tend(&mut self) -> Vec<String> {
        let mut complaints = Vec::new();
        self.running.retain_mut(|(name, child)| {
            let status = child.try_wait().ok().flatten();
            complaints.extend(
                status.filter(|status| !status.success()).map(|status| format!("{name} ended with {status}")),
            );
            status.is_none()
        });
        complaints.extend(self.start_queued().err().map(|error| format!("{error:#}")));
        complaints
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.queued.is_empty()
    }
}
