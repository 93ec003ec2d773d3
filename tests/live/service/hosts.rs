//! Tracers and monitors that talk through NATS, all on loopback.

use std::collections::BTreeSet;
use std::path::Path;

use libtest_mimic::Trial;

use super::Service;
use super::nats::Nats;
use super::serving::{entry, exe};
use crate::attaching::{Setup, WORK, setup};
use crate::harness::{Process, Scratch, pltrace, wait_until};
use crate::java::Java;
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    trials![Needs::Java;
        monitors_share_the_instances, a_replay_repeats_ids_but_no_action, a_monitor_asks_and_denies, a_jvm_keeps_the_objects_that_a_monitor_stores,
        close_orders_are_suspect, tls_and_credentials_are_used, a_host_with_another_spec_is_not_trusted, an_outage_past_the_buffer_is_counted,
    ]
}

fn config(settings: String, spec: &Path, target: &str, more: &str) -> String {
    format!("{settings}specs:\n{}", entry("work", spec, target, &format!("time_limit: 50s, {more}")))
}

/// A tracer and a monitor, once each knows of the other.
fn pair(nats: &Nats, spec: &Path, target: &str, settings: &str, more: &str) -> (Service, Service) {
    let [tracer, monitor] = ["serve", "monitor"]
        .map(|role| Service::start(role, &config(nats.settings("one", settings), spec, target, more)));
    monitor.await_all("hosts", 1);
    (tracer, monitor)
}

fn monitors_share_the_instances() {
    // Every share needs the event that has no key.
    let rules = r#"events { mixed() = { mix(round) } when (round == 0) } state { int limit; } rules { mixed -> limit := 3; }
        foreach (round) { state { int seen; } rules { work(round) -> seen++; work(round) \ seen == limit -> violation("{round}"); } }"#;
    let (nats, Setup { spec, program, target, .. }) = (Nats::start(), &mut setup(&format!("{WORK} {rules}")));
    let config = |own: &str| {
        config(nats.settings("one", ""), spec, &exe(program), &format!("shares: 3, own_shares: {own}"))
    };
    let (_tracer, mut monitors) = (
        Service::start("serve", &config("[]")),
        ["[0, 2]", "[1]"].map(|own| Service::start("monitor", &config(own))),
    );
    monitors.iter().for_each(|monitor| _ = monitor.await_all("hosts", 1));
    target.call(1, 1);
    target.call(3, 900);
    let violations = |monitor: &Service| {
        Vec::from_iter(monitor.status().iter().map(|share| share["violations"].as_u64().unwrap()))
    };
    wait_until("all have come", || monitors.iter().flat_map(violations).sum::<u64>() == 900);
    assert!(monitors.iter().flat_map(violations).all(|count| count > 200));

    let rival = Service::start("monitor", &config("[1]"));
    rival.await_all("state", "standing by");
    let reports = monitors.each_mut().map(Service::stop);
    assert_eq!(
        BTreeSet::from_iter(reports.iter().flat_map(|report| report.messages("violation"))).len(),
        900
    );
    rival.await_all("violations", reports[1].summary()["violations"].clone());
}

