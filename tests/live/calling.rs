//! System-side bodies in native code, and monitor-side blocks.

use std::path::PathBuf;

use libtest_mimic::Trial;

use crate::attaching::setup;
use crate::harness::{Process, Report, Scratch, assert_refused, pltrace, project};
use crate::{Needs, trial, trials};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![Needs::Root;
            a_slow_call_holds_up_only_its_instance,
            a_call_that_hangs_is_inconclusive,
            another_component_is_asked_on_the_agents_thread,
            a_stored_address_is_not_followed,
            monitor_side_blocks_run_on_workers,
            bodies_that_do_not_fit,
    a_profile_moves_a_costly_call,
    ];
    for build in
        ["gcc -g -O2", "clang -g -O0", "gcc -g -O2 -static", "musl-gcc -g -O2", "musl-gcc -g -O2 -static"]
    {
        trials.push(trial(format!("calling::bodies_use_the_programs_names ({build})"), Needs::Root, || {
            bodies_use_the_programs_names(build)
        }));
    }
    trials
}

const LEND: &str = "events { lend(who, title) = { lend(who, title) } checked() = { is_banned() } }";

pub struct Library {
    pub program: Process,
    pub monitor: Process,
    spec: PathBuf,
    scratch: Scratch,
}

fn compile(scratch: &Scratch, build: &str) -> Process {
    Process::calls(&scratch.compile(&project("tests/targets/library.c"), build))
}

pub fn open(build: &str, rules: &str, options: &[&str]) -> Library {
    let scratch = Scratch::new();
    let (program, spec, recording) = (
        compile(&scratch, build),
        scratch.write("spec.plv", format!("{LEND} {rules}")),
        scratch.path("recording.jsonl"),
    );
    let options = Vec::from_iter(options.iter().map(AsRef::as_ref).chain([
        "--assume-fresh".as_ref(),
        "--record".as_ref(),
        recording.as_os_str(),
    ]));
    Library { monitor: Process::attach(program.pid(), &spec, &options), program, spec, scratch }
}

impl Library {
    /// The recording must lead to the same messages, though not to the same order.
    pub fn close(mut self) -> Report {
        let (live, replayed) =
            (self.monitor.interrupt(), Report::of_check(&self.spec, &self.scratch.path("recording.jsonl")));
        let sorted = |report: &Report| {
            let mut messages = Vec::from_iter(
                ["log", "violation"].iter().flat_map(|kind| report.messages(kind)).map(String::from),
            );
            messages.sort();
            (report.status, messages)
        };
        assert_eq!(sorted(&replayed), sorted(&live));
        live
    }
}

fn bodies_use_the_programs_names(build: &str) {
    let rules = r#"
        conditions { systemSide {
          banned(who) = { is_banned(who) }
          overdrawn(who) = c { return who->loans >= rules.most_loans && who->standing != BANNED; }
          facts(title) = { fine_for(4, 1.5) == 3 && find("bob")->name == "bob" && find("eve") == null && shelf_of(title) == 32 }
          length(title) = { (long) strlen(title) }
          label(who, title) = c {
            #include <stdio.h>
            static char text[64];
            static int times;
            snprintf(text, sizeof text, "%d: %s/%s/%g", ++times, ((member *) who)->name, title, fine_for(1, 1));
            return text;
          }
        } }
        actions { systemSide { relax(who) = { rules.most_loans += 1; who->number := who->number + 10; } } }
        state { string last; }
        rules {
          lend \ title != "free" && banned(who) -> violation("{title}"), deny(false);
          lend \ title == "more" -> relax(who);
          lend \ overdrawn(who) -> deny(false);
          lend \ title == "facts" -> last := label(who, title), log("{facts(title)} {length(title)} {who->number} {last}");
          checked -> violation("a call of pltrace's raised an event");
        }"#;
    let mut library = open(build, rules, &[]);
    let script = [
        ("lend 1 free", "bob yes, 1 loans, 0 checks"),
        ("lend 1 atlas", "bob no, 1 loans, 1 checks"),
        ("lend 0 a", "ann yes, 1 loans, 2 checks"),
        ("lend 0 b", "ann yes, 2 loans, 3 checks"),
        ("lend 0 facts", "ann no, 2 loans, 4 checks"),
        ("lend 0 more", "ann yes, 3 loans, 5 checks"),
        ("lend 0 facts", "ann no, 3 loans, 6 checks"),
    ];
    script
        .iter()
        .for_each(|(command, answer)| assert_eq!(library.program.ask(command), format!("{answer}, errno 0")));
    let report = library.close();
    assert_eq!((report.messages("violation"), report.messages("warning")), (vec!["atlas"], vec![]));
    assert_eq!(report.messages("log"), ["true 5 0 1: ann/facts/0.5", "true 5 10 2: ann/facts/0.5"]);
}

