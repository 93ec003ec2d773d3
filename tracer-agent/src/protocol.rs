//! What pltrace and the agent tell each other over their socket. Events take other ways.

use alloc::string::String;
use alloc::vec::Vec;

use pltrace_evaluator::Code;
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
    /// Rewrites them, now and as classes load. A pool's descriptor may come with this; without one, events
    /// fire the agent's USDT probes.
    Start { patterns: Vec<Pattern>, first_object: u64 },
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
    /// The pool is filling up.
    Wake,
    Failed(String),
    Done,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pattern {
    /// Identifies it in events and reports.
    pub number: u16,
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
