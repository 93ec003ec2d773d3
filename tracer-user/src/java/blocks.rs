//! Compiles `java { }` blocks with `javac`, against the classes of one JVM.

use std::cell::LazyCell;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pltrace_agent::classfile::{self, ClassFile, descriptor};
use pltrace_agent::protocol::{Command, Match, Member, Report, is_called};
use pltrace_monitor::{CallBody, Spec, Supplied, ValueType};

use super::agent::Agent;
use super::listing::{MAX_CLASS_FILE_BYTES, dotted};
use super::patterns::Wanted;
use crate::boundary::{Placement, c_block};
use crate::launch::command_as;
use crate::privileges::{self, Identity};

pub const METHOD: &str = "run";

/// Gives the class files of each call's block, its own last.
pub fn compile(
    (spec, wanted): (&Spec, &[Wanted]),
    calls: &[u32],
    agent: &Agent,
    run_as: Option<&Identity>,
) -> Result<Vec<Vec<Vec<u8>>>> {
    agent.send(&Command::Setting, None)?;
    let Some(Report::Setting { class_path, version }) = agent.answer()?.pop() else {
        bail!("{agent} did not tell its class path")
    };
    agent.send(&Command::Survey(Wanted::patterns_for(wanted, agent.roles)), None)?;
    let matches = Vec::from_iter(
        agent
            .answer()?
            .into_iter()
            .filter_map(|report| if let Report::Found(found) = report { Some(found) } else { None }),
    );
    let class_path = class_path_of(agent.process.pid, &class_path);
    // Under `run`, none of the program's classes has been loaded yet.
    let unloaded =
        wanted.iter().filter(|wanted| matches.iter().all(|found| found.pattern != wanted.pattern.number));
    let classes = LazyCell::new(|| Vec::from_iter(class_path.iter().flat_map(|path| classes_in(path))));
    let found = Vec::from_iter(unloaded.flat_map(|wanted| in_class_path(wanted, &classes)));
    let matches = [matches, found].concat();
    let (folder, placements, mut names) = (c_block::workshop(run_as)?, Placement::all(spec), Vec::new());
    // A JVM keeps the classes of earlier runs.
    let run = std::time::SystemTime::UNIX_EPOCH.elapsed()?.as_micros();
    for placement in
        calls.iter().filter_map(|&call| placements.iter().find(|placement| placement.number == call))
    {
        let name = format!("Pltrace{run:x}Block{}", placement.number);
        std::fs::write(
            folder.path().join(&name).with_extension("java"),
            source(spec, placement, &name, (wanted, &matches)),
        )?;
        names.push(name);
    }
    let compiler = own_compiler(agent.process.pid, run_as).unwrap_or("javac".into());
    let javac = || command_as(compiler.as_ref(), run_as);
    let own = javac()
        .arg("-version")
        .output()
        .context("a `java { }` block needs a JDK, and `javac` cannot be run")?;
    let number = |text: &str| {
        text.trim_start_matches("javac ")
            .trim_start_matches("1.")
            .split(|digit: char| !digit.is_numeric())
            .next()?
            .parse::<u32>()
            .ok()
    };
    let own = [own.stdout, own.stderr]
        .iter()
        .flat_map(|said| Vec::from_iter(String::from_utf8_lossy(said).lines().filter_map(number)))
        .next();
    let level =
        own.into_iter().chain(number(&version)).min().context("javac did not tell its version")?.to_string();
    let mut command = javac();
    command.args([
        "-proc:none",
        "-implicit:none",
        "-nowarn",
        "-encoding",
        "UTF-8",
        "-source",
        &level,
        "-target",
        &level,
        "-d",
        ".",
        "-cp",
    ]);
    command.arg(std::env::join_paths(&class_path)?).current_dir(folder.path());
    let output = command.args(names.iter().map(|name| format!("{name}.java"))).output()?;
    let complaints =
        names.iter().zip(calls).fold(c_block::complaints(&output.stderr), |complaints, (name, &call)| {
            complaints.replace(&format!("{name}.java"), spec.locate(spec.call(call).span).file)
        });
    ensure!(output.status.success(), "a `java {{ }}` block does not compile: {complaints}");
    names.iter().map(|name| class_files(folder.path(), name)).collect()
}