fn a_replay_repeats_ids_but_no_action() {
    let notes = Scratch::new();
    let rules = format!(
        r#"state {{ int seen; }} rules {{ work -> seen++, violation("{{seen}}"), exec("mktemp", "{}/{{seen}}-XXXXXX"); }}"#,
        notes.path("").display()
    );
    let (nats, Setup { spec, program, target, .. }) = (Nats::start(), &mut setup(&format!("{WORK} {rules}")));
    let (_tracer, mut monitor) = pair(&nats, spec, &exe(program), "", "");
    let mut raise = |monitor: &Service, total: u64| {
        target.call(1, 2);
        monitor.await_all("violations", total);
        wait_until("each has been acted on", || notes.shell("ls").lines().count() >= total as usize);
    };
    raise(&monitor, 2);
    monitor.stop();
    monitor.restart(pltrace());
    raise(&monitor, 4);
    monitor.kill();
    monitor.restart(pltrace());
    raise(&monitor, 6);
    let report = monitor.stop();
    let found = Vec::from_iter(
        report
            .lines
            .iter()
            .filter(|line| line["kind"] == "violation")
            .map(|line| (line["message"].as_str(), line["id"].as_str())),
    );
    assert_eq!(
        Vec::from_iter(BTreeSet::from_iter(&found).into_iter().filter_map(|(message, _)| *message)),
        ["1", "2", "3", "4", "5", "6"]
    );

    // Another monitor has the share for a while.
    let mut other = Service::start("monitor", &config(nats.settings("one", ""), spec, &exe(program), ""));
    other.await_all("violations", 6);
    raise(&other, 8);
    other.stop();
    monitor.restart(pltrace());
    monitor.await_all("violations", 8);
    monitor.stop();

    // Without its checkpoint, it reads the whole stream again.
    std::fs::write(monitor.scratch.path("state/work.0.checkpoint"), "pltrace checkpoint 1\ncut").unwrap();
    monitor.restart(pltrace());
    monitor.await_all("violations", 8);
    raise(&monitor, 10);
    let again = monitor.stop();
    let ids = BTreeSet::from_iter(again.lines.iter().filter_map(|line| line["id"].as_str()));
    assert!(
        ids.len() == 10
            && again.messages("violation").len() >= 14
            && again.messages("warning")[0].contains("damaged"),
        "{again:?}"
    );
    assert_eq!(notes.shell("ls | cut -d- -f1 | sort -n | tr -d '\\n'"), "12345678910");
}

fn a_monitor_asks_and_denies() {
    let code = r#"#include <stdio.h>
        #include <signal.h>
        int marks, signals; void count(int number) { signals += number == SIGUSR1; }
        PROBED int is_odd(int n) { return n % 2; } PROBED int quick(int n) { USE(n); return n; } PROBED int slow(int n) { USE(-n); return n; }
        int main(void) {
          signal(SIGUSR1, count); setbuf(stdout, NULL); puts("ready"); getchar();
          for (int n = 0; n < 6; n++) { printf("%d ", quick(n)); printf("%d ", slow(n)); }
          printf("%d\n", marks); while (getchar() > 0) printf("%d\n", signals); }"#;
    let rules = r#"events { quick(n) = { quick(n) } slow(n) = { slow(n) } } state { int total; }
        conditions { systemSide { isOdd(n) = { is_odd(n) != 0 } isEven(n) = { is_odd(n) == 0 } } isLarge(int n) = c { n > 2 } }
        actions { systemSide { mark() = { marks += 1 } } }
        rules { quick \ isOdd(n) -> deny(-1); slow -> total += n; slow \ isLarge(total) && isEven(n) -> mark(), deny(total); slow(5) -> signal("USR1"); }"#;
    let (nats, scratch) = (Nats::start(), Scratch::new());
    let (program, spec) = (scratch.build("target", code, ""), scratch.write("spec.plv", rules));
    let mut target = Process::calls(&program);
    let (tracer, mut monitor) = pair(&nats, &spec, &exe(&program), "", "");
    assert_eq!(target.ask(""), "0 0 -1 1 2 3 -1 3 4 10 -1 5 2");
    wait_until("it has been signalled", || target.ask("") == "1");
    monitor.await_all("events", 12);
    assert_eq!(monitor.stop().summary()["verdict"], "holds", "{}", tracer.log());
}

fn a_jvm_keeps_the_objects_that_a_monitor_stores() {
    let java = Java::with_main(
        17,
        r#"static void keep(StringBuilder text) {} static boolean use() { return true; }
        public static void main(String[] words) throws Exception {
          System.out.println("ready"); System.in.read(); keep(new StringBuilder("abc"));
          Thread.sleep(3000); System.gc(); System.out.println(use()); System.in.read(); }"#,
    )
    .with_own_launcher();
    let rules = r#"events { keep(text) = { Main.keep(text) } use() = { Main.use() } } state { object kept; }
        conditions { systemSide { isLong(text) = { text.length() > 2 } } } rules { keep -> kept := text; use \ isLong(kept) -> deny(false); }"#;
    let (nats, group, arguments) =
        (Nats::start(), super::systemd::ControlGroup::new(), java.arguments("Main"));
    let mut target = Process::when_ready(group.command(&arguments[0]).args(&arguments[1..]));
    let (_tracer, mut monitor) =
        pair(&nats, &java.scratch.write("spec.plv", rules), &format!("cgroup: {}", group.name()), "", "");
    assert_eq!(target.ask(""), "false");
    assert_eq!(monitor.stop().summary()["verdict"], "holds");
}

