//! What the agent costs a native program: for each event, for each blocking event, and for each process.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::{medians, probes};
use crate::child::Child;
use crate::tools;

/// Far more than the buffer holds, so the monitor must keep up.
const CALLS: u64 = 3_200_000;
const BLOCKING_CALLS: u64 = 320_000;
const PROCESSES: u64 = 200;

const NUMBERS: &str = "{ work(round, size) }";
const COUNTING: &str = "round < 0 -> violation(\"{size}\")";
/// Only the monitor knows its state, so each of these is a round trip.
const DENYING: &str = "seen < 0 -> deny(0)";
const ASKING: &str = "seen < 0 || isNegative(round) -> deny(0)";
const ASKING_FIRST: &str = "isNegative(round) -> deny(0)";

/// Its hook only keeps the arguments, and sends them nowhere.
const FRIDA: &str = r#"
import sys, frida
script = frida.attach(int(sys.argv[1])).create_script("""
  const hooks = new CModule(`#include <gum/guminterceptor.h>
    extern gpointer kept[2];
    void onEnter(GumInvocationContext *call) {
      for (int position = 0; position < 2; position++) kept[position] = gum_invocation_context_get_nth_argument(call, position);
    }`, { kept: globalThis.kept = Memory.alloc(16) });
  Interceptor.attach(DebugSymbol.getFunctionByName("work"), globalThis.hooks = hooks);""")
script.load()
print("ready", flush=True)
sys.stdin.read()
"#;

