//! How long attaching to Redis and detaching take, and what pltrace costs while nothing happens.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use xshell::{Shell, cmd};

use super::medians;
use crate::child::Child;
use crate::tools;

const IDLE: Duration = Duration::from_secs(3);

pub fn run(shell: &Shell, pltrace: &Path) -> Result<()> {
    let (folder, scratch) = (tools::redis(shell)?, shell.create_temp_dir()?);
    let scratch = scratch.path();
    let mut redis = Child::start(
        &mut cmd!(shell, "{folder}/redis-server --port 0 --unixsocket {scratch}/socket --dir {scratch}")
            .into(),
    )?;
    while !redis.line()?.contains("Ready to accept") {}
    let measure = |(): &()| {
        let start = Instant::now();
        let mut monitor =
            super::attach(shell, pltrace, &[&redis.pid()], Path::new("specs/redis-clients.plv"))?;
        let attaching = start.elapsed().as_secs_f64();
        let before = cpu_seconds(shell, &monitor)?;
        std::thread::sleep(IDLE);
        let (idling, start) = ((cpu_seconds(shell, &monitor)? - before) / IDLE.as_secs_f64(), Instant::now());
        monitor.interrupt()?;
        Ok([attaching, start.elapsed().as_secs_f64(), 100.0 * idling])
    };
    let [attaching, detaching, idling] = medians(&[()], measure)?[0];
    println!("\nOn Redis, with specs/redis-clients.plv:");
    println!("  from start to ready   {attaching:6.2} s (target: under 0.5 s)");
    println!("  from Ctrl-C to exit   {detaching:6.2} s (target: under 0.5 s)");
    println!("  idle                  {idling:6.2} % of a core (target: under 1 %)");
    Ok(())
}

/// Of its main thread, which is its only one while it is attached.
fn cpu_seconds(shell: &Shell, process: &Child) -> Result<f64> {
    let statistics = shell.read_file(format!("/proc/{}/schedstat", process.pid()))?;
    Ok(statistics.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e9)
}
