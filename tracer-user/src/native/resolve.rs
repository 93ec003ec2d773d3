//! Decides which file of which target each pattern means, and what it takes from each call there.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::fs::File;

use anyhow::{Context, Result};
use pltrace_monitor::ast::{FunctionPattern, Pattern, Source};
use pltrace_monitor::{Diagnostic, EventType, Spec, near_names, quoted_list};

use super::capture::{Operand, Scope};
use super::ctype::CType;
use super::dwarf::{DebugInfo, FunctionIndex};
use super::fetch::Fetch;
use super::function::{self, Function, Signature};
use super::image::{Image, Storage, Symbol};
use super::location::Location;
use super::planner::{Planner, Request};
use super::{Native, debug_file};
use crate::target::{CodeFile, FileIdentity, Target};
use crate::technology::Unresolved;

/// A struct argument up to this size keeps its value until the function returns.
const MAX_KEPT_STRUCT_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
struct Wanted<'s> {
    event: &'s EventType,
    source: &'s Source,
    pattern: &'s FunctionPattern,
}

/// A file, the patterns that it is probed for, and the targets that this holds for.
struct Assignment<'t> {
    file: &'t CodeFile,
    wanted: Vec<usize>,
    targets: Vec<usize>,
}

type Images<'a> = HashMap<FileIdentity, Image<'a>>;

pub fn resolve(spec: &Spec, targets: &[Target]) -> Result<Native> {
    let sources = spec.events().flat_map(|event| event.sources.iter().map(move |source| (event, source)));
    let wanted: Vec<_> = sources
        .filter_map(|(event, source)| {
            if let Pattern::Function(pattern) = &source.pattern {
                Some(Wanted { event, source, pattern })
            } else {
                None
            }
        })
        .collect();
    let storage = Storage::default();
    let images = open_images(targets, &storage)?;
    let mut diagnostics = Vec::new();
    let assignments = assign(&wanted, targets, &images, &mut diagnostics);

    let mut planner = Planner::default();
    for Assignment { file, wanted: chosen, targets: users } in assignments {
        let image = &images[&file.identity];
        let chosen: Vec<_> = chosen.into_iter().map(|position| wanted[position]).collect();
        let requests = requests(spec, image, &storage, &chosen, &mut diagnostics)
            .with_context(|| format!("the debug information of {} is damaged", image.name))?;
        let neighbours = users
            .iter()
            .flat_map(|&target| &targets[target].files)
            .filter_map(|file| images.get(&file.identity));
        // This reads the symbols of every loaded file, so it is done once, and only if a return needs it.
        let hazard = LazyCell::new(|| {
            super::returns::hazard(neighbours, users.iter().map(|&target| &targets[target]))
        });
        diagnostics
            .extend(planner.add_file(image, file.file.try_clone()?, &users, &requests, &|| hazard.clone()));
    }
    Unresolved::check(spec, diagnostics)?;
    let names = wanted
        .iter()
        .filter(|wanted| wanted.pattern.library.is_none())
        .map(|wanted| wanted.pattern.function.text.to_string());
    Ok(planner.finish(names.collect(), targets))
}

fn open_images<'a>(targets: &[Target], storage: &'a Storage) -> Result<Images<'a>> {
    let mut images = Images::new();
    for target in targets {
        let roots = [File::open(target.folder()?.join("root"))?, File::open("/")?];
        for file in &target.files {
            if let (false, Some(elf)) = (images.contains_key(&file.identity), storage.parse(&file.file)) {
                let (name, debug_elf) = (file.name(), debug_file::find(&elf, &file.path, &roots, storage));
                images.insert(file.identity, Image::new(elf, name, debug_elf));
            }
        }
        anyhow::ensure!(
            images.contains_key(&target.files[0].identity),
            "{} is not an x86-64 program",
            target.files[0].name()
        );
    }
    Ok(images)
}

