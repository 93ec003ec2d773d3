//! Libraries that are loaded, and programs that are started, after the attach.

use libtest_mimic::Trial;

use crate::attaching::WORK;
use crate::harness::{ENGINE, Process, Report, Scratch, pltrace, text};
use crate::{Needs, trials, trials_of_both_engines};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![Needs::Root;
        an_unnamed_library_is_probed_late_and_leaves_a_gap,
        a_library_that_is_nowhere_yet_is_hooked_from_its_first_call,
        an_unforeseen_program_leaves_a_gap,
    ];
    trials.extend(trials_of_both_engines![Needs::Root; a_named_library_is_probed_from_its_first_call, run_follows_a_script_to_its_programs, a_followed_script_keeps_its_signals_and_its_status, an_event_that_no_program_has_makes_the_run_inconclusive]);
    trials
}

/// For each line, it loads that library, calls its `work`, and unloads it unless the line starts with `+`.
const HOST: &str = r#"
    #include <dlfcn.h>
    #include <stdio.h>
    PROBED void own(void) { USE(0); }
    int main(void) {
        char line[99];
        for (puts("ready"); fflush(stdout), scanf("%98s", line) == 1; puts("done")) {
            own();
            void *library = dlopen(line + (line[0] == '+'), RTLD_NOW);
            ((void (*)(long))dlsym(library, "work"))(1);
            if (line[0] != '+') dlclose(library);
        }
    }"#;

const PLUGIN: &str = "PROBED void work(long round) { USE(round); } __attribute__((constructor)) static void early(void) { work(0); }";

fn start_host(scratch: &Scratch) -> Process {
    for name in ["libfirst", "libsecond"] {
        std::fs::rename(
            scratch.build(name, PLUGIN, "-shared -fPIC -Wl,-Bsymbolic"),
            scratch.path(&format!("{name}.so")),
        )
        .unwrap();
    }
    Process::calls(&scratch.build("host", HOST, "-Wl,-rpath,$ORIGIN"))
}

fn load(host: &mut Process, name: &str) {
    host.send(&format!("{name}\n"));
    assert_eq!(host.line(), "done");
}

