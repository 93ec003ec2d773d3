//! The classes of a running JVM, a jar or a class file, for `pltrace list`.

use std::io::Read;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use pltrace_agent::classfile::{self, ABSTRACT, BRIDGE, ClassFile, NATIVE, STATIC, SYNTHETIC, descriptor};
use pltrace_agent::protocol::{CONSTRUCTOR, Class, Command, Member, is_called};

use super::agent::Agent;
use super::hotspot;
use crate::target::{CodeFile, Target};
use crate::technology::{Offer, OfferKind, Query};

/// So many names fit in a message.
const CLASSES_IN_A_QUESTION: usize = 1000;
pub const MAX_CLASS_FILE_BYTES: u64 = 64 << 20;

pub fn dotted(class: &str) -> String {
    class.replace(['/', '$'], ".")
}

/// As a pattern would name it. With `is_short`, the types have no packages.
pub fn declaration(class: &str, method: &Member, is_short: bool) -> String {
    let written = |parameter| {
        let full = descriptor::in_source(parameter);
        let is_plain = |rest: &&str| !rest.contains('.');
        dotted(
            if is_short { full.rsplit('.').next() } else { full.strip_prefix("java.lang.").filter(is_plain) }
                .unwrap_or(&full),
        )
    };
    let parameters = Vec::from_iter(descriptor::parameters(&method.descriptor).map(written)).join(", ");
    match &*method.name {
        CONSTRUCTOR => format!("new {}({parameters})", dotted(class)),
        name => format!("{}.{name}({parameters})", dotted(class)),
    }
}

/// Nothing if the target is not Java's, or the question is about its native code.
pub fn list(target: &Target, query: &Query) -> Result<Option<Vec<Offer>>> {
    let is_asked =
        query.library.is_none() && (query.wants(OfferKind::Method) || query.wants(OfferKind::Field));
    let (mut classes, place) = match (
        target.pid().filter(|_| is_asked && !hotspot::machines_of(target).is_empty()),
        in_file(&target.files[0])?,
    ) {
        (_, Some(classes)) => (classes, target.files[0].name()),
        (Some(pid), _) => {
            Agent::load(pid, target.role).and_then(|agent| Ok((loaded(&agent, query)?, agent.to_string())))?
        }
        _ => return Ok(None),
    };
    classes.sort_by(|left, right| left.name.cmp(&right.name));
    classes.dedup_by(|left, right| left.name == right.name);
    let mut offers = Vec::new();
    for (kind, part) in
        [(OfferKind::Method, 1), (OfferKind::Field, 0)].into_iter().filter(|&(kind, _)| query.wants(kind))
    {
        for (class, members) in
            classes.iter().filter_map(|class| Some((&class.name, &class.members.as_ref()?[part])))
        {
            for member in members.iter().filter(|member| {
                member.name != "<clinit>" && (part == 0 || member.flags & (BRIDGE | SYNTHETIC) == 0)
            }) {
                let name = format!("{}.{}", dotted(class), member.name.replace(CONSTRUCTOR, "new"));
                let (declaration, result) = match kind {
                    OfferKind::Method => {
                        (declaration(class, member, false), descriptor::result(&member.descriptor))
                    }
                    _ => (name.clone(), &*member.descriptor),
                };
                let words = [(STATIC, "static"), (ABSTRACT, "abstract"), (NATIVE, "native")]
                    .into_iter()
                    .filter(|(flag, _)| member.flags & flag != 0);
                let result = (member.name != CONSTRUCTOR)
                    .then(|| dotted(descriptor::in_source(result).trim_start_matches("java.lang.")));
                let note = Vec::from_iter(words.map(|(_, word)| word).chain(result.as_deref())).join(" ");
                offers.extend(query.matches(&name).then(|| Offer {
                    file: place.clone(),
                    kind,
                    name,
                    declaration,
                    note,
                }));
            }
        }
    }
    Ok(Some(offers))
}

/// The JDK's own classes only where a filter names them.
fn loaded(agent: &Agent, query: &Query) -> Result<Vec<Class>> {
    let is_named = |class: &Class| {
        let name = dotted(&class.name).to_lowercase();
        let has_class =
            |filter: &String| filter.rsplit_once('.').is_some_and(|(class, _)| is_called(&name, class));
        query.has_filter() && query.matches(&name) || query.filters.iter().any(has_class)
    };
    let all = agent.classes(&Command::ListClasses)?.into_iter();
    let names = Vec::from_iter(
        all.filter(|class| (!class.is_platform || is_named(class)) && !class.name.contains("$$Lambda"))
            .map(|class| class.name),
    );
    Ok(names
        .chunks(CLASSES_IN_A_QUESTION)
        .map(|names| agent.classes(&Command::Describe(names.into())))
        .collect::<Result<Vec<_>>>()?
        .concat())
}

fn in_file(file: &CodeFile) -> Result<Option<Vec<Class>>> {
    let parse = |source: &mut dyn Read| {
        let mut bytes = Vec::new();
        source.take(MAX_CLASS_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        let class = ClassFile::parse(&bytes)?;
        let members =
            [&class.fields, &class.methods].map(|members| members.iter().map(Member::from).collect());
        Some(Class {
            name: class.name.into(),
            is_interface: class.flags & classfile::INTERFACE != 0,
            is_platform: false,
            members: Some(members),
        })
    };
    let (mut start, damaged) = ([0; 4], || format!("{} is damaged", file.name()));
    _ = file.file.read_exact_at(&mut start, 0);
    match &start {
        b"\xCA\xFE\xBA\xBE" => Ok(Some(vec![parse(&mut &*file.file).with_context(damaged)?])),
        b"PK\x03\x04" => {
            let mut archive = zip::ZipArchive::new(&*file.file).with_context(damaged)?;
            let entries = (0..archive.len()).filter_map(|position| {
                parse(
                    &mut archive
                        .by_index(position)
                        .ok()
                        .filter(|entry| entry.name_raw().ends_with(b".class"))?,
                )
            });
            Ok(Some(entries.collect()))
        }
        _ => Ok(None),
    }
}
