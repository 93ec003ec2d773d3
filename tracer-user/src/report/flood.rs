//! Keeps a flood of results from drowning the people who read the journal.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// So many of a kind are shown in one period, and the rest are counted.
const SHOWN: u64 = 10;
pub const PERIOD: Duration = Duration::from_secs(10);

/// By kind and rule: when its period began, and how many there have been in it.
#[derive(Default)]
pub struct Floods(BTreeMap<(&'static str, String), (Instant, u64)>);

impl Floods {
    /// Counts one, and returns whether to show it.
    pub fn admit(&mut self, kind: &'static str, rule: &str) -> bool {
        let (_, count) = self.0.entry((kind, rule.into())).or_insert_with(|| (Instant::now(), 0));
        *count += 1;
        *count <= SHOWN
    }

    /// Ends the periods of this age, and gives each kind and rule with how many were left out.
    pub fn end(&mut self, age: Duration) -> impl Iterator<Item = (&'static str, String, u64)> {
        let ended = self.0.extract_if(.., move |_, (start, _)| start.elapsed() >= age);
        ended
            .filter(|(_, (_, count))| *count > SHOWN)
            .map(|((kind, rule), (_, count))| (kind, rule, count - SHOWN))
    }
}
