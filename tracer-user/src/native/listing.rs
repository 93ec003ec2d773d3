//! What a program offers to probe.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};

use super::ctype::CType;
use super::dwarf::{DebugInfo, Definition, Record};
use super::elf::{Image, Storage, names, usdt::Usdt};
use super::program::Program;
use super::wanted::is_file;
use crate::target::Target;
use crate::technology::{Offer, OfferKind, Query};

/// Without `in`, the executable is listed; with a filter, so is what its libraries export.
pub fn list(target: &Target, query: &Query) -> Result<Vec<Offer>> {
    let (mut program, mut offers) = (Program::of(target), Vec::new());
    query.library.iter().for_each(|library| program.add_expected(library));
    let is_meant = |position: usize| {
        query.library.as_ref().map_or(position == 0, |library| is_file(&program.files[position], library))
    };
    ensure!(
        (0..program.files.len()).any(is_meant),
        "{} has no library `{}`",
        program.files[0].name(),
        query.library.clone().unwrap_or_default()
    );
    for (position, file) in program
        .files
        .iter()
        .enumerate()
        .filter(|&(position, _)| is_meant(position) || query.has_filter() && query.library.is_none())
    {
        let (storage, is_whole) = (Storage::default(), is_meant(position));
        let image = Image::open(file, &program.setting.root, is_whole, &storage)
            .with_context(|| format!("{} is not an x86-64 program or library", file.name()))?;
        let mut add = |kind, name, declaration, note| {
            offers.push(Offer { file: image.name.clone(), kind, name, declaration, note })
        };
        let symbols = image.functions().iter().filter(|symbol| {
            query.wants(OfferKind::Function)
                && (is_whole || symbol.is_exported)
                && symbol.old_version.is_none()
        });
        let symbols: Vec<_> = symbols
            .filter(|symbol| {
                !symbol.has_suffix(&["cold", "part", "resolver"])
                    && query.matches(&names::qualified(symbol.name))
            })
            .collect();
        let info = if is_whole || !symbols.is_empty() {
            DebugInfo::load(&image, &file.path, &program.setting.root, &storage)?
        } else {
            None
        };

        let mut functions = BTreeMap::new();
        for symbol in symbols {
            let (name, in_full) = (names::qualified(symbol.name).into_owned(), names::in_full(symbol.name));
            let definition = info
                .as_ref()
                .and_then(|info| info.function_at(symbol.address))
                .filter(|_| !symbol.is_indirect);
            let (declaration, note) = match definition {
                Some(definition) => (signature(&name, definition), String::new()),
                None if in_full != name => {
                    (in_full.into_owned(), format!("no debug information; symbol {}", symbol.name))
                }
                None => (format!("{name}(...)"), "no debug information".into()),
            };
            functions.entry((name, declaration)).or_insert(note);
        }
        for definition in info
            .iter()
            .filter(|_| is_whole && query.wants(OfferKind::Function))
            .flat_map(DebugInfo::inlined_functions)
        {
            let name = definition.0.qualified_name();
            if query.matches(&name) {
                let key = (name.clone(), signature(&name, definition));
                functions
                    .entry(key)
                    .and_modify(|note| {
                        if note.is_empty() {
                            *note = "also inlined".into()
                        }
                    })
                    .or_insert("always inlined".into());
            }
        }
        functions
            .into_iter()
            .for_each(|((name, declaration), note)| add(OfferKind::Function, name, declaration, note));

        let records =
            info.iter().filter(|_| is_whole && query.wants(OfferKind::Struct)).flat_map(DebugInfo::records);
        let records = records.filter(|record| {
            !record.name().starts_with("unnamed")
                && query.matches(record.name().rsplit(' ').next().unwrap_or_default())
        });
        let records: BTreeSet<_> =
            records.filter_map(|record| Some((record.name(), fields(record)?))).collect();
        records.into_iter().for_each(|(name, fields)| {
            add(OfferKind::Struct, name.clone(), format!("{name} {{{fields} }}"), String::new())
        });

        let mut probes = BTreeMap::<_, Vec<Usdt>>::new();
        for site in image.usdt_probes().into_iter().filter(|_| query.wants(OfferKind::Probe)) {
            probes
                .entry(format!("{}:{}", site.provider, site.name.replace('-', "__")))
                .or_default()
                .push(site);
        }
        for (name, sites) in probes.into_iter().filter(|(name, _)| query.matches(name)) {
            let declaration = format!(
                "usdt {name}({})",
                sites[0].arguments.iter().map(|noted| usdt_type(noted)).collect::<Vec<_>>().join(", ")
            );
            add(OfferKind::Probe, name, declaration, pltrace_monitor::plural(sites.len(), "site"));
        }
    }
    Ok(offers)
}

fn declare(value_type: &CType, name: &str) -> String {
    match value_type {
        CType::Array { element, length } => declare(
            element,
            &format!("{name}[{}]", length.map(|length| length.to_string()).unwrap_or_default()),
        ),
        CType::Pointer(_) => format!("{value_type}{name}"),
        _ => format!("{value_type} {name}").trim_end().into(),
    }
}

fn signature(name: &str, definition: Definition) -> String {
    let parameters = definition.parameters();
    let written = parameters
        .iter()
        .filter(|parameter| !parameter.is_implicit)
        .map(|parameter| declare(&parameter.value_type, parameter.name.unwrap_or_default()));
    let listed: Vec<_> = written.chain(definition.is_variadic().then(|| "...".into())).collect();
    match definition.result_type() {
        CType::Void => format!("{name}({})", listed.join(", ")),
        result => format!("{name}({}) -> {result}", listed.join(", ")),
    }
}

fn fields(record: Record) -> Option<String> {
    let width = |bits: Option<u64>| bits.map(|bits| format!(" : {bits}")).unwrap_or_default();
    Some(
        record
            .fields()?
            .iter()
            .map(|field| format!(" {}{};", declare(&field.field_type, field.name), width(field.bit_size)))
            .collect(),
    )
}

fn usdt_type(noted: &str) -> String {
    super::places::usdt_type(noted).map_or("?".into(), |(value_type, _)| value_type.to_string())
}
