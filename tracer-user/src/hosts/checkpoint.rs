//! A monitor's file: a line with its version, a snapshot, and then the journal's entries. Each part has a length and a checksum.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use pltrace_monitor::{CHECKPOINT_VERSION, CheckpointError};
use serde::{Deserialize, Serialize};

use super::journal::Past;
use super::merge::Merge;
use super::stream::Position;
use super::window;
use super::wire::{self, Terms};

const TITLE: &str = "pltrace checkpoint ";

/// It is written from references, and read as values.
#[derive(Default, Serialize, Deserialize)]
pub struct Snapshot<M = Merge, W = window::State, P = Past> {
    pub position: Position,
    pub terms: Terms,
    pub merge: M,
    pub window: W,
    pub past: P,
    /// The monitor's own, unless it is to start afresh.
    pub instances: Option<Bytes>,
    #[serde(skip)]
    pub is_cut_short: bool,
}

pub fn frame(part: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![0; 12];
    wire::append(&mut bytes, part);
    let (head, body) = bytes.split_at_mut(12);
    head[..8].copy_from_slice(&(body.len() as u64).to_le_bytes());
    head[8..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    bytes
}

fn unframe<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, sum) = (bytes.split_off(..8)?.try_into().ok()?, bytes.split_off(..4)?.try_into().ok()?);
    bytes
        .split_off(..u64::from_le_bytes(length) as usize)
        .filter(|body| crc32fast::hash(body) == u32::from_le_bytes(sum))
}

/// Nothing if there is no such file.
pub fn load(path: &Path) -> Result<Option<Result<Snapshot, CheckpointError>>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => bail!("cannot read {}: {error}", path.display()),
        Ok(bytes) => Ok(Some(parse(&bytes))),
    }
}

fn parse(bytes: &[u8]) -> Result<Snapshot, CheckpointError> {
    let (line, mut rest) = bytes.split_at(memchr::memchr(b'\n', bytes).map_or(0, |end| end + 1));
    match str::from_utf8(line).ok().and_then(|line| line.strip_prefix(TITLE)?.trim_end().parse().ok()) {
        Some(CHECKPOINT_VERSION) => {}
        Some(version @ CHECKPOINT_VERSION..) => return Err(CheckpointError::Newer(version)),
        _ => return Err(CheckpointError::Damaged),
    }
    let mut snapshot: Snapshot = unframe(&mut rest)
        .and_then(|body| postcard::from_bytes(body).ok())
        .ok_or(CheckpointError::Damaged)?;
    // A crash can have cut the last one short, and then nothing came of it.
    while !rest.is_empty() && !snapshot.is_cut_short {
        snapshot.is_cut_short = unframe(&mut rest).and_then(|entry| snapshot.past.add_entry(entry)).is_none();
    }
    Ok(snapshot)
}

/// Replaces the file in one step, and gives it open for the journal.
pub fn save(path: &Path, snapshot: &Snapshot<&Merge, &window::State, &Past>) -> Result<File> {
    let write = || {
        let draft = path.with_added_extension("new");
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        writeln!(file, "{TITLE}{CHECKPOINT_VERSION}")?;
        file.write_all(&frame(snapshot))?;
        file.sync_all()?;
        std::fs::rename(draft, path)?;
        File::open(path.with_file_name("."))?.sync_all().map(|()| file)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
