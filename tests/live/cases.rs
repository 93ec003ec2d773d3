//! Runs each folder of `tests/cases`: a target, a spec, and `expected.json` unless the spec simply holds.
//!
//! A target prints what its calls really were, and the spec must log exactly that.
//! Checking the run's recording must then give the same results.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;

use crate::harness::{Report, Scratch, pltrace, project, text};
use crate::{Needs, trial};

const BUILDS: [&str; 5] = [
    "gcc -g -O0",
    "gcc -g -O2",
    "gcc -gdwarf-4 -O2 -fcf-protection -fstack-protector-all -no-pie",
    "clang -g -O0",
    "clang -g -O2 -fcf-protection",
];

pub const ENGINES: [&str; 2] = ["auto", "inline"];

const RUST_BUILDS: [&str; 3] = ["rustc -g", "rustc -g -O", "rustc -g -O -Csymbol-mangling-version=v0"];

#[derive(Clone, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Expected {
    status: i32,
    /// Their messages, sorted.
    violations: Vec<String>,
    warning: Option<String>,
    /// For the compiler.
    flags: Vec<String>,
}

pub fn trials() -> Vec<Trial> {
    let folders = fs::read_dir(project("tests/cases")).unwrap().map(|entry| entry.unwrap().path());
    let builds_of =
        |folder: &Path| if folder.join("target.rs").exists() { &RUST_BUILDS[..] } else { &BUILDS };
    let with_builds =
        folders.flat_map(|folder| builds_of(&folder).iter().map(move |&build| (folder.clone(), build)));
    let case = |(folder, build): (PathBuf, &'static str)| {
        ENGINES.map(|engine| {
            let (name, folder) = (
                format!("cases::{} ({build}, {engine})", folder.file_name().unwrap().display()),
                folder.clone(),
            );
            trial(name, Needs::Root, move || run(&folder, build, engine))
        })
    };
    with_builds.flat_map(case).collect()
}

fn run(folder: &Path, build: &str, engine: &str) {
    let expected: Expected = fs::read(folder.join("expected.json"))
        .map(|json| serde_json::from_slice(&json).unwrap())
        .unwrap_or_default();
    let (scratch, source) = (Scratch::new(), source_in(folder));
    let build = expected.flags.iter().fold(build.to_owned(), |build, flag| build + " " + flag);
    let program = scratch.compile(&source, &build);
    verify(&scratch, (&folder.join("spec.plv"), &[program]), &expected, (pltrace(), engine));
}

fn source_in(folder: &Path) -> PathBuf {
    ["c", "cpp", "rs"]
        .map(|extension| folder.join("target").with_extension(extension))
        .into_iter()
        .find(|path| path.exists())
        .unwrap()
}

/// Runs a program under `command`, which is pltrace. The spec must log exactly what the program prints.
pub fn verify(
    scratch: &Scratch,
    (spec, program): (&Path, &[impl AsRef<OsStr>]),
    expected: &Expected,
    (mut command, engine): (Command, &str),
) {
    let (results, recording) = (scratch.path("results"), scratch.path("recording.jsonl"));
    command
        .args(["run", "--format", "json", "--engine", engine, "--spec"])
        .arg(spec)
        .arg("--output")
        .arg(&results)
        .arg("--record")
        .arg(&recording);
    let output = command.arg("--").args(program).output().unwrap();
    let complaints = text(&output.stderr);
    let complaints: Vec<_> = complaints
        .lines()
        .filter(|line| {
            !line.contains("where the compiler marks no entry")
                && !line.starts_with("Picked up JAVA_TOOL_OPTIONS")
        })
        .collect();
    let results = fs::read_to_string(results).unwrap_or_default();
    assert_eq!((output.status.code(), complaints), (Some(expected.status), vec![]), "{results}");

    let report = Report::new(output.status.code(), &results);
    assert_eq!(report.messages("log"), text(&output.stdout).lines().collect::<Vec<_>>());
    let mut violations = report.messages("violation");
    violations.sort_unstable();
    assert_eq!(violations, expected.violations);
    match &expected.warning {
        Some(warning) => assert!(report.messages("warning")[0].contains(warning)),
        None => assert_eq!(report.messages("warning"), [""; 0]),
    }
    assert_eq!(Report::of_check(spec, &recording).results(), report.results());
}
