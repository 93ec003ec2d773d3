//! Results for people. Text from a target goes through [`Printable`], so that it cannot steer the terminal.

use std::fmt::{self, Display};
use std::io::{Result, Write};
use std::path::Path;

use anstyle::{AnsiColor, Style};
use pltrace_monitor::{Log, PastEvent, Printable, Spec, Summary, Time, Value, Verdict, Violation, plural};

type Out = Vec<u8>;

/// A longer string is cut short in an instance's keys and history.
const SHOWN_CHARACTERS: usize = 120;

#[derive(Default)]
pub struct Palette {
    bad: Style,
    unsure: Style,
    good: Style,
    strong: Style,
    faint: Style,
}

impl Palette {
    pub fn new(is_coloured: bool) -> Self {
        let [bad, unsure, good] =
            [AnsiColor::Red, AnsiColor::Yellow, AnsiColor::Green].map(|colour| colour.on_default().bold());
        if is_coloured {
            Self { bad, unsure, good, strong: Style::new().bold(), faint: Style::new().dimmed() }
        } else {
            Self::default()
        }
    }
}

pub fn violation(out: &mut Out, violation: &Violation, spec: &Spec, palette: &Palette) -> Result<()> {
    let Palette { strong, faint, .. } = palette;
    let (label, style) =
        if violation.is_suspect { ("suspect", palette.unsure) } else { ("violation", palette.bad) };
    let place = spec.locate(violation.span);
    writeln!(out, "{style}{label}:{style:#} {strong}{}{strong:#}", Printable(&violation.message))?;
    let place_name = place.to_string();
    match *violation.rule == place_name {
        true => writeln!(out, "  {faint}rule{faint:#}      {}", Printable(&place_name))?,
        false => writeln!(
            out,
            "  {faint}rule{faint:#}      {} at {}",
            Printable(&violation.rule),
            Printable(&place_name)
        )?,
    }
    writeln!(out, "            {faint}{}{faint:#}", Printable(&place.text.trim().replace('\t', " ")))?;
    if !violation.instance.is_empty() {
        writeln!(out, "  {faint}instance{faint:#}  {}", Named(&violation.instance))?;
    }
    if violation.is_suspect {
        writeln!(out, "  {faint}note{faint:#}      events that pltrace did not see could explain this")?;
    }
    history(out, violation, palette)?;
    writeln!(out)
}

/// Times are given before the violation's, and ids only where they tell the events apart.
fn history(
    out: &mut Out,
    Violation { history, time, index, .. }: &Violation,
    Palette { faint, .. }: &Palette,
) -> Result<()> {
    let has_times = history.iter().any(|event| event.stamp.time != Time::default());
    let width = index.to_string().len();
    for (position, PastEvent { name, arguments, index, stamp }) in history.iter().enumerate() {
        write!(out, "  {faint}{:10}#{index:<width$}", if position == 0 { "history" } else { "" })?;
        if has_times {
            write!(out, " {:>10}", offset(stamp.time.nanos.saturating_sub(time.nanos)))?;
        }
        write!(out, "{faint:#}  {name}")?;
        if !name.contains('@') && name != "$end" {
            write!(out, "({})", Named(arguments))?;
        }
        match (stamp.pid, stamp.tid) {
            (0, 0) => writeln!(out)?,
            (pid, tid) if pid == tid || tid == 0 => writeln!(out, "  {faint}pid {pid}{faint:#}")?,
            (0, tid) => writeln!(out, "  {faint}tid {tid}{faint:#}")?,
            (pid, tid) => writeln!(out, "  {faint}pid {pid}, tid {tid}{faint:#}")?,
        }
    }
    Ok(())
}

fn offset(nanos: i64) -> String {
    let (unit, name) = [(1e9, "s"), (1e6, "ms")]
        .into_iter()
        .find(|&(unit, _)| nanos.unsigned_abs() as f64 >= unit)
        .unwrap_or((1e3, "us"));
    if nanos == 0 { "0".into() } else { format!("{:+.1}{name}", nanos as f64 / unit) }
}

pub struct Named<'a, N>(pub &'a [(N, Value)]);

impl<N: Display> Display for Named<'_, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (name, value)) in self.0.iter().enumerate() {
            write!(f, "{}{name} = ", if position == 0 { "" } else { ", " })?;
            match value.as_str().map(|text| (text, text.char_indices().nth(SHOWN_CHARACTERS))) {
                Some((text, Some((cut, _)))) => write!(f, "\"{}\"...", Printable(&text[..cut]))?,
                Some((text, None)) => write!(f, "\"{}\"", Printable(text))?,
                None => write!(f, "{}", Printable(&value.to_string()))?,
            }
        }
        Ok(())
    }
}

pub fn log(out: &mut Out, log: &Log, Palette { faint, .. }: &Palette) -> Result<()> {
    writeln!(out, "{faint}log:{faint:#} {}", Printable(&log.message))
}

pub fn warning(out: &mut Out, message: &str, Palette { unsure, .. }: &Palette) -> Result<()> {
    writeln!(out, "{unsure}warning:{unsure:#} {}", Printable(message))
}

pub fn valid(out: &mut Out, spec: &Spec) -> Result<()> {
    let name = spec.sources().files().next().unwrap_or_default();
    writeln!(out, "{} is valid, with {}", Printable(name), plural(spec.events().count(), "event"))
}

pub fn summary(out: &mut Out, summary: &Summary, trace: Option<&Path>, palette: &Palette) -> Result<()> {
    let style = match summary.verdict {
        Verdict::Holds => palette.good,
        Verdict::Violated => palette.bad,
        Verdict::Inconclusive => palette.unsure,
    };
    if let Some(trace) = trace {
        write!(out, "{}: ", Printable(&trace.to_string_lossy()))?;
    }
    let mut counts: Vec<_> = summary.counts.iter().map(|(name, count)| format!("{name} {count}")).collect();
    counts.extend((summary.skipped > 0).then(|| format!("undeclared {}", summary.skipped)));
    write!(
        out,
        "{style}{}:{style:#} {} in {}",
        summary.verdict,
        plural(summary.violations, "violation"),
        plural(summary.events, "event")
    )?;
    if !counts.is_empty() {
        write!(out, " ({})", counts.join(", "))?;
    }
    summary.sample.map_or(Ok(()), |share| write!(out, ", for 1 in {} instances", share.0))?;
    summary.doubts.iter().try_for_each(|doubt| write!(out, "; {doubt}"))?;
    writeln!(out)
}
