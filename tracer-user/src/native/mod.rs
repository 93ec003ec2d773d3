//! Events in compiled programs: on functions, source lines and USDT probes.
//!
//! `search` picks each pattern's files, `places` finds it there and `capture` types its values; `planner` turns
//! that into a plan for the kernel, and `decode` turns the kernel's records back into events.

mod attached;
mod capture;
mod ctype;
mod decode;
mod dwarf;
mod elf;
mod explanation;
mod fetch;
mod listing;
mod location;
mod places;
mod planner;
mod program;
mod relaying;
mod resolve;
mod returns;
mod search;
mod site;
mod tasks;
mod wanted;
mod x86_64;

use anyhow::Result;
use pltrace_monitor::ast::Pattern;
use pltrace_monitor::{Diagnostic, Spec};

use self::attached::Attached;
use self::program::Program;
use self::resolve::Resolver;
use crate::kernel::{Abilities, Probes};
use crate::relay::SharedRelay;
use crate::report::console;
use crate::target::{CodeFile, Target};
use crate::technology::{Explanation, Offer, Query, Resolved, Source, Technology, Unresolved, describe};

pub struct Native {
    pub relay: SharedRelay,
}

struct Planned {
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
        let (mut resolver, programs) = (
            Resolver::new(spec, targets, Abilities::current()?),
            Vec::from_iter(targets.iter().map(Program::of)),
        );
        let mut resolution =
            resolver.add(if resolver.has_patterns() { programs.clone() } else { Vec::new() })?;
        if !resolution.has_launcher || !targets.iter().all(|target| target.is_held) {
            resolution.diagnostics.extend(resolution.missing.drain(..).map(|(_, error)| error));
        }
        Unresolved::check(spec, resolution.diagnostics)?;
        if let Some((_, first)) = resolution.missing.first() {
            let help = Some("it is looked for in the programs that this one starts".into());
            console::note(&describe(spec, &Diagnostic { help, ..first.clone() }));
        }
        Ok(Some(Box::new(Planned { relay: self.relay, resolver, programs, awaited: resolution.missing })))
    }

    fn list(&self, target: &Target, query: &Query) -> Result<Option<Vec<Offer>>> {
        listing::list(target, query).map(Some)
    }
}

impl Resolved for Planned {
    fn explain(&self) -> Vec<Explanation> {
        self.resolver.planner.explanations.clone()
    }

    fn attach(self: Box<Self>, targets: &[Target], buffer_bytes: u32) -> Result<Box<dyn Source>> {
        let Self { relay, mut resolver, programs, awaited } = *self;
        let reader = relay.borrow_mut().reader.take();
        let later_codes = match (&awaited[..], &reader) {
            ([], None) => 0,
            ([], Some(_)) => relaying::CODES,
            _ => u64::MAX,
        };
        relaying::plan(&relay, &mut resolver.planner, &targets[0].setting.root)?;
        let probes = Probes::attach(&resolver.planner.plan, targets, buffer_bytes, later_codes)?;
        Ok(Box::new(Attached {
            probes,
            resolver,
            decoder: decode::Decoder::new(reader),
            relay,
            programs,
            awaited,
            paths: targets
                .iter()
                .filter_map(|target| {
                    Some((target.given_path.clone()?, target.files[0].identity, target.role))
                })
                .collect(),
            state: Default::default(),
        }))
    }
}

fn is_native_program(file: &CodeFile) -> bool {
    elf::Storage::default().parse(&file.file).is_some()
}
