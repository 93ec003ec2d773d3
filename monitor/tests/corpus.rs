//! The specs in `specs/` on their own traces, and the public cases and traces if they lie beside the project.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use libtest_mimic::{Arguments, Trial};
use pltrace_monitor::trace::{Format, Trace, TraceOptions};
use pltrace_monitor::{Spec, Summary, Verdict, Violation};

/// Each folder of public traces, and the spec of its property.
const PUBLIC: [(&str, &str); 7] = [
    ("access", "specs/access-control.plv"),
    ("command-deadline", "monitor/tests/specs/command-deadline.plv"),
    ("fifo", "monitor/tests/specs/fifo.plv"),
    ("file", "monitor/tests/specs/file.plv"),
    ("lock-order", "specs/lock-order.plv"),
    ("mars-rover", "monitor/tests/specs/mars-rover.plv"),
    ("unsafe-map-iter", "specs/unsafe-map-iterator.plv"),
];

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn check(spec: &Path, trace: &Path) -> (Summary, Vec<Violation>) {
    let spec = Spec::load(spec).unwrap();
    assert_eq!(spec.warnings(), []);
    let options = TraceOptions {
        timed: trace.to_str().unwrap().ends_with(".timed.csv"),
        ..Format::of(trace).unwrap().into()
    };
    Trace::new(&spec, File::open(trace).unwrap(), &options).unwrap().check(Vec::new()).unwrap()
}

fn expected<T: serde::de::DeserializeOwned>(folder: &Path) -> T {
    serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap()
}

/// The passing trace holds, and the failing one breaks the spec at its last event and nowhere else.
fn own_traces(spec: &Path) {
    let traces = entries(&project("specs/traces"));
    let trace = |kind: &str| {
        let prefix = format!("{}.{kind}.", spec.file_stem().unwrap().display());
        traces.iter().find(|trace| trace.file_name().unwrap().to_str().unwrap().starts_with(&prefix)).unwrap()
    };
    assert_eq!(check(spec, trace("pass")).0.verdict, Verdict::Holds);
    let (summary, violations) = check(spec, trace("fail"));
    assert_eq!(violations.iter().map(|violation| violation.index).collect::<Vec<_>>(), [summary.events]);
}

fn examples_in_the_manual_are_valid() {
    let pages = entries(&project("docs")).into_iter().chain([project("README.md")]);
    let text: String = pages.map(|page| fs::read_to_string(page).unwrap()).collect();
    let examples =
        text.split("```plv").skip(1).map(|rest| Spec::parse(rest.split("```").next().unwrap()).unwrap());
    assert!(examples.inspect(|example| assert_eq!(example.warnings(), [])).count() > 0);
}

fn public_cases() {
    for case in entries(&project("../shared/cases")) {
        let violations = check(&case.join("spec.plv"), &case.join("trace.jsonl")).1;
        let found: Vec<_> =
            violations.iter().map(|violation| (violation.rule.to_string(), violation.index)).collect();
        assert_eq!(found, expected::<Vec<(String, u64)>>(&case), "{}", case.display());
    }
}

fn public_traces(folder: &str, spec: &str) {
    let folder = project("../shared/traces").join(folder);
    for (trace, indices) in expected::<std::collections::BTreeMap<String, Vec<u64>>>(&folder) {
        let violations = check(&project(spec), &folder.join(&trace)).1;
        assert_eq!(
            violations.iter().map(|violation| violation.index).collect::<Vec<_>>(),
            indices,
            "{trace}"
        );
    }
}

fn trial(name: String, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, move || {
        test();
        Ok(())
    })
}

fn main() {
    let specs = entries(&project("specs"))
        .into_iter()
        .filter(|path| path.extension().is_some_and(|extension| extension == "plv"));
    let own = specs.map(|spec| {
        trial(format!("specs::{}", spec.file_stem().unwrap().display()), move || own_traces(&spec))
    });
    let public =
        PUBLIC.map(|(folder, spec)| trial(format!("public::{folder}"), move || public_traces(folder, spec)));
    let public = public.into_iter().chain([trial("public::cases".into(), public_cases)]);
    let trials = own.chain(public.map(|trial| trial.with_ignored_flag(!project("../shared").exists())));
    let trials = trials.chain([trial("manual".into(), examples_in_the_manual_are_valid)]);
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
