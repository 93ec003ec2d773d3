//! Events in Java methods. An agent in each JVM finds and rewrites them; this side loads it, and reads what it sends.

mod agent;
mod attach_protocol;
mod attached;
mod blocks;
mod calls;
mod diagnosis;
mod hotspot;
mod listing;
mod newcomers;
mod patterns;
mod records;
mod stage;
mod waiting;

use std::ffi::OsString;

use anyhow::Result;
use pltrace_monitor::ast::Pattern;
use pltrace_monitor::{Diagnostic, Language, Spec};

use self::agent::Agent;
use self::attached::Attached;
use self::calls::Repertoire;
use self::diagnosis::Diagnosis;
pub use self::hotspot::is_launcher;
use self::patterns::Wanted;
use self::stage::Stage;
use crate::boundary::Placement;
use crate::cli::Engine;
use crate::privileges::Identity;
use crate::relay::SharedRelay;
use crate::target::Target;
use crate::technology::{Buffers, Explanation, Offer, Query, Resolved, Source, Technology, Unresolved};

/// Every JVM reads this when it starts, so it reaches those that a script starts too.
const OPTIONS_VARIABLE: &str = "JAVA_TOOL_OPTIONS";

pub struct Java {
    relay: SharedRelay,
    run_as: Option<Identity>,
    /// Every event goes through shared memory, and not only those that block.
    is_inline: bool,
    /// Where the JVMs of `run` find the agent.
    stage: Option<Stage>,
}

struct Planned {
    java: Java,
    spec: Spec,
    wanted: Vec<Wanted>,
    repertoire: Repertoire,
    agents: Vec<Agent>,
    explanations: Vec<Explanation>,
}

impl Java {
    pub fn new(engine: Engine, relay: SharedRelay, run_as: Option<Identity>) -> Self {
        Self { relay, run_as, is_inline: engine == Engine::Inline, stage: None }
    }
}

pub fn is_java(pattern: &Pattern) -> bool {
    matches!(pattern, Pattern::Method(_))
}

impl Technology for Java {
    fn claims(&self, pattern: &Pattern) -> bool {
        is_java(pattern)
    }

    fn environment(&mut self, spec: &Spec) -> Result<Vec<(&'static str, OsString)>> {
        let is_asked = Placement::all(spec)
            .iter()
            .any(|placement| placement.may_be_remote() && placement.language() != Some(Language::C));
        if !is_asked && !spec.events().flat_map(|event| &event.sources).any(|source| is_java(&source.pattern))
        {
            return Ok(Vec::new());
        }
        let stage = self.stage.insert(Stage::for_launch()?);
        let mut options =
            OsString::from(format!("-agentpath:{}={}", stage.agent_path().display(), stage.options()));
        std::env::var_os(OPTIONS_VARIABLE)
            .iter()
            .flat_map(|own| [" ".as_ref(), &**own])
            .for_each(|part| options.push(part));
        Ok(vec![(OPTIONS_VARIABLE, options)])
    }

    fn resolve(self: Box<Self>, spec: &Spec, targets: &[Target]) -> Result<Option<Box<dyn Resolved>>> {
        let (wanted, mut errors) = Wanted::all(spec, targets, self.is_inline);
        errors.extend(hotspot::silent_probes(spec, targets));
        let repertoire = Repertoire::of(spec, targets, &mut errors);
        for (&call, ability) in repertoire
            .abilities
            .iter()
            .filter(|(_, ability)| ability.is_surely_java && ability.events.is_empty())
        {
            let has_jvm = targets.iter().any(|target| {
                target.role & ability.roles != 0 && (target.is_held || hotspot::may_be_machine(target))
            });
            errors.extend((!has_jvm).then(|| {
                Diagnostic::error(
                    spec.call(call).span,
                    "this is for a JVM, but no target of its component is one",
                )
            }));
        }
        Unresolved::check(spec, errors)?;
        let roles = wanted.iter().fold(repertoire.roles(), |roles, wanted| roles | wanted.roles);
        if wanted.is_empty() && roles == 0 {
            return Ok(None);
        }
        let mut agents = Vec::new();
        for target in targets.iter().filter(|target| roles & target.role != 0) {
            for pid in hotspot::machines_of(target) {
                match agents.iter_mut().find(|agent: &&mut Agent| agent.process.pid == pid) {
                    Some(agent) => agent.roles |= target.role,
                    None => agents.push(Agent::load(pid, target.role)?),
                }
            }
        }
        let Diagnosis { diagnostics, explanations, .. } = Diagnosis::of(spec, &wanted, &agents, targets)?;
        Unresolved::check(spec, diagnostics)?;
        Ok(Some(Box::new(Planned {
            java: *self,
            spec: spec.clone(),
            wanted,
            repertoire,
            agents,
            explanations,
        })))
    }

    fn list(&self, target: &Target, query: &Query) -> Result<Option<Vec<Offer>>> {
        listing::list(target, query)
    }
}

impl Resolved for Planned {
    fn explain(&self) -> Vec<Explanation> {
        self.explanations.clone()
    }

    fn attach(self: Box<Self>, targets: &[Target], buffers: &Buffers) -> Result<Box<dyn Source>> {
        let Self { java, spec, wanted, repertoire, agents, .. } = *self;
        Ok(Box::new(Attached::new(java, (spec, wanted, repertoire), agents, targets, buffers)?))
    }
}
