//! `pltrace serve` and `pltrace monitor`.

mod configuration;
mod hosts;
mod nats;
mod network;
mod serving;
mod systemd;

use std::path::PathBuf;
use std::process::Command;

use libtest_mimic::Trial;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::{ENGINE, Process, Report, Scratch, pltrace, text, wait_until};

pub fn trials() -> Vec<Trial> {
    [configuration::trials(), serving::trials(), systemd::trials(), hosts::trials(), network::trials()]
        .into_iter()
        .flatten()
        .collect()
}

/// One of the two commands, with a folder of its own.
struct Service {
    process: Process,
    role: &'static str,
    scratch: Scratch,
}

fn engine() -> &'static str {
    ENGINE.get().trim_start_matches("--engine=")
}

impl Service {
    fn start(role: &'static str, config: &str) -> Self {
        Self::start_with(pltrace(), role, config)
    }

    fn start_with(command: Command, role: &'static str, config: &str) -> Self {
        let mut service =
            Self { process: Process::start(&mut Command::new("true")), role, scratch: Scratch::new() };
        service.configure(config);
        service.restart(command);
        service
    }

    fn restart(&mut self, mut command: Command) {
        let log = std::fs::File::options().append(true).create(true).open(self.scratch.path("log")).unwrap();
        self.process = Process::start(command.args([self.role, "--config"]).arg(self.config()).stderr(log));
    }

    fn config(&self) -> PathBuf {
        self.scratch.path("pltrace.yaml")
    }

    fn configure(&self, config: &str) {
        let metrics = if config.contains("metrics:") { "" } else { "metrics: off\n" };
        self.scratch.write("pltrace.yaml", format!("output: results.jsonl\nstate: state\n{metrics}{config}"));
    }

    fn reload(&self, config: &str) {
        let count = || self.log().matches("reload").count();
        let before = count();
        self.configure(config);
        self.process.signal(Signal::SIGHUP);
        wait_until("it has reloaded", || count() > before);
    }

    fn status(&self) -> Vec<Value> {
        let output =
            pltrace().args(["status", "--format=json", "--config"]).arg(self.config()).output().unwrap();
        Report::new(None, &text(&output.stdout)).lines
    }

    /// Waits until every worker's field has a value.
    #[track_caller]
    fn await_all(&self, field: &str, value: impl Into<Value>) -> Vec<Value> {
        let value = value.into();
        self.await_status(&format!("{field} is {value}"), |all| {
            all.iter().filter(|line| line["kind"] == "status").all(|line| line[field] == value)
        })
    }

    #[track_caller]
    fn await_total(&self, field: &str, total: u64) -> Vec<Value> {
        self.await_status(&format!("{field} is {total}"), |all| {
            all.iter().filter_map(|line| line[field].as_u64()).sum::<u64>() == total
        })
    }

    #[track_caller]
    fn await_status(&self, what: &str, holds: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let mut status = Vec::new();
        wait_until(what, || {
            status = self.status();
            !status.is_empty() && holds(&status)
        });
        status
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.scratch.path("log")).unwrap()
    }

    fn results(&self) -> Report {
        Report::new(None, &std::fs::read_to_string(self.scratch.path("results.jsonl")).unwrap_or_default())
    }

    fn workers(&self) -> Vec<i32> {
        let pid = self.process.pid();
        std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
            .unwrap()
            .split_whitespace()
            .map(|pid| pid.parse().unwrap())
            .collect()
    }

    /// As a crash of its machine would.
    fn kill(&mut self) {
        self.process.signal(Signal::SIGSTOP);
        self.workers().into_iter().for_each(|pid| {
            nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), Signal::SIGKILL).unwrap()
        });
        self.process.signal(Signal::SIGKILL);
        self.process.finish();
    }

    fn stop(&mut self) -> Report {
        self.process.signal(Signal::SIGTERM);
        assert_eq!(self.process.finish().0, Some(0), "{}", self.log());
        self.results()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{} {:?}\n{}", self.role, self.status(), self.log());
        }
    }
}