fn close_orders_are_suspect() {
    let rules = r#"upon (work(round)) { state { int seen; } rules { work(round) -> seen++; work(round) \ seen == 2 -> violation("{round}"), Done; } }"#;
    let (nats, mut setups) = (Nats::start(), [(); 2].map(|()| setup(&format!("{WORK} {rules}"))));
    let config = |host: &str, setup: &Setup| {
        config(nats.settings(host, "max_skew: 3s"), &setup.spec, &exe(&setup.program), "")
    };
    let _tracers = [
        Service::start("serve", &config("one", &setups[0])),
        Service::start("serve", &config("two", &setups[1])),
    ];
    let mut monitor = Service::start("monitor", &config("three", &setups[0]));
    monitor.await_all("hosts", 2);
    // Only the first key is used by both hosts.
    setups[0].target.call(1, 1);
    setups[1].target.call(2, 2);
    assert_eq!(monitor.await_all("events", 5)[0]["unordered"], 3);
    let report = monitor.stop();
    assert_eq!((report.messages("suspect"), report.messages("violation")), (vec!["0"], vec!["1"]));
    let history =
        report.lines.iter().find(|line| line["kind"] == "suspect").unwrap()["history"].as_array().unwrap();
    let origins =
        history.iter().map(|event| (event["host"].as_str().unwrap(), event["pid"].as_u64().unwrap() as u32));
    assert_eq!(Vec::from_iter(origins), [("one", setups[0].target.pid()), ("two", setups[1].target.pid())]);
}

fn tls_and_credentials_are_used() {
    let (nats, Setup { spec, program, target, .. }) = (Nats::start_guarded(), &mut setup(WORK));
    let files = [
        ("ca", "ca.pem"),
        ("certificate", "client.pem"),
        ("key", "client.key"),
        ("credentials", "user.creds"),
    ];
    let settings =
        files.map(|(key, file)| format!("{key}: {}", nats.scratch.path(file).display())).join(", ");
    let (_tracer, monitor) = pair(&nats, spec, &exe(program), &settings, "");
    target.call(1, 7);
    monitor.await_all("events", 7);
    let wrong = [
        (settings.replace("ca.pem", "other.pem"), "certificate"),
        (settings.split(", credentials").next().unwrap().into(), "authorization"),
    ];
    for (settings, said) in wrong {
        let stranger =
            Service::start("serve", &config(nats.settings("two", &settings), spec, &exe(program), ""));
        wait_until(said, || stranger.log().to_lowercase().contains(said));
    }
    assert_eq!(monitor.status()[0]["hosts"], 1);
}

fn a_host_with_another_spec_is_not_trusted() {
    let counting = format!(
        r#"{WORK} state {{ int seen; }} rules {{ work -> seen++; work \ seen == 2 -> violation(); }}"#
    );
    let (nats, mut own, mut other) = (Nats::start(), setup(&counting), setup(WORK));
    let (_tracer, mut monitor) = pair(&nats, &own.spec, &exe(&own.program), "", "");
    let _stranger =
        Service::start("serve", &config(nats.settings("two", ""), &other.spec, &exe(&other.program), ""));
    monitor.await_all("silentHosts", vec!["two"]);
    other.target.call(1, 9);
    own.target.call(1, 2);
    monitor.await_all("suspects", 1);
    let report = monitor.stop();
    assert!(
        report.summary()["events"] == 2
            && report.messages("warning")[0].contains("host two: it has another spec"),
        "{report:?}"
    );
}

fn an_outage_past_the_buffer_is_counted() {
    let (mut nats, Setup { spec, program, target, .. }) = (Nats::start(), &mut setup(WORK));
    let (tracer, monitor) = pair(&nats, spec, &exe(program), "", "buffer: 1");
    nats.process.signal(nix::sys::signal::Signal::SIGKILL);
    (0..60).for_each(|_| target.call(1, 5000));
    tracer.await_status("it has dropped some", |all| all[0]["lost"] != 0);
    nats.restart(std::process::Command::new(super::nats::program()));
    let count = |all: &[serde_json::Value], field: &str| all[0][field].as_u64().unwrap();
    let status = monitor
        .await_status("all are accounted for", |all| count(all, "events") + count(all, "lost") == 300_000);
    assert!(count(&status, "events") > 10_000 && count(&status, "lost") > 0, "{status:?}");
}
