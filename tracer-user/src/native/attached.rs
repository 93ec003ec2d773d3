//! The running probes, which are extended when a target comes to run files that were not known at the start.

use std::collections::{HashSet, VecDeque};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Result;
use pltrace_monitor::{Diagnostic, Printable, Time};

use super::decode::{Decoder, Novelty};
use super::program::Program;
use super::resolve::{Resolution, Resolver};
use crate::clock;
use crate::kernel::{Lease, Probes};
use crate::order::{Content, Item, Lane};
use crate::relay::SharedRelay;
use crate::target::{CodeFile, FileIdentity, Process, Roles, Setting, Target};
use crate::technology::{Condition, Source, describe};

/// A process is looked at again after this long, in case its loader found other files than pltrace expected.
const SECOND_LOOK_NANOS: i64 = 200_000_000;

pub struct Attached {
    pub probes: Probes,
    pub resolver: Resolver,
    pub decoder: Decoder,
    pub relay: SharedRelay,
    /// The targets' own, for a process that has gone before it could be looked at.
    pub programs: Vec<Program>,
    /// The patterns that are expected in a program that has yet to be started, with what to say if none is.
    pub awaited: Vec<(usize, Diagnostic)>,
    /// The paths of `--exe`, each with the file that it last led to, and its role.
    pub paths: Vec<(PathBuf, FileIdentity, Roles)>,
    pub state: State,
}

#[derive(Default)]
pub struct State {
    has_ended: bool,
    is_detached: bool,
    last_drain: Time,
    found: HashSet<usize>,
    second_looks: VecDeque<(Time, Novelty)>,
    /// The roles and paths that have had theirs.
    looked_at: HashSet<(Roles, PathBuf)>,
    blind_spots: Vec<(Time, String)>,
}

impl Attached {
    fn examine(&mut self, novelty: &Novelty) -> Result<()> {
        let path = Printable(&novelty.path.to_string_lossy()).to_string();
        if novelty.lost_probes && self.probes.was_following(novelty.roles, novelty.time) {
            self.state.blind_spots.push((
                novelty.time,
                format!("a target started {path} with other rights, and the kernel then drops its probes"),
            ));
        }
        let is_known = |(file, roles): (&FileIdentity, &Roles)| {
            Some((file.inode, file.size)) == novelty.executable && novelty.roles & !roles == 0
        };
        if self.resolver.known.iter().any(is_known) || novelty.executable.is_some() && is_held(novelty.pid) {
            return Ok(());
        }
        let Some(program) = self.program_after(novelty) else {
            self.state.blind_spots.push((novelty.time, format!("a target started {path}, which was gone before it could be searched for the spec's events")));
            return Ok(());
        };
        if self.state.looked_at.insert((novelty.roles, novelty.path.clone())) {
            self.state
                .second_looks
                .push_back((Time::from_nanos(clock::now().nanos + SECOND_LOOK_NANOS), novelty.clone()));
        }
        self.add_late(program, novelty)
    }

    /// Takes in the executables that have replaced those of `--exe`.
    fn follow_paths(&mut self) -> Result<()> {
        for position in 0..self.paths.len() {
            let (path, known, role) = self.paths[position].clone();
            if !path.metadata().is_ok_and(|metadata| known.inode != metadata.ino()) {
                continue;
            }
            let Ok(target) = Target::of_file(&path).map(|target| Target { role, ..target }) else { continue };
            if Lease::take(&target.files[0].file)
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
            {
                continue;
            }
            let reason = format!(
                "{} was replaced, and the new program was probed only a moment later",
                Printable(&path.to_string_lossy())
            );
            self.paths[position].1 = target.files[0].identity;
            self.state.blind_spots.push((self.state.last_drain, reason.clone()));
            self.add(Program::of(&target), self.state.last_drain)?;
            self.probes.include(&target)?;
            self.state.blind_spots.push((clock::now(), reason));
        }
        Ok(())
    }

    /// What the process has loaded, if it is still there, and what it is bound to load.
    fn program_after(&self, novelty: &Novelty) -> Option<Program> {
        let is_meant = |program: &Program| {
            novelty
                .executable
                .is_none_or(|file| file == (program.files[0].identity.inode, program.files[0].identity.size))
        };
        let alive = running(novelty);
        let own = self
            .programs
            .iter()
            .find(|program| program.roles & novelty.roles != 0)
            .map(|program| Program { roles: novelty.roles, ..program.clone() });
        let settings: Vec<Setting> =
            alive.iter().chain(&own).map(|program| program.setting.clone()).collect();
        let by_path = settings.into_iter().filter_map(|setting| {
            Some(Program { files: vec![setting.open(&novelty.path).ok()?], setting, roles: novelty.roles })
        });
        let mut program = alive.into_iter().chain(own).chain(by_path).find(is_meant)?;
        match novelty.executable {
            Some(_) => program.add_needed(0),
            None => program.add_loaded(&novelty.path),
        }
        Some(program)
    }