const CLEARING: &str = r#"
    conditions { systemSide { cleared(number) = { is_cleared(number) } } }
    foreach (who) {
      state { int lent; }
      rules { lend \ lent < 9 && cleared(who->number) -> lent++, log("{title} {lent}"); }
    }"#;

fn a_slow_call_holds_up_only_its_instance() {
    let mut library = open("gcc -g -O2", CLEARING, &["--time-limit=60s"]);
    library.program.send("ask 0 first\n");
    let has_threads = |count| {
        crate::harness::wait_until("a thread has started", || {
            std::fs::read_dir(format!("/proc/{}/task", library.program.pid())).unwrap().count() == count
        })
    };
    has_threads(2);
    (0..3).for_each(|_| assert!(library.program.ask("lend 2 other").starts_with("cyd yes")));
    library.program.send("ask 0 second\n");
    assert!(library.program.ask("lend 1 last").starts_with("bob yes"));
    assert!(
        library.program.ask("release").starts_with("ann yes")
            && library.program.line().starts_with("ann yes")
    );
    let report = library.close();
    let logs = report.messages("log");
    assert_eq!(
        (report.status, &logs[..4]),
        (Some(0), &["other 1", "other 2", "other 3", "last 1"][..]),
        "{report:?}"
    );
    assert!(logs[4].ends_with(" 1") && logs[5].ends_with(" 2"), "{logs:?}");
}

fn a_call_that_hangs_is_inconclusive() {
    let mut library = open("gcc -g -O2", CLEARING, &["--time-limit=300ms"]);
    library.program.send("ask 0 first\n");
    assert!(library.monitor.line().contains("stopped at event 1"));
    assert!(library.program.ask("lend 2 other").starts_with("cyd yes"));
    let report = library.monitor.interrupt();
    assert_eq!(report.status, Some(3));
    assert!(report.messages("warning").iter().any(|warning| warning.contains("longer than the time limit")));
    assert!(library.program.ask("release").starts_with("ann yes"));
}

fn another_component_is_asked_on_the_agents_thread() {
    let rules = r#"events { event@worker work(round) = { work(round) } }
        conditions { systemSide@library threadSafe { banned(number) = { is_banned(&members[number]) } } }
        rules { work \ banned(round) -> log("{round}"), deny(0); }"#;
    let mut worker = setup(rules);
    let mut library = compile(&worker.scratch, "gcc -g -O2");
    let targets =
        [format!("--pid=worker={}", worker.target.pid()), format!("--pid=library={}", library.pid())];
    let threads =
        |library: &Process| std::fs::read_dir(format!("/proc/{}/task", library.pid())).unwrap().count();
    let mut monitor = Process::ready(
        pltrace().args(["attach", "--format=json", "--spec"]).arg(&worker.spec).args(&targets),
    );
    worker.target.call(4, 3);
    assert_eq!(monitor.interrupt().messages("log"), ["1"; 4]);
    crate::harness::wait_until("the agent's threads have gone", || threads(&library) == 1);
    assert!(library.ask("lend 0 a").starts_with("ann yes"));
    let unsafe_spec = worker.scratch.write("unsafe.plv", rules.replace("threadSafe", ""));
    assert_refused(
        &pltrace().args(["attach", "--spec"]).arg(unsafe_spec).args(&targets).output().unwrap(),
        &["`threadSafe`"],
    );
}

fn a_stored_address_is_not_followed() {
    let rules = r#"state { object last; } conditions { systemSide { banned(who) = { is_banned(who) } } }
        rules { lend \ last != null && banned(last) -> violation(); lend -> last := who; }"#;
    let mut library = open("gcc -g -O2", rules, &[]);
    let answers = ["lend 0 a", "lend 0 b", "lend 2 c"].map(|command| library.program.ask(command));
    assert_eq!(answers[2], "cyd yes, 1 loans, 1 checks, errno 0");
    let report = library.close();
    assert!(
        report.status == Some(3)
            && report.messages("warning").iter().any(|warning| warning.contains("may have been freed"))
    );
}

