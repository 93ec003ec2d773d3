//! Turns the records of the kernel, or of one agent, into events.

use std::collections::VecDeque;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use foldhash::{HashMap, HashSet};
use pltrace_common::interpreter::extract;
use pltrace_common::plan::Op;
use pltrace_common::record::{
    EXECUTED, EXITED, FORKED, Header, LOADING, NULL_STRING, OVERLONG_STRING, ProgramRecord, STRING,
    UNREADABLE_STRING,
};
use pltrace_monitor::shortcut::Shortcut;
use pltrace_monitor::{EventId, Object, Process, Stamp, Time, Unreadable, Value, text_from_bytes};
use smallvec::SmallVec;

use super::capture::Reading;
use super::denial::Denial;
use crate::order::{Content, Item};
use crate::target::Roles;
use crate::{clock, relay};

/// What a record holds.
pub enum Layout {
    Event {
        id: EventId,
        name: String,
        roles: Roles,
        /// See [`BLOCKS`](pltrace_common::plan::BLOCKS).
        blocks: u8,
        /// All of its parts are words.
        is_plain: bool,
        denial: Denial,
        shortcut: Option<Shortcut>,
        /// For each string parameter of a blocking event, its position and the word with its address.
        addresses: Vec<(usize, usize)>,
        parts: Vec<Part>,
        /// If it has strings from the entry: the call's number, and the word with its frame.
        call: Option<(u32, usize)>,
        /// The word that `when` gave.
        filter: Option<usize>,
    },
    /// The frame of a call whose return is awaited, and which has string arguments.
    EntryTexts { call: u32 },
    /// A return from a call that began before the attach, or in the process's parent.
    UnmatchedReturn { name: String },
    /// An agent's message.
    Relayed { has_bytes: bool },
}

/// The number of the string that has the bytes of an agent's message.
pub const RELAYED_STRING: u8 = u8::MAX;

pub enum Part {
    Constant(Value),
    /// With the extraction that narrows it.
    Word(usize, Op, Reading),
    Text(usize),
    EntryText(usize),
}

/// A target has started a program, or is about to load a library.
#[derive(Clone)]
pub struct Novelty {
    pub time: Time,
    pub pid: u32,
    pub roles: Roles,
    pub path: PathBuf,
    /// The inode and the size of the program.
    pub executable: Option<(u64, u64)>,
    pub lost_probes: bool,
}

#[derive(Default)]
pub struct Decoder {
    pub novelties: Vec<Novelty>,
    /// How many address spaces have ended.
    pub exits: usize,
    /// By pid, for those that have stood for more than one address space, or may do so.
    epochs: HashMap<u32, u16>,
    /// When the last few epochs began, by pid.
    changes: VecDeque<(u32, Time)>,
    exited: HashSet<u32>,
    /// The processes that still run the program of the target that forked them.
    forked: HashSet<u32>,
    /// By thread, the strings of its next record.
    texts: HashMap<u32, Texts>,
    /// By pid, call and frame.
    entry_texts: HashMap<(u32, u32, u64), Texts>,
    lost: u64,
    relay: Option<relay::Reader>,
    /// By thread.
    relayed_bytes: HashMap<u32, Vec<u8>>,
}

const REMEMBERED_CHANGES: usize = 4096;
/// A target could send strings for ever, and no event that takes them.
const MAX_PENDING_TEXTS: usize = 1 << 18;

type Texts = SmallVec<[Value; 2]>;

impl Decoder {
    pub fn new(relay: Option<relay::Reader>) -> Self {
        Self { relay, ..Self::default() }
    }

    pub fn epoch_at(&self, pid: u32, time: Time) -> u16 {
        let later = self.changes.iter().filter(|&&(other, since)| other == pid && since > time).count();
        self.epochs.get(&pid).copied().unwrap_or_default().wrapping_sub(later as u16)
    }

    /// For an agent's decoder, which hears nothing of processes.
    pub fn begin(&mut self, pid: u32, epoch: u16) {
        self.epochs.insert(pid, epoch);
    }

    pub fn process(&self, pid: u32) -> Process {
        Process { pid, host: 0, epoch: self.epochs.get(&pid).copied().unwrap_or_default() }
    }

    pub fn note_fork(&mut self, pid: u32) {
        self.forked.insert(pid);
    }

    /// One of the kernel's records.
    pub fn decode(&mut self, bytes: &[u8], layouts: &[Layout], values: &mut Vec<Value>) -> Option<Item> {
        let (header, body) = bytes.split_at(size_of::<Header>());
        let header: Header = bytemuck::pod_read_unaligned(header);
        let mut stamp =
            Stamp { time: clock::from_host_monotonic(header.nanos), pid: header.pid, tid: header.tid };
        let content = match header.kind {
            LOADING => self.note(header, body),
            FORKED | EXECUTED | EXITED => self.change_of_process(header, body, values),
            kind if kind == STRING + u32::from(RELAYED_STRING) => {
                self.relayed_bytes
                    .insert(header.tid, body.get(..header.detail as usize).unwrap_or_default().into());
                return None;
            }
            _ => self.take(header, &mut stamp, body, layouts, values)?,
        };
        Some(Item { stamp, lost: header.lost, content })
    }

