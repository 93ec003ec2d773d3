//! Results as JSON, one object on each line. It is written directly so that times keep every digit.

use std::io::{Result, Write};
use std::path::Path;

use pltrace_monitor::trace::Json;
use pltrace_monitor::{Log, Spec, Summary, Value, Violation};

use crate::hosts::{Origin, Roster};

type Out = Vec<u8>;

fn text(out: &mut Out, field: &str, value: &str) -> Result<()> {
    write!(out, r#","{field}":"#)?;
    Ok(serde_json::to_writer(out, value)?)
}

/// Names from a spec need no escapes.
fn object<N: std::fmt::Display, V: std::fmt::Display>(
    out: &mut Out,
    field: &str,
    entries: impl Iterator<Item = (N, V)>,
) -> Result<()> {
    write!(out, r#","{field}":{{"#)?;
    for (position, (name, value)) in entries.enumerate() {
        write!(out, r#"{}"{name}":{value}"#, if position == 0 { "" } else { "," })?;
    }
    write!(out, "}}")
}

fn values(out: &mut Out, field: &str, named: &[(impl std::fmt::Display, Value)]) -> Result<()> {
    object(out, field, named.iter().map(|(name, value)| (name, Json(value))))
}

/// Adds a field to the line that has just been written.
pub fn append(out: &mut Out, field: &str, value: &str) -> Result<()> {
    out.truncate(out.len() - "}\n".len());
    text(out, field, value)?;
    writeln!(out, "}}")
}

pub fn ready(out: &mut Out) -> Result<()> {
    writeln!(out, r#"{{"kind":"ready"}}"#)
}

pub fn valid(out: &mut Out) -> Result<()> {
    writeln!(out, r#"{{"kind":"valid"}}"#)
}

/// `roster` is there if the events come from other hosts.
pub fn violation(out: &mut Out, violation: &Violation, spec: &Spec, roster: Option<&Roster>) -> Result<()> {
    write!(out, r#"{{"kind":"{}""#, if violation.is_suspect { "suspect" } else { "violation" })?;
    text(out, "rule", &violation.rule)?;
    text(out, "message", &violation.message)?;
    values(out, "instance", &violation.instance)?;
    text(out, "event", &violation.event)?;
    write!(out, r#","index":{},"time":{}"#, violation.index, violation.time)?;
    text(out, "location", &spec.locate(violation.span).to_string())?;
    write!(out, r#","history":["#)?;
    for (position, event) in violation.history.iter().enumerate() {
        write!(
            out,
            r#"{}{{"index":{},"time":{}"#,
            if position == 0 { "" } else { "," },
            event.index,
            event.stamp.time
        )?;
        text(out, "event", &event.name)?;
        let (origin, mut ids) = (Origin::of(event.stamp), [event.stamp.pid, event.stamp.tid]);
        if let Some(peer) = roster.and_then(|roster| roster.get(origin.host)) {
            text(out, "host", &peer.name)?;
            ids = [origin.pid, origin.tid];
        }
        for (field, id) in ["pid", "tid"].into_iter().zip(ids).filter(|&(_, id)| id != 0) {
            write!(out, r#","{field}":{id}"#)?;
        }
        values(out, "args", &event.arguments)?;
        write!(out, "}}")?;
    }
    writeln!(out, "]}}")
}

pub fn log(out: &mut Out, log: &Log) -> Result<()> {
    write!(out, r#"{{"kind":"log""#)?;
    text(out, "message", &log.message)?;
    writeln!(out, r#","index":{},"time":{}}}"#, log.index, log.time)
}

pub fn warning(out: &mut Out, message: &str) -> Result<()> {
    write!(out, r#"{{"kind":"warning""#)?;
    text(out, "message", message)?;
    writeln!(out, "}}")
}

pub fn summary(out: &mut Out, summary: &Summary, trace: Option<&Path>) -> Result<()> {
    let Summary { verdict, events, violations, suspects, lost, skipped, counts, doubts, sample } = summary;
    write!(
        out,
        r#"{{"kind":"summary","verdict":"{verdict}","events":{events},"violations":{violations},"lost":{lost}"#
    )?;
    object(out, "counts", counts.iter().cloned())?;
    write!(out, r#","suspects":{suspects},"skipped":{skipped},"doubts":{}"#, serde_json::json!(doubts))?;
    sample.map_or(Ok(()), |share| write!(out, r#","sample":{}"#, share.0))?;
    trace.map_or(Ok(()), |trace| text(out, "trace", &trace.to_string_lossy()))?;
    writeln!(out, "}}")
}
