//! What `attach` and `run` have in common.

use anyhow::Result;
use pltrace_monitor::{Ending, Observer, Spec, Verdict};

use crate::boundary::Boundary;
use crate::cli::{Live, Shared};
use crate::launch::Launched;
use crate::live::{self, Attachment, Signals, Sink};
use crate::pool::Pools;
use crate::privileges::Identity;
use crate::report::{Reporter, Status};
use crate::session::Session;
use crate::target::Target;
use crate::technology::{self, Technology};

pub struct LiveRun<'a> {
    pub technologies: Vec<Box<dyn Technology>>,
    pub spec: &'a Spec,
    pub targets: &'a [Target],
    pub shared: &'a Shared,
    pub live: &'a Live,
    pub shows_status: bool,
}

impl LiveRun<'_> {
    /// `joined_late` is asked once the probes are installed.
    pub fn watch(
        self,
        joined_late: impl FnOnce() -> bool,
        launched: Option<&mut Launched>,
    ) -> Result<(Verdict, Ending)> {
        let Self { technologies, spec, targets, shared, live, shows_status } = self;
        let resolved = technology::resolve(technologies, spec, targets)?;
        let (mut signals, pools) = (Signals::new()?, Pools::new(live.time_limit, shared.record.is_some())?);
        let boundary = Boundary::new(spec, Identity::to_run_as(live)?, &pools)?;
        let sources = live::install(resolved, targets, live, &pools)?;
        let mut sink =
            Sink::new(Session::new(spec, shared, joined_late(), Reporter::new(spec, shared)?)?, boundary);
        let attachment = Attachment::start(sources, &mut sink, live, &pools)?;

        let reporter = attachment.sink.session.reporter();
        reporter.ready(targets);
        for event in
            spec.events().filter(|event| event.sources.is_empty() && !event.is_emitted && spec.uses(event.id))
        {
            reporter.warning(&format!(
                "`{}` has no pattern and nothing emits it, so it cannot occur",
                event.name
            ));
        }
        reporter.flush();
        let mut status = shows_status.then(|| Status::new(reporter));
        let ending = attachment.watch(&mut signals, launched, &mut |attachment| {
            status.iter_mut().for_each(|status| status.update(&attachment.sink.session.monitor));
            true
        })?;
        Ok((sink.finish(ending)?, ending))
    }
}
