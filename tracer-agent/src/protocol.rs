//! What pltrace and the agent tell each other over their socket. Events take other ways.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;

use pltrace_common::record::FEW_VALUES;
use pltrace_evaluator::shortcut::Shortcut;
use pltrace_evaluator::{Binary, Code, Share, Value, ValueType};
use serde::{Deserialize, Serialize};

use crate::classfile;

/// The agent answers each with any number of reports, and then [`Report::Done`].
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// The loaded classes, without their members.
    ListClasses,
    /// Those with these full names.
    Describe(Vec<String>),
    /// Those that a spec can mean by this name, with their supertypes and subtypes.
    DescribeFamily(String),
    /// Finds the methods that patterns match, and changes nothing.
    Survey(Vec<Pattern>),
    /// Rewrites them, now and as classes load. A pool's descriptor comes with this if any pattern needs one.
    Start { patterns: Vec<Pattern>, first_object: u64, calls: Calls },
    /// Where the JVM finds its classes, and which it understands.
    Setting,
    /// These objects are stored, so they count as sent just now. This and the next get no answer.
    Keep(Vec<u64>),
    /// Lets go of the objects that were last sent before this time.
    Release(u64),
    /// Restores the classes, as closing the socket also does. The agent then closes it.
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// `code` is an address in this copy of the agent. A copy serves one pltrace at a time.
    Hello {
        token: String,
        code: u64,
        is_busy: bool,
    },
    Class(Class),
    Found(Match),
    /// The class of exceptions that this pattern names has been loaded.
    KnowsException(u16),
    /// Objects that have been collected.
    Deaths(Vec<u64>),
    Setting {
        class_path: String,
        version: String,
    },
    /// A verdict could not be carried out.
    Trouble(String),
    Failed(String),
    Done,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pattern {
    /// Identifies it in events and reports.
    pub number: u16,
    /// Its events go through the pool, and not by the USDT probes.
    pub is_pooled: bool,
    pub blocks: bool,
    pub may_be_denied: bool,
    /// An event is dropped unless the read at this position is in the share.
    pub sample: Option<(usize, Share)>,
    /// With the read that each of the event's arguments is, and its type.
    pub shortcut: Option<(Shortcut, Vec<(usize, ValueType)>)>,
    pub class: Option<String>,
    pub method: String,
    /// By argument.
    pub types: Vec<Option<String>>,
    pub has_rest: bool,
    pub moment: Moment,
    /// The declared type of the result, or a class of the exception.
    pub outcome_type: Option<String>,
    pub reads: Vec<Read>,
    /// It needs that many of the first reads. An event is dropped only if this gives false.
    pub filter: Option<(Code, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Moment {
    Entry,
    Return,
    Throw,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Read {
    pub root: Root,
    pub steps: Vec<Step>,
    /// Even a string, a boxed number or an enum is taken as an object.
    pub wants_identity: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Root {
    Receiver,
    Argument(usize),
    /// The result, the exception, or the object that a constructor has made.
    Outcome,
    /// The first step is a static field of this class.
    Class(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Step {
    Field(String),
    Element(u32),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Class {
    /// As the JVM writes it: `java/util/Map$Entry`.
    pub name: String,
    pub is_interface: bool,
    /// It came with the JDK.
    pub is_platform: bool,
    /// The fields, then the methods. Absent if they were not asked for, or the class is not yet linked.
    pub members: Option<[Vec<Member>; 2]>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub descriptor: String,
    pub flags: u16,
}

impl From<&classfile::Member<'_>> for Member {
    fn from(member: &classfile::Member) -> Self {
        Self { name: member.name.into(), descriptor: member.descriptor.into(), flags: member.flags }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Match {
    pub pattern: u16,
    pub class: String,
    pub method: Member,
    /// It is what a lambda runs, whose own arguments are the last so many.
    pub lambda_arity: Option<usize>,
    /// Why its calls cannot be seen.
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Obstacle {
    #[error("is native, so it has no code to rewrite")]
    Native,
    #[error("is an intrinsic, which the JIT compiler replaces with code of its own")]
    Intrinsic,
    #[error("is too near the JVM's limits on size to take more code")]
    TooLarge,
    #[error("is a constructor, and the JVM allows no handler around the whole of one")]
    Constructor,
    #[error("could not be rewritten while the program waited")]
    Busy,
    #[error("is in a class file that pltrace cannot read")]
    Malformed,
    #[error("has a class loader that does not pass `java.*` classes on to the JVM's")]
    Isolated,
    #[error("is in a class that the JVM will not change ({0})")]
    Refused(String),
}

/// The system-side bodies that a JVM may have to run.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Calls {
    /// A term names others by their position here.
    pub terms: Vec<Term>,
    /// Those that a shortcut may make, by their number in the spec: the term, and what its result must be.
    pub own: BTreeMap<u32, (usize, Option<ValueType>)>,
    /// Some are for the agent's own threads.
    pub serves: bool,
    /// Some are given objects whose event no longer waits.
    pub keeps_objects: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Term {
    Supplied(usize),
    /// As the spec writes it.
    Class(String),
    /// That of the method in which the thread waits.
    OwnClass,
    /// The files of a block's classes, its own last.
    Defined(Vec<Vec<u8>>),
    Field(usize, String),
    Element(usize, usize),
    Method(usize, String, Vec<usize>),
    /// Makes a number one of the type with this letter.
    Convert(u8, usize),
    /// Gives a number the type of one of the waiting method's parameters, counted from the last.
    Declared(usize, usize),
    /// Of a field.
    Assign {
        holder: usize,
        field: String,
        operator: Option<Binary>,
        value: usize,
    },
}

/// What pltrace puts in a parcel.
#[derive(Serialize, Deserialize)]
pub enum Errand {
    Call { term: usize, arguments: Vec<Value>, wants_identity: bool },
    Deny(Option<Value>),
    Throw { class: String, text: String },
}

/// The words and bytes of a message with one value, or why there is none.
pub type Reply = Result<([u64; FEW_VALUES], Vec<u8>), String>;

/// With the processor time that it took.
pub type TimedReply = (Reply, u64);

/// What a thread reports on its shortcut: each call that it has made, with the reply.
pub type Replies = Vec<(u32, TimedReply)>;

pub const CONSTRUCTOR: &str = "<init>";

/// Whether a class or type, as a spec writes it, can mean the one with this full name. Packages and outer classes
/// may be left out.
pub fn is_called(full: &str, written: &str) -> bool {
    let is_separator = |byte: u8| matches!(byte, b'.' | b'/' | b'$');
    let Some(start) = full.len().checked_sub(written.len()) else { return false };
    let (before, last) = full.as_bytes().split_at(start);
    let is_same = |(&left, right): (&u8, u8)| left == right || is_separator(left) && is_separator(right);
    last.iter().zip(written.bytes()).all(is_same) && before.last().is_none_or(|&byte| is_separator(byte))
}
