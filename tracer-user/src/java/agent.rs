//! The agent in one JVM. It runs in the target, so nothing that it says is taken on trust.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::socket::{getsockopt, sockopt};
use pltrace_agent::channel::Channel;
use pltrace_agent::protocol::{Class, Command, Report};
use pltrace_monitor::Printable;
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SendFlags};

use super::stage::{Stage, library_name};
use super::{attach_protocol, hotspot};
use crate::report::console;
use crate::target::{CodeFile, Process, Roles};

/// Rewriting waits for every thread of the JVM to pause.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 128 << 20;

pub struct Agent {
    pub process: Process,
    pub roles: Roles,
    pub channel: Channel,
    code: u64,
}

pub enum Greeting {
    Ready(Agent),
    /// Its copy of the library serves another pltrace.
    Busy,
    NotYet(Channel),
    /// Its JVM has exited meanwhile.
    Gone,
    Stranger,
}

impl Agent {
    /// A JVM never unloads an agent. So a copy that it already has is used again, by the path that it knows it by.
    pub fn load(pid: u32, roles: Roles) -> Result<Self> {
        let attempt = || {
            let process = Process::find(pid)?;
            let (root, name) = (process.inspect()?.1.root, library_name());
            let resident = hotspot::mapped_files(pid)?
                .filter(|(path, mapping)| path.ends_with(&name) && mapping.offset == 0);
            let again = resident.filter_map(|(path, _)| Stage::at(&root, path.parent()?.into()).ok());
            for stage in again.map(Ok).chain(std::iter::once_with(|| Stage::anywhere(&root))) {
                let stage = stage?;
                let answer = attach_protocol::load(&process, &root, &stage.agent_path(), &stage.options())?;
                let mut greetings = std::iter::from_fn(|| stage.accept())
                    .map(|channel| Self::greet(channel, &stage.token, roles));
                match greetings.find(|greeting| matches!(greeting, Greeting::Ready(_) | Greeting::Busy)) {
                    Some(Greeting::Ready(agent)) => return Ok(agent),
                    Some(_) => {}
                    None => bail!(
                        "it did not start the agent, and said: {}",
                        Printable(answer.split_once('\n').unwrap_or_default().1.trim())
                    ),
                }
            }
            bail!("its agent is busy")
        };
        attempt().with_context(|| format!("cannot attach to the JVM of process {pid}"))
    }

    pub fn greet(channel: Channel, expected: &str, roles: Roles) -> Greeting {
        let process = getsockopt(&channel, sockopt::PeerCredentials)
            .map_err(Into::into)
            .and_then(|peer| Process::find(peer.pid() as u32));
        match (channel.receive(RecvFlags::DONTWAIT), process) {
            (Err(Errno::AGAIN), _) => Greeting::NotYet(channel),
            (Ok((Report::Hello { token, is_busy: true, .. }, _)), _) if token == expected => Greeting::Busy,
            (Ok((Report::Hello { token, code, .. }, _)), Ok(process)) if token == expected => {
                [Timeout::Recv, Timeout::Send]
                    .into_iter()
                    .for_each(|way| _ = set_socket_timeout(&channel, way, Some(PATIENCE)));
                Greeting::Ready(Self { process, roles, channel, code })
            }
            (Ok((Report::Hello { token, .. }, _)), Err(_)) if token == expected => Greeting::Gone,
            _ => Greeting::Stranger,
        }
    }

    /// The copy of the library that it runs from, whose name has been removed.
    pub fn library(&self) -> Result<CodeFile> {
        let holds_code = |(_, mapping): &(PathBuf, procfs::process::MemoryMap)| {
            (mapping.address.0..mapping.address.1).contains(&self.code)
        };
        let (path, mapping) = hotspot::mapped_files(self.process.pid)?
            .find(holds_code)
            .context("the agent is not where it says")?;
        let (pid, (start, end)) = (self.process.pid, mapping.address);
        Ok(CodeFile::open(&path, format!("/proc/{pid}/map_files/{start:x}-{end:x}").as_ref())?)
    }

    pub fn send(&self, command: &Command, file: Option<BorrowedFd>) -> Result<()> {
        self.channel.send_with(command, file, SendFlags::empty()).map_err(|error| self.failure(error))
    }

    /// The reports up to the end of the last command.
    pub fn answer(&self) -> Result<Vec<Report>> {
        let mut reports = Vec::new();
        for report in self.reports() {
            match report.map_err(|error| self.failure(error))? {
                Report::Done => break,
                Report::Failed(reason) => bail!("{self} cannot be monitored: {}", Printable(&reason)),
                report => reports.push(report),
            }
        }
        Ok(reports)
    }

    /// They never end, but turn into errors when there have been too many, or for too long.
    fn reports(&self) -> impl Iterator<Item = Result<Report, Errno>> {
        let (start, mut budget) = (Instant::now(), MAX_ANSWER_BYTES);
        std::iter::repeat_with(move || match start.elapsed() < PATIENCE {
            true => self.channel.receive_within(RecvFlags::empty(), &mut budget).map(|(report, _)| report),
            false => Err(Errno::AGAIN),
        })
    }

    pub fn classes(&self, command: &Command) -> Result<Vec<Class>> {
        self.send(command, None)?;
        Ok(self
            .answer()?
            .into_iter()
            .filter_map(|report| if let Report::Class(class) = report { Some(class) } else { None })
            .collect())
    }

    /// Waits for it to close its socket, which it does when it has restored the classes.
    pub fn last_reports(&self) -> Vec<Report> {
        let warn = |&error: &Errno| {
            if error == Errno::AGAIN {
                console::warning(&format!(
                    "{}; it restores its classes when it goes on",
                    self.failure(error)
                ));
            }
        };
        self.reports().map_while(|report| report.inspect_err(warn).ok()).collect()
    }

    fn failure(&self, error: Errno) -> anyhow::Error {
        match error {
            Errno::AGAIN => anyhow!("{self} did not answer within {} s", PATIENCE.as_secs()),
            Errno::PIPE | Errno::CONNRESET => anyhow!("{self} has exited"),
            other => anyhow!("cannot talk to the agent in {self}: {other}"),
        }
    }
}

impl std::fmt::Display for Agent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "JVM {}", self.process.pid)
    }
}