fn monitor_side_blocks_run_on_workers() {
    let rules = r#"conditions {
          score(string title, int number) = c {
            #include <math.h>
            #include <string.h>
            if (number == 1) *(volatile int *) 0 = 0;
            return sqrt(strlen(title)) * number;
          }
        }
        rules { lend \ score(title, who->number) > 3.5 -> log("{score(title, who->number)}"), deny(false); }"#;
    let mut library = open("gcc -g -O2", rules, &[]);
    let answers =
        ["lend 2 abc", "lend 2 abcd", "lend 1 crash", "lend 0 x"].map(|command| library.program.ask(command));
    assert_eq!(answers.map(|answer| answer.contains("yes")), [true, false, true, true]);
    let report = library.close();
    assert_eq!((report.status, report.messages("log")), (Some(3), vec!["4"]));
    assert!(report.messages("warning").iter().any(|warning| warning.contains("its worker has crashed")));
}

fn a_profile_moves_a_costly_call() {
    let rules = r#"conditions { systemSide { banned(who) = { is_banned(who) }
          costly(int number) = c { for (volatile int round = 0; round < 3000000; round++) {} return number > 5; } } }
        rules { lend \ !banned(who) && costly(who->number) -> deny(false); }"#;
    let mut library = open("gcc -g -O2", rules, &[]);
    ["lend 0 a", "lend 1 b", "lend 2 c", "lend 2 d"]
        .iter()
        .for_each(|command| _ = library.program.ask(command));
    library.monitor.interrupt();
    let explain = |spec: &PathBuf| {
        pltrace()
            .args(["explain", "--spec"])
            .arg(spec)
            .arg("--profile")
            .arg(library.scratch.path("recording.jsonl"))
            .output()
            .unwrap()
    };
    let output = crate::harness::text(&explain(&library.spec).stdout);
    let line =
        |part: &str| output.lines().find(|line| line.contains(part)).unwrap_or_else(|| panic!("{output}"));
    assert!(line("!banned(who)").contains(" 4 × ") && line("!banned(who)").ends_with("system"), "{output}");
    assert!(
        line("costly(who->number)").contains(" 3 × ")
            && line("costly(").contains("move it to the monitor side"),
        "{output}"
    );
    let other = library.scratch.write("other.plv", format!("{LEND} {}", rules.replace("costly", "dear")));
    assert_refused(&explain(&other), &["has no answer to 3 questions"]);
}

fn bodies_that_do_not_fit() {
    let scratch = Scratch::new();
    let library = compile(&scratch, "gcc -g -O2");
    let cases: &[(&str, &[&str])] = &[
        ("{ is_baned(who) }", &["`is_baned` is neither in the spec", "did you mean `is_banned`?"]),
        ("{ is_banned(who, 1) }", &["has 1 parameter, but this gives 2"]),
        ("{ is_banned(7) }", &["this is the int 7, but `struct member *` is needed"]),
        ("{ is_banned(&rules) }", &["this is `struct rules *`, but `struct member *` is needed"]),
        ("{ is_cleared(who) }", &["this is `struct member *`, but `int32_t` is needed"]),
        ("{ rules.most_loan > 1 }", &["has no field `most_loan`"]),
        ("{ limit > 1 }", &["`limit` is neither in the spec nor a name"]),
        ("{ serve(who) != null }", &["static and optimised"]),
        ("c { return who->nam[0]; }", &["does not compile", "spec.plv:1", "nam"]),
        ("java { return true; }", &["this is Java"]),
    ];
    for (body, parts) in cases {
        let spec = scratch.write("spec.plv", format!("{LEND} conditions {{ systemSide {{ odd(who) = {body} }} }} rules {{ lend \\ odd(who) -> violation(); }}"));
        assert_refused(
            &pltrace()
                .args(["attach", "--duration=0s", "--pid", &library.pid().to_string(), "--spec"])
                .arg(spec)
                .output()
                .unwrap(),
            parts,
        );
    }
}
