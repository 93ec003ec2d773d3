//! Finds the spec's patterns in programs, at the start and whenever a target comes to run new files.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use pltrace_monitor::{Diagnostic, Spec};

use super::agent_plan::AgentPlan;
use super::capture::Scope;
use super::dwarf::DebugInfo;
use super::elf::{Image, Storage};
use super::places::{Finder, Place};
use super::planner::{Planner, Request};
use super::program::Program;
use super::wanted::{Wanted, is_file};
use super::{returns, search};
use crate::kernel::Abilities;
use crate::target::{CodeFile, FileIdentity, Roles, Target};

pub struct Resolver {
    pub spec: Spec,
    pub planner: Planner,
    pub agent: AgentPlan,
    abilities: Abilities,
    /// By pattern: the roles that raise its event, and whether any file has it.
    patterns: Vec<(Roles, bool)>,
    /// The roles for which a file has been searched for a pattern, and whether it has that.
    searched: HashMap<(FileIdentity, usize), (Roles, bool)>,
    /// The roles for which a file has been part of a program.
    pub known: HashMap<FileIdentity, Roles>,
}

#[derive(Default)]
pub struct Resolution {
    pub diagnostics: Vec<Diagnostic>,
    /// The patterns that these programs have.
    pub present: Vec<usize>,
    /// Why each pattern that no file has had so far was not found.
    pub missing: Vec<(usize, Diagnostic)>,
    /// Those of them whose library may yet be loaded, each with the roles that could do that.
    pub loadable: Vec<(usize, Roles)>,
    /// One of the executables has no debug information, and can start other programs.
    pub has_launcher: bool,
}

struct Opened<'p, 'a> {
    program: &'p Program,
    files: Vec<(&'p CodeFile, &'p Image<'a>)>,
}

/// By file: a program that has it, its position there, and the patterns to look for with their roles.
type Assignments = BTreeMap<FileIdentity, (usize, usize, BTreeMap<usize, Roles>)>;

impl Resolver {
    pub fn new(spec: &Spec, targets: &[Target], abilities: Abilities, agent: AgentPlan) -> Self {
        let roles =
            |wanted: Wanted| (Target::roles_playing(wanted.event.component.as_deref(), targets), false);
        Self {
            spec: spec.clone(),
            planner: Planner::new(abilities.roles_probed_everywhere(targets)),
            agent,
            abilities,
            patterns: Wanted::all(spec).into_iter().map(roles).collect(),
            searched: HashMap::new(),
            known: HashMap::new(),
        }
    }

    pub fn roles_of(&self, pattern: usize) -> Roles {
        self.patterns[pattern].0
    }

    /// Those that its files have been found to have.
    pub fn patterns_in(&self, program: &Program) -> Vec<usize> {
        let has = |&pattern: &usize| {
            program
                .files
                .iter()
                .any(|file| self.searched.get(&(file.identity, pattern)).is_some_and(|&(_, has_it)| has_it))
        };
        (0..self.patterns.len())
            .filter(|&pattern| self.roles_of(pattern) & program.roles != 0)
            .filter(has)
            .collect()
    }

    /// Without any, and with no calls to make, it only relays.
    pub fn has_patterns(&self) -> bool {
        !self.patterns.is_empty() || super::has_calls(&self.spec)
    }

