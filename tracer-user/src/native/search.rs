//! Decides which of a program's files a pattern means, and says why if there is none.

use pltrace_monitor::ast::{FunctionPattern, Pattern};
use pltrace_monitor::{Diagnostic, near_names, quoted_list};

use super::elf::Image;
use super::elf::names::{self, SourceName};
use super::wanted::{Wanted, is_file};
use crate::target::CodeFile;

/// A program's files, the executable first.
pub type Files<'f, 'a> = [(&'f CodeFile, &'f Image<'a>)];

/// The positions of the files that may have the pattern: those to look in, and those to try if they do not have it.
pub fn candidates(wanted: Wanted, files: &Files) -> Result<[Vec<usize>; 2], Diagnostic> {
    let allowed = (0..files.len())
        .filter(|&file| wanted.library().is_none_or(|library| is_file(files[file].0, &library.text)));
    let allowed: Vec<_> = allowed.collect();
    let mut first = match &wanted.source.pattern {
        Pattern::Function(pattern) => definers(pattern, files, &allowed, wanted.library().is_some())?,
        Pattern::Usdt { provider, probe, .. } => {
            let has_probe = |&file: &usize| {
                files[file].1.usdt_probes().iter().any(|site| site.is(&provider.text, &probe.text))
            };
            return Ok([allowed.into_iter().filter(has_probe).collect(), Vec::new()]);
        }
        _ => Vec::new(),
    };
    // Only debug information tells of lines, and of a function that is always inlined.
    let described =
        allowed.into_iter().filter(|file| files[*file].1.has_debug_information() && !first.contains(file));
    let (meant, others): (Vec<_>, _) = described.partition(|&file| file == 0 || wanted.library().is_some());
    first.extend(meant);
    Ok([first, others])
}

fn definers(
    pattern: &FunctionPattern,
    files: &Files,
    allowed: &[usize],
    is_chosen: bool,
) -> Result<Vec<usize>, Diagnostic> {
    let name = SourceName::new(&pattern.function.text);
    let symbols_of = |&file: &usize| {
        let matches = files[file]
            .1
            .functions()
            .iter()
            .filter_map(|symbol| Some((name.is_exactly(&name.match_symbol(symbol)?), symbol)));
        (file, matches.collect::<Vec<_>>())
    };
    let mut found: Vec<_> =
        allowed.iter().map(symbols_of).filter(|(_, symbols)| !symbols.is_empty()).collect();
    keep_if_any(&mut found, |(file, symbols)| *file == 0 || symbols.iter().any(|&(is_exact, _)| is_exact));
    // C++ puts a copy of an inline function in each file that uses it.
    let is_shared =
        found.iter().flat_map(|(_, symbols)| symbols).all(|(_, symbol)| symbol.name.starts_with("_Z"));
    if !is_chosen && !is_shared {
        // The executable's own function replaces any that a library exports, and hides what only a debug file names.
        let has_program = found.first().is_some_and(|(file, _)| *file == 0);
        keep_if_any(&mut found, |&(file, ref symbols)| {
            let is_exported = symbols.iter().any(|(_, symbol)| symbol.is_exported);
            file == 0 || if is_exported { !has_program } else { files[file].1.debug_elf.is_none() }
        });
        if let [(first, _), (second, _), ..] = found[..] {
            let [first, second] = [first, second].map(|file| &files[file].1.name);
            let message = format!("both {first} and {second} define `{}`", pattern.function.text);
            return Err(Diagnostic::error(pattern.function.span, message)
                .help(format!("choose one, as in `in \"{first}\"`")));
        }
    }
    Ok(found.into_iter().map(|(file, _)| file).collect())
}

fn keep_if_any<T>(items: &mut Vec<T>, is_better: impl Fn(&T) -> bool) {
    if items.iter().any(&is_better) {
        items.retain(is_better);
    }
}

/// `files` are those of every program that could raise the event.
pub fn not_found(wanted: Wanted, files: &Files) -> Diagnostic {
    let Some((_, program)) = files.first() else {
        let component = wanted.event.component.clone().unwrap_or_default();
        let error =
            Diagnostic::error(wanted.event.span, format!("no target plays the component `{component}`"));
        return error.help(format!("add `--pid {component}=PID` or `--exe {component}=PATH`"));
    };
    let is_searched = |file: &CodeFile| wanted.library().is_none_or(|library| is_file(file, &library.text));
    let searched: Vec<_> =
        files.iter().filter(|(file, _)| is_searched(file)).map(|(_, image)| *image).collect();
    let (subject, span) = wanted.subject();
    let first = match (searched.first(), wanted.library()) {
        (None, Some(library)) => {
            let message = format!(
                "{} has no library `{}` loaded, nor one that it could load by that name",
                program.name, library.text
            );
            let stems = files.iter().filter_map(|(_, image)| image.name.split('.').next());
            return Diagnostic::error(library.span, message)
                .help("give the file's path")
                .suggest(&library.text, stems);
        }
        (first, _) => first.unwrap_or(program),
    };
    let place =
        if searched.len() > 1 { format!("{} or its libraries", first.name) } else { first.name.clone() };
    if let Pattern::Line { file, .. } = &wanted.source.pattern {
        let error =
            Diagnostic::error(span, format!("no debug information of {place} has code from {}", file.text));
        return if first.has_debug_information() {
            error
        } else {
            error.help("build it with -g, or install its debug package")
        };
    }
    let is_usdt = matches!(wanted.source.pattern, Pattern::Usdt { .. });
    let kind = if is_usdt { "USDT probe" } else { "function" };
    let as_written = |name: &str| {
        let parts: Vec<_> = name.split("::").collect();
        parts[parts.len().saturating_sub(subject.split("::").count())..].join("::")
    };
    let known = |image: &Image| -> Vec<String> {
        match is_usdt {
            true => {
                image.usdt_probes().iter().map(|site| format!("{}:{}", site.provider, site.name)).collect()
            }
            false => {
                image.functions().iter().map(|symbol| as_written(&names::qualified(symbol.name))).collect()
            }
        }
    };
    let near = |images: &[&Image]| {
        let names: Vec<_> = images.iter().flat_map(|image| known(image)).collect();
        Some(near_names(&subject, names.iter().map(String::as_str)))
            .filter(|near| !near.is_empty())
            .map(|near| format!("did you mean {}?", quoted_list(&near, "or")))
    };
    let of_file = wanted
        .source
        .pattern
        .library()
        .filter(|_| wanted.library().is_none())
        .map(|file| format!(" from {}", file.text));
    let error = Diagnostic::error(
        span,
        format!("there is no {kind} `{subject}`{} in {place}", of_file.unwrap_or_default()),
    );
    match near(&[first]).or_else(|| near(&searched).filter(|_| !first.is_stripped())) {
        _ if subject.ends_with('>') && !subject.contains("operator") => {
            error.help("leave out the template's arguments, and choose by the types of the function's")
        }
        Some(suggestion) => error.help(suggestion),
        None if first.is_stripped() && !is_usdt => {
            error.help("it is stripped, so only its exported functions have names; `pltrace list` shows them")
        }
        None => {
            error.help("if it is in a file that is loaded or started later, name that with `in \"path\"`")
        }
    }
}
