//! Events on the functions of compiled programs.
//!
//! `resolve` finds each pattern's function and types its values; `planner` turns that into a plan for the
//! kernel; `decode` turns the kernel's records back into events.

mod capture;
mod ctype;
mod debug_file;
mod decode;
mod dwarf;
mod fetch;
mod function;
mod image;
mod location;
mod planner;
mod programs;
mod resolve;
mod returns;
mod site;
mod x86_64;

use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use anyhow::Result;
use pltrace_monitor::Spec;
use pltrace_monitor::ast::Pattern;

use self::decode::Decoder;
use crate::kernel::{Plan, Probes};
use crate::order::Lane;
use crate::target::{CodeFile, Target};
use crate::technology::{Resolved, Source, Technology};

pub struct Functions;

impl Technology for Functions {
    fn claims(&self, pattern: &Pattern) -> bool {
        matches!(pattern, Pattern::Function(_))
    }

    fn resolve(&self, spec: &Spec, targets: &[Target]) -> Result<Box<dyn Resolved>> {
        Ok(Box::new(resolve::resolve(spec, targets)?))
    }
}

/// The program that loads an executable's libraries, if it has any.
pub fn loader_of(executable: &CodeFile) -> Option<PathBuf> {
    image::loader_of(&image::Storage::default().parse(&executable.file)?)
}

struct Native {
    plan: Plan,
    decoder: Decoder,
}

impl Resolved for Native {
    fn attach(self: Box<Self>, targets: &[Target], buffer_bytes: u32) -> Result<Box<dyn Source>> {
        Ok(Box::new(Attached {
            probes: Probes::attach(&self.plan, targets, buffer_bytes)?,
            decoder: self.decoder,
            has_targets: true,
        }))
    }
}

struct Attached {
    probes: Probes,
    decoder: Decoder,
    has_targets: bool,
}

impl Source for Attached {
    fn set_enabled(&mut self, enabled: bool) -> Result<()> {
        self.probes.set_enabled(enabled)
    }

    fn wake_descriptor(&self) -> BorrowedFd<'_> {
        self.probes.wake_descriptor()
    }

    fn drain(&mut self, lane: &mut Lane) -> Result<()> {
        let watermark = self
            .probes
            .drain(|record| self.decoder.decode(record).into_iter().for_each(|item| lane.push(item)))?;
        if let Some(watermark) = watermark {
            lane.advance(watermark.time, watermark.lost);
            self.has_targets = watermark.has_targets;
        }
        Ok(())
    }

    fn has_targets(&self) -> bool {
        self.has_targets
    }

    fn detach(&mut self) {
        self.probes.detach();
    }
}