    pub fn add(&mut self, mut programs: Vec<Program>) -> Result<Resolution> {
        let spec = self.spec.clone();
        let (wanted, storage, mut images) = (Wanted::all(&spec), Storage::default(), HashMap::new());
        let libraries = || wanted.iter().filter_map(|wanted| wanted.library());
        for program in &mut programs {
            let own = wanted.iter().zip(&self.patterns).filter(|(_, (roles, _))| roles & program.roles != 0);
            own.filter_map(|(wanted, _)| wanted.library())
                .collect::<Vec<_>>()
                .iter()
                .for_each(|library| program.add_expected(&library.text));
            for (position, file) in program.files.iter().enumerate() {
                let may_download = position == 0 || libraries().any(|library| is_file(file, &library.text));
                images
                    .entry(file.identity)
                    .or_insert_with(|| Image::open(file, &program.setting.root, may_download, &storage));
            }
            let executable = &program.files[0];
            ensure!(
                images[&executable.identity].is_some(),
                "{} is not an x86-64 program{}",
                executable.name(),
                hint(executable)
            );
        }
        let open = |program| Opened {
            program,
            files: Program::files_with(program, |file| images[&file.identity].as_ref()),
        };
        let opened: Vec<_> = programs.iter().map(open).collect();
        let mut resolution = Resolution {
            has_launcher: opened.iter().any(|opened| opened.files[0].1.is_launcher()),
            ..Resolution::default()
        };
        for round in 0..2 {
            for (program, file, patterns) in
                self.assign(&wanted, &opened, round, &mut resolution).into_values()
            {
                self.add_file(&wanted, &opened, (program, file), &patterns, &storage, &mut resolution)?;
            }
        }
        for (position, &wanted) in wanted.iter().enumerate() {
            let (roles, is_found) = &mut self.patterns[position];
            *is_found |= resolution.present.contains(&position);
            let players = opened.iter().filter(|opened| opened.program.roles & *roles != 0);
            let explain = || {
                search::not_found(
                    wanted,
                    &players.flat_map(|opened| opened.files.clone()).collect::<Vec<_>>(),
                )
            };
            resolution.missing.extend((!*is_found).then(|| (position, explain())));
            let loaders = opened
                .iter()
                .filter(|opened| opened.files.iter().any(|(_, image)| image.imports(&["dlopen"])));
            let is_loaded = |library: &str| {
                opened.iter().flat_map(|opened| &opened.files).any(|(file, _)| is_file(file, library))
            };
            if !*is_found && wanted.library().is_some_and(|library| !is_loaded(&library.text)) {
                let roles = loaders.fold(0, |all, opened| all | opened.program.roles) & *roles;
                resolution.loadable.extend((roles != 0).then_some((position, roles)));
            }
        }
        for Opened { program, files } in &opened {
            resolution.diagnostics.extend(self.agent.add_calls(&spec, program, files, &storage));
            match self.agent.has(program.roles) {
                true => files.iter().for_each(|(file, image)| {
                    resolution.diagnostics.extend(self.agent.finish_file(image, file))
                }),
                false => self.watch_loading(program.roles, files),
            }
            program
                .files
                .iter()
                .for_each(|file| *self.known.entry(file.identity).or_default() |= program.roles);
        }
        Ok(resolution)
    }

    fn assign(
        &mut self,
        wanted: &[Wanted],
        opened: &[Opened],
        round: usize,
        resolution: &mut Resolution,
    ) -> Assignments {
        let mut assignments = Assignments::new();
        for (pattern, &wanted) in wanted.iter().enumerate() {
            let (roles, is_found) = self.patterns[pattern];
            if round > 0 && (is_found || resolution.present.contains(&pattern)) {
                continue;
            }
            for (number, Opened { program, files }) in
                opened.iter().enumerate().filter(|(_, opened)| opened.program.roles & roles != 0)
            {
                let candidates = search::candidates(wanted, files).unwrap_or_else(|ambiguity| {
                    resolution.diagnostics.push(ambiguity);
                    resolution.present.push(pattern);
                    Default::default()
                });
                for &file in &candidates[round] {
                    let identity = files[file].0.identity;
                    let (done, has_it) = self.searched.entry((identity, pattern)).or_default();
                    resolution.present.extend(has_it.then_some(pattern));
                    let fresh = program.roles & roles & !*done;
                    if fresh != 0 {
                        *done |= fresh;
                        let (.., patterns) =
                            assignments.entry(identity).or_insert((number, file, BTreeMap::new()));
                        *patterns.entry(pattern).or_default() |= fresh;
                    }
                }
            }
        }
        assignments
    }

