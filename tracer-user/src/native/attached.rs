//! The running probes and hooks, which are extended when a target comes to run files that were not known at the start.

use std::collections::{HashSet, VecDeque};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Result;
use pltrace_monitor::{Diagnostic, Printable, Time};

use super::coverage::Coverage;
use super::decode::{Decoder, Novelty};
use super::hooks::Hooks;
use super::program::Program;
use crate::clock;
use crate::kernel::{Lease, Probes, Watermark};
use crate::order::{Content, Item, Lane};
use crate::relay::SharedRelay;
use crate::target::{Executable, FileIdentity, Process, Roles, Setting, Target};
use crate::technology::{Condition, Source, describe};

/// A process is looked at again after this long, in case its loader found other files than pltrace expected.
const SECOND_LOOK_NANOS: i64 = 200_000_000;

pub struct Attached {
    pub coverage: Coverage,
    pub hooks: Option<Hooks>,
    pub decoder: Decoder,
    pub relay: SharedRelay,
    /// The targets' own, for a process that has gone before it could be looked at.
    pub programs: Vec<Program>,
    /// The patterns that are expected in a program that has yet to be started, with what to say if none is.
    pub awaited: Vec<(usize, Diagnostic)>,
    pub paths: Vec<GivenPath>,
    pub state: State,
}

/// One of `--exe`.
pub struct GivenPath {
    pub path: PathBuf,
    /// With the file that it last led to.
    pub executable: Executable,
    /// Those that its first program had, and whether its present one lacks any.
    pub patterns: Vec<usize>,
    pub is_lacking: bool,
}

#[derive(Default)]
pub struct State {
    /// The kernel's last.
    watermark: Option<Watermark>,
    is_detached: bool,
    last_drain: Time,
    second_looks: VecDeque<(Time, Novelty)>,
    /// The roles and paths that have had theirs.
    looked_at: HashSet<(Roles, PathBuf)>,
}

