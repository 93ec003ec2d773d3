//! Notices the JVMs that come to be targets without having been given the agent: later children, and later
//! processes of `--exe`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::hotspot;
use crate::target::{Executable, Process, Roles, Target};

const INTERVAL: Duration = Duration::from_millis(40);
/// For so many looks, a process that is no target may still be between its `fork` and its `exec`.
const LOOKS_AT_A_STRANGER: u8 = 3;
/// A script can take long before it becomes the JVM. So a young process has its executable checked at each look, and any
/// other once in so many.
const LOOKS_WHILE_YOUNG: u8 = 250;
const LOOKS_IN_A_ROUND: u64 = 25;

pub struct Newcomers {
    executables: Vec<Executable>,
    /// Every process, with its roles and the looks that it has had.
    known: HashMap<u32, (Roles, u8)>,
    /// The targets that are not JVMs so far.
    candidates: Vec<u32>,
    last_look: Instant,
    last_created: u32,
    has_strangers: bool,
    looks: u64,
}

pub fn has_token(pid: u32, token: &str) -> bool {
    std::fs::read(format!("/proc/{pid}/environ"))
        .is_ok_and(|all| memchr::memmem::find(&all, token.as_bytes()).is_some())
}

impl Newcomers {
    pub fn new(targets: &[Target], roles: Roles) -> Self {
        let mut known: HashMap<_, _> =
            Process::all().into_iter().flatten().map(|pid| (pid, (0, LOOKS_WHILE_YOUNG))).collect();
        let (mut executables, mut candidates) = (Vec::new(), Vec::new());
        for target in targets.iter().filter(|target| target.role & roles != 0) {
            let pids = target.pids().unwrap_or_default();
            pids.iter().for_each(|&pid| known.entry(pid).or_default().0 |= target.role);
            executables.extend(target.pid().is_none().then(|| target.executable()));
            candidates.extend(pids);
        }
        Self {
            executables,
            known,
            candidates,
            last_look: Instant::now(),
            last_created: 0,
            has_strangers: false,
            looks: 0,
        }
    }

    pub fn is_target(&self, pid: u32) -> bool {
        self.known.get(&pid).is_some_and(|&(roles, _)| roles != 0)
    }

    pub fn expects_more(&self) -> bool {
        !self.executables.is_empty()
            || self
                .candidates
                .iter()
                .any(|pid| Process::find(*pid).is_ok_and(|process| !process.has_exited()))
    }

    /// Each with its roles.
    pub fn look(&mut self) -> Vec<(u32, Roles)> {
        if self.last_look.elapsed() < INTERVAL {
            return Vec::new();
        }
        self.last_look = Instant::now();
        let created = <procfs::LoadAverage as procfs::Current>::current().map_or(0, |load| load.latest_pid);
        self.looks += 1;
        let is_thorough = !self.executables.is_empty() && self.looks.is_multiple_of(LOOKS_IN_A_ROUND);
        if std::mem::replace(&mut self.last_created, created) != created || self.has_strangers || is_thorough
        {
            self.list(is_thorough);
        }
        let is_machine = |pid: &mut u32| {
            std::fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|path| hotspot::is_launcher(&path))
        };
        self.candidates.extract_if(.., is_machine).map(|pid| (pid, self.known[&pid].0)).collect()
    }

    fn list(&mut self, is_thorough: bool) {
        let (all, before) = (Process::all().unwrap_or_default(), std::mem::take(&mut self.known));
        self.has_strangers = false;
        for pid in all {
            let (mut roles, looks) = before.get(&pid).copied().unwrap_or_default();
            let is_young =
                looks < if self.executables.is_empty() { LOOKS_AT_A_STRANGER } else { LOOKS_WHILE_YOUNG };
            if roles == 0 && (is_young || is_thorough) {
                let stat =
                    (looks < LOOKS_AT_A_STRANGER).then(|| procfs::process::Process::new(pid as i32)?.stat());
                let parent = stat.and_then(Result::ok).map_or(0, |stat| stat.ppid as u32);
                let inherited =
                    self.known.get(&parent).or(before.get(&parent)).map_or(0, |&(roles, _)| roles);
                let own = self.executables.iter().filter(|executable| executable.is_run_by(pid));
                roles = own.fold(inherited, |roles, executable| roles | executable.role);
                self.candidates.extend((roles != 0).then_some(pid));
                self.has_strangers |= is_young;
            }
            self.known.insert(pid, (roles, looks.saturating_add(1)));
        }
        self.candidates.retain(|pid| self.known.contains_key(pid));
    }
}
