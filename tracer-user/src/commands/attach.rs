//! `pltrace attach`.

use anyhow::Result;
use pltrace_monitor::Verdict;

use super::live::LiveRun;
use crate::cli::Attach;
use crate::privileges::Identity;
use crate::target::{Process, Target};
use crate::{privileges, technology};

pub fn attach(arguments: &Attach) -> Result<Verdict> {
    let executables: Vec<_> = arguments.selection.executables.iter().map(|(_, path)| path.clone()).collect();
    let spec = super::sampled(super::load_spec(&arguments.shared, &executables)?, &arguments.live)?;
    arguments.selection.processes.iter().try_for_each(|&(_, pid)| Process::find(pid).map(drop))?;
    privileges::require_for(arguments.live.engine)?;
    let targets = Target::select(&arguments.selection, &spec)?;
    let technologies = technology::all(arguments.live.engine, Identity::to_run_as(&arguments.live)?);
    let Attach { shared, live, .. } = arguments;
    let run = LiveRun { technologies, spec: &spec, targets: &targets, shared, live, shows_status: true };
    Ok(run.watch(|| !arguments.assume_fresh && targets.iter().any(Target::is_running), None)?.0)
}
