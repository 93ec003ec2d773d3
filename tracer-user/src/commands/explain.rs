//! `pltrace explain`.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::Result;
use pltrace_monitor::{EventType, Spec, quoted_list};
use serde_json::json;

use crate::cli::{Explain, OutputFormat};
use crate::hosts;
use crate::privileges::Identity;
use crate::report::console;
use crate::target::Target;
use crate::technology::{self, Explanation};

pub fn explain(arguments: &Explain, out: &mut impl Write) -> Result<()> {
    let spec = Spec::load(&arguments.spec)?;
    console::spec_warnings(&spec);
    if let Some(recording) = &arguments.profile {
        return super::profile::explain(&spec, recording, arguments.format, out);
    }
    let targets = Target::select(&arguments.selection, &spec)?;
    let resolved = if targets.is_empty() {
        Vec::new()
    } else {
        technology::resolve(technology::all(arguments.engine, Identity::invoking()?), &spec, &targets)?
    };
    let explanations: Vec<_> = resolved.iter().flat_map(|resolved| resolved.explain()).collect();
    for event in spec.events() {
        let places: Vec<_> =
            explanations.iter().filter(|explanation| explanation.event == event.id).collect();
        match arguments.format {
            OutputFormat::Text => write_event(out, &spec, event, &places)?,
            OutputFormat::Json => {
                let places = places.iter().map(|place| {
                    let values: serde_json::Map<_, _> = place.values.iter().map(|(name, how)| (name.clone(), how.clone().into())).collect();
                    json!({"place": place.place, "probes": place.probes, "values": values, "engine": place.engine, "nanoseconds": place.nanoseconds})
                });
                writeln!(
                    out,
                    "{}",
                    json!({"kind": "event", "event": &*event.name, "blocks": event.blocks, "places": places.collect::<Vec<_>>()})
                )?;
            }
        }
    }
    for rule in spec.broad_rules() {
        match (arguments.format, &rule.named_keys[..]) {
            (OutputFormat::Json, keys) => writeln!(
                out,
                "{}",
                json!({"kind": "broad rule", "rule": rule.name, "event": rule.event, "keys": keys})
            )?,
            (_, []) => {
                writeln!(out, "rule {} takes `{}` to every instance of its scope", rule.name, rule.event)?
            }
            (_, keys) => writeln!(
                out,
                "rule {} takes `{}` to every instance that agrees on {}",
                rule.name,
                rule.event,
                quoted_list(keys, "and")
            )?,
        }
    }
    write_sharing(out, &spec, arguments.format)
}

/// Whether several monitors can split the spec's events between them.
fn write_sharing(out: &mut impl Write, spec: &Spec, format: OutputFormat) -> Result<()> {
    let key =
        |(event, position): (_, Option<usize>)| Some(&*spec.event_type(event).parameters[position?].name);
    let keys = spec
        .partition()
        .map(|positions| Vec::from_iter(BTreeSet::from_iter(positions.into_iter().filter_map(key))));
    let keys = hosts::require_portable(spec)
        .map_err(|error| error.to_string())
        .and(keys.map_err(|mistake| mistake.message));
    Ok(match (format, keys) {
        (OutputFormat::Text, Ok(keys)) => {
            writeln!(out, "several monitors can share this spec, by {}", quoted_list(&keys, "and"))
        }
        (OutputFormat::Text, Err(reason)) => writeln!(out, "{reason}"),
        (OutputFormat::Json, Ok(keys)) => writeln!(out, "{}", json!({"kind": "sharing", "keys": keys})),
        (OutputFormat::Json, Err(reason)) => {
            writeln!(out, "{}", json!({"kind": "sharing", "keys": [], "reason": reason}))
        }
    }?)
}

fn write_event(out: &mut impl Write, spec: &Spec, event: &EventType, places: &[&Explanation]) -> Result<()> {
    let (bold, names) =
        (anstyle::Style::new().bold(), event.parameters.iter().filter(|parameter| parameter.field.is_none()));
    let names: Vec<_> = names.map(|parameter| &*parameter.name).collect();
    writeln!(out, "{bold}{}({}){bold:#}  {}", event.name, names.join(", "), spec.locate(event.span))?;
    match places {
        [] if event.sources.is_empty() => {
            writeln!(out, "  has no pattern, so it comes from `emit` or a trace")?
        }
        [] => writeln!(out, "  give --pid or --exe to see where it is probed")?,
        _ => {}
    }
    match (event.blocks, &event.shortcut) {
        (true, None) => writeln!(out, "  its thread waits for pltrace")?,
        (true, Some(_)) => writeln!(
            out,
            "  its thread runs what it can of the rules itself, and waits for pltrace only if more is needed"
        )?,
        _ => {}
    }
    for place in places {
        writeln!(out, "  {}", place.place)?;
        let width = place.values.iter().map(|(name, _)| name.len()).fold("probe".len(), usize::max);
        let cost = format!(
            "about {:.*} µs each time, by the {} engine",
            if place.nanoseconds < 1000 { 2 } else { 1 },
            f64::from(place.nanoseconds) / 1000.0,
            place.engine
        );
        let values = place.values.iter().map(|(name, how)| (&**name, how));
        for (label, text) in
            values.chain(place.probes.iter().map(|probe| ("probe", probe))).chain([("cost", &cost)])
        {
            writeln!(out, "    {label:width$}  {text}")?;
        }
    }
    Ok(writeln!(out)?)
}
