//! What is to be monitored: a process, or every process of an executable.

mod admission;
mod executions;
mod files;
mod process;
mod setting;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pltrace_monitor::{Printable, Spec};

pub use self::admission::{Admission, Executable, Group};
pub use self::executions::Executions;
pub use self::files::{CodeFile, FileIdentity};
pub use self::process::Process;
pub use self::setting::{Root, Setting, through};
use crate::boundary::Placement;
use crate::cli::Selection;
use crate::privileges::Identity;

/// A bit for each set of targets that are monitored alike. A process has those of all that it belongs to.
pub type Roles = u64;

pub struct Target {
    /// None stands for every process of the executable.
    pub process: Option<Process>,
    /// The component that it plays. Without one, it plays all that no other target does.
    pub component: Option<String>,
    pub role: Roles,
    /// Its executable, then the libraries that it has loaded.
    pub files: Vec<CodeFile>,
    pub setting: Setting,
    /// The path that was given for an executable, at which another can come to be.
    pub given_path: Option<PathBuf>,
    /// pltrace started it, and holds it before its first instruction.
    pub is_held: bool,
    pub admission: Admission,
}

impl Target {
    pub fn of_process(pid: u32) -> Result<Self> {
        let process = Process::find(pid)?;
        let (files, setting) = process.inspect()?;
        Ok(Self {
            process: Some(process),
            component: None,
            role: 1,
            files,
            setting,
            given_path: None,
            is_held: false,
            admission: Admission::default(),
        })
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        let cannot = || format!("cannot read {}", path.display());
        let is_command = !path.exists() && path.components().count() == 1;
        let folders = std::env::var_os("PATH").filter(|_| is_command).unwrap_or_default();
        let found =
            std::env::split_paths(&folders).map(|folder| folder.join(path)).find(|path| path.is_file());
        // A path through `/proc/PID/root` means the file in that process's root, which its name would not.
        let path = found.as_deref().unwrap_or(path);
        let files =
            vec![CodeFile::open(&path.canonicalize().unwrap_or(path.into()), path).with_context(cannot)?];
        // Its processes may have a root of their own, with other libraries.
        let running = Process::all_of(files[0].identity)?
            .into_iter()
            .find_map(|pid| Process::find(pid).ok()?.inspect().ok());
        let (files, setting) = running.map_or_else(|| Setting::own().map(|setting| (files, setting)), Ok)?;
        Ok(Self {
            process: None,
            component: None,
            role: 1,
            files,
            setting,
            given_path: Some(path.into()),
            is_held: false,
            admission: Admission::default(),
        })
    }

    pub fn select(selection: &Selection, spec: &Spec) -> Result<Vec<Self>> {
        let processes =
            selection.processes.iter().map(|(component, pid)| (component, Self::of_process(*pid)));
        let files = selection.executables.iter().map(|(component, path)| (component, Self::of_file(path)));
        let user = selection
            .user
            .as_deref()
            .map(Identity::named)
            .transpose()?
            .map(|identity| identity.user.uid.as_raw());
        let admission = Admission { user, ..Admission::default() };
        let all = processes.chain(files).map(|(component, target)| {
            component.iter().try_for_each(|name| require_component(spec, name))?;
            Ok(Self { component: component.clone(), admission: admission.clone(), ..target? })
        });
        Self::give_roles(all.collect::<Result<_>>()?)
    }

    pub fn give_roles(all: Vec<Self>) -> Result<Vec<Self>> {
        let mut targets: Vec<Self> = Vec::new();
        for mut target in all {
            match targets.iter().find(|known| {
                known.pid() == target.pid()
                    && known.files[0].identity == target.files[0].identity
                    && known.admission == target.admission
            }) {
                Some(known) if known.component == target.component => continue,
                Some(_) => bail!(
                    "{target} is given as two components; give it without one, and it plays all that are left"
                ),
                None => {}
            }
            let is_alike = |known: &&Self| {
                known.component == target.component && known.pid().is_some() == target.pid().is_some()
            };
            let next = targets.iter().fold(0, |roles, known| roles | known.role).wrapping_add(1);
            target.role = targets.iter().find(is_alike).map_or(next, |known| known.role);
            ensure!(target.role != 0, "at most {} components can be monitored at once", Roles::BITS);
            targets.push(target);
        }
        Ok(targets)
    }

    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(|process| process.pid)
    }

    pub fn executable(&self) -> Executable {
        Executable { file: self.files[0].identity, role: self.role, admission: self.admission.clone() }
    }

    pub fn is_running(&self) -> bool {
        self.pids().is_ok_and(|pids| !pids.is_empty())
    }

    /// Its present processes.
    pub fn pids(&self) -> std::io::Result<Vec<u32>> {
        let counts = |&pid: &u32| pid != std::process::id() && self.admission.admits(pid);
        self.pid().map_or_else(
            || Ok(Process::all_of(self.files[0].identity)?.into_iter().filter(counts).collect()),
            |pid| Ok(vec![pid]),
        )
    }

    /// Whether its loader has yet to map its libraries.
    pub fn is_starting(&self) -> bool {
        self.is_held || self.process.is_none()
    }

    /// The roles in which an event of `component` is raised.
    pub fn roles_playing(component: Option<&str>, targets: &[Self]) -> Roles {
        let is_taken = targets.iter().any(|target| target.component.as_deref() == component);
        let plays = |target: &&Self| {
            component.is_none() || target.component.as_deref() == component.filter(|_| is_taken)
        };
        targets.iter().filter(plays).fold(0, |roles, target| roles | target.role)
    }
}

/// Those that the spec's events and system-side blocks name.
pub fn components(spec: &Spec) -> BTreeSet<&str> {
    let of_calls = Placement::all(spec).into_iter().map(|placement| placement.side.component.as_deref());
    spec.events().map(|event| event.component.as_deref()).chain(of_calls).flatten().collect()
}

pub fn require_component(spec: &Spec, name: &str) -> Result<()> {
    ensure!(
        components(spec).contains(name),
        "no event of the spec belongs to a component `{name}`; an event names its own as in `event@{name}`"
    );
    Ok(())
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.pid() {
            Some(pid) => write!(f, "{} ({pid})", self.files[0].name()),
            None => {
                let which = if self.admission == Admission::default() { "every" } else { "every selected" };
                write!(f, "{which} process of {}", Printable(&self.files[0].path.to_string_lossy()))
            }
        }
    }
}
