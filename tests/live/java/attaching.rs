//! Getting into a JVM and out again, wherever it runs, and staying out of what must not be disturbed.

use std::os::unix::process::CommandExt;
use std::process::{Command, Output};

use libtest_mimic::Trial;
use nix::sys::signal::Signal;
use serde_json::json;

use super::{Java, WORK};
use crate::harness::{Process, Report, assert_refused, pltrace, text, wait_until};
use crate::{Needs, trials};

const NOBODY: u32 = 65534;
const OFFSET: &str = "events { offset() = { Calls.offset() } }";

pub fn trials() -> Vec<Trial> {
    trials![Needs::Java;
        only_named_methods_change_and_only_while_attached,
        a_killed_pltrace_leaves_the_classes_as_they_were,
        two_pltraces_share_a_jvm,
        attaching_again_and_again_under_load,
        what_cannot_be_attached_to_gets_no_signal,
        a_jvm_that_is_starting_or_ignores_signals_is_attached_to,
        another_user_in_a_container,
        the_inline_engine_needs_no_privileges,
        a_stalled_pltrace_counts_what_it_loses,
        more_threads_than_chunks_lose_nothing,
        run_reaches_the_jvms_that_a_script_starts,
        a_later_jvm_is_attached_to_after_a_gap,
        java_and_c_share_one_order,
        hotspots_own_probes_serve_as_patterns,
    ]
}

fn attach_briefly(java: &Java, pid: u32, spec: &str) -> Output {
    pltrace()
        .args(["attach", "--duration=0s", "--pid", &pid.to_string(), "--spec"])
        .arg(java.spec(spec))
        .output()
        .unwrap()
}

fn only_named_methods_change_and_only_while_attached() {
    let java = Java::with_target(17, "Calls");
    let mut target = java.start("Calls");
    let before = target.ask("offsets");
    for engine in ["--engine=auto", "--engine=inline", "--engine=auto"] {
        let mut monitor = Process::attach(target.pid(), &java.spec(OFFSET), &[engine.as_ref()]);
        let during = target.ask("offsets");
        assert!(
            during != before && during.split(' ').nth(1) == before.split(' ').nth(1),
            "{before}, then {during}"
        );
        let report = monitor.interrupt();
        assert_eq!(
            (report.status, &report.summary()["events"], target.ask("offsets")),
            (Some(0), &json!(1), before.clone())
        );
    }
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", target.pid())).unwrap();
    let copies = maps
        .lines()
        .filter(|line| line.contains("libpltrace") && line.contains("r-xp") && line.ends_with("(deleted)"));
    assert_eq!((copies.count(), maps.contains("memfd:pltrace")), (1, false));
}

fn a_killed_pltrace_leaves_the_classes_as_they_were() {
    let java = Java::with_target(21, "Calls");
    let mut target = java.start("Calls");
    let before = target.ask("offsets");
    for engine in ["--engine=auto", "--engine=inline"] {
        let monitor = Process::attach(target.pid(), &java.spec(&[WORK, OFFSET].concat()), &[engine.as_ref()]);
        target.send("work 2 200000\n");
        monitor.signal(Signal::SIGKILL);
        target.line();
        wait_until("the agent has restored the class", || target.ask("offsets") == before);
    }
    assert_eq!(target.finish(), (Some(0), String::new()));
}

fn two_pltraces_share_a_jvm() {
    let java = Java::with_target(17, "Calls");
    let (mut target, spec) = (java.start("Calls"), java.spec(WORK));
    let [mut first, mut second] = [(); 2].map(|()| Process::attach(target.pid(), &spec, &[]));
    target.ask("work 1 10");
    assert_eq!(first.interrupt().summary()["events"], 10);
    target.ask("work 1 5");
    let report = second.interrupt();
    assert_eq!(report.summary()["events"], 15, "{report:?}");
}

