//! What a monitor has been told and has done since its last checkpoint, which the stream does not hold. With it, a replay
//! gets the same answers and performs no action.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Write};

use anyhow::{Context, Result};
use pltrace_monitor::{Effect, Stamp, Time, Value};
use serde::{Deserialize, Serialize};

use super::{checkpoint, wire};

/// A call or an action, by its event's time and by all else that tells it from others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Deed(Time, [u8; 16]);

/// Absent for one that has only begun.
type Ending = Option<Result<Value, String>>;

#[derive(Default, Serialize, Deserialize)]
pub struct Past {
    /// Earlier events may have been acted on by a monitor whose journal this is not.
    pub acts_from: Time,
    /// It tells this journal from other monitors'.
    pub signature: Time,
    deeds: BTreeMap<Deed, VecDeque<Ending>>,
}

pub struct Journal {
    pub past: Past,
    /// The checkpoint, which its entries follow.
    pub file: Option<File>,
    pub failure: Option<io::Error>,
}

impl Deed {
    pub fn new(effect: Effect, arguments: &[Value], stamp: Stamp) -> Self {
        Self(stamp.time, wire::digest(&(effect, arguments, stamp)))
    }
}

impl Past {
    pub fn starting(acts_from: Time) -> Self {
        Self { acts_from, signature: acts_from, deeds: BTreeMap::new() }
    }

    pub fn add_entry(&mut self, entry: &[u8]) -> Option<()> {
        let (deed, result): (Deed, Ending) = postcard::from_bytes(entry).ok()?;
        let results = self.deeds.entry(deed).or_default();
        match results.iter_mut().find(|known| known.is_none() && result.is_some()) {
            Some(begun) => *begun = result,
            None => results.push_back(result),
        }
        Some(())
    }

    pub fn forget_before(&mut self, time: Time) {
        self.deeds = self.deeds.split_off(&Deed(time, [0; 16]));
    }
}

impl Journal {
    pub fn recall(&mut self, deed: Deed) -> Option<Ending> {
        self.past.deeds.get_mut(&deed)?.pop_front()
    }

    pub fn is_before_its_time(&self, time: Time) -> bool {
        time < self.past.acts_from
    }

    /// An action must not be performed unless this succeeds.
    pub fn begin(&mut self, deed: Deed, must_last: bool) -> Result<()> {
        self.write(deed, None, must_last).context("the checkpoint cannot be written")
    }

    pub fn end(&mut self, deed: Deed, result: Result<Value, String>) {
        self.write(deed, Some(result), false);
    }

    fn write(&mut self, deed: Deed, result: Ending, must_last: bool) -> Option<()> {
        let file = self.file.as_mut().filter(|_| self.failure.is_none())?;
        let written = file.write_all(&checkpoint::frame(&(deed, result)));
        written
            .and_then(|()| if must_last { file.sync_data() } else { Ok(()) })
            .map_err(|error| self.failure = Some(error))
            .ok()
    }
}
