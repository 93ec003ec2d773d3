//! Finds the places in one file at which a pattern's event happens, and its names' values there.

mod function;
mod indirect;
mod inlined;
mod inside;
mod line;
mod signature;
mod usdt;

use pltrace_monitor::Diagnostic;
use pltrace_monitor::ast::Pattern;

pub use self::function::is_source_file;
pub use self::usdt::usdt_type;
use super::capture::Operand;
use super::denial::Denial;
use super::dwarf::{DebugInfo, Definition};
use super::elf::{Address, Image};
use super::x86_64::stores::PendingStores;

/// An instruction at which an event is seen.
#[derive(Clone)]
pub struct Spot {
    pub address: Address,
    pub kind: SpotKind,
    /// What is there, for `explain`.
    pub description: String,
}

#[derive(Clone)]
pub enum SpotKind {
    /// A function's first instruction, with the jumps that lead there without being calls.
    Entry {
        loops: Vec<Address>,
        denial: Denial,
    },
    /// Anywhere else. Events at one address go by their rank, and then as they are declared.
    Inside {
        rank: u64,
        stores: PendingStores,
    },
    Usdt {
        semaphore: Option<Address>,
    },
}

impl Spot {
    pub fn denial(&self) -> Denial {
        if let SpotKind::Entry { denial, .. } = self.kind { denial } else { Denial::NO_CALL }
    }
}

pub struct Place<'a> {
    pub spot: Spot,
    pub function: Option<Definition<'a>>,
    pub names: Vec<(String, Operand<'a>)>,
}

/// Places that all see the same occurrences, the best first. They differ in which values they have.
pub type Alternatives<'a> = Vec<Place<'a>>;

pub struct Finder<'a, 'f> {
    pub image: &'f Image<'a>,
    pub info: Option<&'a DebugInfo<'a>>,
    /// The files that are loaded beside it.
    pub neighbours: &'f [&'f Image<'a>],
    pub warnings: Vec<Diagnostic>,
}

impl<'a> Finder<'a, '_> {
    /// Nothing if the file does not have the pattern; an error if its events could not be seen exactly.
    pub fn find(&mut self, pattern: &Pattern) -> Result<Vec<Alternatives<'a>>, Diagnostic> {
        match pattern {
            Pattern::Function(pattern) => self.function(pattern),
            Pattern::Line { file, line, .. } => self.line(file, *line),
            Pattern::Usdt { provider, probe, arguments, .. } => self.usdt(provider, probe, arguments),
            Pattern::Method(_) | Pattern::Term => Ok(Vec::new()),
        }
    }
}
