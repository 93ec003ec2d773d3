//! What it costs to send events through NATS to a monitor.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;
use xshell::{Shell, TempDir, cmd};

use super::{busy_nanos, medians};
use crate::child::Child;
use crate::tools;

const EVENTS: u64 = 20_000_000;
const BLOCKING_EVENTS: u64 = 2000;
const IDLE_HOSTS: usize = 40;
/// A host that has nothing to send sends this many batches a second.
const BEATS: f64 = 5.0;

const KEYED: &str = r#"events { work(key, size) = { work(round, size) } where { key := round % 10000; } }
    foreach (key) { state { int total; } rules { work -> total += size; work \ total < 0 -> violation(); } }"#;
const BLOCKING: &str = r#"events { work(key, size) = { work(key, size) } }
    state { int total; } rules { work -> total += size; work \ total < 0 -> deny(0); }"#;

struct Rig<'a> {
    shell: &'a Shell,
    pltrace: &'a Path,
    services: Vec<Child>,
    target: Child,
    nats: Child,
    program: PathBuf,
    port: u16,
    folder: TempDir,
}

pub fn run(shell: &Shell, pltrace: &Path) -> Result<()> {
    let nats = tools::unpacked(shell, "nats", &["nats-server"], false)?.join("usr/sbin/nats-server");
    let program = tools::target(shell, "calls", &[])?;
    let start = |spec, hosts, skew| Rig::start((shell, pltrace), (&nats, &program), spec, hosts, skew);
    let flowing = medians(&[1, 2], |&hosts| {
        let mut rig = start(KEYED, hosts, "5ms")?;
        let (before, begun) = (rig.busy()?, Instant::now());
        rig.target.ask(&format!("1 {EVENTS}"))?;
        rig.await_status("events", EVENTS)?;
        let (rate, after) = (EVENTS as f64 / begun.elapsed().as_secs_f64() / 1e6, rig.busy()?);
        let stored: f64 = cmd!(shell, "du --summarize --bytes")
            .arg(rig.folder.path().join("jetstream"))
            .read()?
            .split('\t')
            .next()
            .unwrap_or_default()
            .parse()?;
        let [nats, monitor, tracer] = [0, 1, 2].map(|part| (after[part] - before[part]) / EVENTS as f64);
        Ok([rate, tracer, nats, monitor, stored / EVENTS as f64])
    })?;
    println!(
        "\n{EVENTS} events about 10,000 instances, from one target through NATS into one monitor (target: 1M a second):"
    );
    for (hosts, [rate, tracer, nats, monitor, bytes]) in
        ["one host", "beside an idle host"].into_iter().zip(flowing)
    {
        println!(
            "  {hosts:20}{rate:.2}M a second; ns each: tracer {tracer:.0}, NATS {nats:.0}, monitor {monitor:.0}; {bytes:.1} bytes each"
        );
    }
    let cases = [(1, "0"), (2, "0"), (2, "5ms")];
    let waits = medians(&cases, |&(hosts, skew)| {
        Ok([start(BLOCKING, hosts, skew)?
            .target
            .ask(&format!("1 {}", BLOCKING_EVENTS / if skew == "0" { 1 } else { 10 }))?
            .parse()?])
    })?;
    println!("Microseconds for a blocking event:");
    cases.iter().zip(waits).for_each(|((hosts, skew), [nanos])| {
        println!("  {hosts} hosts, max_skew {skew:4}{:8.0}", nanos / 1000.0)
    });
    let rig = start(KEYED, IDLE_HOSTS, "5ms")?;
    let idle = medians(&[()], |()| {
        let before = rig.busy()?;
        std::thread::sleep(Duration::from_secs(2));
        let after = rig.busy()?;
        Ok([0, 1].map(|part| (after[part] - before[part]) / (2000.0 * BEATS * IDLE_HOSTS as f64)))
    })?;
    println!(
        "Microseconds for each batch of {IDLE_HOSTS} idle hosts: NATS {:.0}, monitor {:.0}",
        idle[0][0], idle[0][1]
    );
    Ok(())
}

impl<'a> Rig<'a> {
    /// Only the first host has a target that runs.
    fn start(
        (shell, pltrace): (&'a Shell, &'a Path),
        (nats, program): (&Path, &Path),
        spec: &str,
        hosts: usize,
        skew: &str,
    ) -> Result<Self> {
        let (folder, port) =
            (shell.create_temp_dir()?, std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
        let store = folder.path();
        let nats = Child::start(
            Command::from(
                cmd!(shell, "{nats} --addr 127.0.0.1 --jetstream --store_dir {store}")
                    .arg(format!("--port={port}")),
            )
            .stderr(Stdio::null()),
        )?;
        let [own, idle] = ["own", "idle"].map(|name| store.join(name));
        [&own, &idle].into_iter().try_for_each(|copy| shell.copy_file(program, copy))?;
        shell.write_file(store.join("spec.plv"), spec)?;
        let mut rig = Self {
            shell,
            pltrace,
            services: Vec::new(),
            target: Child::start(&mut Command::new(&own))?,
            nats,
            program: own,
            port,
            folder,
        };
        rig.target.line()?;
        rig.add("monitor", skew, 1)?;
        rig.add("serve", skew, 512)?;
        rig.program = idle;
        (1..hosts).try_for_each(|_| rig.add("serve", skew, 1))?;
        rig.await_status("hosts", hosts as u64).map(|()| rig)
    }

    fn add(&mut self, role: &str, skew: &str, buffer: u32) -> Result<()> {
        let (Self { shell, pltrace, port, program, .. }, number) = (&*self, self.services.len());
        let entry = format!(
            "file: spec.plv, target: {{ exe: {} }}, engine: inline, assume_fresh: true, buffer: {buffer}",
            program.display()
        );
        let nats = format!("nats: {{ servers: 127.0.0.1:{port}, host: host{number}, max_skew: {skew} }}");
        let config = self.folder.path().join(format!("{number}.yaml"));
        shell.write_file(&config, format!("output: results.jsonl\nstate: state{number}\nmetrics: off\n{nats}\nspecs: {{ work: {{ {entry} }} }}"))?;
        let service = Child::start(
            Command::from(cmd!(shell, "{pltrace} {role} --config {config}")).stderr(Stdio::null()),
        )?;
        self.services.push(service);
        Ok(())
    }

    fn await_status(&self, field: &str, value: u64) -> Result<()> {
        let (Self { shell, pltrace, .. }, config, start) =
            (self, self.folder.path().join("0.yaml"), Instant::now());
        loop {
            let answer = cmd!(shell, "{pltrace} status --format json --config {config}")
                .ignore_stderr()
                .ignore_status()
                .read()?;
            let status = serde_json::from_str::<Value>(&answer).unwrap_or_default();
            if status[field] == value {
                return Ok(());
            }
            ensure!(
                start.elapsed().as_secs() < 100 && status["lost"].as_u64() <= Some(0),
                "the monitor never had {value} {field}: {status}"
            );
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// The nanoseconds of NATS, the monitor and the first tracer.
    fn busy(&self) -> Result<[f64; 3]> {
        let of_worker = |service: &Child| {
            let pid = service.pid();
            busy_nanos(self.shell, self.shell.read_file(format!("/proc/{pid}/task/{pid}/children"))?.trim())
        };
        Ok([
            busy_nanos(self.shell, &self.nats.pid())?,
            of_worker(&self.services[0])?,
            of_worker(&self.services[1])?,
        ])
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        self.services.iter_mut().for_each(|service| _ = service.interrupt());
    }
}