fn a_named_library_is_probed_from_its_first_call() {
    let scratch = Scratch::new();
    let mut host = start_host(&scratch);
    let spec = scratch
        .write("spec.plv", r#"events { work(n) = { work(n) in "first" } } rules { work -> log("{n}"); }"#);
    let mut monitor = Process::attach(host.pid(), &spec, &[]);
    // The second has the same code, and takes the first one's address.
    ["libfirst.so", "libsecond.so", "libfirst.so"].iter().for_each(|name| load(&mut host, name));
    host.finish();
    let report = monitor.report();
    assert_eq!((report.status, report.messages("log")), (Some(0), vec!["0", "1", "0", "1"]));
}

fn an_unnamed_library_is_probed_late_and_leaves_a_gap() {
    let scratch = Scratch::new();
    let mut host = start_host(&scratch);
    scratch.shell("mkdir -p far/away; cp libfirst.so far/away");
    let spec = scratch.write(
        "spec.plv",
        r#"events { work(n) = { work(n) in "libfirst" } } rules { work(1) -> log("called"); }"#,
    );
    let mut monitor = Process::attach(host.pid(), &spec, &[]);
    load(&mut host, "+$ORIGIN/far/away/libfirst.so");
    assert!(monitor.line().contains("was probed only late"));
    load(&mut host, "$ORIGIN/far/away/libfirst.so");
    let report = monitor.interrupt();
    assert_eq!((report.status, report.messages("log")), (Some(3), vec!["called"]));
}

fn a_library_that_is_nowhere_yet_is_hooked_from_its_first_call() {
    let scratch = Scratch::new();
    let mut host = start_host(&scratch);
    let spec = r#"events { own() = { own() } work(n) = { work(n) in "third" } } rules { own -> log("own"); work -> log("{n}"); }"#;
    let mut monitor = Process::attach(host.pid(), &scratch.write("spec.plv", spec), &[]);
    scratch.shell("mkdir far; cp libfirst.so far/libthird.so");
    ["$ORIGIN/far/libthird.so", "libsecond.so", "$ORIGIN/far/libthird.so"]
        .iter()
        .for_each(|name| load(&mut host, name));
    let report = monitor.interrupt();
    assert_eq!(
        (report.status, report.messages("log")),
        (Some(0), vec!["own", "0", "1", "own", "own", "0", "1"])
    );
}

const WORKER: &str = "#include <stdlib.h>
    PROBED void work(long round) { USE(round); }
    int main(int count, char **words) { work(atol(words[1])); return count > 2 && system(words[2]); }";

fn run(scratch: &Scratch, spec: &str, program: &[&str]) -> (Report, String) {
    let mut command = pltrace();
    command
        .args(["run", "--format=json", ENGINE.get(), "--spec"])
        .arg(scratch.write("spec.plv", format!("{spec} rules {{ work -> log(\"{{round}}\"); }}")));
    let output = command.args(program).current_dir(scratch.path("")).output().unwrap();
    (Report::new(output.status.code(), &text(&output.stdout)), text(&output.stderr))
}

fn run_follows_a_script_to_its_programs() {
    let scratch = Scratch::new();
    scratch.build("first", WORKER, "");
    scratch.build("second", WORKER, "-O0 -static");
    scratch.write("script", "#!/bin/sh\n./first 1\n(cd /; env A=b timeout 60 \"$OLDPWD/second\" 2) | cat\nfor n in 3 4; do ./first $n; done\nexec ./second 5\n");
    scratch.shell("cp script runnable; chmod +x runnable");
    let (report, _) = run(&scratch, WORK, &["./runnable"]);
    assert_eq!(
        (report.status, report.messages("log")),
        (Some(0), vec!["1", "2", "3", "4", "5"]),
        "{report:?}"
    );
}

fn a_followed_script_keeps_its_signals_and_its_status() {
    let scratch = Scratch::new();
    scratch.build("worker", WORKER, "");
    let script = "trap './worker 1' USR1; kill -USR1 $$; sleep 60 & kill -STOP $!; kill -CONT $!; kill $!; wait $!; ./worker $?; exit 9";
    let (report, notes) = run(&scratch, WORK, &["sh", "-c", script]);
    assert_eq!((report.status, report.messages("log")), (Some(0), vec!["1", "143"]));
    assert!(notes.contains("ended with exit status: 9"), "{notes}");
}

fn an_event_that_no_program_has_makes_the_run_inconclusive() {
    let scratch = Scratch::new();
    scratch.build("worker", WORKER, "");
    let (report, _) =
        run(&scratch, &format!("{WORK} events {{ rest() = {{ rset() }} }}"), &["sh", "-c", "./worker 1"]);
    assert_eq!((report.status, report.messages("log")), (Some(3), vec!["1"]));
    assert!(report.messages("warning")[0].contains("no function `rset`"), "{report:?}");
}

fn an_unforeseen_program_leaves_a_gap() {
    let scratch = Scratch::new();
    scratch.build("first", WORKER, "");
    scratch.build("second", WORKER, "-O0");
    assert_eq!(run(&scratch, WORK, &["./first", "1", "/bin/true"]).0.status, Some(0));
    let (report, _) = run(&scratch, WORK, &["./first", "1", "./second 2"]);
    assert_eq!(report.status, Some(3));
    assert!(report.messages("warning")[0].contains("in second; name that file with `in"), "{report:?}");
    let named = r#"events { work(round) = { work(round) in "first" } | { work(round) in "./second" } }"#;
    let (report, _) = run(&scratch, named, &["./first", "1", "./second 2"]);
    assert_eq!((report.status, report.messages("log")), (Some(0), vec!["1", "2"]));
}
