//! What hosts and monitors send each other. Neither takes the other's word for anything but what happened on its own side.

use std::borrow::Cow;

use bytes::Bytes;
use pltrace_monitor::{Effect, Object, Process, Time, Unreadable, Value};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

use crate::service::Task;

const VERSION: u32 = 1;

/// All that both sides must agree on. Each message starts with it.
pub type Terms = [u8; 16];

pub fn terms(task: &Task) -> Terms {
    digest(&(VERSION, task.spec.fingerprint(), task.entry.sample, task.entry.shares))
}

pub fn digest(facts: &impl Serialize) -> [u8; 16] {
    *Sha256::digest(encode(facts)).first_chunk().expect("it is longer")
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("every message is serialisable")
}

#[inline(always)]
pub fn append(bytes: &mut Vec<u8>, part: &impl Serialize) {
    *bytes = postcard::to_extend(part, std::mem::take(bytes)).expect("every message is serialisable");
}

/// Whether it can be part of a subject, and of a file's name.
pub fn is_name(name: &str, may_have_dots: bool) -> bool {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    name.len() <= 200 && if may_have_dots { name.split('.').all(is_word) } else { is_word(name) }
}

/// The components that a host has. None stands for all.
pub type Plays = Option<Vec<String>>;

/// A batch is this, and then its records.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Header {
    /// When its tracer attached. The next two count from then.
    pub life: Time,
    pub number: u64,
    pub events_before: u64,
    pub events: u64,
    pub plays: Plays,
    /// Its programs ran unseen before this life.
    pub joined_late: bool,
    pub is_last: bool,
    pub patience: Time,
    pub keeps_objects: bool,
    /// Its records lie between these two, and no later one is before the second.
    pub start: Time,
    pub watermark: Time,
    /// The time of the last event whose thread waits.
    pub awaited: Option<Time>,
    /// An earlier batch's number, and the times between which the server stored it.
    pub round_trip: Option<(u64, Time, Time)>,
    /// [`Report`]s, one after another. With these, no ticket below `reported` has one to come.
    pub reports: Bytes,
    pub reported: u64,
}

/// Each comes after the nanoseconds since the last.
#[derive(Serialize, Deserialize)]
pub enum Record<'a> {
    /// Its arguments follow. If its thread waits, it has a ticket.
    Event {
        index: usize,
        pid: u32,
        tid: u32,
        ticket: Option<u64>,
    },
    /// Events are missing from here until the next gap.
    GapBegins,
    Gap(Option<u64>),
    Death(Object),
    Warning(&'a str),
}

/// What a thread has done on its event's shortcut.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub ticket: u64,
    pub answers: Vec<(u32, Reply)>,
    pub has_enforced: bool,
    pub waits: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub terms: Terms,
    /// It is sent until it is answered, and carried out once.
    pub id: u128,
    pub expires: Time,
    pub demand: Demand,
}

/// There is no code in it: a call is a number in the tracer's own spec.
#[derive(Serialize, Deserialize)]
pub enum Demand {
    Call {
        call: u32,
        arguments: Vec<Flat>,
        ticket: Option<u64>,
        pid: u32,
    },
    Release {
        ticket: u64,
        effects: Vec<(Effect, Vec<Flat>)>,
    },
    Signal {
        name: Flat,
        pid: u32,
        time: Time,
    },
    /// Of the objects that were sent before a time, a share needs only these.
    Keep {
        share: u32,
        before: Time,
        objects: Vec<Object>,
    },
}

/// With the processor time that it took.
pub type Reply = (Result<Flat, String>, u64);

/// A value that has no others inside, so that no message can nest without end.
#[derive(Clone)]
pub struct Flat(pub Value);

#[derive(Serialize, Deserialize)]
pub enum Plain<'a> {
    Null,
    Boolean(bool),
    Int(i64),
    LargeInt(u64),
    Float(f64),
    Time(Time),
    Text(#[serde(borrow)] Cow<'a, str>),
    Object(Object),
    Unreadable(Unreadable),
}

impl<'a> From<&'a Value> for Plain<'a> {
    #[inline(always)]
    fn from(value: &'a Value) -> Self {
        match *value {
            Value::Null => Self::Null,
            Value::Boolean(boolean) => Self::Boolean(boolean),
            Value::Int(int) => Self::Int(int),
            Value::LargeInt(int) => Self::LargeInt(int),
            Value::Float(float) => Self::Float(float),
            Value::Time(time) => Self::Time(time),
            Value::Text(ref text) => Self::Text(Cow::Borrowed(text)),
            Value::Object(object) => Self::Object(object),
            Value::Unreadable(reason) => Self::Unreadable(reason),
            Value::Clock(_) | Value::Map(_) | Value::Tuple(_) => Self::Unreadable(Unreadable::WrongType),
        }
    }
}

impl From<Plain<'_>> for Value {
    #[inline(always)]
    fn from(plain: Plain) -> Self {
        match plain {
            Plain::Null => Self::Null,
            Plain::Boolean(boolean) => boolean.into(),
            Plain::Int(int) => int.into(),
            Plain::LargeInt(int) => int.into(),
            Plain::Float(float) => float.into(),
            Plain::Time(time) => time.into(),
            Plain::Text(text) => (*text).into(),
            Plain::Object(object) => object.into(),
            Plain::Unreadable(reason) => Self::Unreadable(reason),
        }
    }
}

impl Serialize for Flat {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Plain::from(&self.0).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Flat {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Plain::deserialize(deserializer).map(|plain| Self(plain.into()))
    }
}

/// A host knows its own objects as those of host zero.
#[inline(always)]
pub fn on_host(value: Value, host: u16) -> Value {
    match value {
        Value::Object(object) => object_on_host(object, host).into(),
        other => other,
    }
}

pub fn object_on_host(object: Object, host: u16) -> Object {
    Object { process: Process { host, ..object.process }, ..object }
}
