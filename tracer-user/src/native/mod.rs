//! Events in compiled programs: on functions, source lines and USDT probes.
//!
//! `search` picks each pattern's files, `places` finds it there and `capture` types its values; `planner` turns
//! that into a plan for the kernel or for `hooks`, and `decode` turns their records back into events.

mod agent_plan;
mod attached;
mod calls;
mod capture;
mod coverage;
mod ctype;
mod decode;
mod denial;
mod dwarf;
mod elf;
mod explanation;
mod fetch;
mod hooks;
mod listing;
mod location;
mod places;
mod planner;
mod program;
mod relaying;
mod resolve;
mod returns;
mod sampling;
mod search;
mod site;
mod tasks;
mod wanted;
mod x86_64;

use anyhow::{Context, Result};
use pltrace_monitor::ast::Pattern;
use pltrace_monitor::{Diagnostic, Language, Spec};

use self::agent_plan::{AgentPlan, Needs};
use self::attached::{Attached, GivenPath};
use self::coverage::Coverage;
use self::hooks::Hooks;
use self::program::Program;
use self::resolve::Resolver;
use self::wanted::Wanted;
use crate::boundary::Placement;
use crate::cli::Engine;
use crate::kernel::{Abilities, Probes};
use crate::privileges::{self, Identity};
use crate::relay::SharedRelay;
use crate::report::console;
use crate::target::{CodeFile, Process, Target};
use crate::technology::{
    Buffers, Explanation, Offer, Query, Resolved, Source, Technology, Unresolved, describe,
};

pub struct Native {
    pub engine: Engine,
    pub run_as: Option<Identity>,
    pub relay: SharedRelay,
}

struct Planned {
    engine: Engine,
    relay: SharedRelay,
    resolver: Resolver,
    programs: Vec<Program>,
    awaited: Vec<(usize, Diagnostic)>,
}

impl Technology for Native {
    fn claims(&self, pattern: &Pattern) -> bool {
        wanted::is_native(pattern)
    }

    fn resolve(self: Box<Self>, spec: &Spec, targets: &[Target]) -> Result<Option<Box<dyn Resolved>>> {
        let (programs, wanted) = (Vec::from_iter(targets.iter().map(Program::of)), Wanted::all(spec));
        if wanted.is_empty() && !has_calls(spec) && self.engine == Engine::Inline {
            return Ok(None);
        }
        // With one kind of target, this saves planning twice.
        let is_needed = self.engine == Engine::Inline && !wanted.is_empty()
            || self.engine == Engine::Auto && wanted.iter().any(|wanted| wanted.event.blocks);
        let mut needs = Needs {
            roles: u64::from(is_needed && targets.iter().all(|target| target.role == 1)),
            ..Needs::default()
        };
        let (mut resolver, resolution) = loop {
            let mut resolver = Resolver::new(
                spec,
                targets,
                Abilities::current()?,
                AgentPlan::new(self.engine, needs, (spec, targets), self.run_as.clone()),
            );
            let mut resolution =
                resolver.add(if resolver.has_patterns() { programs.clone() } else { Vec::new() })?;
            let starts_programs = resolution.has_launcher && targets.iter().all(|target| target.is_held);
            for (pattern, error) in std::mem::take(&mut resolution.missing) {
                let loaders = resolution
                    .loadable
                    .iter()
                    .find(|&&(other, _)| other == pattern && self.engine != Engine::Kernel);
                let (help, roles) = match loaders {
                    Some(&(_, roles)) => ("it is looked for in each library that is loaded", roles),
                    None if starts_programs => {
                        let is_hooked = self.engine == Engine::Inline
                            || self.engine == Engine::Auto && wanted[pattern].event.blocks;
                        (
                            "it is looked for in the programs that this one starts",
                            if is_hooked { resolver.roles_of(pattern) } else { 0 },
                        )
                    }
                    None => {
                        resolution.diagnostics.push(error);
                        continue;
                    }
                };
                resolver.agent.needs.roles |= roles;
                resolution.missing.push((pattern, Diagnostic { help: Some(help.into()), ..error }));
            }
            if resolver.agent.is_settled()
                || resolution.diagnostics.iter().any(|diagnostic| diagnostic.is_error)
            {
                break (resolver, resolution);
            }
            needs = resolver.agent.needs;
        };
        Unresolved::check(spec, resolution.diagnostics)?;
        resolution.missing.first().into_iter().for_each(|(_, first)| console::note(&describe(spec, first)));
        resolver.agent.has_begun = true;
        self.relay.borrow_mut().followed = resolver.agent.roles();
        Ok(Some(Box::new(Planned {
            engine: self.engine,
            relay: self.relay,
            resolver,
            programs,
            awaited: resolution.missing,
        })))
    }