    fn add_file<'a>(
        &mut self,
        wanted: &[Wanted],
        opened: &[Opened<'_, 'a>],
        (program, file): (usize, usize),
        patterns: &BTreeMap<usize, Roles>,
        storage: &'a Storage,
        resolution: &mut Resolution,
    ) -> Result<()> {
        let (root, (file, image)) = (&opened[program].program.setting.root, opened[program].files[file]);
        let users = opened
            .iter()
            .filter(|opened| opened.files.iter().any(|(other, _)| other.identity == file.identity));
        let neighbours: Vec<_> = users.flat_map(|opened| &opened.files).map(|(_, image)| *image).collect();
        let info = DebugInfo::load(image, &file.path, root, storage)?;
        let mut finder = Finder { image, info: info.as_ref(), neighbours: &neighbours, warnings: Vec::new() };
        let mut requests = Vec::new();
        for (&pattern, &roles) in patterns {
            let (wanted, sources) = (wanted[pattern], self.spec.sources());
            let request = |Place { spot, function, names }| {
                let scope = Scope { image, debug_info: info.as_ref(), function, sources, names };
                Request { wanted, roles, spot, capture: scope.capture(wanted.event, wanted.source)? }
                    .unless_stale()
            };
            // The last alternative is the one that has the most to offer, so its errors are the telling ones.
            let first_that_fits = |places: Vec<_>| {
                let mut errors = Vec::new();
                let mut outcomes = places.into_iter().map(request);
                outcomes.find_map(|outcome| outcome.map_err(|these| errors = these).ok()).ok_or(errors)
            };
            let found = finder.find(&wanted.source.pattern).map_err(|error| vec![error]);
            let found = found.and_then(|places| {
                places.into_iter().map(first_that_fits).collect::<Result<Vec<_>, Vec<_>>>()
            });
            if !found.as_ref().is_ok_and(Vec::is_empty) {
                resolution.present.push(pattern);
                self.searched.entry((file.identity, pattern)).or_default().1 = true;
            }
            found.map_or_else(|errors| resolution.diagnostics.extend(errors), |found| requests.extend(found));
        }
        // This reads the symbols of every loaded file, so it is done once, and only if a return needs it.
        let is_shared =
            !image.is_program() && patterns.values().any(|roles| roles & self.planner.everywhere != 0);
        let hazard = LazyCell::new(|| returns::kernel_hazard(&neighbours, is_shared, self.abilities));
        resolution.diagnostics.extend(finder.warnings);
        let (hooked, probed) = self.agent.divide(requests, &self.spec, &mut resolution.diagnostics);
        resolution.diagnostics.extend(self.planner.add_file(image, file, &probed, &|| hazard.clone()));
        resolution.diagnostics.extend(self.agent.add_file(
            image,
            file,
            &hooked,
            &neighbours,
            &mut self.planner.placed,
        ));
        Ok(())
    }

    /// Has a program that can call `dlopen` tell of each call.
    fn watch_loading(&mut self, roles: Roles, files: &search::Files) {
        const AS_PATTERN: usize = usize::MAX;
        for (file, image) in
            files.iter().filter(|_| files.iter().any(|(_, image)| image.imports(&["dlopen"])))
        {
            let Some(symbol) =
                image.functions().iter().find(|symbol| symbol.is_exported && symbol.name == "dlopen")
            else {
                continue;
            };
            let (done, _) = self.searched.entry((file.identity, AS_PATTERN)).or_default();
            let fresh = roles & !std::mem::replace(done, *done | roles);
            if fresh != 0 {
                self.planner.add_loader(image, file, symbol.address, fresh);
            }
        }
    }
}

fn hint(file: &CodeFile) -> &'static str {
    let mut start = [0; 2];
    _ = std::os::unix::fs::FileExt::read_exact_at(&*file.file, &mut start, 0);
    if start == *b"#!" { "; it is a script, so give the program that it starts" } else { "" }
}
