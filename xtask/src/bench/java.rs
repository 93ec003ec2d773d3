//! What one event costs a Java program.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::medians;
use super::probes::wait_for_probe;
use crate::child::Child;
use crate::tools;

/// The buffer holds this many, so no figure depends on how fast pltrace reads.
const CALLS: u64 = 200_000;
/// Far more than it holds.
const SUSTAINED_CALLS: u64 = 10_000_000;
/// So many rounds let the JIT compiler finish.
const WARM_UPS: usize = 8;

#[derive(Clone, Copy)]
enum Observer {
    Nobody,
    /// The engine, the pattern of `work(round, size)`, and whether the calls become events.
    Pltrace(&'static str, &'static str, bool),
    Bpftrace,
    FlightRecorder,
}

use Observer::{Bpftrace, FlightRecorder, Nobody, Pltrace};

const NUMBERS: &str = "{ Calls.work(round, size) }";
const STRING: &str = "{ Calls.mail(round, size) }";
const OBJECT: &str = "{ Calls.pay(round, size) }";

pub fn run(shell: &Shell, pltrace: &Path) -> Result<()> {
    tools::debian(shell, &["bpftrace"])?;
    let (home, classes) = (tools::jdk(shell)?, shell.create_dir("target/programs")?);
    cmd!(shell, "{home}/bin/javac -d {classes} tests/java/targets/Calls.java").quiet().run()?;
    let inline = |source| Pltrace("inline", source, true);
    let rows = [
        ("not observed", "work", 1, CALLS, Nobody),
        ("method__entry, bpftrace printf", "work", 1, CALLS, Bpftrace),
        ("pltrace", "work", 1, CALLS, Pltrace("auto", NUMBERS, true)),
        ("flight recorder", "record", 1, CALLS, FlightRecorder),
        ("pltrace inline", "work", 1, CALLS, inline(NUMBERS)),
        ("sustained: not observed", "other", 1, SUSTAINED_CALLS, Nobody),
        (
            "sustained: a method that is not named",
            "other",
            1,
            SUSTAINED_CALLS,
            Pltrace("auto", NUMBERS, false),
        ),
        ("sustained: flight recorder", "record", 1, SUSTAINED_CALLS, FlightRecorder),
        ("sustained: pltrace inline", "work", 1, SUSTAINED_CALLS, inline(NUMBERS)),
        ("2 threads: flight recorder", "record", 2, CALLS, FlightRecorder),
        ("2 threads: pltrace inline", "work", 2, CALLS, inline(NUMBERS)),
        (
            "dropped by `when`",
            "work",
            1,
            CALLS,
            Pltrace("auto", "{ Calls.work(round, size) } when (size == 0)", false),
        ),
        ("a string: pltrace", "mail", 1, CALLS, Pltrace("auto", STRING, true)),
        ("a string: pltrace inline", "mail", 1, CALLS, inline(STRING)),
        ("an object key: pltrace", "pay", 1, CALLS, Pltrace("auto", OBJECT, true)),
        ("an object key: pltrace inline", "pay", 1, CALLS, inline(OBJECT)),
        (
            "a field: pltrace inline",
            "pay",
            1,
            CALLS,
            inline("{ Calls.pay(round, account) } where { size := account.balance; }"),
        ),
        (
            "a return: pltrace inline",
            "work",
            1,
            CALLS,
            inline("{ Calls.work(_, size) uponReturning(round) }"),
        ),
    ];
    let figures = medians(&rows, |&(_, method, threads, calls, observer)| {
        let options = match observer {
            Bpftrace => &["-XX:+DTraceMethodProbes"][..],
            FlightRecorder => &["-XX:StartFlightRecording", "-Xlog:jfr+startup=off"],
            _ => &[],
        };
        let mut target =
            Child::start(&mut cmd!(shell, "{home}/bin/java {options...} -cp {classes} Calls").into())?;
        let figures = target
            .line()
            .and_then(|_| measure(shell, (pltrace, &home), &mut target, (method, threads, calls), observer));
        // The flight recorder removes its files only on an orderly exit.
        target.interrupt().and(figures)
    })?;
    println!("\nNanoseconds for each call of a Java method with two long arguments:");
    rows.iter().zip(&figures).for_each(|((name, ..), [cost, ..])| println!("  {name:40}{cost:8.1}"));
    let ratio = |over: usize, under: usize| figures[over][0] / figures[under][0];
    println!("pltrace over streaming bpftrace:  {:.2} (target: at most 0.33)", ratio(2, 1));
    println!("Inline over the flight recorder:  {:.2} (target: at most 1, and the aim is 0.5)", ratio(4, 3));
    println!("From start to ready {:.2} s, and from Ctrl-C to exit {:.2} s", figures[2][1], figures[2][2]);
    Ok(())
}

/// The cost of a call, and the seconds to attach and to detach.
fn measure(
    shell: &Shell,
    (pltrace, home): (&Path, &Path),
    target: &mut Child,
    (method, threads, calls): (&str, u64, u64),
    observer: Observer,
) -> Result<[f64; 3]> {
    let (pid, scratch) = (target.pid(), shell.create_temp_dir()?);
    let warm_up_calls = if matches!(observer, Bpftrace) { CALLS / 10 } else { CALLS };
    let time = |target: &mut Child| -> Result<f64> {
        for _ in 0..WARM_UPS {
            target.ask(&format!("{method} 1 {warm_up_calls}"))?;
            std::thread::sleep(std::time::Duration::from_millis(60));
        }
        Ok(target.ask(&format!("{method} {threads} {calls}"))?.parse()?)
    };
    match observer {
        Nobody | FlightRecorder => Ok([time(target)?, 0.0, 0.0]),
        Bpftrace => {
            let script = format!(
                r#"usdt:{}/lib/server/libjvm.so:hotspot:method__entry {{ printf("%ld %ld\n", arg0, arg2); }}"#,
                home.display()
            );
            let mut tracer = Child::start(
                Command::from(cmd!(shell, "bpftrace -q -o /dev/null -p {pid} -e {script}"))
                    .stderr(Stdio::null()),
            )?;
            wait_for_probe(target, "work 1 5000")?;
            let cost = time(target)?;
            tracer.interrupt().map(|_| [cost, 0.0, 0.0])
        }
        Pltrace(engine, source, are_events) => {
            let spec = scratch.path().join("work.plv");
            let scope = "foreach (size) { state { int seen; } rules { work -> seen++; work \\ round < 0 -> violation(\"{size}\"); } }";
            shell.write_file(&spec, format!("events {{ work(round, size) = {source} }} {scope}"))?;
            let start = Instant::now();
            let mut monitor = super::attach(shell, pltrace, &[&pid, "--engine", engine], &spec)?;
            let (attaching, cost, start) = (start.elapsed().as_secs_f64(), time(target)?, Instant::now());
            let summary: serde_json::Value =
                serde_json::from_str(&monitor.interrupt()?.pop().context("pltrace gave no summary")?)?;
            let events = u64::from(are_events) * (WARM_UPS as u64 * CALLS + threads * calls);
            ensure!(summary["events"] == events && summary["lost"] == 0, "pltrace missed events: {summary}");
            Ok([cost, attaching, start.elapsed().as_secs_f64()])
        }
    }
}
