//! Turns the kernel's records into events.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

use pltrace_common::plan::{MAX_STRING_BYTES, MAX_VALUES};
use pltrace_common::record::{EXECUTED, EXITED, FORKED, Header};
use pltrace_monitor::{EventId, Object, Process, Stamp, Unreadable, Value, text_from_bytes};
use smallvec::{SmallVec, smallvec};

use super::capture::Reading;
use super::programs::Programs;
use crate::clock;
use crate::order::{Content, Item};

/// What a record holds. Its strings come first; a word's position is counted from after them.
pub enum Layout {
    Event {
        id: EventId,
        name: String,
        parts: Vec<Part>,
        texts: usize,
        /// If it has strings from the entry: the call's number, and the word with its frame.
        call: Option<(u32, usize)>,
        /// The word that `when` gave.
        filter: Option<usize>,
    },
    /// The string arguments of a call whose return is awaited, then its frame.
    EntryTexts { call: u32, count: usize },
}

pub enum Part {
    Constant(Value),
    Word(usize, Reading),
    Text(usize),
    EntryText(usize),
}

pub struct Decoder {
    layouts: Vec<Layout>,
    programs: Programs,
    /// By pid, for those that have stood for more than one address space, or may do so.
    epochs: HashMap<u32, u16>,
    exited: HashSet<u32>,
    /// By pid, call and frame.
    entry_texts: HashMap<(u32, u32, u64), SmallVec<[Value; 2]>>,
    lost: u64,
}

struct Record<'a> {
    header: Header,
    body: &'a [u8],
    texts: usize,
}

impl Decoder {
    pub fn new(layouts: Vec<Layout>, programs: Programs) -> Self {
        Self {
            layouts,
            programs,
            epochs: HashMap::new(),
            exited: HashSet::new(),
            entry_texts: HashMap::new(),
            lost: 0,
        }
    }

    pub fn decode(&mut self, bytes: &[u8]) -> Item {
        let (header, body) = bytes.split_at(size_of::<Header>());
        let header: Header = bytemuck::pod_read_unaligned(header);
        // A lost record could have replaced any of these.
        if header.lost > self.lost {
            self.lost = header.lost;
            self.entry_texts.clear();
        }
        let content = match header.kind {
            FORKED | EXECUTED | EXITED => self.change_of_process(header, body),
            _ => self.event(header, body),
        };
        let stamp =
            Stamp { time: clock::from_host_monotonic(header.nanos), pid: header.pid, tid: header.tid };
        Item { stamp, lost: header.lost, content }
    }

    fn change_of_process(&mut self, Header { kind, pid, .. }: Header, body: &[u8]) -> Content {
        if kind == FORKED {
            self.exited.remove(&pid);
            return Content::Nothing;
        }
        if kind == EXITED && !self.exited.insert(pid) {
            return Content::Nothing;
        }
        self.epochs.entry(pid).and_modify(|epoch| *epoch = epoch.wrapping_add(1)).or_insert(1);
        self.entry_texts.retain(|&(owner, ..), _| owner != pid);
        if kind == EXITED {
            return Content::Event(EventId::EXIT, smallvec![pid.into()]);
        }
        let path = OsStr::from_bytes(CStr::from_bytes_until_nul(body).unwrap_or_default().to_bytes());
        self.programs.blind_spot(pid, path.as_ref()).map_or(Content::Nothing, Content::Blind)
    }

    fn event(&mut self, header: Header, body: &[u8]) -> Content {
        match self.layouts[header.kind as usize] {
            Layout::EntryTexts { call, count } => {
                let record = Record { header, body, texts: count };
                let texts = (0..count).map(|position| record.text(position)).collect();
                self.entry_texts.insert((header.pid, call, record.word(0).unwrap_or_default()), texts);
                Content::Nothing
            }
            Layout::Event { id, ref name, ref parts, texts, call, filter } => {
                let record = Record { header, body, texts };
                if filter.is_some_and(|filter| record.word(filter).is_none()) {
                    return Content::Blind(format!(
                        "the `when` of `{name}` could not be decided: {}",
                        Unreadable::Memory
                    ));
                }
                let from_entry = call.and_then(|(call, frame)| {
                    self.entry_texts.remove(&(header.pid, call, record.word(frame)?))
                });
                let process = || Process {
                    pid: header.pid,
                    host: 0,
                    epoch: self.epochs.get(&header.pid).copied().unwrap_or_default(),
                };
                let value = |part: &Part| match *part {
                    Part::Constant(ref value) => value.clone(),
                    Part::Word(position, reading) => record
                        .word(position)
                        .map_or(Value::Unreadable(Unreadable::Memory), |word| read(word, reading, process)),
                    Part::Text(position) => record.text(position),
                    Part::EntryText(position) => from_entry
                        .as_ref()
                        .map_or(Value::Unreadable(Unreadable::Lost), |texts| texts[position].clone()),
                };
                Content::Event(id, parts.iter().map(value).collect())
            }
        }
    }
}

fn read(word: u64, reading: Reading, process: impl Fn() -> Process) -> Value {
    match reading {
        Reading::Int { is_signed: true } => (word as i64).into(),
        Reading::Int { is_signed: false } => word.into(),
        Reading::IntAsFloat { is_signed } => if is_signed { word as i64 as f64 } else { word as f64 }.into(),
        Reading::Boolean => (word != 0).into(),
        Reading::Object if word == 0 => Value::Null,
        Reading::Object => Object { address: word, process: process() }.into(),
        Reading::Float32 => f64::from(f32::from_bits(word as u32)).into(),
        Reading::Float64 => f64::from_bits(word).into(),
    }
}

impl Record<'_> {
    fn raw(&self, position: usize) -> u64 {
        u64::from_le_bytes(self.body.as_chunks().0[position])
    }

    fn value(&self, position: usize) -> Option<u64> {
        (self.header.faulted >> position & 1 == 0).then(|| self.raw(position))
    }

    fn word(&self, position: usize) -> Option<u64> {
        self.value(2 * self.texts + position)
    }

    fn text(&self, position: usize) -> Value {
        match (self.value(2 * position), self.value(2 * position + 1)) {
            (Some(0), _) => Value::Null,
            (Some(_), Some(length @ ..=MAX_STRING_BYTES)) => {
                let earlier = (0..position)
                    .map(|earlier| self.raw(2 * earlier + 1))
                    .filter(|&length| length <= MAX_STRING_BYTES);
                Value::Text(text_from_bytes(
                    &self.body[8 * MAX_VALUES + earlier.sum::<u64>() as usize..][..length as usize],
                ))
            }
            (Some(_), Some(_)) => Value::Unreadable(Unreadable::TooLong),
            _ => Value::Unreadable(Unreadable::Memory),
        }
    }
}
