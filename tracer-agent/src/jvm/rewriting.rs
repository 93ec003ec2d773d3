//! Has the JVM load classes again, so that their files pass through the agent.
//!
//! That locks them, and runs their loaders' code. A thread of the program may hold a loader's lock, or be inside
//! another such round, so it leaves the work to the agent's thread, and waits only for a time.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::PATIENCE;
use super::classes::Vm;
use super::jni::Object;
use super::session::Session;
use super::survey::Findings;
use super::threads::{self, Thread};
use crate::protocol::{Match, Obstacle};
use crate::runtime::{monotonic_nanos, sleep};

/// With the flag that tells that it has been done.
pub type Job = (Findings, Arc<AtomicBool>);

impl Session {
    pub fn order_rewrite(&self, thread: &Thread, mut findings: Findings) {
        findings.matches.drain(..).for_each(|found| self.tell(found));
        let Some((_, example)) = findings.stale.first() else { return self.survey.settle(findings.reasons) };
        let (too_late, is_done) =
            (Match { obstacle: Some(Obstacle::Busy), ..example.clone() }, Arc::new(AtomicBool::new(false)));
        self.jobs.lock().push((findings, is_done.clone()));
        self.alarm.sound();
        let deadline = monotonic_nanos() + PATIENCE.as_nanos() as u64;
        while !thread.is_rewriter.get() && !is_done.load(Acquire) && threads::is_current(self) {
            if monotonic_nanos() > deadline {
                return self.tell(too_late);
            }
            sleep(200);
        }
    }

    pub fn do_jobs(&self, vm: Vm) {
        while let Some((Findings { stale, reasons, .. }, is_done)) = { self.jobs.lock().pop() } {
            vm.env.frame(|| {
                let (classes, examples): (Vec<_>, Vec<_>) =
                    stale.iter().filter_map(|(class, found)| Some((vm.env.upgrade(class)?, found))).unzip();
                for (position, error) in retransform(vm, &classes) {
                    self.tell(Match {
                        obstacle: Some(Obstacle::Refused(vm.tool.error_name(error))),
                        ..examples[position].clone()
                    });
                }
            });
            self.survey.settle(reasons);
            is_done.store(true, Release);
        }
    }
}

/// Returns the position and the error of each class that failed. One pause serves for all, unless one does.
pub fn retransform(vm: Vm, classes: &[Object]) -> Vec<(usize, i32)> {
    let failure = |(position, &class)| Some((position, vm.tool.retransform(&[class]).err()?));
    match classes {
        [_, _, ..] if vm.tool.retransform(classes).is_ok() => Vec::new(),
        _ => classes.iter().enumerate().filter_map(failure).collect(),
    }
}
