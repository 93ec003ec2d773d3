//! `pltrace list`.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail};
use pltrace_monitor::Printable;
use serde_json::json;

use crate::cli::{Engine, List, OutputFormat};
use crate::report::console;
use crate::target::Target;
use crate::technology::{self, Offer, OfferKind, Query};

pub fn list(arguments: &List, out: &mut impl Write) -> Result<()> {
    let (target, filters) = match (arguments.pid, &arguments.exe, &arguments.words[..]) {
        (Some(pid), _, filters) => (Target::of_process(pid)?, filters),
        (_, Some(path), filters) => (Target::of_file(path)?, filters),
        (.., [path, filters @ ..]) => (Target::of_file(Path::new(path))?, filters),
        _ => bail!("name a program or a library, or give --pid"),
    };
    let filters = filters.iter().map(|filter| filter.to_string_lossy().to_lowercase()).collect();
    let query = Query { filters, kinds: arguments.only.clone(), library: arguments.library.clone() };
    let offers = technology::all(Engine::Auto, None)
        .iter()
        .find_map(|technology| technology.list(&target, &query).transpose());
    let offers = offers.transpose()?.unwrap_or_default();
    if offers.is_empty() {
        let hint = if query.has_filter() {
            "nothing matches"
        } else {
            "it names nothing to probe; `--in LIBRARY` lists one of its libraries"
        };
        console::note(&format!("{}: {hint}", target.files[0].name()));
    }
    for same in offers.chunk_by(|left, right| (&left.file, left.kind) == (&right.file, right.kind)) {
        match arguments.format {
            OutputFormat::Text => write_group(out, same)?,
            OutputFormat::Json => same.iter().try_for_each(|Offer { file, kind, name, declaration, note }| {
                let kind = format!("{kind:?}").to_lowercase();
                writeln!(out, "{}", json!({"kind": kind, "file": file, "name": name, "declaration": declaration, "note": note}))
            })?,
        }
    }
    Ok(())
}

fn write_group(out: &mut impl Write, offers: &[Offer]) -> Result<()> {
    let (bold, dim) = (anstyle::Style::new().bold(), anstyle::Style::new().dimmed());
    let title = match offers[0].kind {
        OfferKind::Function => "Functions",
        OfferKind::Struct => "Structs",
        OfferKind::Probe => "USDT probes",
        OfferKind::Method => "Methods",
        OfferKind::Field => "Fields",
    };
    writeln!(out, "{bold}{title} of {}{bold:#}", offers[0].file)?;
    for Offer { declaration, note, .. } in offers {
        let note =
            if note.is_empty() { String::new() } else { format!("  {dim}// {}{dim:#}", Printable(note)) };
        writeln!(out, "  {}{note}", Printable(declaration))?;
    }
    Ok(writeln!(out)?)
}