    /// The program has been running, so whatever is probed only now has been missed.
    fn add_late(&mut self, program: Program, novelty: &Novelty) -> Result<()> {
        let is_known = |file: &CodeFile| {
            self.resolver.known.get(&file.identity).is_some_and(|roles| program.roles & !roles == 0)
        };
        if program.files.iter().all(is_known) {
            return Ok(());
        }
        let places = self.resolver.planner.explanations.len();
        self.add(program, novelty.time)?;
        if let Some(first) = self.resolver.planner.explanations.get(places) {
            let event = &self.resolver.spec.event_type(first.event).name;
            let reason = format!(
                "`{event}` was probed only late at {}; name that file with `in \"path\"`, and it is probed from the start",
                first.place
            );
            self.state.blind_spots.extend([(novelty.time, reason.clone()), (clock::now(), reason)]);
        }
        Ok(())
    }

    fn add(&mut self, program: Program, time: Time) -> Result<Resolution> {
        // A 32-bit program, say, is none of the spec's business.
        if !super::is_native_program(&program.files[0]) {
            self.resolver.known.insert(program.files[0].identity, Roles::MAX);
            return Ok(Resolution::default());
        }
        let outcome = self
            .resolver
            .add(vec![program])
            .and_then(|resolution| self.probes.extend(&self.resolver.planner.plan).map(|()| resolution));
        let resolution = outcome
            .map_err(|error| self.state.blind_spots.push((time, format!("{error:#}"))))
            .unwrap_or_default();
        let errors = resolution.diagnostics.iter().filter(|diagnostic| diagnostic.is_error);
        self.state.blind_spots.extend(errors.map(|error| (time, describe(&self.resolver.spec, error))));
        self.state.found.extend(&resolution.present);
        Ok(resolution)
    }
}

/// Whether `run` holds it at its `exec`, and will hand it to [`Source::adopt`].
fn is_held(pid: u32) -> bool {
    let status = procfs::process::Process::new(pid as i32).and_then(|process| process.status());
    status.is_ok_and(|status| status.tracerpid as u32 == std::process::id())
}

fn running(novelty: &Novelty) -> Option<Program> {
    let (files, setting) = Process::find(novelty.pid).and_then(|process| process.inspect()).ok()?;
    Some(Program { files, setting, roles: novelty.roles })
}

impl Source for Attached {
    fn set_enabled(&mut self, enabled: bool) -> Result<()> {
        self.probes.set_enabled(enabled)
    }

    fn wake_descriptor(&self) -> BorrowedFd<'_> {
        self.probes.wake_descriptor()
    }

    fn drain(&mut self, lane: &mut Lane) -> Result<Condition> {
        if super::relaying::plan(&self.relay, &mut self.resolver.planner, &self.programs[0].setting.root)? {
            self.probes.extend(&self.resolver.planner.plan)?;
        }
        self.follow_paths()?;
        let is_in_the_way = self.probes.hold_up_a_writer();
        if is_in_the_way {
            let reason = "a probed file is about to be overwritten, so pltrace lets go of it and stops";
            self.state.blind_spots.push((clock::now(), reason.into()));
        }
        let (decoder, layouts) = (&mut self.decoder, &self.resolver.planner.layouts);
        let watermark = self.probes.drain(|record| {
            decoder.decode(record, layouts, &mut lane.values).into_iter().for_each(|item| lane.push(item))
        })?;
        let has_patterns = self.resolver.has_patterns();
        std::mem::take(&mut self.decoder.novelties)
            .iter()
            .filter(|_| has_patterns)
            .try_for_each(|novelty| self.examine(novelty))?;
        while let Some((_, novelty)) = self.state.second_looks.pop_front_if(|(due, _)| *due < clock::now()) {
            running(&novelty)
                .filter(|_| self.probes.is_member(novelty.pid))
                .map_or(Ok(()), |program| self.add_late(program, &novelty))?;
        }
        self.probes.forget_calls_of_the_dead(&mut self.decoder.exits);
        if self.state.is_detached {
            let never_found =
                self.awaited.drain(..).filter(|(pattern, _)| !self.state.found.contains(pattern));
            let reasons = never_found.map(|(_, error)| Diagnostic {
                message: format!("{}, nor in any program that it started", error.message),
                help: None,
                ..error
            });
            self.state
                .blind_spots
                .extend(reasons.map(|error| (clock::now(), describe(&self.resolver.spec, &error))));
        }
        for (time, reason) in self.state.blind_spots.drain(..) {
            lane.push(Item::at(time, Content::Blind(reason)));
        }
        if let Some(watermark) = watermark {
            lane.advance(watermark.time, watermark.lost);
            (self.state.has_ended, self.state.last_drain) = (!watermark.has_targets, watermark.time);
        }
        Ok(match self.state.has_ended {
            true => Condition::Ended,
            false if is_in_the_way => Condition::MustDetach,
            false => Condition::Watching,
        })
    }

    fn awaits_programs(&self) -> bool {
        !self.awaited.is_empty()
    }

    fn adopt(&mut self, started: &Target) -> Result<bool> {
        let resolution = self.add(Program::of(started), clock::now())?;
        Ok(resolution.has_launcher
            && !self.awaited.iter().any(|(pattern, _)| resolution.present.contains(pattern)))
    }

    fn detach(&mut self) {
        self.probes.detach();
        self.state.is_detached = true;
    }
}