impl Attached {
    fn examine(&mut self, novelty: &Novelty) -> Result<()> {
        let path = Printable(&novelty.path.to_string_lossy()).to_string();
        if novelty.lost_probes
            && self.coverage.probes.iter().any(|probes| probes.was_following(novelty.roles, novelty.time))
        {
            self.coverage.blind_spots.push((
                novelty.time,
                format!("a target started {path} with other rights, and the kernel then drops its probes"),
            ));
        }
        // Such a process waits while its files are taken in.
        if self.coverage.resolver.agent.has(novelty.roles) {
            return Ok(());
        }
        let is_known = |(file, roles): (&FileIdentity, &Roles)| {
            Some((file.inode, file.size)) == novelty.executable && novelty.roles & !roles == 0
        };
        if self.coverage.resolver.known.iter().any(is_known)
            || novelty.executable.is_some() && is_held(novelty.pid)
        {
            return Ok(());
        }
        let Some(program) = self.program_after(novelty) else {
            self.coverage.blind_spots.push((novelty.time, format!("a target started {path}, which was gone before it could be searched for the spec's events")));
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
    fn follow_paths(&mut self, lane: &mut Lane) -> Result<()> {
        for position in 0..self.paths.len() {
            let (path, Executable { file: known, role, admission }) =
                (self.paths[position].path.clone(), self.paths[position].executable.clone());
            // A probe belongs to its inode, which cannot be written meanwhile. Hooks go by the contents, and hold up no writer.
            let is_hooked = self.coverage.resolver.agent.has(role);
            if !path
                .metadata()
                .is_ok_and(|metadata| known.inode != metadata.ino() || is_hooked && known != metadata.into())
            {
                continue;
            }
            let Ok(target) = Target::of_file(&path).map(|target| Target { role, admission, ..target }) else {
                continue;
            };
            if Lease::take(&target.files[0].file)
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
            {
                continue;
            }
            let reason = format!(
                "{} was replaced, and the new program was probed only a moment later",
                Printable(&path.to_string_lossy())
            );
            self.paths[position].executable = target.executable();
            self.coverage.blind_spots.push((self.state.last_drain, reason.clone()));
            let (program, given) = (Program::of(&target), &mut self.paths[position]);
            let mistakes = self.coverage.add(program.clone(), self.state.last_drain).diagnostics;
            let found = self.coverage.resolver.patterns_in(&program);
            let is_lacking = mistakes.iter().any(|mistake| mistake.is_error)
                || given.patterns.iter().any(|pattern| !found.contains(pattern));
            let lack = format!(
                "the new {} lacks some of the spec's events, which are missed from now on; `pltrace explain` says why",
                Printable(&path.to_string_lossy())
            );
            match (std::mem::replace(&mut given.is_lacking, is_lacking), is_lacking) {
                (false, true) => lane.push(Item::at(self.state.last_drain, Content::SightEnds(lack))),
                (true, false) => lane.push(Item::at(clock::now(), Content::SightReturns)),
                _ => {}
            }
            self.coverage.probes.iter_mut().try_for_each(|probes| probes.include(&target))?;
            self.hooks
                .iter_mut()
                .filter(|_| self.coverage.resolver.agent.has(role))
                .try_for_each(|hooks| hooks.include(&target))?;
            self.coverage.blind_spots.push((clock::now(), reason));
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
        if self.coverage.knows(&program) {
            return Ok(());
        }
        let places = self.coverage.resolver.planner.explanations.len();
        self.coverage.add(program, novelty.time);
        if let Some(first) = self.coverage.resolver.planner.explanations.get(places) {
            let event = &self.coverage.resolver.spec.event_type(first.event).name;
            let reason = format!(
                "`{event}` was probed only late at {}; name that file with `in \"path\"`, and it is probed from the start",
                first.place
            );
            self.coverage.blind_spots.extend([(novelty.time, reason.clone()), (clock::now(), reason)]);
        }
        Ok(())
    }

    /// Takes the kernel's records, and sees to the files that they tell of. Returns whether a probe is in someone's way.
    fn drain_probes(&mut self, lane: &mut Lane) -> Result<bool> {
        let Coverage { probes: Some(probes), resolver, blind_spots, .. } = &mut self.coverage else {
            return Ok(false);
        };
        if super::relaying::plan(&self.relay, &mut resolver.planner, &self.programs[0].setting.root)? {
            probes.extend(&resolver.planner.plan)?;
        }
        let is_in_the_way = probes.hold_up_a_writer();
        if is_in_the_way {
            blind_spots.push((
                clock::now(),
                "a probed file is about to be overwritten, so pltrace lets go of it".into(),
            ));
        }
        let (decoder, layouts) = (&mut self.decoder, &resolver.planner.layouts);
        let watermark = probes.drain(|record| {
            decoder.decode(record, layouts, &mut lane.values).into_iter().for_each(|item| lane.push(item))
        })?;
        self.state.watermark = watermark.or(self.state.watermark);
        probes.forget_calls_of_the_dead(&mut self.decoder.exits);
        let has_patterns = resolver.has_patterns();
        std::mem::take(&mut self.decoder.novelties)
            .iter()
            .filter(|_| has_patterns)
            .try_for_each(|novelty| self.examine(novelty))?;
        while let Some((_, novelty)) = self.state.second_looks.pop_front_if(|(due, _)| *due < clock::now()) {
            running(&novelty)
                .filter(|_| self.coverage.probes.iter().any(|probes| probes.is_member(novelty.pid)))
                .map_or(Ok(()), |program| self.add_late(program, &novelty))?;
        }
        Ok(is_in_the_way)
    }

    fn report_never_found(&mut self) {
        let Coverage { found, resolver, blind_spots, .. } = &mut self.coverage;
        for (_, error) in self.awaited.drain(..).filter(|(pattern, _)| !found.contains(pattern)) {
            let error = Diagnostic {
                message: format!("{}, nor in any program that it started", error.message),
                help: None,
                ..error
            };
            blind_spots.push((clock::now(), describe(&resolver.spec, &error)));
        }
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
        self.hooks.iter_mut().for_each(|hooks| hooks.set_enabled(enabled));
        self.coverage.probes.iter_mut().try_for_each(|probes| probes.set_enabled(enabled))
    }

    fn set_asleep(&self, is_asleep: bool) {
        self.hooks.iter().for_each(|hooks| hooks.set_asleep(is_asleep));
    }

    fn doze(&mut self) -> bool {
        self.paths.is_empty()
            && self.state.second_looks.is_empty()
            && self.hooks.as_ref().is_none_or(Hooks::doze)
            && self.coverage.probes.iter_mut().all(|probes| probes.doze().is_ok())
    }

    fn wake_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.coverage
            .probes
            .iter()
            .flat_map(Probes::wake_descriptors)
            .chain(self.hooks.iter().map(Hooks::wake_descriptor))
            .collect()
    }

    fn drain(&mut self, lane: &mut Lane, is_hasty: bool) -> Result<Condition> {
        if !is_hasty {
            self.follow_paths(lane)?;
            self.coverage.probes.iter_mut().for_each(Probes::admit);
            self.hooks.iter_mut().for_each(|hooks| hooks.tend(&mut self.coverage));
        }
        let mut is_in_the_way = false;
        match (
            self.coverage.probes.as_ref().filter(|_| is_hasty).and_then(Probes::quiet_until),
            &mut self.state.watermark,
        ) {
            (Some(time), Some(watermark)) => watermark.time = time,
            _ => is_in_the_way = self.drain_probes(lane)?,
        }
        let (probed, epoch_at) =
            (self.coverage.probes.is_some(), |pid, time| self.decoder.epoch_at(pid, time));
        let layouts = &self.coverage.resolver.agent.planner.layouts;
        let hooked = self.hooks.as_mut().map(|hooks| hooks.drain(lane, layouts, probed.then_some(&epoch_at)));
        let has_served = self.hooks.as_mut().is_some_and(|hooks| hooks.serve(&mut self.coverage));
        if self.state.is_detached {
            self.report_never_found();
        }
        self.coverage
            .blind_spots
            .drain(..)
            .for_each(|(time, reason)| lane.push(Item::at(time, Content::Blind(reason))));
        let kernel =
            probed.then(|| self.state.watermark.map_or(self.state.last_drain, |watermark| watermark.time));
        let watermark =
            kernel.into_iter().chain(hooked.map(|(time, _)| time)).min().unwrap_or_else(clock::now);
        if watermark > self.state.last_drain {
            self.state.last_drain = watermark;
            lane.advance(watermark, self.state.watermark.map_or(0, |watermark| watermark.lost));
        }
        let has_probed = probed && self.state.watermark.is_none_or(|watermark| watermark.has_targets);
        Ok(match has_probed || self.hooks.as_ref().is_some_and(|hooks| !hooks.has_ended()) {
            false => Condition::Ended,
            true if is_in_the_way => Condition::MustDetach,
            true if has_served || hooked.is_some_and(|(_, is_behind)| is_behind) => Condition::Behind,
            true => Condition::Watching,
        })
    }

    fn covers(&self, pid: u32) -> bool {
        self.coverage.probes.iter().any(|probes| probes.is_member(pid))
            || self.hooks.iter().any(|hooks| hooks.is_member(pid))
    }

    /// The agent has its processes wait at each `exec` in any case.
    fn awaits_programs(&self) -> bool {
        !self.awaited.is_empty() && self.hooks.is_none()
    }

    fn adopt(&mut self, started: &Target) -> Result<bool> {
        let resolution = self.coverage.add(Program::of(started), clock::now());
        Ok(resolution.has_launcher
            && !self.awaited.iter().any(|(pattern, _)| resolution.present.contains(pattern)))
    }

    fn detach(&mut self) {
        self.hooks.iter_mut().for_each(Hooks::detach);
        self.coverage.probes.iter_mut().for_each(Probes::detach);
        self.state.is_detached = true;
    }
}
