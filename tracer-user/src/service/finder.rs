//! Finds the programs that a spec's selectors stand for.
//!
//! A target is then every admitted process of such a program, so that a later one is seen from its first call.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use pltrace_monitor::Spec;

use super::Task;
use super::selector::Selector;
use crate::privileges::Identity;
use crate::target::{Admission, FileIdentity, Group, Process, Target};
use crate::technology::{self, Resolved};
use crate::{cli::Live, java};

const UNIT_INTERVAL: Duration = Duration::from_secs(5);

pub struct Finder<'a> {
    live: &'a Live,
    parts: Vec<Part<'a>>,
    /// The processes that should have been targets at the last look, and were not.
    uncovered: HashSet<u32>,
}

struct Part<'a> {
    component: Option<&'a str>,
    selector: &'a Selector,
    admission: Admission,
    spec: Spec,
    /// What its unit starts, and when systemd last said so.
    of_unit: (Vec<PathBuf>, Option<Instant>),
    /// The programs that are being watched, with their paths on this host.
    chosen: Vec<(FileIdentity, Option<PathBuf>)>,
    /// Those that have been searched for its events.
    tried: HashSet<FileIdentity>,
}

/// For each part, the programs that it could be, each with a path that leads to it.
pub type Survey = Vec<BTreeMap<FileIdentity, PathBuf>>;

pub fn resolve(spec: &Spec, targets: &[Target], live: &Live) -> Result<Vec<Box<dyn Resolved>>> {
    technology::resolve(technology::all(live.engine, Identity::to_run_as(live)?), spec, targets)
}

fn identity(path: impl AsRef<Path>) -> Option<(FileIdentity, PathBuf)> {
    Some((path.as_ref().metadata().ok()?.into(), path.as_ref().into()))
}

impl<'a> Finder<'a> {
    pub fn new(task: &'a Task) -> Result<Self> {
        let part = |(component, selector): (Option<&'a str>, &'a Selector)| {
            let (of_unit, chosen, tried) = Default::default();
            Ok(Part {
                component,
                selector,
                admission: selector.admission()?,
                spec: task.own_spec(component),
                of_unit,
                chosen,
                tried,
            })
        };
        Ok(Self {
            live: &task.live,
            parts: task.entry.selectors().map(part).collect::<Result<_>>()?,
            uncovered: HashSet::new(),
        })
    }

    /// Fails with what is still to come.
    pub fn survey(&mut self) -> Result<Survey, String> {
        self.parts.iter_mut().map(Part::survey).collect()
    }