/// Whether `in "wanted"` means this file: by its path, its name, or its name without version or `lib`.
fn is_called(file: &CodeFile, wanted: &str) -> bool {
    let name = file.name();
    let starts = |name: &str| {
        name.strip_prefix(wanted).is_some_and(|rest| {
            rest.is_empty()
                || rest.starts_with('.')
                || rest.strip_prefix('-').is_some_and(|version| version.starts_with(char::is_numeric))
        })
    };
    let is_path = || {
        std::path::Path::new(wanted)
            .canonicalize()
            .is_ok_and(|path| Some(path) == file.path.canonicalize().ok())
    };
    if wanted.contains('/') {
        file.path.as_os_str() == wanted || is_path()
    } else {
        starts(&name) || name.strip_prefix("lib").is_some_and(starts)
    }
}

fn assign<'t>(
    wanted: &[Wanted],
    targets: &'t [Target],
    images: &Images,
    diagnostics: &mut Vec<Diagnostic>,
) -> Vec<Assignment<'t>> {
    let mut per_target: Vec<Assignment> = Vec::new();
    for (position, &Wanted { event, pattern, .. }) in wanted.iter().enumerate() {
        let players: Vec<_> = targets
            .iter()
            .enumerate()
            .filter(|(_, target)| target.plays(event.component.as_deref(), targets))
            .collect();
        let searched = |target: &'t Target| {
            let is_meant = |file: &&CodeFile| {
                pattern.library.as_ref().is_none_or(|library| is_called(file, &library.text))
            };
            target.files.iter().filter(|file| images.contains_key(&file.identity)).filter(is_meant)
        };
        let defines = |file: &&CodeFile| {
            function::entries(&images[&file.identity], &pattern.function.text).next().is_some()
        };
        let mut is_found = false;
        for &(number, target) in &players {
            let mut definers = searched(target).filter(defines);
            let Some(file) = definers.next() else { continue };
            // The executable's own function replaces any that a library exports.
            let is_executable = file.identity == target.files[0].identity;
            if let Some(other) = definers
                .find(|other| !is_executable || images[&other.identity].has_static(&pattern.function.text))
            {
                let message =
                    format!("both {} and {} define `{}`", file.name(), other.name(), pattern.function.text);
                diagnostics.push(
                    Diagnostic::error(pattern.function.span, message)
                        .help(format!("choose one, as in `in \"{}\"`", file.name())),
                );
            }
            is_found = true;
            match per_target
                .iter_mut()
                .find(|known| known.file.identity == file.identity && known.targets == [number])
            {
                Some(known) => known.wanted.push(position),
                None => per_target.push(Assignment { file, wanted: vec![position], targets: vec![number] }),
            }
        }
        if !is_found {
            let all: Vec<_> = players.iter().flat_map(|(_, target)| &target.files).collect();
            let searched: Vec<_> = players
                .iter()
                .flat_map(|(_, target)| searched(target))
                .map(|file| &images[&file.identity])
                .collect();
            diagnostics.push(not_found(event, pattern, &all, &searched));
        }
    }
    let mut merged: Vec<Assignment> = Vec::new();
    for assignment in per_target {
        match merged.iter_mut().find(|known| {
            known.file.identity == assignment.file.identity && known.wanted == assignment.wanted
        }) {
            Some(known) => known.targets.extend(assignment.targets),
            None => merged.push(assignment),
        }
    }
    merged
}

