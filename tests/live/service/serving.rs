//! The service on one host.

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::systemd::ControlGroup;
use super::{Service, engine};
use crate::attaching::{WORK, setup};
use crate::harness::{Process, Report, Scratch, free_port, project, wait_until};
use crate::java::Java;
use crate::{Needs, trials, trials_of_both_engines};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials_of_both_engines![Needs::Root; a_control_group_is_seen_from_each_first_call, a_replacement_is_watched_or_known_to_be_missed];
    trials.extend(trials![Needs::Root; a_reload_keeps_what_is_unchanged, a_flood_is_summarised_and_counted, a_worker_that_dies_is_replaced, metrics_show_blocking_events]);
    trials.extend(trials_of_both_engines![Needs::Java; a_main_class_is_found_each_time_that_it_starts]);
    trials
}

/// It reports each fifth call that it has seen.
const FIFTH: &str =
    r#"state { int seen; } rules { work -> seen++; fifth = work \ seen % 5 == 0 -> violation("{seen}"); }"#;

pub fn entry(name: &str, spec: &Path, target: &str, more: &str) -> String {
    format!(
        "  {name}: {{ file: {}, target: {{ {target} }}, engine: {}, assume_fresh: true, {more} }}\n",
        spec.display(),
        engine()
    )
}

pub fn exe(program: &Path) -> String {
    format!("exe: {}, user: root", program.display())
}

fn program(scratch: &Scratch) -> PathBuf {
    scratch.compile(&project("tests/targets/calls.c"), "gcc -g -O2")
}

fn a_control_group_is_seen_from_each_first_call() {
    let (scratch, group) = (Scratch::new(), ControlGroup::new());
    let (program, spec) = (program(&scratch), scratch.write("spec.plv", WORK));
    let mut service = Service::start(
        "serve",
        &format!("specs:\n{}", entry("work", &spec, &format!("cgroup: {}", group.name()), "")),
    );
    let inside = |input: &str| {
        Process::when_ready(group.command("sh").arg("-c").arg(format!("{input} \"$0\"")).arg(&program))
    };
    let waiting = service.await_all("state", "waiting");
    assert_eq!(waiting[0]["reason"], format!("waiting for a process in the control group {}", group.name()));
    let mut first = inside("exec");
    service.await_all("state", "watching");
    first.call(1, 3);
    first.finish();
    let mut outside = Process::calls(&program);
    outside.call(1, 1000);
    (0..20).for_each(|_| _ = inside("echo 1 5 |").finish());
    assert_eq!(service.await_all("events", 103)[0]["doubts"], serde_json::json!([]));

    group.add(outside.pid());
    wait_until("it has attached anew", || service.log().matches("watching").count() == 2);
    outside.call(1, 7);
    let report = service.stop();
    assert_eq!(
        (&report.summary()["events"], &report.summary()["verdict"]),
        (&110.into(), &"inconclusive".into())
    );
}

fn a_replacement_is_watched_or_known_to_be_missed() {
    let (scratch, code) = (
        Scratch::new(),
        "PROBED void begin(int n) { USE(n); } PROBED void end(int n) { USE(-n); } int main(int n, char **words) { USE(words); begin(n); end(n); }",
    );
    let (program, _) = (
        scratch.build("app", code, ""),
        [("same", ""), ("other", "-Dend=finish")].map(|(name, flags)| scratch.build(name, code, flags)),
    );
    let rules = "events { begin(n) = { begin(n) } end(n) = { end(n) } } upon (begin(n)) { state { clock c; } rules { begin(n) -> reset(c); end(n) -> Done; c@2s -> violation(), Done; } }";
    let mut service = Service::start(
        "serve",
        &format!("specs:\n{}", entry("work", &scratch.write("spec.plv", rules), &exe(&program), "")),
    );
    service.await_all("state", "watching");
    scratch.shell("cp same app");
    wait_until("the new one is seen", || {
        scratch.shell("./app").is_empty() && service.status()[0]["events"] != 0
    });
    scratch.shell("mv other app");
    wait_until("the lack is seen", || service.log().contains("lacks some of the spec's events"));
    scratch.shell("./app 1");
    service
        .await_status("its deadline has passed", |all| all[0]["suspects"] != 0 && all[0]["instances"] == 0);
    assert_eq!(service.stop().messages("violation"), [""; 0]);
}

