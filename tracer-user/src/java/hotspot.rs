//! What can be learnt about a HotSpot JVM from outside, without disturbing it.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use object::{Object, ObjectSymbol};
use pltrace_monitor::ast::Pattern;
use pltrace_monitor::{Diagnostic, Spec};
use procfs::process::{MMapPath, MemoryMap};

use crate::target::{CodeFile, Process, Target};

const LIBRARY: &str = "libjvm.so";
/// No table of HotSpot's is longer. The target's memory could say anything.
const MAX_ENTRIES: u64 = 10_000;

/// HotSpot's probes that fire only under a flag, by how their names start.
const GUARDED_PROBES: [(&str, &str); 4] = [
    ("monitor__", "DTraceMonitorProbes"),
    ("method__entry", "DTraceMethodProbes"),
    ("method__return", "DTraceMethodProbes"),
    ("object__alloc", "DTraceAllocProbes"),
];

pub fn is_launcher(executable: &std::path::Path) -> bool {
    executable.file_name().is_some_and(|name| name == "java" || name == "java (deleted)")
}

/// The target's processes that are JVMs, or are about to be.
pub fn machines_of(target: &Target) -> Vec<u32> {
    let is_machine =
        is_launcher(&target.files[0].path) || target.files.iter().any(|file| file.path.ends_with(LIBRARY));
    match target.pid() {
        _ if !is_machine || target.is_held => Vec::new(),
        Some(pid) => vec![pid],
        None => target.pids().unwrap_or_default(),
    }
}

pub fn may_be_machine(target: &Target) -> bool {
    is_launcher(&target.files[0].path) || !machines_of(target).is_empty()
}

pub fn mapped_files(pid: u32) -> Result<impl Iterator<Item = (std::path::PathBuf, MemoryMap)>> {
    let maps = procfs::process::Process::new(pid as i32)?.maps()?;
    Ok(maps.into_iter().filter_map(|mapping| match &mapping.pathname {
        MMapPath::Path(path) => Some((path.to_str()?.trim_end_matches(" (deleted)").into(), mapping)),
        _ => None,
    }))
}

struct Memory(File);

impl Memory {
    fn word(&self, address: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, address)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// The start of the C string that the word at `address` points to.
    fn text(&self, address: u64) -> Option<String> {
        let mut bytes = [0; 64];
        self.0.read_at(&mut bytes[..63], self.word(address).ok()?).ok()?;
        Some(CStr::from_bytes_until_nul(&bytes).ok()?.to_str().ok()?.into())
    }
}

/// The JVM's flags, each as whether its first byte is set. Nothing, while it has yet to load its library.
///
/// Options can come from files, variables or an embedding program, so only the JVM's own table is sure. This finds
/// it by the description of its structures that HotSpot exports for debuggers.
pub fn flags(process: &Process) -> Result<Option<HashMap<String, bool>>> {
    let library = process.inspect()?.0.into_iter().find(|file| file.path.ends_with(LIBRARY));
    let first =
        mapped_files(process.pid)?.find(|(path, mapping)| path.ends_with(LIBRARY) && mapping.offset == 0);
    let Some((library, (_, first))) = library.zip(first) else { return Ok(None) };
    let memory = File::open(format!("/proc/{}/mem", process.pid))
        .context("reading its memory needs the right to ptrace it")?;
    Ok(read_flags(&library, first.address.0, &Memory(memory)).ok())
}

