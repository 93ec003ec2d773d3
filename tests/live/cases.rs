//! Runs each folder of `tests/cases`: a target, a spec, and `expected.json` unless the spec simply holds.
//!
//! A target prints what its calls really were, and the spec must log exactly that.
//! Checking the run's recording must then give the same results.

use std::fs;
use std::path::Path;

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

#[derive(Clone, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Expected {
    status: i32,
    /// Their messages, sorted.
    violations: Vec<String>,
    warning: Option<String>,
    /// For the compiler.
    flags: Vec<String>,
}

pub fn trials() -> Vec<Trial> {
    let folders = fs::read_dir(project("tests/cases")).unwrap().map(|entry| entry.unwrap().path());
    let with_builds = folders.flat_map(|folder| BUILDS.map(|build| (folder.clone(), build)));
    let case = |(folder, build): (std::path::PathBuf, &'static str)| {
        trial(format!("cases::{} ({build})", folder.file_name().unwrap().display()), Needs::Root, move || {
            run(&folder, build)
        })
    };
    with_builds.map(case).collect()
}

fn run(folder: &Path, build: &str) {
    let expected: Expected = fs::read(folder.join("expected.json"))
        .map(|json| serde_json::from_slice(&json).unwrap())
        .unwrap_or_default();
    let (scratch, spec) = (Scratch::new(), folder.join("spec.plv"));
    let build = expected.flags.iter().fold(build.to_owned(), |build, flag| build + " " + flag);
    let program = match folder.join("target.c") {
        source if source.exists() => scratch.compile(&source, &build),
        source => scratch
            .compile(&source.with_extension("cpp"), &build.replace("gcc", "g++").replace("clang", "clang++")),
    };
    let (results, recording) = (scratch.path("results"), scratch.path("recording.jsonl"));
    let mut command = pltrace();
    command
        .args(["run", "--format", "json", "--spec"])
        .arg(&spec)
        .arg("--output")
        .arg(&results)
        .arg("--record")
        .arg(&recording);
    let output = command.arg("--").arg(program).output().unwrap();
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(expected.status), String::new()));

    let report = Report::new(output.status.code(), &fs::read_to_string(results).unwrap());
    assert_eq!(report.messages("log"), text(&output.stdout).lines().collect::<Vec<_>>());
    let mut violations = report.messages("violation");
    violations.sort_unstable();
    assert_eq!(violations, expected.violations);
    match expected.warning {
        Some(warning) => assert!(report.messages("warning")[0].contains(&warning)),
        None => assert_eq!(report.messages("warning"), [""; 0]),
    }
    assert_eq!(Report::of_check(&spec, &recording).results(), report.results());
}
