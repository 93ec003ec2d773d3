//! `pltrace attach`.

use anyhow::{Result, bail};
use pltrace_monitor::Verdict;

use super::live::LiveRun;
use crate::cli::Attach;
use crate::target::Target;

pub fn attach(arguments: &Attach) -> Result<Verdict> {
    let spec = super::load_spec(&arguments.shared, &[])?;
    let mut targets: Vec<Target> = Vec::new();
    for (component, pid) in &arguments.processes {
        let mut components = spec.events().filter_map(|event| event.component.as_deref());
        if let Some(component) =
            component.as_deref().filter(|&component| !components.any(|known| known == component))
        {
            bail!(
                "no event of the spec belongs to a component `{component}`; an event names its own as in `event@{component}`"
            );
        }
        match targets.iter().find(|target| target.pid == *pid) {
            Some(known) if known.component == *component => {}
            Some(_) => bail!(
                "process {pid} is given as two components; give it without one, and it plays all that are left"
            ),
            None => targets.push(Target::find(*pid, component.clone())?),
        }
    }
    let mut run =
        LiveRun::start(&spec, &targets, &arguments.shared, &arguments.live, !arguments.assume_fresh)?;
    run.show_status();
    Ok(run.watch()?.0)
}
