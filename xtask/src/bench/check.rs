//! `pltrace check` on long traces, beside a Rust program written for that one property.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use wait4::Wait4;
use xshell::{Shell, cmd};

use super::medians;
use super::traces::{self, Generator};

const EVENTS: usize = 10_000_000;
const OBJECTS: usize = 10_000;

/// Each is a spec in `xtask/specs`, and a property of the `baseline` program.
const PROPERTIES: [(&str, Generator); 6] = [
    ("files", traces::files),
    ("iterators", traces::iterators),
    ("accounts", traces::accounts),
    ("requests", traces::requests),
    ("bids", traces::bids),
    ("locks", traces::locks),
];

enum Contender {
    Pltrace(PathBuf),
    ByHand(PathBuf),
}

pub fn run(shell: &Shell, pltrace: &Path) -> Result<()> {
    cmd!(shell, "cargo build --release --package xtask --example baseline --target-dir target").run()?;
    println!("\nChecking {EVENTS} events. CPU nanoseconds for each event, and peak memory:");
    println!(
        "  {:10}{:>17}{:>17}{:>7}{:>14}{:>22}",
        "", "by hand", "pltrace, CSV", "ratio", "JSON Lines", "100 : 1M objects"
    );
    for (name, generate) in PROPERTIES {
        let scratch = shell.create_temp_dir()?;
        let trace = |objects: usize, extension: &str| {
            let path = scratch
                .path()
                .join(format!("{objects}{}.{extension}", if name == "requests" { ".timed" } else { "" }));
            traces::write(&path, EVENTS, objects, generate).map(|()| path)
        };
        let csv = trace(OBJECTS, "csv")?;
        let others = [csv.clone(), trace(OBJECTS, "jsonl")?, trace(100, "csv")?, trace(1_000_000, "csv")?]
            .map(Contender::Pltrace);
        let contenders: Vec<_> = [Contender::ByHand(csv)].into_iter().chain(others).collect();
        let figures = medians(&contenders, |contender| match contender {
            Contender::Pltrace(trace) => {
                measure(cmd!(shell, "{pltrace} check --spec xtask/specs/{name}.plv {trace}").into())
            }
            Contender::ByHand(trace) => {
                measure(cmd!(shell, "target/release/examples/baseline {name} {trace}").into())
            }
        })?;
        let [[by_hand, by_hand_memory], [own, own_memory], [json, _], [few, _], [many, _]] = figures[..]
        else {
            unreachable!()
        };
        print!(
            "  {name:10}{by_hand:6.0} ns {by_hand_memory:4.0} MB{own:6.0} ns {own_memory:4.0} MB{:6.2}x",
            own / by_hand
        );
        println!("{json:5.0} ns {:4.2}x{few:6.0} : {many:3.0} ns {:4.2}x", json / own, many / few);
    }
    println!(
        "Targets: at most 2x the CPU time by hand, and 3x the memory or 64 MB; JSON Lines within 2x; 1M objects within 3x."
    );
    Ok(())
}

/// Nanoseconds of CPU for each event, and megabytes. The program must find the one violation.
fn measure(mut command: Command) -> Result<[f64; 2]> {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let output = child.stdout.take().map(std::io::read_to_string).transpose()?.unwrap_or_default();
    let usage = child.wait4()?.rusage;
    ensure!(output.contains("violated: 1 violation "), "{command:?} gave a wrong verdict: {output}");
    Ok([(usage.utime + usage.stime).as_nanos() as f64 / EVENTS as f64, usage.maxrss as f64 / 1e6])
}
