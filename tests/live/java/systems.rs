//! The example systems, each with a Java and a C component under one spec.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;

use super::Java;
use crate::debian::unpacked;
use crate::harness::{ENGINE, Process, Report, pltrace, project};
use crate::{Needs, trials_of_both_engines};

const ROUNDS: usize = 100;

pub fn trials() -> Vec<Trial> {
    trials_of_both_engines![Needs::Java; the_mail_system_shows_exactly_its_faults, the_store_shows_exactly_its_faults]
}

/// Has the Java program run one round with each of these switches.
fn watch(spec: &str, targets: &[String], program: &mut Process, rounds: &[impl AsRef<str>]) -> Report {
    let mut command = pltrace();
    command.args(["attach", "--format=json", "--time-limit=60s", ENGINE.get(), "--spec"]).arg(project(spec));
    let results = tempfile::NamedTempFile::new().unwrap();
    let mut monitor = Process::start(command.args(targets).arg("--output").arg(results.path()));
    let read = || std::fs::read_to_string(results.path()).unwrap();
    crate::harness::wait_until("pltrace is ready", || read().contains("ready"));
    rounds.iter().for_each(|switches| _ = program.ask(switches.as_ref()));
    monitor.signal(nix::sys::signal::Signal::SIGINT);
    Report::new(monitor.finish().0, &read())
}

/// Each round has one of the two faults, both or neither.
fn mixed([first, second]: [&str; 2]) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(7);
    (0..ROUNDS).map(|_| String::from_iter([first, second].into_iter().filter(|_| random.bool()))).collect()
}

fn start_spooler(spool: &Path, sender: &Path) -> Process {
    let queue = spool.join("queue");
    nix::unistd::mkfifo(&queue, nix::sys::stat::Mode::S_IRWXU).unwrap();
    Process::start(
        Command::new("xargs")
            .args(["--no-run-if-empty", "--max-args=1", "--max-procs=4", "--delimiter=\\n", "--arg-file"])
            .arg(queue)
            .arg(sender),
    )
}

fn the_mail_system_shows_exactly_its_faults() {
    let java = Java::new(17)
        .compile(&[&project("examples/mail/FrontEnd.java"), &project("examples/mail/Blocklist.java")]);
    let (spool, sender) =
        (java.scratch.path(""), java.scratch.compile(&project("examples/mail/sender.c"), "gcc -g -O2"));
    let (_spooler, classes) = (
        start_spooler(&spool, &sender),
        std::env::join_paths([&spool, &unpacked("usr/share/java/h2.jar")]).unwrap(),
    );
    let mut front = Process::when_ready(java.command("-cp").arg(classes).arg("FrontEnd").arg(&spool));
    let targets = [
        format!("--pid=front={}", front.pid()),
        format!("--exe=sender={}", sender.display()),
        "--user=root".into(),
    ];

    let report = watch("specs/mail.plv", &targets, &mut front, &[""; ROUNDS]);
    assert_eq!(
        (report.status, &report.summary()["counts"]["sending"]),
        (Some(0), &(6 * ROUNDS).into()),
        "{report:?}"
    );

    let rounds = mixed(["block-late", "lose-one"]);
    let report = watch("specs/mail.plv", &targets, &mut front, &rounds);
    let planted = rounds.iter().zip(ROUNDS as u64 + 1..).flat_map(|(switches, mailing)| {
        let faults = [
            ("block-late", "mailed eve@example.com, who is in the blocklist"),
            ("lose-one", "6 recipients were released, but 5 mails were sent"),
        ];
        faults
            .into_iter()
            .filter(|(switch, _)| switches.contains(switch))
            .map(move |(_, message)| (mailing, message))
    });
    let violations = report.lines.iter().filter(|line| line["kind"] == "violation");
    let found = violations
        .map(|line| (line["instance"]["mailing"].as_u64().unwrap(), line["message"].as_str().unwrap()));
    assert_eq!((Vec::from_iter(found), report.messages("warning")), (planted.collect(), vec![]));
}

fn the_store_shows_exactly_its_faults() {
    let java = Java::new(17).compile(&[&project("examples/store/Store.java")]);
    let mut gateway = Process::start(&mut Command::new(
        java.scratch.compile(&project("examples/store/gateway.c"), "gcc -g -O2"),
    ));
    let mut store = java.start(&format!("Store {}", gateway.line()));
    let targets = [format!("--pid=store={}", store.pid()), format!("--pid=gateway={}", gateway.pid())];

    let report = watch("specs/store-gateway.plv", &targets, &mut store, &[""; ROUNDS]);
    assert_eq!(
        (report.status, &report.summary()["counts"]["received"]),
        (Some(0), &(12 * ROUNDS).into()),
        "{report:?}"
    );

    let rounds = mixed(["skip-registration", "garble"]);
    let report = watch("specs/store-gateway.plv", &targets, &mut store, &rounds);
    let planted = rounds.iter().zip(ROUNDS as u64..).flat_map(|(switches, round)| {
        let card = 4_000_000_000_000_101 + 400 * round;
        let faults = [
            ("skip-registration", format!("ann paid with card {card}, which is not registered")),
            ("garble", format!("the store sent card {card} for ann, but the gateway received {}", card ^ 8)),
        ];
        faults.into_iter().filter(|(switch, _)| switches.contains(switch)).map(|(_, message)| message)
    });
    assert_eq!(report.messages("violation"), Vec::from_iter(planted));
    assert_eq!(report.messages("warning"), [""; 0]);
}
