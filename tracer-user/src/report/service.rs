//! The service's results: all of them in a file, and as many as people can read in the journal.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pltrace_monitor::trace::Json;
use pltrace_monitor::{Log, Spec, Summary, Time, Violation};
use sha2::{Digest, Sha256};

use super::flood::{Floods, PERIOD};
use super::rotated::RotatedFile;
use super::text::Named;
use super::{BUFFER_BYTES, console, json};
use crate::hosts::Roster;

/// The journal gets no more of a message than this.
const SHOWN_BYTES: usize = 2000;

pub struct ServiceLog {
    name: String,
    roster: Option<Roster>,
    file: RotatedFile,
    pending: Vec<u8>,
    floods: Floods,
    /// The violations of one instant, each with how often it has come.
    twins: (Time, HashMap<[u8; 32], u32>),
    pub by_rule: BTreeMap<String, u64>,
    /// The results that the file did not take.
    pub unwritten: u64,
}

impl ServiceLog {
    pub fn new(name: &str, path: &Path, roster: Option<Roster>) -> Result<Self> {
        let file = RotatedFile::open(path).with_context(|| format!("cannot write {}", path.display()))?;
        let (pending, floods, twins, by_rule, unwritten) = Default::default();
        Ok(Self { name: name.into(), roster, file, pending, floods, twins, by_rule, unwritten })
    }

    pub fn violation(&mut self, violation: &Violation, spec: &Spec) {
        let (id, Violation { rule, message, instance, event, is_suspect, .. }) =
            (self.id(violation), violation);
        let roster = self.roster.clone();
        self.write(|out| {
            json::violation(out, violation, spec, roster.as_ref()).and_then(|()| json::append(out, "id", &id))
        });
        *self.by_rule.entry(rule.to_string()).or_default() += u64::from(!is_suspect);
        let level = if *is_suspect { console::SUSPECT } else { console::VIOLATION };
        if self.floods.admit(level.0, rule) {
            let keys =
                Vec::from_iter(instance.iter().map(|(name, value)| format!(r#""{name}":{}"#, Json(value))));
            let fields = [
                ("PLTRACE_ID", &*id),
                ("PLTRACE_RULE", rule),
                ("PLTRACE_EVENT", event),
                ("PLTRACE_INSTANCE", &format!("{{{}}}", keys.join(","))),
                ("PLTRACE_LOCATION", &spec.locate(violation.span).to_string()),
            ];
            let comma = if instance.is_empty() { "" } else { ", " };
            console::say(
                level,
                &format!("{} (rule {rule}{comma}{})", shown(message), Named(instance)),
                &fields,
            );
        }
    }

    /// It comes from what happened, and not from the order of reporting, so a replay gives the same one.
    fn id(&mut self, Violation { rule, message, instance, event, time, .. }: &Violation) -> String {
        let keys = Vec::from_iter(instance.iter().map(|(_, value)| value));
        let facts = postcard::to_allocvec(&(&self.name, &**rule, message, keys, event.as_str(), time));
        let hash = Sha256::digest(facts.expect("they are serialisable"));
        if std::mem::replace(&mut self.twins.0, *time) != *time {
            self.twins.1 = HashMap::new();
        }
        let twins = self.twins.1.entry(hash.into()).or_default();
        *twins += 1;
        let id = hash[..16].iter().fold(0, |id, &byte| id << 8 | u128::from(byte));
        format!("{:032x}", id.wrapping_add((*twins).into()))
    }

    pub fn log(&mut self, log: &Log) {
        self.write(|out| json::log(out, log));
        self.floods.admit(console::LOG.0, "").then(|| console::say(console::LOG, shown(&log.message), &[]));
    }

    pub fn warning(&mut self, message: &str) {
        self.write(|out| json::warning(out, message));
        self.floods.admit(console::WARNING.0, "").then(|| console::warning(shown(message)));
    }

    pub fn summary(&mut self, summary: &Summary) {
        self.write(|out| json::summary(out, summary, None));
        self.end_floods(Duration::ZERO);
    }

    fn write(&mut self, line: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) {
        line(&mut self.pending)
            .and_then(|()| json::append(&mut self.pending, "spec", &self.name))
            .expect("writing to memory cannot fail");
        (self.pending.len() >= BUFFER_BYTES).then(|| self.flush());
    }

    /// Monitoring goes on even if the disk is full.
    pub fn flush(&mut self) {
        if !self.pending.is_empty()
            && let Err(error) = self.file.append(&self.pending)
        {
            self.unwritten += memchr::memchr_iter(b'\n', &self.pending).count() as u64;
            let error = anyhow::anyhow!(
                "results are being lost, since {} cannot be written: {error}",
                self.file.path.display()
            );
            self.floods.admit("error", "").then(|| console::error(&error));
        }
        self.pending.clear();
        self.end_floods(PERIOD);
    }

    /// Fails unless every result so far is on the disk.
    pub fn sync(&mut self) -> Result<()> {
        self.flush();
        ensure!(self.unwritten == 0, "{} lacks some results", self.file.path.display());
        self.file.sync().with_context(|| format!("cannot write {}", self.file.path.display()))
    }

    fn end_floods(&mut self, age: Duration) {
        for (kind, rule, count) in self.floods.end(age) {
            let of_rule = if rule.is_empty() { String::new() } else { format!(" of rule {rule}") };
            let message = format!(
                "{count} more {kind} lines{of_rule} are left out here; see {}",
                self.file.path.display()
            );
            console::say(
                console::WARNING,
                &message,
                &[("PLTRACE_RULE", &rule), ("PLTRACE_LEFT_OUT", &count.to_string())],
            );
        }
    }
}

fn shown(message: &str) -> &str {
    &message[..message.floor_char_boundary(SHOWN_BYTES)]
}
