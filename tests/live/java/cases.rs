//! Runs each folder of `tests/java/cases` on each JDK: from its start, and attached to with each engine.

use std::path::Path;

use libtest_mimic::Trial;

use super::{Java, VERSIONS};
use crate::cases::{Expected, verify};
use crate::harness::{Process, pltrace, project};
use crate::{Needs, trial};

pub fn trials() -> Vec<Trial> {
    let folders = std::fs::read_dir(project("tests/java/cases")).unwrap().map(|entry| entry.unwrap().path());
    let case = |(folder, version): (std::path::PathBuf, u32)| {
        trial(
            format!("java::cases::{} (JDK {version})", folder.file_name().unwrap().display()),
            Needs::Java,
            move || run(&folder, version),
        )
    };
    folders.flat_map(|folder| VERSIONS.map(|version| (folder.clone(), version))).map(case).collect()
}

fn run(folder: &Path, version: u32) {
    let java = Java::new(version).compile(&[&project("tests/java/Case.java"), &folder.join("Target.java")]);
    let spec = folder.join("spec.plv");
    verify(&java.scratch, (&spec, &java.arguments("Case")), &Expected::default(), (pltrace(), "auto"));
    for engine in ["--engine=auto", "--engine=inline"] {
        let mut target = java.start("Case wait");
        let mut monitor = Process::attach(target.pid(), &spec, &[engine.as_ref()]);
        let (status, said) = target.finish();
        let report = monitor.report();
        assert_eq!(report.messages("log"), Vec::from_iter(said.lines()), "{engine}");
        assert_eq!(
            (status, report.status, report.messages("warning")),
            (Some(0), Some(0), vec![]),
            "{engine}"
        );
    }
}