#[derive(Clone, Copy)]
enum Observer {
    Nobody,
    /// The engine, the pattern of `work(round, size)`, and the rest of a rule that never fires.
    Pltrace(&'static str, &'static str, &'static str),
    Uftrace,
    Frida,
    Bpftrace(&'static str),
    Loopback,
}

use Observer::{Bpftrace, Frida, Loopback, Nobody, Pltrace, Uftrace};

const INLINE: Observer = Pltrace("inline", NUMBERS, COUNTING);
const BLOCKING: Observer = Pltrace("auto", NUMBERS, DENYING);

pub fn run(shell: &Shell, pltrace: &Path) -> Result<()> {
    tools::debian(shell, &["bpftrace", "uftrace"])?;
    let (calls, latency) =
        (tools::target(shell, "calls", &["-fcf-protection=none"])?, tools::target(shell, "latency", &[])?);
    let rows = [
        ("not observed", 1, CALLS, Nobody),
        ("pltrace inline", 1, CALLS, INLINE),
        ("uftrace", 1, CALLS, Uftrace),
        ("Frida CModule", 1, CALLS, Frida),
        ("bpftrace, printf", 1, 0, Bpftrace(r#"{ printf("%ld %ld\n", arg0, arg1); }"#)),
        ("empty uprobe", 1, 0, Bpftrace("{ }")),
        ("pltrace, blocking", 1, BLOCKING_CALLS, BLOCKING),
        ("loopback TCP round trip", 1, BLOCKING_CALLS / 10, Loopback),
        ("2 threads: pltrace inline", 2, CALLS, INLINE),
        ("2 threads: uftrace", 2, CALLS, Uftrace),
        ("2 threads: pltrace, blocking", 2, BLOCKING_CALLS, BLOCKING),
        ("16 threads: pltrace inline", 16, CALLS, INLINE),
        ("16 threads: uftrace", 16, CALLS, Uftrace),
        ("16 threads: pltrace, blocking", 16, BLOCKING_CALLS, BLOCKING),
        ("a system-side call, asked for", 1, BLOCKING_CALLS, Pltrace("auto", NUMBERS, ASKING)),
        ("the same at the front of its rule", 1, BLOCKING_CALLS, Pltrace("auto", NUMBERS, ASKING_FIRST)),
        ("a string: pltrace inline", 1, CALLS / 10, Pltrace("inline", "{ work(round, _, size) }", COUNTING)),
        (
            "a return: pltrace inline",
            1,
            CALLS,
            Pltrace("inline", "{ work(round) uponReturning(size) }", COUNTING),
        ),
    ];
    let costs = medians(&rows, |&(_, threads, total, observer)| {
        let cost = match observer {
            Bpftrace(action) => probes::with_bpftrace(shell, &calls, threads, ("uprobe", action))?,
            Loopback => round_trip(total)?,
            _ => cost(shell, (pltrace, &calls), observer, &format!("{threads} {}", total / threads), total)?,
        };
        Ok([cost / threads as f64])
    })?;
    println!("\nNanoseconds of wall time for each call, of all threads together:");
    rows.iter().zip(&costs).for_each(|((name, ..), [cost])| println!("  {name:36}{cost:8.0}"));
    let cost_of = |row: usize| costs[row][0];
    println!(
        "Inline over the cheaper of uftrace and Frida: {:.2} (target: at most 0.5)",
        cost_of(1) / cost_of(2).min(cost_of(3))
    );
    println!(
        "Streaming bpftrace over inline:               {:.0}x (target: at least 50x)",
        cost_of(4) / cost_of(1)
    );
    println!(
        "Blocking over the empty uprobe:               {:.2} (target: at most 1)",
        cost_of(6) / cost_of(5)
    );
    println!(
        "Blocking over loopback TCP:                   {:.3} (target: under 0.1)",
        cost_of(6) / cost_of(7)
    );

    let rows = ["idle", "fork", "exec"].map(|what| [(what, Nobody), (what, BLOCKING)]).concat();
    let times = medians(&rows, |&(what, observer)| {
        Ok([cost(shell, (pltrace, &latency), observer, &format!("{what} {PROCESSES}"), PROCESSES)? / 1000.0])
    })?;
    println!("Microseconds, alone and with the agent:");
    for (name, times) in
        ["a blocking event from idle", "fork, a call and exit", "fork, exec, a call and exit"]
            .iter()
            .zip(times.chunks(2))
    {
        println!("  {name:36}{:8.1}{:8.1}", times[0][0], times[1][0]);
    }
    idle(shell, (pltrace, &calls))
}

fn attach(shell: &Shell, pltrace: &Path, target: &Child, [engine, source, rule]: [&str; 3]) -> Result<Child> {
    let scratch = shell.create_temp_dir()?;
    let (spec, rules) =
        (scratch.path().join("work.plv"), format!("rules {{ work -> seen++; work \\ {rule}; }}"));
    shell.write_file(
        &spec,
        format!("events {{ work(round, size) = {source} }} state {{ int seen; }} conditions {{ systemSide {{ isNegative(n) = {{ mix(n) < 0 }} }} }} {rules}"),
    )?;
    super::attach(shell, pltrace, &[&target.pid(), "--engine", engine], &spec)
}

fn cost(
    shell: &Shell,
    (pltrace, program): (&Path, &Path),
    observer: Observer,
    request: &str,
    events: u64,
) -> Result<f64> {
    let scratch = folder_in_memory(shell)?;
    let command = match observer {
        Uftrace => cmd!(
            shell,
            "uftrace record --no-libcall --no-event -P work -A work@arg1,arg2 -d {scratch} {program}"
        ),
        _ => cmd!(shell, "{program}"),
    };
    let mut target = Child::start(&mut command.into())?;
    target.line()?;
    let cost = match observer {
        Pltrace(engine, source, rule) => {
            let mut monitor = attach(shell, pltrace, &target, [engine, source, rule])?;
            let cost = target.ask(request)?;
            let summary: serde_json::Value =
                serde_json::from_str(&monitor.interrupt()?.pop().context("pltrace gave no summary")?)?;
            ensure!(
                summary["events"] == events && summary["verdict"] == "holds",
                "pltrace missed events: {summary}"
            );
            cost
        }
        Frida => {
            let (packages, pid) = (tools::python_package(shell, "frida==17.*")?, target.pid());
            let mut frida = Child::start(
                &mut cmd!(shell, "python3 -c {FRIDA} {pid}").env("PYTHONPATH", packages).into(),
            )?;
            frida.line().and_then(|_| target.ask(request))?
        }
        _ => target.ask(request)?,
    };
    target.finish()?;
    shell.remove_path(&scratch)?;
    Ok(cost.parse()?)
}

/// So that uftrace does not wait for a disk.
fn folder_in_memory(shell: &Shell) -> Result<std::path::PathBuf> {
    let folder = format!("/dev/shm/pltrace-bench-{}", std::process::id());
    Ok(shell.remove_path(&folder).map(|()| folder.into())?)
}

fn round_trip(rounds: u64) -> Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (mut client, mut message) = (TcpStream::connect(listener.local_addr()?)?, [0; 64]);
    let mut server = listener.accept()?.0;
    [&client, &server].iter().try_for_each(|stream| stream.set_nodelay(true))?;
    std::thread::spawn(move || {
        while server.read_exact(&mut message).and_then(|()| server.write_all(&message)).is_ok() {}
    });
    let start = Instant::now();
    (0..rounds)
        .try_for_each(|_| client.write_all(&message).and_then(|()| client.read_exact(&mut message)))?;
    Ok(start.elapsed().as_nanos() as f64 / rounds as f64)
}

fn idle(shell: &Shell, (pltrace, program): (&Path, &Path)) -> Result<()> {
    const IDLING: Duration = Duration::from_secs(5);
    let mut target = Child::start(&mut cmd!(shell, "{program}").into())?;
    target.line()?;
    let monitor = attach(shell, pltrace, &target, ["auto", NUMBERS, DENYING])?;
    target.ask("2 1000")?;
    std::thread::sleep(Duration::from_millis(1200));
    let busy_nanos = |child: &Child| super::busy_nanos(shell, &child.pid());
    let before = [busy_nanos(&monitor)?, busy_nanos(&target)?];
    std::thread::sleep(IDLING);
    let share = |child, before| anyhow::Ok(100.0 * (busy_nanos(child)? - before) / IDLING.as_nanos() as f64);
    println!(
        "Idle, pltrace takes {:.3}% of a core, and the target {:.3}%",
        share(&monitor, before[0])?,
        share(&target, before[1])?
    );
    Ok(())
}
