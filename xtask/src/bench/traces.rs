//! Writes seeded traces in which a property holds until the very last event.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufWriter, Result, Write};
use std::path::Path;

use fastrand::Rng;

pub struct Writer {
    out: BufWriter<File>,
    is_json: bool,
    random: Rng,
    /// Events still to write before the faulty end.
    left: usize,
}

pub type Generator = fn(&mut Writer, objects: usize) -> Result<()>;

pub fn write(path: &Path, events: usize, objects: usize, generate: Generator) -> Result<()> {
    let is_json = path.extension().is_some_and(|extension| extension == "jsonl");
    let mut writer =
        Writer { out: BufWriter::new(File::create(path)?), is_json, random: Rng::with_seed(1), left: events };
    generate(&mut writer, objects)?;
    writer.out.flush()
}

impl Writer {
    /// A value that is not a number comes with its JSON quotes.
    fn event(&mut self, name: &str, fields: &[(&str, &dyn Display)]) -> Result<()> {
        self.left = self.left.saturating_sub(1);
        if self.is_json {
            write!(self.out, r#"{{"event":"{name}""#)?;
            fields.iter().try_for_each(|(field, value)| write!(self.out, r#","{field}":{value}"#))?;
            return writeln!(self.out, "}}");
        }
        write!(self.out, "{name}")?;
        fields
            .iter()
            .try_for_each(|(_, value)| write!(self.out, ",{}", value.to_string().trim_matches('"')))?;
        writeln!(self.out)
    }

    /// A random object, until it is time for the end.
    fn pick(&mut self, objects: usize) -> Option<usize> {
        (self.left > 3).then(|| self.random.usize(..objects))
    }
}

pub fn files(writer: &mut Writer, objects: usize) -> Result<()> {
    let mut is_open = vec![false; objects];
    while let Some(file) = writer.pick(objects) {
        let name = if !is_open[file] {
            "open"
        } else if writer.random.u8(..10) == 0 {
            "close"
        } else {
            "write"
        };
        is_open[file] = name != "close";
        writer.event(name, &[("file", &file)])?;
    }
    ["open", "close", "write"].iter().try_for_each(|name| writer.event(name, &[("file", &objects)]))
}

/// Each collection has ten iterators, whose ids are used again once they are stale.
pub fn iterators(writer: &mut Writer, objects: usize) -> Result<()> {
    let mut is_valid = vec![false; objects];
    while let Some(iterator) = writer.pick(objects) {
        let collection = iterator / 10;
        if writer.random.u8(..50) == 0 {
            is_valid[10 * collection..][..10].fill(false);
            writer.event("update", &[("collection", &collection)])?;
        } else if std::mem::replace(&mut is_valid[iterator], true) {
            writer.event("next", &[("iterator", &iterator)])?;
        } else {
            writer.event("create", &[("collection", &collection), ("iterator", &iterator)])?;
        }
    }
    writer.event("create", &[("collection", &objects), ("iterator", &objects)])?;
    writer.event("update", &[("collection", &objects)])?;
    writer.event("next", &[("iterator", &objects)])
}

pub fn accounts(writer: &mut Writer, objects: usize) -> Result<()> {
    let mut balances = vec![None; objects];
    while let Some(number) = writer.pick(objects) {
        let (user, amount) = (format!("\"user{number}\""), writer.random.u32(1..1000));
        let (name, balance) = match balances[number] {
            None => ("login", Some(0)),
            Some(_) if writer.random.u8(..10) == 0 => ("logout", None),
            Some(balance) if balance >= amount => ("withdraw", Some(balance - amount)),
            Some(balance) => ("deposit", Some(balance + amount)),
        };
        let fields: [(_, &dyn Display); 2] = [("user", &user), ("amount", &amount)];
        writer.event(name, &fields[..if name.starts_with("log") { 1 } else { 2 }])?;
        balances[number] = balance;
    }
    writer.event("login", &[("user", &"\"eve\"")])?;
    writer.event("deposit", &[("user", &"\"eve\""), ("amount", &1)])?;
    writer.event("withdraw", &[("user", &"\"eve\""), ("amount", &2)])
}

/// Requests have fresh ids, and each event takes a microsecond.
pub fn requests(writer: &mut Writer, objects: usize) -> Result<()> {
    let (mut waiting, mut micros) = (vec![None; objects], 0u64);
    let stamp = |micros: u64| format!("{}.{:06}", micros / 1_000_000, micros % 1_000_000);
    while let Some(slot) = writer.pick(objects) {
        micros += 1;
        let (name, id) = waiting[slot]
            .take()
            .map_or_else(|| ("request", *waiting[slot].insert(micros)), |id| ("response", id));
        writer.event(name, &[("id", &id), ("time", &stamp(micros))])?;
    }
    waiting
        .into_iter()
        .flatten()
        .try_for_each(|id| writer.event("response", &[("id", &id), ("time", &stamp(micros))]))?;
    writer.event("request", &[("id", &0), ("time", &stamp(micros))])?;
    writer.event("response", &[("id", &0), ("time", &stamp(micros + 60_000_000))])
}

pub fn bids(writer: &mut Writer, objects: usize) -> Result<()> {
    let mut best_bids = vec![None; objects];
    while let Some(item) = writer.pick(objects) {
        let raised = best_bids[item].unwrap_or(0) + writer.random.u32(1..100);
        best_bids[item] = match best_bids[item] {
            None => writer.event("list", &[("item", &item), ("reserve", &200)]).map(|()| Some(0))?,
            Some(200..) if writer.random.u8(..5) == 0 => {
                writer.event("sell", &[("item", &item)]).map(|()| None)?
            }
            Some(_) => writer.event("bid", &[("item", &item), ("amount", &raised)]).map(|()| Some(raised))?,
        };
    }
    writer.event("list", &[("item", &objects), ("reserve", &200)])?;
    writer.event("bid", &[("item", &objects), ("amount", &199)])?;
    writer.event("sell", &[("item", &objects)])
}

/// Each thread has four locks of its own.
pub fn locks(writer: &mut Writer, objects: usize) -> Result<()> {
    let mut is_held = vec![false; 4 * objects];
    while let Some(lock) = writer.pick(4 * objects) {
        is_held[lock] ^= true;
        writer.event(
            if is_held[lock] { "acquire" } else { "release" },
            &[("thread", &(lock / 4)), ("lock", &lock)],
        )?;
    }
    ["acquire", "release", "release"]
        .iter()
        .try_for_each(|name| writer.event(name, &[("thread", &objects), ("lock", &0)]))
}