fn attaching_again_and_again_under_load() {
    let java = Java::with_target(25, "Calls");
    let (mut target, spec) =
        (java.start("Calls"), java.spec("events { pay(account) = { Calls.pay(_, account) uponReturning } }"));
    target.send("pay 2 100000000000\n");
    for engine in ["--engine=auto", "--engine=inline"].repeat(4) {
        let mut monitor =
            Process::attach(target.pid(), &spec, &[engine.as_ref(), "--duration=50ms".as_ref()]);
        assert!(monitor.report().summary()["events"].as_u64().unwrap() > 0);
    }
    assert!(target.is_alive());
}

fn what_cannot_be_attached_to_gets_no_signal() {
    let java = Java::with_target(17, "Calls");
    let mut stranger = Process::start(&mut Command::new("cat"));
    assert_refused(
        &attach_briefly(&java, stranger.pid(), WORK),
        &["no target that could raise its event is a JVM"],
    );
    assert_eq!(stranger.finish().0, Some(0));

    for option in ["-XX:+DisableAttachMechanism", "-XX:-EnableDynamicAgentLoading"] {
        // From a file, it shows neither in the arguments nor in the environment.
        java.scratch.write("options", option);
        let mut target =
            Process::when_ready(java.command("@options Calls").current_dir(java.scratch.path("")));
        assert_refused(&attach_briefly(&java, target.pid(), WORK), &[option, "pltrace run"]);
        // A signal would have made it print its threads.
        assert_eq!(target.finish(), (Some(0), String::new()));
    }
    let mut target = java.start("-Xrs Calls");
    std::fs::remove_file(format!("/tmp/.java_pid{}", target.pid())).unwrap();
    assert_refused(&attach_briefly(&java, target.pid(), WORK), &["has been removed"]);
    let kernel_only = pltrace()
        .args(["attach", "--engine=kernel", "--pid", &target.pid().to_string(), "--spec"])
        .arg(java.spec(WORK))
        .output();
    assert_refused(&kernel_only.unwrap(), &["needs the agent"]);
    assert_eq!(target.finish(), (Some(0), String::new()));
}

fn a_jvm_that_is_starting_or_ignores_signals_is_attached_to() {
    for (version, options) in [(17, "Calls"), (25, "Calls"), (17, "-Xrs Calls")] {
        let java = Java::with_target(version, "Calls");
        let mut target = Process::start(&mut java.command(options));
        let mut monitor = Process::attach(target.pid(), &java.spec(WORK), &[]);
        assert_eq!(target.line(), "ready");
        target.ask("work 1 3");
        assert_eq!(
            (target.finish(), &monitor.report().summary()["events"]),
            ((Some(0), String::new()), &json!(3))
        );
    }
}

fn another_user_in_a_container() {
    let java = Java::with_target(17, "Calls");
    let script = format!(
        "mount -t tmpfs none /var/tmp; cp ./*.class /var/tmp; cd /var/tmp; mount -t tmpfs -o noexec none /tmp
        exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups \"$0\" Calls"
    );
    let mut unshare = Command::new("unshare");
    unshare.args([
        "--pid",
        "--mount-proc",
        "--net",
        "--time",
        "--monotonic",
        "5000",
        "--kill-child",
        "sh",
        "-ec",
        &script,
    ]);
    let mut target = Process::when_ready(unshare.arg(java.tool("java")).current_dir(java.scratch.path("")));
    let pid = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", target.pid()))
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    let spec = java.spec(&format!("{OFFSET} rules {{ offset -> log(\"{{$pid}} {{$tid}}\"); }}"));
    let logs = ["--engine=auto", "--engine=inline"].map(|engine| {
        let mut monitor = Process::attach(pid, &spec, &[engine.as_ref()]);
        target.ask("offsets");
        let report = monitor.interrupt();
        assert_eq!(report.status, Some(0));
        report.messages("log").concat()
    });
    assert!(logs[0] == logs[1] && logs[0].starts_with(&format!("{pid} ")), "{logs:?}");
}

