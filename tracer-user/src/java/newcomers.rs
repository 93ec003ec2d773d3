//! Notices the JVMs that come to be targets without having been given the agent: later children, and later
//! processes of `--exe`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::hotspot;
use crate::target::{FileIdentity, Process, Roles, Target};

const INTERVAL: Duration = Duration::from_millis(40);
/// For so many looks, a process that is no target may still be between its `fork` and its `exec`.
const LOOKS_AT_A_STRANGER: u8 = 3;

pub struct Newcomers {
    executables: Vec<(FileIdentity, Roles, Option<u32>)>,
    /// Every process, with its roles and the looks that it has had.
    known: HashMap<u32, (Roles, u8)>,
    /// The targets that are not JVMs so far.
    candidates: Vec<u32>,
    last_look: Instant,
    last_created: u32,
    has_strangers: bool,
}

pub fn has_token(pid: u32, token: &str) -> bool {
    std::fs::read(format!("/proc/{pid}/environ"))
        .is_ok_and(|all| memchr::memmem::find(&all, token.as_bytes()).is_some())
}

impl Newcomers {
    pub fn new(targets: &[Target], roles: Roles) -> Self {
        let mut known: HashMap<_, _> =
            Process::all().into_iter().flatten().map(|pid| (pid, (0, LOOKS_AT_A_STRANGER))).collect();
        let (mut executables, mut candidates) = (Vec::new(), Vec::new());
        for target in targets.iter().filter(|target| target.role & roles != 0) {
            let pids = target.pids().unwrap_or_default();
            pids.iter().for_each(|&pid| known.entry(pid).or_default().0 |= target.role);
            executables.extend(target.pid().is_none().then_some((
                target.files[0].identity,
                target.role,
                target.user,
            )));
            candidates.extend(pids);
        }
        Self {
            executables,
            known,
            candidates,
            last_look: Instant::now(),
            last_created: 0,
            has_strangers: false,
        }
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
        if std::mem::replace(&mut self.last_created, created) != created || self.has_strangers {
            self.list();
        }
        let is_machine = |pid: &mut u32| {
            std::fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|path| hotspot::is_launcher(&path))
        };
        self.candidates.extract_if(.., is_machine).map(|pid| (pid, self.known[&pid].0)).collect()
    }

    fn list(&mut self) {
        let (all, before) = (Process::all().unwrap_or_default(), std::mem::take(&mut self.known));
        self.has_strangers = false;
        for pid in all {
            let (mut roles, looks) = before.get(&pid).copied().unwrap_or_default();
            if roles == 0 && looks < LOOKS_AT_A_STRANGER {
                let parent = procfs::process::Process::new(pid as i32)
                    .and_then(|process| process.stat())
                    .map_or(0, |stat| stat.ppid as u32);
                let inherited =
                    self.known.get(&parent).or(before.get(&parent)).map_or(0, |&(roles, _)| roles);
                roles = self
                    .executables
                    .iter()
                    .filter(|&&(file, _, user)| Process::runs(pid, file) && Process::is_of(pid, user))
                    .fold(inherited, |roles, (_, role, _)| roles | role);
                self.candidates.extend((roles != 0).then_some(pid));
                self.has_strangers = true;
            }
            self.known.insert(pid, (roles, looks.saturating_add(1)));
        }
        self.candidates.retain(|pid| self.known.contains_key(pid));
    }
}
