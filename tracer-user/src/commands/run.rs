//! `pltrace run`.

use std::io::IsTerminal;

use anyhow::Result;
use pltrace_monitor::{Ending, Verdict};

use super::live::LiveRun;
use crate::cli::Run;
use crate::launch::Launched;
use crate::privileges::{self, Identity};
use crate::report::console;
use crate::technology;

pub fn run(arguments: &Run) -> Result<Verdict> {
    let spec = super::sampled(super::load_spec(&arguments.shared, &[])?, &arguments.live)?;
    privileges::require_for(arguments.live.engine)?;
    let identity = Identity::to_run_as(&arguments.live)?;
    let mut technologies = technology::all(arguments.live.engine, identity.clone());
    let environment = technologies
        .iter_mut()
        .map(|technology| technology.environment(&spec))
        .collect::<Result<Vec<_>>>()?;
    let (mut program, target) = Launched::start(&arguments.command, environment.concat(), identity.as_ref())?;
    let (name, pid) = (target.files[0].name(), target.pid().unwrap_or_default());
    // A status line would garble what the program writes to the same terminal.
    let (shows_status, Run { shared, live, .. }) = (!std::io::stdout().is_terminal(), arguments);
    let run = LiveRun { technologies, spec: &spec, targets: &[target], shared, live, shows_status };
    let (verdict, ending) = run.watch(|| false, Some(&mut program))?;
    match program.status(ending == Ending::Complete)? {
        Some(status) if status.success() => {}
        Some(status) => console::note(&format!("{name} ended with {status}")),
        None => console::note(&format!("{name} goes on running as process {pid}")),
    }
    Ok(verdict)
}