fn not_found(
    event: &EventType,
    pattern: &FunctionPattern,
    files: &[&CodeFile],
    searched: &[&Image],
) -> Diagnostic {
    let name = &pattern.function.text;
    let Some(first) = searched.first() else {
        let Some((library, program)) = pattern.library.as_ref().zip(files.first()) else {
            let component = event.component.clone().unwrap_or_default();
            return Diagnostic::error(event.span, format!("no target plays the component `{component}`"))
                .help(format!("add `--pid {component}=PID`"));
        };
        let names: Vec<_> = files.iter().map(|file| file.name()).collect();
        let stems = names.iter().filter_map(|name| name.split('.').next());
        let error = Diagnostic::error(
            library.span,
            format!("{} has no library `{}` loaded", program.name(), library.text),
        );
        return error
            .help("if it only starts the real program, give that instead")
            .suggest(&library.text, stems);
    };
    let place =
        if searched.len() > 1 { format!("{} or its libraries", first.name) } else { first.name.clone() };
    let error = Diagnostic::error(pattern.function.span, format!("there is no function `{name}` in {place}"));
    let near = |images: &[&Image]| {
        let candidates = images.iter().flat_map(|image| image.functions()).map(Symbol::source_name);
        Some(near_names(name, candidates))
            .filter(|near| !near.is_empty())
            .map(|near| format!("did you mean {}?", quoted_list(&near, "or")))
    };
    let storage = Storage::default();
    let is_inlined = || {
        let info = DebugInfo::load(first.debug_elf.as_ref().unwrap_or(&first.elf), &storage).ok()??;
        Some(FunctionIndex::new(&info, &[&**name].into(), &Default::default()).ok()?.inlined_copies(name) > 0)
    };
    match near(&searched[..1]).or_else(|| near(searched).filter(|_| !first.is_stripped())) {
        _ if is_inlined() == Some(true) => {
            let error = Diagnostic {
                message: format!("`{name}` is always inlined in {}, so its calls cannot be seen", first.name),
                ..error
            };
            error.help("probe a function that calls it, or mark it `__attribute__((noinline))`")
        }
        Some(suggestion) => error.help(suggestion),
        None if first.is_stripped() => {
            error.help("it is stripped, so only its exported functions have names; if it only starts the real program, give that instead")
        }
        None => error,
    }
}

fn requests<'s>(
    spec: &'s Spec,
    image: &Image,
    storage: &Storage,
    chosen: &[Wanted<'s>],
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Vec<Request<'s>>> {
    let info = DebugInfo::load(image.debug_elf.as_ref().unwrap_or(&image.elf), storage)?;
    let names: Vec<_> = chosen.iter().map(|wanted| &*wanted.pattern.function.text).collect();
    let index =
        info.as_ref().map(|info| function::index(image, info, &names)).transpose()?.unwrap_or_default();
    let mut requests = Vec::new();
    for &Wanted { event, source, pattern } in chosen {
        let request = |function| {
            let signature =
                Function::signature(&function, image, info.as_ref(), pattern).map_err(|error| vec![error])?;
            let names = bind(pattern, signature);
            let scope = Scope {
                image,
                debug_info: info.as_ref(),
                function: function.definition,
                sources: spec.sources(),
                names,
            };
            Ok(Request { event, pattern, entry: function.entry, capture: scope.capture(event, source)? })
        };
        let functions = function::find(image, &index, pattern, diagnostics).map_err(|error| vec![error]);
        match functions
            .and_then(|functions| functions.into_iter().map(request).collect::<Result<Vec<_>, Vec<_>>>())
        {
            Ok(found) => requests.extend(found),
            Err(errors) => diagnostics.extend(errors),
        }
    }
    Ok(requests)
}

/// Gives the pattern's names their values.
fn bind<'a, 's>(pattern: &'s FunctionPattern, signature: Signature<'a>) -> Vec<(&'s str, Operand<'a>)> {
    let arguments = signature.arguments.into_iter().map(|(location, value_type)| match pattern.returning {
        Some(_) => (as_on_entry(location, &value_type), value_type),
        None => (location, value_type),
    });
    let values =
        pattern.arguments.iter().zip(arguments).chain(pattern.returning.iter().zip([signature.result]));
    values
        .filter_map(|(argument, (location, value_type))| {
            Some((&*argument.name.as_ref()?.text, Operand::C(location, value_type)))
        })
        .collect()
}

/// An argument as its function's return sees it. The function may overwrite one on the stack.
fn as_on_entry(location: Location, value_type: &CType) -> Location {
    let copied = match (location, value_type) {
        (Location::Memory(address), CType::Record(_)) => {
            let words = value_type.size().unwrap_or_default().min(MAX_KEPT_STRUCT_BYTES).div_ceil(8);
            Location::Pieces(
                (0..words).map(|word| Location::Value(address.clone().offset(8 * word).load(8))).collect(),
            )
        }
        (Location::Memory(address), _) => Location::Value(address.load(8)),
        (other, _) => other,
    };
    copied.map(&mut |word| Fetch::OnEntry(Box::new(word)))
}
