//! What a fraud check costs a Java shop on each side of the monitoring boundary, and whether pltrace advises the best.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use serde_json::Value;
use xshell::{Shell, cmd};

use super::medians;
use crate::child::Child;
use crate::tools;

const PLACEMENTS: [Option<&str>; 4] = [None, Some("system-side"), Some("monitor-side"), Some("hybrid")];
const USERS: [u32; 2] = [40, 120];
const PAYMENTS: u32 = 3600;
const PAYMENT_MICROSECONDS: u32 = 999;
const CHECK_MICROSECONDS: u32 = 1500;

/// The shop has one core and pltrace the other, as if they were on two machines.
struct Rig<'a> {
    shell: &'a Shell,
    pltrace: &'a Path,
    jdk: PathBuf,
    classes: PathBuf,
}

struct Run {
    shop: Child,
    monitor: Option<Child>,
}

fn spec(placement: &str) -> String {
    format!("examples/shop/{placement}.plv")
}

pub fn run(shell: &Shell, pltrace: &Path) -> Result<()> {
    let rig =
        Rig { shell, pltrace, jdk: tools::jdk(shell)?, classes: shell.create_dir("target/programs/shop")? };
    let Rig { jdk, classes, .. } = &rig;
    cmd!(shell, "{jdk}/bin/javac -d {classes} examples/shop/Shop.java").quiet().run()?;
    let figures = medians(&PLACEMENTS, |&placement| {
        let mut run = rig.start(placement)?;
        let monitor_before = run.monitor_micros(shell)?;
        let [_, without_check] = run.serve(120, PAYMENTS, 0)?;
        let of_monitor = (run.monitor_micros(shell)? - monitor_before) / f64::from(PAYMENTS);
        let loaded = USERS
            .map(|users| run.serve(users, PAYMENTS, CHECK_MICROSECONDS))
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        run.finish().map(|()| [loaded[0][0], loaded[1][0], loaded[1][1], without_check, of_monitor])
    })?;
    let name = |placement: Option<&'static str>| placement.unwrap_or("unmonitored");
    println!("\nMilliseconds for a payment, with {USERS:?} users:");
    for (placement, own) in PLACEMENTS.into_iter().zip(&figures) {
        let column = |load: usize| {
            format!("{:8.1} ({:+3.0}%)", own[load] / 1000.0, 100.0 * (own[load] / figures[0][load] - 1.0))
        };
        println!("  {:14}{}", name(placement), String::from_iter((0..USERS.len()).map(column)));
    }
    println!(
        "Microseconds of the shop's core for each payment, with 120 users (target for pltrace: under 2%):"
    );
    for (placement, &[.., all, own, of_monitor]) in PLACEMENTS.into_iter().zip(&figures).skip(1) {
        let (check, own) = (all - own - (figures[0][2] - figures[0][3]), own - figures[0][3]);
        let share = 100.0 * own / f64::from(PAYMENT_MICROSECONDS);
        println!(
            "  {:14}the check {check:6.1}, pltrace {own:5.1} ({share:.1}%), and {of_monitor:5.1} on its own core",
            name(placement)
        );
    }
    let best = (1..PLACEMENTS.len()).min_by(|&left, &right| figures[left][2].total_cmp(&figures[right][2]));
    println!("The cheapest for the shop: {}", name(PLACEMENTS[best.unwrap_or_default()]));
    PLACEMENTS.into_iter().flatten().try_for_each(|placement| {
        rig.advise(placement).map(|advice| println!("  advised from {placement}: {advice}"))
    })
}

impl Rig<'_> {
    fn attach(&self, run: &mut Run, placement: &str, options: &[&str]) -> Result<()> {
        let (Self { shell, pltrace, .. }, pid, spec) = (self, run.shop.pid(), spec(placement));
        let attach =
            cmd!(shell, "taskset -c 1 {pltrace} attach --format json --pid {pid} --spec {spec} {options...}");
        ensure!(
            run.monitor.insert(Child::start(&mut attach.into())?).line()?.contains("ready"),
            "pltrace did not attach"
        );
        Ok(())
    }

    fn start(&self, placement: Option<&str>) -> Result<Run> {
        let Self { shell, jdk, classes, .. } = self;
        let shop = Child::start(&mut cmd!(shell, "taskset -c 0 {jdk}/bin/java -cp {classes} Shop").into())?;
        let mut run = Run { shop, monitor: None };
        run.shop.line()?;
        placement.into_iter().try_for_each(|placement| self.attach(&mut run, placement, &[]))?;
        // The JIT compiler, and pltrace's workers, are given their time.
        run.shop.ask("4 15000 0 0")?;
        run.shop.ask("120 100 20 20").map(|_| run)
    }

    /// The placement that `explain --profile` comes to, from a recording of this one.
    fn advise(&self, placement: &str) -> Result<&'static str> {
        let (Self { shell, pltrace, .. }, spec) = (self, spec(placement));
        let scratch = shell.create_temp_dir()?;
        let recording = scratch.path().join("recording.jsonl").display().to_string();
        // The recording is to be of the real load, and not of the warming up.
        let mut run = self.start(None)?;
        self.attach(&mut run, placement, &["--record", &recording])?;
        run.serve(120, PAYMENTS, CHECK_MICROSECONDS).and_then(|_| run.finish())?;
        let profile: Value = serde_json::from_str(
            &cmd!(shell, "{pltrace} explain --format json --spec {spec} --profile {recording}").read()?,
        )?;
        Ok(match [0, 1].map(|part| profile["parts"][part]["advised"].as_str().unwrap_or_default()) {
            ["system", "system"] => "system-side",
            ["monitor", "monitor"] => "monitor-side",
            ["system", "monitor"] => "hybrid",
            _ => "another",
        })
    }
}

impl Run {
    /// The microseconds that a payment took, and those of the processor's beyond the payment itself.
    fn serve(&mut self, users: u32, payments: u32, check_microseconds: u32) -> Result<[f64; 2]> {
        let (each, clock) = (payments / users, clock_getcpuclockid(Pid::from_raw(self.shop.pid().parse()?))?);
        let before = clock.now()?;
        let answer = self.shop.ask(&format!("{users} {each} {PAYMENT_MICROSECONDS} {check_microseconds}"))?;
        let busy = Duration::from(clock.now()? - before).as_secs_f64() * 1e6;
        let figures = answer.split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        let fraudulent = (0..users * each).filter(|cents| {
            cents % 50 == 49 && (cents / 10 + cents / each).is_multiple_of(3) && self.monitor.is_some()
        });
        ensure!(figures[2] == fraudulent.count() as f64, "the wrong payments were refused: {answer}");
        Ok([figures[0], busy - figures[1]].map(|all| all / f64::from(payments)))
    }

    /// With its workers.
    fn monitor_micros(&self, shell: &Shell) -> Result<f64> {
        let Some(pid) = self.monitor.as_ref().map(Child::pid) else { return Ok(0.0) };
        let workers = shell.read_file(format!("/proc/{pid}/task/{pid}/children"))?;
        workers.split_whitespace().chain([&*pid]).map(|pid| Ok(super::busy_nanos(shell, pid)? / 1000.0)).sum()
    }

    fn finish(self) -> Result<()> {
        let Some(mut monitor) = self.monitor else { return Ok(()) };
        let summary = monitor.interrupt()?.pop().context("pltrace gave no summary")?;
        ensure!(summary.contains(r#""verdict":"holds""#), "{summary}");
        Ok(())
    }
}
