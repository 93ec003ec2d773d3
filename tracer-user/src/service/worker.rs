//! The process that does one spec's work.

use std::path::PathBuf;

use anyhow::Result;
use pltrace_monitor::{Bundle, Ending, Spec};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use super::task::Plan;
use super::watching::watch;
use super::{Figures, Pulse, Role, Waits};
use crate::hosts::{self, Tracer};
use crate::live::{Signals, Sink};
use crate::pool::Pools;
use crate::report::console;

/// It carries the configuration and the spec, whose files may since have been given a mistake.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub role: Role,
    pub path: PathBuf,
    pub text: String,
    pub output: PathBuf,
    pub state: PathBuf,
    pub name: String,
    pub share: u32,
    pub spec: Bundle,
    /// An earlier worker has lost its state.
    pub is_restart: bool,
}

pub fn work() -> Result<()> {
    do_job().inspect_err(|error| {
        _ = Pulse::default()
            .beat("failing", || Figures { reason: Some(format!("{error:#}")), ..Figures::default() })
    })
}

fn do_job() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::TERM))?;
    let (mut signals, job) = (Signals::new()?, serde_json::from_reader::<_, Job>(std::io::stdin())?);
    console::speak_as_service(Some(&job.name));
    let mut plan = Plan::parse(job.role, &job.path, job.text)?;
    (plan.config.output, plan.config.state) = (Some(job.output), Some(job.state));
    let mut task = plan.task(&job.name, Spec::from_bundle(job.spec)?)?;
    task.has_lost_state = job.is_restart;
    let pools = Pools::new(task.entry.time_limit, task.entry.record.is_some())?;
    match (&task.nats, job.role) {
        (Some(nats), Role::Monitor) => hosts::monitor(&task, nats, job.share, &pools, &mut signals),
        (Some(nats), Role::Serve) => {
            let tracer = watch(&task, &pools, &mut signals, |_| Tracer::new(&task, nats, &pools))?;
            tracer.into_iter().for_each(Tracer::finish);
            Ok(())
        }
        (None, _) => {
            let sink = watch(&task, &pools, &mut signals, |joined_late| {
                let mut sink = Sink::new(task.session(joined_late, None)?, task.boundary(&pools)?);
                sink.waits = Some(Waits::new(pools.patience));
                Ok(sink)
            })?;
            sink.map_or(Ok(()), |sink| sink.finish(Ending::Detached).map(drop))
        }
    }
}
