//! What one event costs the program that raises it.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::medians;
use crate::child::Child;
use crate::tools;

const CALLS: u64 = 200_000;

enum Observer {
    Nobody,
    /// The pattern of `work(round, size)`, and how many calls become events.
    Pltrace(&'static str, u64),
    /// The kind of probe, and what follows it.
    Bpftrace(&'static str, &'static str),
}

use Observer::{Bpftrace, Nobody, Pltrace};

const ENTRY: Observer = Pltrace("{ work(round, size) }", CALLS);
const STREAM: Observer = Bpftrace("uprobe", r#"{ printf("%ld %ld\n", arg0, arg1); }"#);
const COUNT: Observer = Bpftrace("uprobe", "{ @sizes[arg1] = arg0; }");
const EMPTY: Observer = Bpftrace("uprobe", "{ }");

pub fn run(shell: &Shell, pltrace: &Path) -> Result<()> {
    tools::debian(shell, &["bpftrace"])?;
    let plain = tools::target(shell, "calls", &["-fcf-protection=none"])?;
    let protected = tools::target(shell, "calls", &["-fcf-protection=full"])?;
    let rows = [
        ("not observed", &plain, 1, Nobody),
        ("empty uprobe", &plain, 1, EMPTY),
        ("pltrace", &plain, 1, ENTRY),
        ("bpftrace, map", &plain, 1, COUNT),
        ("bpftrace, printf", &plain, 1, STREAM),
        ("-fcf-protection: pltrace", &protected, 1, ENTRY),
        ("-fcf-protection: bpftrace, map", &protected, 1, COUNT),
        ("-fcf-protection: bpftrace, printf", &protected, 1, STREAM),
        ("2 threads: empty uprobe", &plain, 2, EMPTY),
        ("2 threads: pltrace", &plain, 2, ENTRY),
        ("2 threads: bpftrace, printf", &plain, 2, STREAM),
        ("dropped by `when`: pltrace", &plain, 1, Pltrace("{ work(round, size) } when (size == 0)", 0)),
        ("a string: pltrace", &plain, 1, Pltrace("{ work(round, _, size) }", CALLS)),
        (
            "a string: bpftrace, printf",
            &plain,
            1,
            Bpftrace("uprobe", r#"{ printf("%ld %s\n", arg0, str(arg2)); }"#),
        ),
        ("a return: pltrace", &plain, 1, Pltrace("{ work(round) uponReturning(size) }", CALLS)),
        ("a return: bpftrace, printf", &plain, 1, Bpftrace("uretprobe", r#"{ printf("%ld\n", retval); }"#)),
    ];
    let costs = medians(&rows, |(_, program, threads, observer)| {
        Ok([cost(shell, pltrace, program, *threads, observer)?])
    })?;
    println!("\nNanoseconds for each call of a function with two integer arguments:");
    rows.iter().zip(&costs).for_each(|((name, ..), [cost])| println!("  {name:36}{cost:8.0}"));
    let ratio = |over: usize, under: usize| costs[over][0] / costs[under][0];
    println!("Streaming bpftrace over pltrace: {:.2}x (target: at least 3x)", ratio(4, 2));
    println!("The same with -fcf-protection:   {:.2}x (target: at least 5x)", ratio(7, 5));
    println!("pltrace over the empty uprobe:   {:.2}x (target: at most 1.25x)", ratio(2, 1));
    Ok(())
}

fn cost(shell: &Shell, pltrace: &Path, program: &Path, threads: u64, observer: &Observer) -> Result<f64> {
    let mut target = Child::start(&mut cmd!(shell, "{program}").into())?;
    target.line()?;
    let (pid, request, scratch) = (target.pid(), format!("{threads} {CALLS}"), shell.create_temp_dir()?);
    match observer {
        Nobody => Ok(target.ask(&request)?.parse()?),
        Pltrace(source, events) => {
            let spec = scratch.path().join("work.plv");
            let rules =
                "state { int seen; } rules { work -> seen++; work \\ round < 0 -> violation(\"{size}\"); }";
            shell.write_file(&spec, format!("events {{ work(round, size) = {source} }} {rules}"))?;
            let mut monitor = super::attach(shell, pltrace, &[&pid], &spec)?;
            let cost = target.ask(&request)?.parse()?;
            let summary: serde_json::Value =
                serde_json::from_str(&monitor.interrupt()?.pop().context("pltrace gave no summary")?)?;
            ensure!(
                summary["events"] == threads * events && summary["lost"] == 0,
                "pltrace missed events: {summary}"
            );
            Ok(cost)
        }
        &Bpftrace(kind, action) => with_bpftrace(shell, program, threads, (kind, action)),
    }
}

pub fn with_bpftrace(
    shell: &Shell,
    program: &Path,
    threads: u64,
    (kind, action): (&str, &str),
) -> Result<f64> {
    let mut target = Child::start(&mut cmd!(shell, "{program}").into())?;
    target.line()?;
    let (pid, script) = (target.pid(), format!("{kind}:{}:work {action}", program.display()));
    let mut tracer = Child::start(
        Command::from(cmd!(shell, "bpftrace -q -o /dev/null -p {pid} -e {script}")).stderr(Stdio::null()),
    )?;
    wait_for_probe(&mut target, "1 5000")?;
    let cost = target.ask(&format!("{threads} {CALLS}"))?.parse()?;
    tracer.interrupt()?;
    Ok(cost)
}

/// bpftrace does not say when its probes are live, but the target can tell: its calls get slow.
pub fn wait_for_probe(target: &mut Child, request: &str) -> Result<()> {
    let mut slow_rounds = 0;
    for _ in 0..1000 {
        std::thread::sleep(std::time::Duration::from_millis(30));
        slow_rounds = if target.ask(request)?.parse::<f64>()? > 300.0 { slow_rounds + 1 } else { 0 };
        if slow_rounds == 5 {
            return Ok(());
        }
    }
    anyhow::bail!("bpftrace did not attach")
}
