//! Events in Java methods. An agent in each JVM finds and rewrites them; this side loads it, and reads what it sends.

mod agent;
mod attach_protocol;
mod attached;
mod diagnosis;
mod hotspot;
mod listing;
mod newcomers;
mod patterns;
mod pool_reader;
mod records;
mod stage;

use std::ffi::OsString;

use anyhow::Result;
use pltrace_monitor::Spec;
use pltrace_monitor::ast::Pattern;

use self::agent::Agent;
use self::attached::Attached;
use self::diagnosis::Diagnosis;
use self::patterns::Wanted;
use self::stage::Stage;
use crate::relay::SharedRelay;
use crate::target::Target;
use crate::technology::{Explanation, Offer, Query, Resolved, Source, Technology, Unresolved};

/// Every JVM reads this when it starts, so it reaches those that a script starts too.
const OPTIONS_VARIABLE: &str = "JAVA_TOOL_OPTIONS";

pub struct Java {
    /// Without one, events go through shared memory.
    relay: Option<SharedRelay>,
    /// Where the JVMs of `run` find the agent.
    stage: Option<Stage>,
}

struct Planned {
    java: Java,
    spec: Spec,
    wanted: Vec<Wanted>,
    agents: Vec<Agent>,
    explanations: Vec<Explanation>,
}

impl Java {
    pub fn new(relay: Option<SharedRelay>) -> Self {
        Self { relay, stage: None }
    }
}

fn is_java(pattern: &Pattern) -> bool {
    matches!(pattern, Pattern::Method(_))
}

impl Technology for Java {
    fn claims(&self, pattern: &Pattern) -> bool {
        is_java(pattern)
    }

    fn environment(&mut self, spec: &Spec) -> Result<Vec<(&'static str, OsString)>> {
        if !spec.events().flat_map(|event| &event.sources).any(|source| is_java(&source.pattern)) {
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
        let (wanted, mut errors) = Wanted::all(spec, targets);
        errors.extend(hotspot::silent_probes(spec, targets));
        Unresolved::check(spec, errors)?;
        if wanted.is_empty() {
            return Ok(None);
        }
        let mut agents = Vec::new();
        for target in
            targets.iter().filter(|target| wanted.iter().any(|wanted| wanted.roles & target.role != 0))
        {
            for pid in hotspot::machines_of(target) {
                match agents.iter_mut().find(|agent: &&mut Agent| agent.process.pid == pid) {
                    Some(agent) => agent.roles |= target.role,
                    None => agents.push(Agent::load(pid, target.role)?),
                }
            }
        }
        let Diagnosis { diagnostics, explanations, .. } =
            Diagnosis::of(&wanted, &agents, targets, self.relay.is_none())?;
        Unresolved::check(spec, diagnostics)?;
        Ok(Some(Box::new(Planned { java: *self, spec: spec.clone(), wanted, agents, explanations })))
    }

    fn list(&self, target: &Target, query: &Query) -> Result<Option<Vec<Offer>>> {
        listing::list(target, query)
    }
}

impl Resolved for Planned {
    fn explain(&self) -> Vec<Explanation> {
        self.explanations.clone()
    }

    fn attach(self: Box<Self>, targets: &[Target], buffer_bytes: u32) -> Result<Box<dyn Source>> {
        let Self { java, spec, wanted, agents, .. } = *self;
        Ok(Box::new(Attached::new(java, (spec, wanted), agents, targets, buffer_bytes)?))
    }
}
