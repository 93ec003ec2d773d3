//! `pltrace check`, as a command. The language and the formats have their own tests in `monitor`.

use std::fs;

use libtest_mimic::Trial;
use serde_json::json;

use crate::harness::{Process, Report, Scratch, assert_refused, pltrace, text};
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    trials![Needs::Nothing;
        a_violation_in_text,
        a_violation_in_json,
        mistakes_show_their_lines,
        a_pipe_is_checked_as_it_arrives,
        several_traces_are_checked_apart,
        a_bad_line_keeps_the_results_before_it,
        no_output_overwrites_an_input,
        a_recording_is_named_as_one,
        a_full_disk_is_an_error,
        the_instance_limit_is_inconclusive,
    ]
}

const SPEC: &str = "events { open(file); write(file, text); close(file); }
upon (open(file)) {
  state { boolean closed; }
  rules {
    close(file) -> closed := true;
    late = write(file, text) \\ closed -> violation(\"wrote {text}\");
  }
}";

const TRACE: &str = r#"{"event":"open","file":"a","time":1}
{"event":"other"}
{"event":"close","file":"a","time":1.5,"pid":7,"tid":8}
{"event":"write","file":"a","text":"\u001b[2J","time":3}
"#;

fn check(scratch: &Scratch, arguments: &[&str]) -> std::process::Output {
    scratch.write("files.plv", SPEC);
    scratch.write("trace.jsonl", TRACE);
    pltrace()
        .args(["check", "--spec", "files.plv"])
        .args(arguments)
        .current_dir(scratch.path(""))
        .output()
        .unwrap()
}

fn a_violation_in_text() {
    let output = check(&Scratch::new(), &["trace.jsonl"]);
    let expected = r#"violation: wrote \u{1b}[2J
  rule      late at files.plv:6
            late = write(file, text) \ closed -> violation("wrote {text}");
  instance  file = "a"
  history   #1      -2.0s  open(file = "a")
            #3      -1.5s  close(file = "a")  pid 7, tid 8
            #4          0  write(file = "a", text = "\u{1b}[2J")

violated: 1 violation in 4 events (open 1, write 1, close 1, undeclared 1)
"#;
    assert_eq!((output.status.code(), &*text(&output.stdout)), (Some(1), expected));
}

fn a_violation_in_json() {
    let output = check(&Scratch::new(), &["--format", "json", "trace.jsonl"]);
    let history = json!([
        {"index": 1, "time": 1, "event": "open", "args": {"file": "a"}},
        {"index": 3, "time": 1.5, "event": "close", "pid": 7, "tid": 8, "args": {"file": "a"}},
        {"index": 4, "time": 3, "event": "write", "args": {"file": "a", "text": "\u{1b}[2J"}},
    ]);
    let violation = json!({"kind": "violation", "rule": "late", "message": "wrote \u{1b}[2J", "instance": {"file": "a"},
        "event": "write", "index": 4, "time": 3, "location": "files.plv:6", "history": history});
    let summary = json!({"kind": "summary", "verdict": "violated", "events": 4, "violations": 1, "lost": 0,
        "counts": {"open": 1, "write": 1, "close": 1}, "suspects": 0, "skipped": 1, "doubts": []});
    assert_eq!(Report::new(output.status.code(), &text(&output.stdout)).lines, [violation, summary]);
}

fn mistakes_show_their_lines() {
    let scratch = Scratch::new();
    scratch.write("bad.plv", "events { open(f); }\nrules {\n  opne(f) -> Done;\n  open(f) -> count++;\n}\n");
    let output =
        pltrace().args(["check", "--spec", "bad.plv"]).current_dir(scratch.path("")).output().unwrap();
    let expected = "error: event `opne` is not declared
 --> bad.plv:3:3
  |
3 |   opne(f) -> Done;
  |   ^^^^ did you mean `open`?

error: `count` is not declared
 --> bad.plv:4:14
  |
4 |   open(f) -> count++;
  |              ^^^^^ declare it in `state`, or name it among the event's arguments
";
    assert_eq!((output.status.code(), &*text(&output.stderr)), (Some(2), expected));
    assert_eq!(text(&check(&scratch, &[]).stdout), "files.plv is valid, with 3 events\n");
}

fn a_pipe_is_checked_as_it_arrives() {
    let scratch = Scratch::new();
    let mut process = Process::start(
        pltrace().args(["check", "--trace-format", "csv", "-", "--spec"]).arg(scratch.write("s.plv", SPEC)),
    );
    process.send("open,1\nclose,1\nwrite,1,x\n");
    assert_eq!(process.line(), "violation: wrote x");
    assert_eq!(process.finish().0, Some(1));
}

fn several_traces_are_checked_apart() {
    let scratch = Scratch::new();
    scratch.write("first.csv", "open,1\nclose,1\n");
    scratch.write("second.log", "@1 write(1, x)\n");
    let output = check(&scratch, &["first.csv", "second.log"]);
    let expected = "first.csv: holds: 0 violations in 2 events (open 1, write 0, close 1)
second.log: holds: 0 violations in 1 event (open 0, write 1, close 0)\n";
    assert_eq!((output.status.code(), &*text(&output.stdout)), (Some(0), expected));
    assert_eq!(check(&scratch, &["trace.jsonl", "first.csv"]).status.code(), Some(1));
}

fn a_bad_line_keeps_the_results_before_it() {
    let scratch = Scratch::new();
    scratch.write("cut.csv", "open,1\nclose,1\nwrite,1,x\nwrite,1\n");
    let output = check(&scratch, &["cut.csv"]);
    assert_refused(&output, &["cut.csv, line 4: field `text` of `write` is missing"]);
    assert!(text(&output.stdout).starts_with("violation: wrote x"));
}

fn no_output_overwrites_an_input() {
    let scratch = Scratch::new();
    for arguments in
        [["--record", "./trace.jsonl"], ["--output", "files.plv"], ["--output=new", "--record=./new"]]
    {
        assert_refused(
            &check(&scratch, &[arguments[0], arguments[1], "trace.jsonl"]),
            &["would be overwritten"],
        );
        assert_eq!(fs::read_to_string(scratch.path("trace.jsonl")).unwrap(), TRACE);
    }
}

fn a_recording_is_named_as_one() {
    assert_refused(
        &check(&Scratch::new(), &["--record", "out.csv", "trace.jsonl"]),
        &["end its name in .jsonl"],
    );
}

fn a_full_disk_is_an_error() {
    for option in ["--output", "--record"] {
        assert_refused(
            &check(&Scratch::new(), &[option, "/dev/full", "trace.jsonl"]),
            &["cannot write", "No space left"],
        );
    }
}

fn the_instance_limit_is_inconclusive() {
    let scratch = Scratch::new();
    scratch.write("many.csv", "open,1\nopen,2\nopen,3\n");
    assert_eq!(check(&scratch, &["--max-instances", "3", "many.csv"]).status.code(), Some(0));
    let output = check(&scratch, &["--max-instances", "2", "many.csv"]);
    assert_eq!(output.status.code(), Some(3));
    assert!(text(&output.stdout).contains("more than 2 instances are live"));
}
