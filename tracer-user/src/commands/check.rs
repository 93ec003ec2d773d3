//! `pltrace check`.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, bail};
use pltrace_monitor::trace::{Format, Trace, TraceError, TraceOptions};
use pltrace_monitor::{Spec, Verdict};

use crate::cli::{Check, TraceFormat};
use crate::report::Reporter;
use crate::session::Session;

pub fn check(arguments: &Check) -> Result<Verdict> {
    let spec = super::load_spec(&arguments.shared, &arguments.traces)?;
    if arguments.shared.record.is_some() && arguments.traces.len() != 1 {
        bail!("--record takes the events of exactly one trace");
    }
    // A mistake in any path is found before time is spent on the first trace.
    for path in &arguments.traces {
        if path != "-" && path.metadata().with_context(|| format!("cannot read {}", path.display()))?.is_dir()
        {
            bail!("{} is a folder; name the traces in it", path.display());
        }
        options(arguments, path)?;
    }
    let mut reporter = Reporter::new(&spec, &arguments.shared)?;
    if arguments.traces.is_empty() {
        return reporter.spec_is_valid().map(|()| Verdict::Holds);
    }
    let mut verdicts = Vec::new();
    for path in &arguments.traces {
        let (verdict, next) = check_one(&spec, arguments, path, reporter)?;
        reporter = next;
        verdicts.push(verdict);
        if verdict == Verdict::Violated && arguments.shared.stop_on_violation {
            break;
        }
    }
    Ok([Verdict::Violated, Verdict::Inconclusive]
        .into_iter()
        .find(|worst| verdicts.contains(worst))
        .unwrap_or(Verdict::Holds))
}

fn options(arguments: &Check, path: &Path) -> Result<TraceOptions> {
    let format = match arguments.trace_format {
        Some(TraceFormat::Csv) => Format::Csv,
        Some(TraceFormat::Monpoly) => Format::MonPoly,
        Some(TraceFormat::Jsonl) => Format::JsonLines,
        None if path == "-" => Format::JsonLines,
        None => Format::of(path).with_context(|| {
            format!(
                "{} does not end in .jsonl, .csv or .log; give its format with --trace-format",
                path.display()
            )
        })?,
    };
    let timed = arguments.timed
        || path.file_stem().map(Path::new).and_then(Path::extension).is_some_and(|inner| inner == "timed");
    Ok(TraceOptions {
        format,
        event_field: arguments.event_field.clone(),
        time_field: arguments.time_field.clone(),
        timed,
    })
}

fn check_one(
    spec: &Spec,
    arguments: &Check,
    path: &Path,
    mut reporter: Reporter,
) -> Result<(Verdict, Reporter)> {
    let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
    let describe = |error: TraceError| match error {
        TraceError::Io(error) => anyhow::anyhow!("cannot read {name}: {error}"),
        malformed => anyhow::anyhow!("{name}, {malformed}"),
    };
    let file = if path == "-" {
        std::io::stdin().as_fd().try_clone_to_owned().map(File::from)
    } else {
        File::open(path)
    };
    let file = file.map_err(|error| describe(error.into()))?;
    let length = file.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
    let reader: Box<dyn Read> = Box::new(reporter.show_progress(length).wrap_read(file));
    let mut trace = Trace::new(spec, reader, &options(arguments, path)?).map_err(describe)?;
    let mut session = Session::new(
        trace.spec(),
        &arguments.shared,
        trace.joined_late() && !arguments.assume_fresh,
        reporter,
    )?;
    while let Some(batch) = trace.next_batch().map_err(describe)? {
        if !(session.apply_batch(batch) && session.flush()) {
            break;
        }
    }
    session.finish(trace.ending(), (arguments.traces.len() > 1).then_some(path))
}
