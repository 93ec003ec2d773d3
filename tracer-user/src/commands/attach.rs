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
    let is_running = |target: &Target| {
        target.process.is_some()
            || Process::all_of(target.files[0].identity).is_ok_and(|pids| !pids.is_empty())
    };
    let joined_late = || !arguments.assume_fresh && targets.iter().any(is_running);
    let mut run = LiveRun::start(
        technology::all(arguments.live.engine, Identity::to_run_as(&arguments.live)?),
        &spec,
        &targets,
        &arguments.shared,
        &arguments.live,
        joined_late,
    )?;
    run.show_status();
    Ok(run.watch(None)?.0)
}
