//! What there is to do at one instruction.

use pltrace_common::x86_64::RSP;

use super::elf::Address;
use super::fetch::Fetch;
use super::places::SpotKind;
use super::planner::Request;
use super::x86_64::entry::EntrySite;

/// The stack pointer at the entry, which identifies a call.
pub const FRAME: Fetch = Fetch::Register(RSP);

/// A return event, which pairs a probe at the entry with one at each way out.
pub struct Call<'r> {
    pub request: &'r Request<'r>,
    pub number: u32,
    /// The return address, then the values that the event needs from the entry.
    pub kept: Vec<Fetch>,
    pub uses_trampoline: bool,
    /// The `ret` instructions to probe, and whether each is in another function.
    pub exits: Vec<(Address, bool)>,
}

pub enum Task<'r> {
    Enter(&'r Request<'r>),
    Keep(&'r Call<'r>),
    Return {
        call: &'r Call<'r>,
        is_shared: bool,
    },
    /// Keeps a register for a [`Fetch::Entered`].
    Remember {
        request: &'r Request<'r>,
        register: u8,
        number: u32,
    },
}

/// All that happens at one instruction.
pub struct Visit<'r> {
    pub site: EntrySite,
    /// If it is a jump to a function's entry: the mark to leave there when the word is not zero.
    pub marks: Vec<(u32, Fetch, &'r Request<'r>)>,
    /// The mark which says that the function has not been called, but has looped.
    pub loop_mark: Option<u32>,
    pub entering: Vec<Task<'r>>,
    pub others: Vec<Task<'r>>,
}

impl<'r> Task<'r> {
    pub fn request(&self) -> &'r Request<'r> {
        match *self {
            Self::Enter(request) | Self::Remember { request, .. } => request,
            Self::Keep(call) | Self::Return { call, .. } => call.request,
        }
    }

    /// The order among those of one instruction.
    pub fn rank(&self) -> u64 {
        match (self, &self.request().spot.kind) {
            (Self::Return { .. }, _) => u64::MAX,
            (_, SpotKind::Inside { rank, .. }) => 1 + rank,
            (_, SpotKind::Usdt { .. }) => u64::MAX - 1,
            _ => 0,
        }
    }

    pub fn loops(&self) -> Option<&'r [Address]> {
        if let SpotKind::Entry { loops, .. } = &self.request().spot.kind { Some(loops) } else { None }
    }

    /// A bit for each register that it reads on entry.
    pub fn registers(&self) -> u32 {
        let fetches: Vec<_> = match *self {
            Self::Enter(request) => request.fetches().collect(),
            Self::Keep(call) => call
                .kept
                .iter()
                .chain(call.request.entry_texts().flat_map(|text| [&text.address, &text.length]))
                .collect(),
            Self::Remember { register, .. } => return 1 << register,
            Self::Return { .. } => Vec::new(),
        };
        fetches.iter().fold(0, |registers, fetch| registers | fetch.registers())
    }
}

impl<'r> Visit<'r> {
    pub fn new(site: EntrySite) -> Self {
        Self { site, marks: Vec::new(), loop_mark: None, entering: Vec::new(), others: Vec::new() }
    }

    pub fn requests(&self) -> impl Iterator<Item = &'r Request<'r>> {
        self.entering
            .iter()
            .chain(&self.others)
            .map(Task::request)
            .chain(self.marks.iter().map(|&(.., request)| request))
    }
}
