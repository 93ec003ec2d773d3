//! What a worker tells the supervisor of itself.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pltrace_monitor::Time;
use serde::{Deserialize, Serialize};

use crate::clock;

const PULSE: Duration = Duration::from_millis(250);

/// The upper bounds of the buckets, in seconds.
pub const WAIT_BOUNDS: [f64; 9] = [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, f64::INFINITY];

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub state: String,
    /// What it waits for, or why it has failed.
    pub reason: Option<String>,
    pub events: u64,
    pub violations: u64,
    pub suspects: u64,
    pub lost: u64,
    pub instances: u64,
    /// In seconds.
    pub lag: f64,
    pub waits: Waits,
    pub by_rule: BTreeMap<String, u64>,
    pub doubts: Vec<String>,
    pub unwritten: u64,
    pub restarts: u64,
    pub hosts: u64,
    pub silent_hosts: Vec<String>,
    pub unordered: u64,
}

/// How long blocking events have held their threads.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Waits {
    pub buckets: [u64; WAIT_BOUNDS.len()],
    pub seconds: f64,
    /// No thread waits longer, however late pltrace is.
    #[serde(skip)]
    limit: Time,
}

/// When the figures were last sent, and in which state.
#[derive(Default)]
pub struct Pulse(Option<(Instant, &'static str)>);

impl Waits {
    pub fn new(limit: Time) -> Self {
        Self { limit, ..Self::default() }
    }

    /// One that began then has just ended.
    pub fn add(&mut self, start: Time) {
        let seconds = Time::from_nanos(clock::now().nanos - start.nanos).min(self.limit).as_float();
        self.buckets[WAIT_BOUNDS.partition_point(|&bound| bound < seconds)] += 1;
        self.seconds += seconds;
    }
}

impl Pulse {
    pub fn beat(&mut self, state: &'static str, figures: impl FnOnce() -> Figures) -> Result<()> {
        if self.0.is_some_and(|(last, before)| before == state && last.elapsed() < PULSE) {
            return Ok(());
        }
        self.0 = Some((Instant::now(), state));
        writeln!(std::io::stdout(), "{}", serde_json::json!(Figures { state: state.into(), ..figures() }))
            .context("the service has gone")
    }
}