fn read_flags(library: &CodeFile, base: u64, memory: &Memory) -> Result<HashMap<String, bool>> {
    let cache = object::ReadCache::new(&*library.file);
    let elf = object::File::parse(&cache)?;
    let symbols: HashMap<_, _> = elf
        .dynamic_symbols()
        .filter_map(|symbol| Some((symbol.name().ok()?.strip_prefix("gHotSpotVM")?, symbol.address())))
        .collect();
    let exported =
        |name: &str| memory.word(base.wrapping_add(*symbols.get(name).context("it is not HotSpot")?));
    // The entries of one table that describe the class of flags.
    let entries = |table: &str| -> Result<Vec<u64>> {
        let [start, stride, name] =
            ["s", "EntryArrayStride", "EntryTypeNameOffset"].map(|rest| exported(&format!("{table}{rest}")));
        let (start, stride, name) = (start?, stride?, name?);
        let all = (0..MAX_ENTRIES).map(|position| start.wrapping_add(position.wrapping_mul(stride)));
        let named = all.map_while(|entry| Some((entry, memory.text(entry.wrapping_add(name))?)));
        Ok(named.filter(|(_, class)| class == "JVMFlag" || class == "Flag").map(|(entry, _)| entry).collect())
    };
    let part = |entry: u64, name: &str| Ok::<_, anyhow::Error>(entry.wrapping_add(exported(name)?));
    let (fields, class) = (entries("Struct")?, *entries("Type")?.first().context("it has no flags")?);
    let field = |wanted: &str, property: &str| {
        let is_meant = |&&entry: &&u64| {
            part(entry, "StructEntryFieldNameOffset")
                .is_ok_and(|name| memory.text(name).as_deref() == Some(wanted))
        };
        memory.word(part(*fields.iter().find(is_meant).context("its flags lack a field")?, property)?)
    };
    let (start, count) = (
        memory.word(field("flags", "StructEntryAddressOffset")?)?,
        memory.word(field("numFlags", "StructEntryAddressOffset")?)?,
    );
    let (name, value) =
        (field("_name", "StructEntryOffsetOffset")?, field("_addr", "StructEntryOffsetOffset")?);
    let size = memory.word(part(class, "TypeEntrySizeOffset")?)?;
    let flag = |flag: u64| {
        Some((
            memory.text(flag.wrapping_add(name))?,
            memory.word(memory.word(flag.wrapping_add(value)).ok()?).ok()? as u8 != 0,
        ))
    };
    Ok((0..count.min(MAX_ENTRIES))
        .filter_map(|position| flag(start.wrapping_add(position.wrapping_mul(size))))
        .collect())
}

/// An error for each pattern on a probe of HotSpot's that is there, but would never fire.
pub fn silent_probes(spec: &Spec, targets: &[Target]) -> Vec<Diagnostic> {
    let mut errors = Vec::new();
    for (event, source) in
        spec.events().flat_map(|event| event.sources.iter().map(move |source| (event, source)))
    {
        let Pattern::Usdt { provider, probe, .. } = &source.pattern else { continue };
        let guard = GUARDED_PROBES
            .iter()
            .find(|(start, _)| provider.text == "hotspot" && probe.text.starts_with(start));
        let (Some((_, flag)), roles) = (guard, Target::roles_playing(event.component.as_deref(), targets))
        else {
            continue;
        };
        let is_off = |pid| {
            Process::find(pid)
                .and_then(|process| flags(&process))
                .is_ok_and(|flags| flags.is_some_and(|flags| flags.get(*flag) == Some(&false)))
        };
        let lacks_option = |pid| {
            let has = |file| {
                std::fs::read(format!("/proc/{pid}/{file}"))
                    .is_ok_and(|text| memchr::memmem::find(&text, format!("+{flag}").as_bytes()).is_some())
            };
            !has("cmdline") && !has("environ")
        };
        let is_silent = |target: &Target| {
            if target.is_held {
                target.pid().is_some_and(lacks_option)
            } else {
                machines_of(target).into_iter().any(is_off)
            }
        };
        if targets.iter().any(|target| target.role & roles != 0 && is_silent(target)) {
            let error = Diagnostic::error(
                probe.span,
                format!("HotSpot fires `{}` only if it was started with -XX:+{flag}", probe.text),
            );
            errors.push(error.help("add that to its arguments, or to JAVA_TOOL_OPTIONS"));
        }
    }
    errors
}
