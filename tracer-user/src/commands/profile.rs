//! `pltrace explain --profile`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use pltrace_monitor::profile::{Cost, EventProfile, Part, Profile, Side};
use pltrace_monitor::{Spec, Time, plural};
use serde_json::json;

use crate::cli::OutputFormat;
use crate::report::console;

/// The processor time of a thread that sleeps until pltrace has answered, as the performance page has it.
const ROUND_TRIP: Time = Time::from_nanos(15_000);

pub fn explain(spec: &Spec, recording: &Path, format: OutputFormat, out: &mut impl Write) -> Result<()> {
    let file = File::open(recording).with_context(|| format!("cannot read {}", recording.display()))?;
    let profile = Profile::of(spec, file, ROUND_TRIP).with_context(|| recording.display().to_string())?;
    ensure!(
        profile.unanswered == 0,
        "{} has no answer to {} of this spec; record a run of this very spec",
        recording.display(),
        plural(profile.unanswered as usize, "question")
    );
    ensure!(
        profile.untimed == 0,
        "{} gives no cost for {}",
        recording.display(),
        plural(profile.untimed as usize, "call")
    );
    profile
        .summary
        .doubts
        .iter()
        .for_each(|doubt| console::warning(&format!("the recording is not whole: {doubt}")));
    if let Some(share) = profile.summary.sample {
        console::note(&format!("the recording covers 1 in {} instances", share.0));
    }
    if profile.events.iter().all(|event| event.count == 0) {
        console::note("the recording has no blocking event of this spec, so there is nothing to place");
    }
    for event in profile.events.iter().filter(|event| event.count > 0) {
        match format {
            OutputFormat::Text => write_text(out, spec, event, profile.duration)?,
            OutputFormat::Json => writeln!(out, "{}", as_json(spec, event))?,
        }
    }
    Ok(())
}

fn name(side: Side) -> &'static str {
    match side {
        Side::System => "system",
        Side::Monitor => "monitor",
        Side::Either => "either",
    }
}

fn label(spec: &Spec, part: &Part) -> String {
    let words = part.span.map_or("its actions", |span| spec.sources().text(span)).split_whitespace();
    Vec::from_iter(words).join(" ")
}

fn as_json(spec: &Spec, event: &EventProfile) -> serde_json::Value {
    let cost = |cost: Cost| json!({"roundTrips": cost.round_trips, "programNanos": cost.program_nanos, "monitorNanos": cost.monitor_nanos});
    let part = |part: &Part| json!({"rule": &*part.rule, "part": label(spec, part), "runs": part.runs, "nanos": part.nanos, "side": name(part.side), "advised": name(part.advised)});
    json!({
        "kind": "profile", "event": &*spec.event_type(event.event).name, "count": event.count,
        "parts": Vec::from_iter(event.parts.iter().map(part)), "cost": cost(event.cost), "advisedCost": cost(event.advised_cost),
    })
}

fn write_text(out: &mut impl Write, spec: &Spec, event: &EventProfile, duration: Time) -> Result<()> {
    let (bold, each) =
        (anstyle::Style::new().bold(), |nanos: u64, runs: u64| nanos as f64 / runs.max(1) as f64 / 1000.0);
    writeln!(
        out,
        "{bold}{}{bold:#}  {}",
        spec.event_type(event.event).name,
        plural(event.count as usize, "event")
    )?;
    let width = event.parts.iter().map(|part| label(spec, part).chars().count()).max().unwrap_or_default();
    for rule in event.parts.split_inclusive(|part| part.span.is_none()) {
        writeln!(out, "  rule {}", rule[0].rule)?;
        for part in rule {
            let advice = match part.advised {
                advised if advised == part.side => "",
                Side::System if part.reads_state => {
                    ": move it to the system side, if the program knows this too"
                }
                Side::System => ": move it to the system side",
                _ => ": move it to the monitor side, if it needs only its arguments",
            };
            let (runs, micros, side) = (part.runs, each(part.nanos, part.runs), name(part.side));
            writeln!(out, "    {:width$}  {runs:>9} × {micros:>8.1} µs  {side}{advice}", label(spec, part))?;
        }
    }
    let advised = (event.advised_cost != event.cost).then_some(("as advised", event.advised_cost));
    for (when, Cost { round_trips, program_nanos, monitor_nanos }) in
        [("now", event.cost)].into_iter().chain(advised)
    {
        let (micros, waits) = (each(program_nanos, event.count), round_trips as f64 / event.count as f64);
        let load = 100.0 * monitor_nanos as f64 / duration.nanos.max(1) as f64;
        writeln!(
            out,
            "  {when:10}  {micros:.1} µs of the program's processor time and {waits:.2} round trips an event; {load:.0}% of a core of the monitor's"
        )?;
    }
    advised.is_none().then(|| writeln!(out, "  no other placement costs the program less")).transpose()?;
    Ok(writeln!(out)?)
}
