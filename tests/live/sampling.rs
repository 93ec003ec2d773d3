//! `--sample`.

use std::num::NonZeroU32;

use libtest_mimic::Trial;
use pltrace_monitor::{Share, Value};

use crate::attaching::{WORK, setup};
use crate::harness::{Process, Report, Scratch, assert_refused, pltrace, text};
use crate::{Needs, trials, trials_of_both_engines};

pub const THIRD: Share = Share(NonZeroU32::new(3).unwrap());

pub fn trials() -> Vec<Trial> {
    let mut trials = trials_of_both_engines![Needs::Root; instances_see_all_of_their_events_or_none, the_others_never_reach_the_buffer];
    trials.extend(trials![Needs::Root; specs_that_could_accuse_are_refused]);
    trials
}

/// It logs each key that it has seen all events of, and accuses any other.
pub const PAIRS: &str = r#"foreach (key) { state { boolean isOpen; } rules {
    opened(key) -> isOpen := true; closed(key) -> log("{key}"); closed(key) \ !isOpen -> violation(); } }"#;

/// The numbers up to a thousand, and then for each a text of between 0 and 39 letters.
pub fn keys_in_the_share() -> Vec<String> {
    let text = |key: usize| {
        Value::from(
            &format!("{key}-é-abcdefghijklmnopqrstuvwxyz-0123456789-{key}")
                .chars()
                .take(key % 40)
                .collect::<String>()[..],
        )
    };
    let keys = (0..1000).flat_map(|key| [Value::Int(key as i64 - 500), text(key)]);
    let kept = Vec::from_iter(keys.filter(|key| THIRD.includes(key)).map(|key| key.to_string()));
    assert!((560..780).contains(&kept.len()), "{}", kept.len());
    kept
}

fn instances_see_all_of_their_events_or_none() {
    let code = r#"#include <stdio.h>
        PROBED void open_number(int key) { USE(key); } PROBED void close_number(long key) { USE(-key); }
        PROBED void open_text(const char *key) { USE(key); } PROBED void close_text(const char *key, int length) { USE(key + length); }
        int main(void) {
          puts("ready"); fflush(stdout); getchar();
          for (int key = 0; key < 1000; key++) {
            char text[99], *end = text;
            sprintf(text, "%d-é-abcdefghijklmnopqrstuvwxyz-0123456789-%d", key, key);
            for (int letter = 0; letter < key % 40; letter++) end += *end < 0 ? 2 : 1;
            open_number(key - 500); close_number(key - 500);
            char kept = *end; *end = 0; open_text(text); *end = kept; close_text(text, end - text);
          }
        }"#;
    let events = "events { opened(key) = { open_number(key) } | { open_text(key) }
        closed(key) = { close_number(key) } | { close_text(text, length) } where { key := string(text, length); } }";
    let scratch = Scratch::new();
    let mut target = Process::calls(&scratch.build("keys", code, ""));
    let (spec, recording) =
        (scratch.write("spec.plv", format!("{events} {PAIRS}")), scratch.path("run.jsonl"));
    let options =
        ["--sample=1/3".as_ref(), "--assume-fresh".as_ref(), "--record".as_ref(), recording.as_os_str()];
    let mut monitor = Process::attach(target.pid(), &spec, &options);
    target.finish();
    let report = monitor.report();
    assert_eq!(report.messages("log"), keys_in_the_share());
    assert_eq!((report.status, &report.summary()["sample"]), (Some(0), &3.into()));
    assert_eq!(Report::of_check(&spec, &recording).results(), report.results());
    let counting = format!(
        "{events} state {{ int all; }} rules {{ opened -> all++; $end \\ all < 2000 -> violation(); }}"
    );
    let check =
        pltrace().arg("check").arg(&recording).arg("--spec").arg(scratch.write("all.plv", counting)).output();
    assert_refused(&check.unwrap(), &["recorded with --sample 1/3"]);
}

fn the_others_never_reach_the_buffer() {
    let events = "events { work(round) = { work(round) } mail(label) = { work(_, _, label) } }";
    let mut setup = setup(&format!("{events} upon (work(round)) {{ }} upon (mail(label)) {{ }}"));
    let mut monitor = Process::attach(
        setup.target.pid(),
        &setup.spec,
        &["--sample=1/1000", "--buffer=1"].map(AsRef::as_ref),
    );
    crate::shortcuts::while_stopped(&monitor, || setup.target.call(1, 100_000));
    let report = monitor.interrupt();
    let events = report.summary()["events"].as_u64().unwrap();
    assert!(report.status == Some(0) && (60..150).contains(&events), "{}", report.summary());
}

fn specs_that_could_accuse_are_refused() {
    let cases = [
        ("rules { work -> log(round); }", "no outermost scope with a key"),
        ("state { int all; } foreach (round) { rules { work -> all++; } }", "changes the file's state"),
        ("state { int all; } rules { work -> all++; } upon (work(round)) { }", "must see every `work`"),
        ("upon (work(round)) { rules { work(_) -> log(round); } }", "also goes to instances with other keys"),
        (
            "events { next(n); } foreach (round) { rules { work -> emit next(round + 1); next(round) -> log(round); } }",
            "to instances with other keys",
        ),
        (
            "conditions { systemSide { next(int n) = c { static long count; return count++ == n; } } }
            foreach (round) { rules { work \\ !next(round) -> violation(); } }",
            "`static` variables",
        ),
        ("foreach (round) { rules { work -> deny(0); } }", "`deny` would be left out"),
    ];
    let setup = setup("");
    let attach = |rules: &str| {
        let arguments =
            ["attach", "--sample=1/3", "--duration=0s", "--pid", &setup.target.pid().to_string(), "--spec"];
        pltrace()
            .args(arguments)
            .arg(setup.scratch.write("spec.plv", format!("{WORK} {rules}")))
            .output()
            .unwrap()
    };
    for (rules, reason) in cases {
        let output = attach(rules);
        assert!(output.status.code() == Some(2) && text(&output.stderr).contains(reason), "{output:?}");
    }
    let harmless = "events { next(n); } rules { work \\ round < 0 -> violation(); } foreach (round) { rules { work -> emit next(round); next(round) -> log(round); } }";
    assert_eq!(attach(harmless).status.code(), Some(3));
}