fn a_reload_keeps_what_is_unchanged() {
    let mut setup = setup(&format!("{WORK} {FIFTH}"));
    let other = setup.scratch.write("other.plv", format!("{WORK} {FIFTH}"));
    let config = format!(
        "specs:\n{}{}",
        entry("kept", &setup.spec, &exe(&setup.program), ""),
        entry("changed", &other, &exe(&setup.program), "")
    );
    let mut service = Service::start("serve", &config);
    service.await_all("state", "watching");
    setup.target.call(1, 3);
    service.await_all("events", 3);

    setup.scratch.write("other.plv", format!("{WORK} {}", FIFTH.replace('5', "4")));
    service.reload(&config);
    service.await_all("state", "watching");
    setup.target.call(1, 1);
    service.reload(&config.replace("file", "flie"));
    setup.scratch.write("other.plv", "events {");
    service.reload(&config);
    setup.target.call(1, 3);
    assert!(service.await_total("events", 11)[2]["message"].as_str().unwrap().contains("refused"));
    let report = service.stop();
    let mut found = Vec::from_iter(
        report
            .lines
            .iter()
            .filter(|line| line["kind"] == "violation")
            .map(|line| format!("{} {}", line["spec"], line["message"])),
    );
    found.sort();
    assert_eq!(found, [r#""changed" "4""#, r#""kept" "5""#]);
    assert!(service.log().contains("unknown field `flie`"));
}

fn a_flood_is_summarised_and_counted() {
    let mut setup = setup(&format!("{WORK} {FIFTH}"));
    let mut service = Service::start(
        "serve",
        &format!("specs:\n{}", entry("work", &setup.spec, &exe(&setup.program), "record: recordings")),
    );
    service.await_all("state", "watching");
    let mut raise = |total| {
        setup.target.call(1, 10_000);
        service.await_all("violations", total);
    };
    raise(2000);
    service.scratch.shell("mv results.jsonl 1.jsonl");
    raise(4000);
    service.scratch.shell("cp results.jsonl 2.jsonl; : > results.jsonl");
    raise(6000);
    service.stop();
    let all = Report::new(None, &service.scratch.shell("cat 1.jsonl 2.jsonl results.jsonl"));
    assert_eq!(all.messages("violation"), Vec::from_iter((1..=6000).map(|count| (5 * count).to_string())));
    assert_eq!(
        std::collections::HashSet::<&str>::from_iter(all.lines.iter().filter_map(|line| line["id"].as_str()))
            .len(),
        6000
    );

    let log = service.log();
    let left_out = log
        .lines()
        .filter_map(|line| line.split_once(" more violation")?.0.rsplit(' ').next()?.parse::<usize>().ok());
    let shown = log.matches("violation: work: ").count();
    assert!(shown < 100 && shown + left_out.sum::<usize>() == 6000, "{log}");
    let recording = PathBuf::from(service.scratch.shell("realpath recordings/work-*.jsonl").trim());
    assert_eq!(Report::of_check(&setup.spec, &recording).summary()["violations"], 6000);
    assert_eq!(
        [recording, service.scratch.path("results.jsonl")]
            .map(|path| path.metadata().unwrap().mode() & 0o777),
        [0o600; 2]
    );
}

fn a_worker_that_dies_is_replaced() {
    let mut setup = setup(WORK);
    let mut service =
        Service::start("serve", &format!("specs:\n{}", entry("work", &setup.spec, &exe(&setup.program), "")));
    service.await_all("state", "watching");
    setup.scratch.write("spec.plv", "no longer a spec");
    kill(Pid::from_raw(service.workers()[0]), Signal::SIGSTOP).unwrap();
    service.await_all("state", "stalled");
    kill(Pid::from_raw(service.workers()[0]), Signal::SIGKILL).unwrap();
    service.await_status("it is back", |all| all[0]["restarts"] == 1 && all[0]["state"] == "watching");
    setup.target.call(1, 9);
    service.await_all("events", 9);
    assert!(service.results().messages("warning")[0].contains("its state is lost"));
    let worker = service.workers()[0];
    service.process.signal(Signal::SIGKILL);
    service.process.finish();
    wait_until("the worker has left too", || {
        !procfs::process::Process::new(worker)
            .and_then(|worker| worker.stat())
            .is_ok_and(|stat| stat.state != 'Z')
    });
}

fn metrics_show_blocking_events() {
    let (mut setup, port) =
        (setup(&format!("{WORK} {}", FIFTH.replace(r#""{seen}")"#, r#""{seen}"), deny(0)"#))), free_port());
    let service = Service::start(
        "serve",
        &format!("metrics: {port}\nspecs:\n{}", entry("work", &setup.spec, &exe(&setup.program), "")),
    );
    service.await_all("state", "watching");
    setup.target.call(1, 12);
    service.await_all("events", 12);
    let (mut stream, mut page) = (std::net::TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    stream
        .write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut page))
        .unwrap();
    let wanted = [
        "up 1",
        "events_total 12",
        "violations_total 2",
        "lost_events_total 0",
        "live_instances 0",
        "lag_seconds 0",
        "blocking_seconds_count 12",
    ];
    for line in wanted.map(|line| format!("\npltrace_{}", line.replace(' ', "{spec=\"work\"} "))) {
        assert!(page.contains(&line), "{line} is not in {page}");
    }
    assert!(page.contains(r#"pltrace_rule_violations_total{spec="work",rule="fifth"} 2"#));
    let listening = Command::new("ss").args(["-Hltn", &format!("sport = {port}")]).output().unwrap();
    assert!(crate::harness::text(&listening.stdout).contains(&format!("127.0.0.1:{port}")));
}

fn a_main_class_is_found_each_time_that_it_starts() {
    // No other test has a class of this name, so that only this one's JVMs are joined.
    let (java, name) = (
        Java::with_target(17, "Calls").with_own_launcher(),
        format!("Main{}{}", std::process::id(), engine()),
    );
    let source = format!(
        "class {name} {{ public static void main(String[] words) throws Exception {{ Calls.main(words); }} }}"
    );
    java.scratch.write("Other.java", source);
    java.scratch.shell(&format!("'{}' -cp . Other.java", java.tool("javac").display()));
    let spec = java.scratch.write("spec.plv", "events { work(round) = { Calls.work(round, _) } }");
    let mut service = Service::start(
        "serve",
        &format!("specs:\n{}", entry("work", &spec, &format!("main_class: {name}"), "")),
    );
    let mut other = java.start("Calls");
    service.await_all("state", "waiting");
    let mut first = java.start(&name);
    service.await_all("state", "watching");
    first.ask("work 1 5");
    other.ask("work 1 1000");
    first.finish();
    service.await_all("events", 5);

    let mut second = java.start(&name);
    wait_until("the second is seen", || {
        second.ask("work 1 1");
        service.status()[0]["events"] != 5
    });
    let report = service.stop();
    assert!(
        report.summary()["events"].as_u64().unwrap() < 1000
            && report.messages("warning")[0].contains("started without the agent"),
        "{report:?}"
    );
}
