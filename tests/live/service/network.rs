//! The mail system with its JVM, its senders and the monitor on three hosts, each a network namespace.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use libtest_mimic::Trial;
use nix::sys::signal::Signal;

use super::Service;
use super::nats::{self, Nats};
use super::systemd::ControlGroup;
use crate::harness::{Process, Report, Scratch, project, wait_until};
use crate::java::systems::MailSystem;
use crate::{Needs, trials};

const ROUNDS: usize = 24;
const PARTITION: Duration = Duration::from_secs(10);

pub fn trials() -> Vec<Trial> {
    trials![Needs::Java; undisturbed, the_monitor_is_killed, nats_is_restarted, the_senders_are_cut_off, a_silent_host_stalls_no_other]
}

struct Host(Process);

impl Host {
    fn new() -> Self {
        Self(Process::when_ready(Command::new("unshare").args([
            "--net",
            "sh",
            "-c",
            "ip link set lo up; echo ready; read _",
        ])))
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/ns/net", self.0.pid())).arg(program);
        command
    }

    fn pltrace(&self) -> Command {
        self.command(env!("CARGO_BIN_EXE_pltrace"))
    }

    fn run(&self, script: &str) {
        assert!(self.command("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
    }
}

struct Network {
    monitor: Service,
    _tracers: [Service; 2],
    system: MailSystem,
    _group: ControlGroup,
    nats: Nats,
    /// The JVM's, the senders' and the monitor's, each with a wire to the server's.
    hosts: [Host; 3],
    hub: Host,
}

impl Network {
    fn start(settings: &str, time_limit: &str) -> Self {
        let (hub, hosts) = (Host::new(), [(); 3].map(|()| Host::new()));
        for (number, host) in hosts.iter().enumerate() {
            let pid = host.0.pid();
            hub.run(&format!("ip link add wire{number} type veth peer name wire netns {pid}; ip address add 10.0.{number}.1/24 dev wire{number}; ip link set wire{number} up"));
            host.run(&format!("ip address add 10.0.{number}.2/24 dev wire; ip link set wire up"));
        }
        let nats = Nats::start_with(hub.command(&nats::program()), "0.0.0.0", Scratch::new(), "");
        let (system, group) = (
            MailSystem::start(|program| hosts[0].command(program), |program| hosts[1].command(program)),
            ControlGroup::new(),
        );
        group.add(system.front.pid());
        let spec = system.java.scratch.write("mail.plv", std::fs::read(project("specs/mail.plv")).unwrap());
        let start = |number: usize, role, name: &str, components: &str| {
            let nats = format!(
                "nats: {{ servers: 10.0.{number}.1:{}, plaintext: true, host: {name}, max_skew: 50us, {settings} }}",
                nats.port
            );
            let entry = format!(
                "mail: {{ file: {}, time_limit: {time_limit}, components: {{ {components} }} }}",
                spec.display()
            );
            Service::start_with(hosts[number].pltrace(), role, &format!("{nats}\nspecs: {{ {entry} }}"))
        };
        let tracers = [
            start(
                0,
                "serve",
                "office",
                &format!("front: {{ cgroup: {}, main_class: FrontEnd }}", group.name()),
            ),
            start(
                1,
                "serve",
                "relay",
                &format!("sender: {{ exe: {}, user: root }}", system.sender.display()),
            ),
        ];
        let monitor = start(2, "monitor", "watcher", "");
        monitor.await_all("hosts", 2);
        Self { monitor, _tracers: tracers, system, _group: group, nats, hosts, hub }
    }

    /// `disturb` comes while a mailing is under way, after each third of the rounds.
    fn play(&mut self, mut disturb: impl FnMut(&mut Self, usize)) -> Report {
        let (rounds, planted) = MailSystem::faults(ROUNDS, 1);
        for (round, switches) in rounds.iter().enumerate() {
            self.system.front.send(&format!("{switches}\n"));
            (round > 0 && round % (ROUNDS / 3) == 0).then(|| disturb(self, round / (ROUNDS / 3)));
            self.system.front.line();
        }
        let raised =
            (8 * ROUNDS - rounds.iter().filter(|switches| switches.contains("lose-one")).count()) as u64;
        self.monitor.await_status("all are accounted for", |all| {
            ["events", "lost"].iter().filter_map(|field| all[0][field].as_u64()).sum::<u64>() == raised
        });
        let report = self.monitor.stop();
        let violations = report.lines.iter().filter(|line| line["kind"] == "violation");
        // One that is repeated has the same id.
        let distinct = BTreeSet::from_iter(violations.map(|line| {
            (
                line["instance"]["mailing"].as_u64().unwrap(),
                line["message"].as_str().unwrap(),
                line["id"].as_str(),
            )
        }));
        let (found, planted) = (
            Vec::from_iter(distinct.into_iter().map(|(mailing, message, _)| (mailing, message))),
            BTreeSet::from_iter(planted),
        );
        match report.summary()["doubts"].as_array().unwrap().is_empty() {
            true => assert_eq!(found, Vec::from_iter(planted)),
            false => assert!(found.iter().all(|violation| planted.contains(violation)), "{found:?}"),
        }
        report
    }

    fn play_and_miss_nothing(&mut self, disturb: impl FnMut(&mut Self, usize)) -> Report {
        let report = self.play(disturb);
        assert_eq!(report.summary()["doubts"], serde_json::json!([]), "{:?}", report.messages("warning"));
        report
    }
}

fn undisturbed() {
    assert_eq!(Network::start("", "50s").play_and_miss_nothing(|_, _| {}).messages("warning"), [""; 0]);
}

fn the_monitor_is_killed() {
    Network::start("", "50s").play_and_miss_nothing(|network, time| {
        // The first leaves a checkpoint with a mailing in it, which the second must replay from.
        if time == 1 {
            _ = network.monitor.stop()
        } else {
            network.monitor.kill()
        }
        network.monitor.restart(network.hosts[2].pltrace());
    });
}

fn nats_is_restarted() {
    Network::start("", "50s").play_and_miss_nothing(|network, time| {
        network.nats.process.signal(if time == 1 { Signal::SIGINT } else { Signal::SIGKILL });
        network.nats.process.finish();
        network.nats.restart(network.hub.command(&nats::program()));
    });
}

fn the_senders_are_cut_off() {
    Network::start("silence: 50s", "50s").play_and_miss_nothing(|network, time| {
        if time == 1 {
            network.hub.run("ip link set wire1 down");
            std::thread::sleep(PARTITION);
            network.hub.run("ip link set wire1 up");
        }
    });
}

fn a_silent_host_stalls_no_other() {
    let report = Network::start("silence: 2s", "500ms").play(|network, time| {
        if time == 1 {
            network.hub.run("ip link set wire1 down");
            network.monitor.await_all("silentHosts", vec!["relay"]);
        } else {
            // The JVM's events go on being checked.
            wait_until("it has caught up", || {
                network.monitor.results().messages("suspect").len() >= ROUNDS / 3 - 1
            });
            network.hub.run("ip link set wire1 up");
            network.monitor.await_all("hosts", 2);
        }
    });
    let warnings = report.messages("warning").join("\n");
    assert!(
        report.summary()["lost"].as_u64().unwrap() > 30
            && warnings.contains("host relay: it is silent")
            && warnings.contains("it is back"),
        "{report:?}"
    );
}
