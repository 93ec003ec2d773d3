//! `cargo xtask bench`. Contenders take turns within one run, and each figure is a median.

mod attach;
mod boundary;
mod check;
mod hooks;
mod hosts;
mod java;
mod probes;
mod resolve;
mod traces;

use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::child::Child;
use crate::tools;

const ROUNDS: usize = 5;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Suite {
    /// What an event costs the target, beside bpftrace (needs root)
    Probes,
    /// The same for inline and blocking events, beside uftrace and Frida (needs root)
    Hooks,
    /// The same for Java, beside bpftrace and the flight recorder (needs root)
    Java,
    /// A fraud check on either side of the monitoring boundary, and what `explain --profile` advises (needs root)
    Boundary,
    /// Events through NATS into a monitor (needs root)
    Hosts,
    /// Attaching to Redis, idling and detaching, and the same with 500 sites (needs root)
    Attach,
    /// Finding events in libjvm, beside gdb
    Resolve,
    /// Checking traces, beside programs written by hand
    Check,
}

pub fn run(shell: &Shell, suites: &[Suite]) -> Result<()> {
    let pltrace = tools::pltrace(shell)?;
    for suite in Suite::value_variants().iter().filter(|suite| suites.is_empty() || suites.contains(suite)) {
        match suite {
            Suite::Check => check::run(shell, &pltrace)?,
            Suite::Resolve => resolve::run(shell, &pltrace)?,
            _ if !tools::is_root(shell)? => {
                println!("\nSkipped a benchmark of live programs, since it needs root.")
            }
            Suite::Probes => probes::run(shell, &pltrace)?,
            Suite::Hooks => hooks::run(shell, &pltrace)?,
            Suite::Java => java::run(shell, &pltrace)?,
            Suite::Boundary => boundary::run(shell, &pltrace)?,
            Suite::Hosts => hosts::run(shell, &pltrace)?,
            Suite::Attach => {
                attach::run(shell, &pltrace).and_then(|()| resolve::many_sites(shell, &pltrace))?
            }
        }
    }
    Ok(())
}

/// Measures each contender in turn, [`ROUNDS`] times over, and returns the median of each of its figures.
fn medians<C, const N: usize>(
    contenders: &[C],
    mut measure: impl FnMut(&C) -> Result<[f64; N]>,
) -> Result<Vec<[f64; N]>> {
    let rounds = (0..ROUNDS)
        .map(|_| contenders.iter().map(&mut measure).collect())
        .collect::<Result<Vec<Vec<_>>>>()?;
    let median = |contender: usize, figure: usize| {
        let mut samples: Vec<_> = rounds.iter().map(|round| round[contender][figure]).collect();
        samples.sort_by(f64::total_cmp);
        samples[ROUNDS / 2]
    };
    Ok((0..contenders.len())
        .map(|contender| std::array::from_fn(|figure| median(contender, figure)))
        .collect())
}

/// Starts pltrace, and waits until its probes are live.
fn attach(shell: &Shell, pltrace: &Path, pid_and_options: &[&str], spec: &Path) -> Result<Child> {
    let mut monitor = Child::start(
        &mut cmd!(shell, "{pltrace} attach --format json --pid {pid_and_options...} --spec {spec}").into(),
    )?;
    ensure!(monitor.line()?.contains("ready"), "pltrace did not attach");
    Ok(monitor)
}

/// The processor time that a process's present threads have had.
fn busy_nanos(shell: &Shell, pid: &str) -> Result<f64> {
    let of_thread = |thread: &std::path::PathBuf| {
        Ok(shell.read_file(thread.join("schedstat"))?.split(' ').next().unwrap_or_default().parse::<f64>()?)
    };
    shell.read_dir(format!("/proc/{pid}/task"))?.iter().map(of_thread).sum()
}
