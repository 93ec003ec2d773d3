//! The line at the bottom of the terminal: a live run's status, or a trace's progress.

use std::fmt::Write;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanCount, HumanDuration, ProgressBar, ProgressState, ProgressStyle};
use pltrace_monitor::Monitor;

use super::Reporter;

const STATUS_INTERVAL: Duration = Duration::from_millis(500);
/// A trace that is checked sooner than this shows no bar.
const PROGRESS_DELAY: Duration = Duration::from_millis(500);
const BAR_WIDTH: usize = 30;

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}

pub struct Status {
    line: ProgressBar,
    /// When it was last shown, and the number of events then.
    shown: (Instant, u64),
}

impl Status {
    pub fn new(reporter: &mut Reporter) -> Self {
        reporter.footer = ProgressBar::new_spinner().with_style(style("{wide_msg}"));
        let mut status = Self { line: reporter.footer.clone(), shown: (Instant::now(), 0) };
        status.show([0; 5]);
        status
    }

    pub fn update(&mut self, monitor: &Monitor<impl pltrace_monitor::Observer>) {
        let elapsed = self.shown.0.elapsed();
        if elapsed >= STATUS_INTERVAL {
            let rate = ((monitor.events() - self.shown.1) as f64 / elapsed.as_secs_f64()).round() as u64;
            self.show([
                rate,
                monitor.events(),
                monitor.live_instances() as u64,
                monitor.violations(),
                monitor.lost(),
            ]);
        }
    }

    fn show(&mut self, figures: [u64; 5]) {
        let [rate, events, instances, violations, lost] = figures.map(HumanCount);
        self.line.set_message(format!("{rate} events/s | {instances} live instances | {lost} lost | {violations} violations | {events} events"));
        self.shown = (Instant::now(), events.0);
    }
}

pub fn progress_bar(length: Option<u64>) -> ProgressBar {
    let draw = |state: &ProgressState, out: &mut dyn Write| {
        let (read, filled) = (HumanBytes(state.pos()), (state.fraction() * BAR_WIDTH as f32) as usize);
        _ = match state.len().map(HumanBytes) {
            _ if state.elapsed() < PROGRESS_DELAY => Ok(()),
            Some(length) => write!(
                out,
                "[{:BAR_WIDTH$}] {read} of {length}, {} left",
                "=".repeat(filled),
                HumanDuration(state.eta())
            ),
            None => write!(out, "{read} read"),
        };
    };
    length
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style("{progress}").with_key("progress", draw))
}