/// An older `javac` cannot read a JVM's classes, so its own is best, if no other user can have planted it.
fn own_compiler(pid: u32, run_as: Option<&Identity>) -> Option<PathBuf> {
    let launcher = std::fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    // Java 8 has its launcher in `jre/bin`.
    let mut homes = launcher.ancestors().skip(2).take(2);
    let compiler = homes.find_map(|home| home.join("bin/javac").canonicalize().ok())?;
    let user = run_as.map_or(nix::unistd::geteuid(), |identity| identity.user.uid).as_raw();
    privileges::require_guarded(&compiler, user).is_ok().then_some(compiler)
}

/// With the jars that it has open, which its other loaders read.
fn class_path_of(pid: u32, listed: &str) -> Vec<PathBuf> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    let open = std::fs::read_dir(process.join("fd"))
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.path().read_link().ok());
    let jars = open.filter(|path| path.extension().is_some_and(|extension| extension == "jar"));
    let (own, working) = (Path::new("/").metadata(), process.join("cwd").read_link().unwrap_or_default());
    let identity = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
    let root = if own.map(identity).ok() == process.join("root").metadata().map(identity).ok() {
        "/".into()
    } else {
        process.join("root")
    };
    let all = std::env::split_paths(listed).map(|path| working.join(path)).chain(jars);
    all.map(|path| root.join(path.strip_prefix("/").unwrap_or(&path)))
        .filter(|path| !path.to_string_lossy().contains(':'))
        .collect()
}

/// The names of those in a folder or a jar, each with where its file is.
fn classes_in(path: &Path) -> Vec<(String, PathBuf)> {
    let names = match path.is_dir() {
        true => Vec::from_iter(
            walkdir::WalkDir::new(path)
                .into_iter()
                .flatten()
                .filter_map(|entry| Some(entry.path().strip_prefix(path).ok()?.to_str()?.to_owned())),
        ),
        false => jar(path).map(|jar| jar.file_names().map(String::from).collect()).unwrap_or_default(),
    };
    names.iter().filter_map(|name| Some((name.strip_suffix(".class")?.into(), path.into()))).collect()
}

fn jar(path: &Path) -> Option<zip::ZipArchive<std::fs::File>> {
    zip::ZipArchive::new(std::fs::File::open(path).ok().filter(|_| path.is_file())?).ok()
}

/// The first class that the pattern can name, with its method if that leaves no choice.
fn in_class_path(Wanted { pattern, .. }: &Wanted, classes: &[(String, PathBuf)]) -> Option<Match> {
    let (class, place) = classes
        .iter()
        .find(|(name, _)| pattern.class.as_ref().is_some_and(|written| is_called(name, written)))?;
    let (file, mut bytes) = (format!("{class}.class"), Vec::new());
    match jar(place) {
        Some(mut jar) => jar.by_name(&file).ok()?.take(MAX_CLASS_FILE_BYTES).read_to_end(&mut bytes),
        None => {
            std::fs::File::open(place.join(&file)).ok()?.take(MAX_CLASS_FILE_BYTES).read_to_end(&mut bytes)
        }
    }
    .ok()?;
    let parsed = ClassFile::parse(&bytes)?;
    let fits = |method: &&classfile::Member| {
        method.name == pattern.method
            && (pattern.has_rest || descriptor::parameters(method.descriptor).count() == pattern.types.len())
    };
    let method = match Vec::from_iter(parsed.methods.iter().filter(fits))[..] {
        [only] => only.into(),
        _ => Member { name: pattern.method.clone(), descriptor: "()V".into(), flags: 0 },
    };
    Some(Match { pattern: pattern.number, class: class.clone(), method, lambda_arity: None, obstacle: None })
}