    pub fn targets(&mut self, survey: &Survey) -> Result<Vec<Target>> {
        let all = self.parts.iter_mut().zip(survey).map(|(part, programs)| part.choose(programs, self.live));
        Target::give_roles(all.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// Says why to attach anew, if some process that should be watched is not.
    pub fn find_missed(&mut self, covers: impl Fn(u32) -> bool) -> Option<String> {
        let before = std::mem::take(&mut self.uncovered);
        for part in &mut self.parts {
            let given = BTreeMap::from_iter(part.selector.programs.iter().filter_map(identity));
            for (pid, link, file) in part.processes() {
                let is_chosen = part.chosen.iter().any(|&(chosen, _)| chosen == file);
                let is_missed = if is_chosen || given.contains_key(&file) {
                    // The probes follow a replaced file by themselves, but the search for JVMs does not.
                    let is_covered = covers(pid)
                        && (is_chosen || !link.read_link().is_ok_and(|path| java::is_launcher(&path)));
                    !is_covered && self.uncovered.insert(pid) && before.contains(&pid)
                } else {
                    part.selector.programs.is_empty()
                        && part.tried.insert(file)
                        && part.try_program(&link, self.live).is_ok()
                };
                if is_missed {
                    return Some(format!("process {pid} has run unseen"));
                }
            }
        }
        None
    }
}

impl Part<'_> {
    /// Each with a path to its executable.
    fn processes(&self) -> Vec<(u32, PathBuf, FileIdentity)> {
        let admitted = Process::all()
            .into_iter()
            .flatten()
            .filter(|&pid| pid != std::process::id() && self.admission.admits(pid));
        admitted.filter_map(|pid| Process::executable(pid).map(|(link, file)| (pid, link, file))).collect()
    }

    fn survey(&mut self) -> Result<BTreeMap<FileIdentity, PathBuf>, String> {
        if let Some(missing) = self.selector.programs.iter().find(|path| !path.exists()) {
            return Err(format!("{} to be installed", missing.display()));
        }
        let is_given = !self.selector.programs.is_empty();
        let known = match is_given {
            true => self.selector.programs.clone(),
            false => self
                .started_by_unit()
                .into_iter()
                .chain(self.chosen.iter().filter_map(|(_, path)| path.clone()))
                .collect(),
        };
        // A JVM can be joined only once it runs, and no other program is one.
        let is_launcher = |path: &PathBuf| path.canonicalize().is_ok_and(|path| java::is_launcher(&path));
        let (launchers, others): (BTreeMap<_, _>, BTreeMap<_, _>) =
            known.iter().filter_map(identity).partition(|(_, path)| is_launcher(path));
        let mut programs = if self.admission.main_class.is_some() { BTreeMap::new() } else { others };
        for (_, link, file) in
            self.processes().into_iter().filter(|(.., file)| !is_given || launchers.contains_key(file))
        {
            programs.entry(file).or_insert(launchers.get(&file).cloned().unwrap_or(link));
        }
        if programs.is_empty() { Err(self.selector.to_string()) } else { Ok(programs) }
    }

    fn started_by_unit(&mut self) -> Vec<PathBuf> {
        if let Some(Group::Unit(unit)) = &self.selector.group
            && self.of_unit.1.is_none_or(|asked| asked.elapsed() > UNIT_INTERVAL)
        {
            let output = Command::new("systemctl")
                .args(["show", "--property=ExecStart", "--value", "--", unit])
                .stderr(Stdio::null())
                .output();
            let shown =
                String::from_utf8_lossy(&output.map(|output| output.stdout).unwrap_or_default()).into_owned();
            let paths = shown
                .lines()
                .filter_map(|line| Some(line.strip_prefix("{ path=")?.split_once(" ; ")?.0.into()));
            self.of_unit = (paths.collect(), Some(Instant::now()));
        }
        self.of_unit.0.clone()
    }

    fn target(&self, path: &Path) -> Result<Target> {
        let target = Target::of_file(path)?;
        // A path through `/proc` would come to lead to another program.
        let own = [path, &target.files[0].path]
            .into_iter()
            .filter(|path| !path.starts_with("/proc"))
            .filter_map(identity);
        let given_path =
            own.into_iter().find(|(file, _)| *file == target.files[0].identity).map(|(_, path)| path);
        Ok(Target {
            component: self.component.map(String::from),
            admission: self.admission.clone(),
            given_path,
            ..target
        })
    }

    fn try_program(&self, path: &Path, live: &Live) -> Result<Target> {
        let target = self.target(path)?;
        resolve(&self.spec, std::slice::from_ref(&target), live).map(|_| target)
    }

    /// Of programs that it has only found, it takes those that have all of its events.
    fn choose(&mut self, programs: &BTreeMap<FileIdentity, PathBuf>, live: &Live) -> Result<Vec<Target>> {
        self.tried = programs.keys().copied().collect();
        let targets = if self.selector.programs.is_empty() && programs.len() > 1 {
            let fitting =
                Vec::from_iter(programs.values().filter_map(|path| self.try_program(path, live).ok()));
            if fitting.is_empty() {
                let names = Vec::from_iter(
                    programs
                        .values()
                        .filter_map(|path| Some(path.canonicalize().ok()?.display().to_string())),
                );
                bail!(
                    "none of {} has all of the events; `pltrace explain` says why, and `exe` can name several",
                    names.join(", ")
                );
            }
            fitting
        } else {
            programs.values().map(|path| self.target(path)).collect::<Result<_>>()?
        };
        self.chosen =
            targets.iter().map(|target| (target.files[0].identity, target.given_path.clone())).collect();
        Ok(targets)
    }
}
