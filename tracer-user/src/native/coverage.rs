//! What is probed and hooked so far, and what has been missed. It grows as targets come to run further files.

use std::collections::HashSet;

use anyhow::Result;
use pltrace_monitor::Time;

use super::program::Program;
use super::resolve::{Resolution, Resolver};
use crate::clock;
use crate::kernel::Probes;
use crate::target::{CodeFile, Process, Roles};
use crate::technology::describe;

pub struct Coverage {
    pub resolver: Resolver,
    /// Absent if hooks serve every event.
    pub probes: Option<Probes>,
    /// The patterns that some later file has had.
    pub found: HashSet<usize>,
    pub blind_spots: Vec<(Time, String)>,
}

impl Coverage {
    pub fn knows(&self, program: &Program) -> bool {
        let is_known = |file: &CodeFile| {
            self.resolver.known.get(&file.identity).is_some_and(|roles| program.roles & !roles == 0)
        };
        program.files.iter().all(is_known)
    }

    pub fn add(&mut self, program: Program, time: Time) -> Resolution {
        // A 32-bit program, say, is none of the spec's business.
        if !super::is_native_program(&program.files[0]) {
            self.resolver.known.insert(program.files[0].identity, Roles::MAX);
            return Resolution::default();
        }
        let outcome = self.resolver.add(vec![program.clone()]).and_then(|resolution| {
            self.probes
                .iter_mut()
                .try_for_each(|probes| probes.extend(&self.resolver.planner.plan))
                .map(|()| resolution)
        });
        // A file that is no ELF is not looked at again.
        program
            .files
            .iter()
            .for_each(|file| *self.resolver.known.entry(file.identity).or_default() |= program.roles);
        let resolution =
            outcome.map_err(|error| self.blind_spots.push((time, format!("{error:#}")))).unwrap_or_default();
        let errors = resolution.diagnostics.iter().filter(|diagnostic| diagnostic.is_error);
        self.blind_spots.extend(errors.map(|error| (time, describe(&self.resolver.spec, error))));
        self.found.extend(&resolution.present);
        resolution
    }

    /// Takes in the files of a process that waits for that, and returns them.
    pub fn learn(&mut self, pid: u32, roles: Roles, is_starting: bool) -> Result<Vec<CodeFile>> {
        let (files, setting) = Process::find(pid)?.inspect()?;
        let mut program = Program { files: files.clone(), setting, roles };
        if !self.knows(&program) {
            is_starting.then(|| program.add_needed(0));
            self.add(program, clock::now());
        }
        Ok(files)
    }
}