    fn list(&self, target: &Target, query: &Query) -> Result<Option<Vec<Offer>>> {
        listing::list(target, query).map(Some)
    }
}

impl Resolved for Planned {
    fn explain(&self) -> Vec<Explanation> {
        [&self.resolver.planner, &self.resolver.agent.planner]
            .map(|planner| planner.explanations.clone())
            .concat()
    }

    fn attach(self: Box<Self>, targets: &[Target], buffers: &Buffers) -> Result<Box<dyn Source>> {
        let Self { engine, relay, mut resolver, programs, awaited } = *self;
        let reader = relay.borrow_mut().reader.take();
        let later_codes = match (&awaited[..], &reader) {
            ([], None) => 0,
            ([], Some(_)) => relaying::CODES,
            _ => u64::MAX,
        };
        relaying::plan(&relay, &mut resolver.planner, &targets[0].setting.root)?;
        // A probe on a jump to an agent would corrupt it, and a file's probes go into the processes that do not count, too.
        let probed = |target: &Target| match target.pid() {
            None if !resolver.agent.has(target.role) => Process::all_of(target.files[0].identity),
            _ => target.pids(),
        };
        for pid in targets.iter().filter(|_| resolver.has_patterns()).flat_map(probed).flatten() {
            let outcome =
                hooks::evict_the_dead(pid).with_context(|| format!("cannot attach to process {pid}"));
            outcome.or_else(|error| if Process::is_dying(pid) { Ok(()) } else { Err(error) })?;
        }
        let hooked = Vec::from_iter(targets.iter().filter(|target| resolver.agent.has(target.role)));
        let needs_kernel =
            reader.is_some() || !resolver.planner.plan.sites.is_empty() || hooked.len() < targets.len();
        let probes = (needs_kernel && engine != Engine::Inline).then(|| {
            privileges::require()
                .and_then(|()| Probes::attach(&resolver.planner.plan, targets, buffers.bytes, later_codes))
        });
        let mut coverage = Coverage {
            probes: probes.transpose()?,
            resolver,
            found: Default::default(),
            blind_spots: Vec::new(),
        };
        let hooks = (!hooked.is_empty())
            .then(|| Hooks::attach(&hooked, &buffers.pools, buffers.bytes, &mut coverage))
            .transpose()?;
        let given = |(target, program): (&Target, &Program)| {
            let patterns = coverage.resolver.patterns_in(program);
            Some(GivenPath {
                path: target.given_path.clone()?,
                executable: target.executable(),
                patterns,
                is_lacking: false,
            })
        };
        let paths = targets.iter().zip(&programs).filter_map(given).collect();
        Ok(Box::new(Attached {
            coverage,
            hooks,
            decoder: decode::Decoder::new(reader),
            relay,
            programs,
            awaited,
            paths,
            state: Default::default(),
        }))
    }
}

/// Whether some call may be meant for native code.
fn has_calls(spec: &Spec) -> bool {
    Placement::all(spec).iter().any(|placement| placement.language() != Some(Language::Java))
}

fn is_native_program(file: &CodeFile) -> bool {
    elf::Storage::default().parse(&file.file).is_some()
}
