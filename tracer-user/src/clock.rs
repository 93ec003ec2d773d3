//! The time of a live run.

use std::sync::LazyLock;

use nix::time::{ClockId, clock_gettime};
use pltrace_monitor::Time;

/// Stamps are the host's monotonic clock, moved once so that they read as Unix time.
static UNIX_OFFSET: LazyLock<i64> = LazyLock::new(|| read(ClockId::CLOCK_REALTIME) - host_monotonic());

/// Probes read the host's clock, but in a time namespace pltrace's own is shifted.
static NAMESPACE_OFFSET: LazyLock<i64> = LazyLock::new(|| namespace_offset("self"));

/// How far a process's monotonic clock is ahead of the host's.
pub fn namespace_offset(process: &str) -> i64 {
    let offsets = std::fs::read_to_string(format!("/proc/{process}/timens_offsets")).unwrap_or_default();
    let monotonic = offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
    let parts = monotonic.split_whitespace().filter_map(|part| part.parse::<i64>().ok());
    parts.zip([Time::NANOS_PER_SECOND, 1]).map(|(part, unit)| part * unit).sum()
}

fn read(clock: ClockId) -> i64 {
    let time = clock_gettime(clock).expect("Linux has this clock");
    time.tv_sec() * Time::NANOS_PER_SECOND + time.tv_nsec()
}

fn host_monotonic() -> i64 {
    read(ClockId::CLOCK_MONOTONIC) - *NAMESPACE_OFFSET
}

pub fn now() -> Time {
    from_host_monotonic(host_monotonic() as u64)
}

/// The clock that hosts agree on. Unlike [`now`], it can step.
pub fn wall() -> Time {
    Time::from_nanos(read(ClockId::CLOCK_REALTIME))
}

pub fn from_host_monotonic(nanos: u64) -> Time {
    Time::from_nanos(nanos as i64 + *UNIX_OFFSET)
}
