//! The example systems, each with a Java and a C component under one spec.

use std::path::PathBuf;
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

pub struct MailSystem {
    pub front: Process,
    pub sender: PathBuf,
    _spooler: Process,
    pub java: Java,
}

impl MailSystem {
    /// Each of the two makes a command that runs a program on its host.
    pub fn start(of_front: impl Fn(&str) -> Command, of_senders: impl Fn(&str) -> Command) -> Self {
        let java = Java::new(17)
            .with_own_launcher()
            .compile(&[&project("examples/mail/FrontEnd.java"), &project("examples/mail/Blocklist.java")]);
        let (spool, sender) =
            (java.scratch.path(""), java.scratch.compile(&project("examples/mail/sender.c"), "gcc -g -O2"));
        let (queue, classes) = (
            spool.join("queue"),
            std::env::join_paths([&spool, &unpacked("usr/share/java/h2.jar")]).unwrap(),
        );
        nix::unistd::mkfifo(&queue, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let options = ["--no-run-if-empty", "--max-args=1", "--max-procs=4", "--delimiter=\\n", "--arg-file"];
        let (_spooler, arguments) = (
            Process::start(of_senders("xargs").args(options).arg(queue).arg(&sender)),
            java.arguments("-cp"),
        );
        let front = Process::when_ready(
            of_front(&arguments[0]).args(&arguments[1..]).arg(classes).arg("FrontEnd").arg(&spool),
        );
        Self { front, sender, _spooler, java }
    }

    /// The switches of so many rounds, and what they cause, by mailing.
    pub fn faults(rounds: usize, first_mailing: u64) -> (Vec<String>, Vec<(u64, &'static str)>) {
        let faults = [
            ("block-late", "mailed eve@example.com, who is in the blocklist"),
            ("lose-one", "6 recipients were released, but 5 mails were sent"),
        ];
        let rounds = mixed(faults.map(|(switch, _)| switch))[..rounds].to_vec();
        let planted = rounds.iter().zip(first_mailing..).flat_map(|(switches, mailing)| {
            faults
                .into_iter()
                .filter(|(switch, _)| switches.contains(switch))
                .map(move |(_, message)| (mailing, message))
        });
        (rounds.clone(), planted.collect())
    }
}

fn the_mail_system_shows_exactly_its_faults() {
    let MailSystem { front, sender, .. } =
        &mut MailSystem::start(|program| Command::new(program), |program| Command::new(program));
    let targets = [
        format!("--pid=front={}", front.pid()),
        format!("--exe=sender={}", sender.display()),
        "--user=root".into(),
    ];

    let report = watch("specs/mail.plv", &targets, front, &[""; ROUNDS]);
    assert_eq!(
        (report.status, &report.summary()["counts"]["sending"]),
        (Some(0), &(6 * ROUNDS).into()),
        "{report:?}"
    );

    let (rounds, planted) = MailSystem::faults(ROUNDS, ROUNDS as u64 + 1);
    let report = watch("specs/mail.plv", &targets, front, &rounds);
    let violations = report.lines.iter().filter(|line| line["kind"] == "violation");
    let found = violations
        .map(|line| (line["instance"]["mailing"].as_u64().unwrap(), line["message"].as_str().unwrap()));
    assert_eq!((Vec::from_iter(found), report.messages("warning")), (planted, vec![]));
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