/// The block is in the package of its event's class, and on the lines that it has in the spec.
fn source(
    spec: &Spec,
    placement: &Placement,
    name: &str,
    (wanted, matches): (&[Wanted], &[Match]),
) -> String {
    let (call, CallBody::Block { text, .. }) = (placement.call, &placement.call.body) else {
        return String::new();
    };
    let is_related = |wanted: &&Wanted| match &placement.side.component {
        Some(_) => spec.event_type(wanted.event).component == placement.side.component,
        None => placement.causes.iter().any(|cause| cause.id == wanted.event),
    };
    let class_of = |wanted: &Wanted| {
        let found = matches.iter().find(|found| found.pattern == wanted.pattern.number);
        found
            .map(|found| found.class.clone())
            .or_else(|| Some(wanted.pattern.class.as_ref()?.replace('.', "/")))
    };
    let package = wanted
        .iter()
        .filter(is_related)
        .find_map(class_of)
        .and_then(|class| Some(dotted(class.rsplit_once('/')?.0)));
    let package = package.filter(|package| {
        !package.starts_with("java")
            && package
                .chars()
                .all(|letter| letter.is_lowercase() || letter.is_numeric() || "._".contains(letter))
    });
    let parameter = |supplied: &Supplied| {
        format!("{} {}", type_of(spec, supplied, wanted, matches), spec.sources().text(supplied.span))
    };
    let (imports, body) = c_block::hoist(spec.sources().text(*text), "import ");
    format!(
        "{} import java.util.*; {} final class {name} {{ static {} {METHOD}({}) throws Throwable {{{}{}\n}} }}\n",
        package.map(|package| format!("package {package};")).unwrap_or_default(),
        imports.replace('\n', " "),
        if call.result.is_some() { "Object" } else { "void" },
        Vec::from_iter(call.supplied.iter().map(parameter)).join(", "),
        "\n".repeat(spec.locate(*text).line - 1),
        c_block::with_return(call, body),
    )
}

/// That which the value has in the program, if it is straight from a pattern.
fn type_of(spec: &Spec, supplied: &Supplied, wanted: &[Wanted], matches: &[Match]) -> String {
    let declared = supplied.origin.and_then(|(event, position)| {
        let (wanted, name) = (
            wanted.iter().find(|wanted| wanted.event == event)?,
            &spec.event_type(event).parameters[position].name,
        );
        let found = matches
            .iter()
            .find(|found| found.pattern == wanted.pattern.number && found.lambda_arity.is_none());
        if wanted.written.receiver.as_ref().is_some_and(|receiver| receiver.text == *name) {
            let is_named = |found: &&Match| {
                wanted.pattern.class.as_ref().is_none_or(|class| is_called(&found.class, class))
            };
            return found.filter(is_named).map(|found| dotted(&found.class)).or(wanted.pattern.class.clone());
        }
        let argument = wanted
            .written
            .arguments
            .iter()
            .position(|argument| argument.name.as_ref().is_some_and(|own| own.text == *name))?;
        let parameter =
            found.and_then(|found| descriptor::parameters(&found.method.descriptor).nth(argument));
        parameter
            .map(|parameter| dotted(&descriptor::in_source(parameter)))
            .or(wanted.pattern.types[argument].clone())
    });
    // A JVM could call a class anything.
    let declared = declared
        .filter(|name| name.chars().all(|letter| letter.is_alphanumeric() || "._[]".contains(letter)));
    let plain = match supplied.value_type {
        ValueType::Int => "long",
        ValueType::Float | ValueType::Number => "double",
        ValueType::Boolean => "boolean",
        ValueType::String => return "String".into(),
        _ => "Object",
    };
    declared.unwrap_or(plain.into())
}

fn class_files(folder: &Path, name: &str) -> Result<Vec<Vec<u8>>> {
    let (mut open, mut found) = (vec![folder.to_owned()], Vec::new());
    while let Some(path) = open.pop() {
        let (metadata, stem) = (
            path.symlink_metadata()?,
            path.file_name().and_then(|file| file.to_str()?.strip_suffix(".class")),
        );
        match stem.and_then(|stem| stem.strip_prefix(name)) {
            Some(rest) if metadata.is_file() && (rest.is_empty() || rest.starts_with('$')) => {
                found.push((rest.is_empty(), std::fs::read(&path)?))
            }
            _ if metadata.is_dir() => open.extend(path.read_dir()?.flatten().map(|entry| entry.path())),
            _ => {}
        }
    }
    found.sort_by_key(|&(is_own, _)| is_own);
    Ok(found.into_iter().map(|(_, bytes)| bytes).collect())
}