fn the_inline_engine_needs_no_privileges() {
    let java = Java::with_target(17, "Calls");
    java.scratch.shell(&format!("cp '{}' .", pltrace().get_program().display()));
    let mut command = Command::new(java.scratch.path("pltrace"));
    command
        .args(["run", "--engine=inline", "--format=json", "--spec"])
        .arg(java.spec(WORK))
        .args(java.arguments("Calls"));
    let mut run = Process::ready(command.uid(NOBODY).gid(NOBODY).current_dir("/"));
    run.send("work 2 50\n");
    let (status, output) = run.finish();
    assert_eq!(
        (status, &Report::new(status, output.lines().last().unwrap()).summary()["events"]),
        (Some(0), &json!(100))
    );
}

fn a_stalled_pltrace_counts_what_it_loses() {
    let java = Java::with_target(17, "Calls");
    let mut target = java.start("Calls");
    let spec = java.spec("events { mail(round, to) = { Calls.mail(round, to) } }
        foreach (to) { state { int last; } rules { mail(round, to) \\ round > 0 && round != last + 1 -> violation(\"skipped\"); mail -> last := round; } }");
    for engine in ["--engine=auto", "--engine=inline"] {
        let mut monitor = Process::attach(target.pid(), &spec, &[engine.as_ref(), "--buffer=1".as_ref()]);
        monitor.signal(Signal::SIGSTOP);
        target.ask("mail 1 100000");
        monitor.signal(Signal::SIGCONT);
        target.ask("mail 1 100000");
        let report = monitor.interrupt();
        let [seen, lost] = ["events", "lost"].map(|field| report.summary()[field].as_u64().unwrap());
        assert_eq!((report.status, seen + lost, lost > 0), (Some(3), 200_000, true), "{engine}");
    }
}

fn more_threads_than_chunks_lose_nothing() {
    let java = Java::with_main(
        17,
        r#"static void work() {} public static void main(String[] words) throws Exception {
        System.out.println("ready"); System.in.read(); var all = new java.util.concurrent.Phaser(200);
        for (int thread = 0; thread < 200; thread++) new Thread(() -> { work(); all.arriveAndAwaitAdvance(); }).start(); }"#,
    );
    let mut target = java.start("Main");
    let mut monitor = Process::attach(
        target.pid(),
        &java.spec("events { work() = { Main.work() } }"),
        &["--engine=inline".as_ref(), "--buffer=2".as_ref()],
    );
    target.finish();
    let report = monitor.report();
    assert_eq!((report.status, &report.summary()["events"]), (Some(0), &json!(200)));
}

fn run_reaches_the_jvms_that_a_script_starts() {
    let java = Java::with_target(17, "Calls");
    let spec = java.spec(&format!("{WORK} rules {{ $end -> log(\"end\"); }}"));
    for engine in ["--engine=auto", "--engine=inline"] {
        // The script has ended by the time that the last JVM starts.
        let script = r#"echo work 1 2 | "$@" & echo work 1 30 | "$@"; (sleep 0.2; echo work 1 400 | "$@") &"#;
        let mut command = pltrace();
        command
            .args(["run", engine, "--format=json", "--spec"])
            .arg(&spec)
            .arg("--output")
            .arg(java.scratch.path("results"));
        let output = command.args(["sh", "-c", script, "sh"]).args(java.arguments("Calls")).output().unwrap();
        let report = Report::new(
            output.status.code(),
            &std::fs::read_to_string(java.scratch.path("results")).unwrap(),
        );
        assert_eq!(
            (report.status, &report.summary()["events"], report.messages("log")),
            (Some(0), &json!(432), vec!["end"]),
            "{engine}"
        );
        let library =
            text(&output.stderr).split_once("-agentpath:").unwrap().1.split_once('=').unwrap().0.to_owned();
        assert!(!std::path::Path::new(&library).parent().unwrap().exists());
    }
}

fn a_later_jvm_is_attached_to_after_a_gap() {
    let java = Java::with_main(
        17,
        r#"public static void main(String[] words) throws Exception {
        System.out.println("ready"); System.in.read(); new ProcessBuilder(words).inheritIO().start().waitFor(); }"#,
    );
    let java = java.compile(&[&crate::harness::project("tests/java/targets/Calls.java")]);
    let mut parent = Process::when_ready(java.command("Main").args(java.arguments("Calls")));
    let mut monitor = Process::attach(
        parent.pid(),
        &java.spec(&format!("{OFFSET} rules {{ offset -> log(\"seen\"); }}")),
        &[],
    );
    assert_eq!(parent.ask(""), "ready");
    assert!(monitor.line().contains("started without the agent"));
    wait_until("the child is hooked", || {
        parent.ask("offsets").split_once(' ').is_some_and(|(named, other)| named != other)
    });
    parent.ask("offsets");
    parent.finish();
    let report = monitor.report();
    assert!(report.status == Some(3) && !report.messages("log").is_empty());
}

fn java_and_c_share_one_order() {
    let java = Java::with_main(
        17,
        r#"static void asked(int number) {} public static void main(String[] words) throws Exception {
        System.out.println("ready"); System.in.read();
        try (var question = new java.io.FileOutputStream("question"); var answer = new java.io.FileInputStream("answer")) {
            for (int number = 0; number < 5000; number++) { asked(number); question.write(number % 100); answer.read(); } } }"#,
    );
    let code = r#"#include <stdio.h>
        PROBED void answered(int number) { USE(number); }
        int main(void) { puts("ready"); fflush(stdout); FILE *question = fopen("question", "r"), *answer = fopen("answer", "w");
            for (int number; (number = getc(question)) >= 0; putc(0, answer), fflush(answer)) answered(number); }"#;
    java.scratch.shell("mkfifo question answer");
    let start = |command: &mut Command| Process::when_ready(command.current_dir(java.scratch.path("")));
    let (gateway, mut store) =
        (start(&mut Command::new(java.scratch.build("gateway", code, ""))), start(&mut java.command("Main")));
    let spec = java.spec(r#"events { event@store asked(n) = { Main.asked(n) } event@gateway answered(n) = { answered(n) } }
        state { int open := -1; }
        rules { asked(n) \ open != -1 -> violation("early"); asked(n) -> open := n % 100; answered(n) \ n != open -> violation("late"); answered -> open := -1; }"#);
    let mut command = pltrace();
    command.args(["attach", "--assume-fresh", "--format=json", "--spec"]).arg(spec);
    let mut monitor = Process::ready(command.args([
        "--pid",
        &format!("store={}", store.pid()),
        &format!("gateway={}", gateway.pid()),
    ]));
    store.finish();
    let report = monitor.report();
    assert_eq!(
        (report.status, &report.summary()["counts"]),
        (Some(0), &json!({"asked": 5000, "answered": 5000}))
    );
}

fn hotspots_own_probes_serve_as_patterns() {
    let java = Java::with_target(17, "Calls");
    let spec = java.spec("events { collecting() = { usdt hotspot:gc__begin } started(name) = { usdt hotspot:thread__start(char *name) } work() = { Calls.work(...) } }
        rules { started \\ startsWith(name, \"Thread-\") -> log(name); work -> log(\"work\"); collecting -> log(\"gc\"); }");
    let mut command = pltrace();
    command
        .args(["run", "--format=json", "--spec"])
        .arg(spec)
        .arg("--output")
        .arg(java.scratch.path("results"));
    let mut run = Process::when_ready(command.args(java.arguments("-XX:+UseSerialGC -Xms200m Calls")));
    run.send("work 1 1\ncollect\n");
    let report = Report::new(run.finish().0, &std::fs::read_to_string(java.scratch.path("results")).unwrap());
    assert_eq!((report.status, report.messages("log")), (Some(0), vec!["Thread-0", "work", "gc"]));

    let monitors = "events { waiting() = { usdt hotspot:monitor__contended__enter } }";
    assert_refused(
        &attach_briefly(&java, java.start("Calls").pid(), monitors),
        &["-XX:+DTraceMonitorProbes"],
    );
    assert_eq!(
        attach_briefly(&java, java.start("-XX:+DTraceMonitorProbes Calls").pid(), monitors).status.code(),
        Some(3)
    );
}