    /// What a plan has sent. It need not make sense.
    #[inline(always)]
    pub fn take(
        &mut self,
        header: Header,
        stamp: &mut Stamp,
        body: &[u8],
        layouts: &[Layout],
        values: &mut Vec<Value>,
    ) -> Option<Content> {
        // A lost record could have replaced any of these.
        if header.lost > self.lost {
            self.lost = header.lost;
            self.entry_texts.clear();
        }
        let Some(number) = header.kind.checked_sub(STRING) else {
            return Some(self.event(header, stamp, body, layouts, values));
        };
        if self.texts.len() + self.entry_texts.len() > MAX_PENDING_TEXTS {
            (self.texts, self.entry_texts) = Default::default();
        }
        // Any strings from this number on were those of an event that was lost.
        let texts = self.texts.entry(header.tid).or_default();
        texts.truncate(usize::from(number as u8));
        texts.push(text(header.detail, body));
        None
    }

    fn change_of_process(
        &mut self,
        header @ Header { kind, pid, .. }: Header,
        body: &[u8],
        values: &mut Vec<Value>,
    ) -> Content {
        if kind == FORKED {
            self.exited.remove(&pid);
            self.forked.insert(pid);
            return Content::Nothing;
        }
        self.forked.remove(&pid);
        if kind == EXITED && !self.exited.insert(pid) {
            return Content::Nothing;
        }
        self.epochs.entry(pid).and_modify(|epoch| *epoch = epoch.wrapping_add(1)).or_insert(1);
        (self.changes.len() >= REMEMBERED_CHANGES).then(|| self.changes.pop_front());
        self.changes.push_back((pid, clock::from_host_monotonic(header.nanos)));
        self.entry_texts.retain(|&(owner, ..), _| owner != pid);
        self.exits += 1;
        if kind == EXITED {
            return Content::exit(pid, values);
        }
        self.exited.remove(&pid);
        self.note(header, body)
    }

    fn note(&mut self, Header { nanos, pid, kind, detail, .. }: Header, body: &[u8]) -> Content {
        let ProgramRecord { roles, inode, size, path } =
            bytemuck::pod_read_unaligned(&body[..size_of::<ProgramRecord>()]);
        let path = OsStr::from_bytes(CStr::from_bytes_until_nul(&path).unwrap_or_default().to_bytes()).into();
        let (time, executable) =
            (clock::from_host_monotonic(nanos), (kind == EXECUTED).then_some((inode, size)));
        self.novelties.push(Novelty { time, pid, roles, path, executable, lost_probes: detail != 0 });
        Content::Nothing
    }

    #[inline(always)]
    fn event(
        &mut self,
        Header { pid, tid, kind, detail, .. }: Header,
        stamp: &mut Stamp,
        body: &[u8],
        layouts: &[Layout],
        values: &mut Vec<Value>,
    ) -> Content {
        let word = |position: usize| {
            body.as_chunks()
                .0
                .get(position)
                .filter(|_| detail >> position & 1 == 0)
                .map(|&word| u64::from_le_bytes(word))
        };
        let texts = if self.texts.is_empty() { None } else { self.texts.remove(&tid) };
        let Some(layout) = layouts.get(kind as usize) else { return Content::damaged(pid) };
        match *layout {
            Layout::UnmatchedReturn { ref name } if self.forked.contains(&pid) => {
                Content::Blind(format!("a `{name}` was missed: the call began before its process was forked"))
            }
            Layout::UnmatchedReturn { .. } => Content::Nothing,
            Layout::Relayed { has_bytes } => {
                let bytes = has_bytes.then(|| self.relayed_bytes.remove(&tid)).flatten().unwrap_or_default();
                let words = std::array::from_fn(|position| word(position).unwrap_or_default());
                self.relay.as_mut().map_or(Content::Nothing, |read| read(stamp, &words, &bytes, values))
            }
            Layout::EntryTexts { call } => {
                self.entry_texts.insert((pid, call, word(0).unwrap_or_default()), texts.unwrap_or_default());
                Content::Nothing
            }
            Layout::Event { ref name, filter: Some(filter), .. } if word(filter).is_none() => {
                Content::Blind(format!("the `when` of `{name}` could not be decided: {}", Unreadable::Memory))
            }
            Layout::Event { id, ref parts, call, .. } => {
                let from_entry =
                    call.and_then(|(call, frame)| self.entry_texts.remove(&(pid, call, word(frame)?)));
                let process = || self.process(pid);
                let text = |texts: &Option<Texts>, number: usize| {
                    texts
                        .as_ref()
                        .and_then(|texts| texts.get(number))
                        .cloned()
                        .unwrap_or(Value::Unreadable(Unreadable::Lost))
                };
                let value = |part: &Part| match *part {
                    Part::Constant(ref value) => value.clone(),
                    Part::Word(position, ref narrowing, reading) => word(position)
                        .map_or(Value::Unreadable(Unreadable::Memory), |word| {
                            read(extract(narrowing, word), reading, process)
                        }),
                    Part::Text(number) => text(&texts, number),
                    Part::EntryText(number) => text(&from_entry, number),
                };
                values.extend(parts.iter().map(value));
                Content::Event(id, values.len() - parts.len()..values.len())
            }
        }
    }
}

pub fn read(word: u64, reading: Reading, process: impl Fn() -> Process) -> Value {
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

fn text(length: u32, body: &[u8]) -> Value {
    match length {
        NULL_STRING => Value::Null,
        UNREADABLE_STRING => Value::Unreadable(Unreadable::Memory),
        OVERLONG_STRING => Value::Unreadable(Unreadable::TooLong),
        _ => body
            .get(..length as usize)
            .map_or(Value::Unreadable(Unreadable::Lost), |bytes| Value::Text(text_from_bytes(bytes))),
    }
}
