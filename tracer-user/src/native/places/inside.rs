//! What inlined copies and source lines share: a place in the middle of a function, and its variables.

use std::collections::HashSet;

use iced_x86::{FlowControl, Instruction};

use super::{Finder, Spot, SpotKind};
use crate::native::dwarf::{Definition, Entry, Lines, Point};
use crate::native::elf::Address;
use crate::native::location::Location;
use crate::native::tasks::FRAME;
use crate::native::x86_64::flow::Flow;
use crate::native::x86_64::graph::Graph;
use crate::native::x86_64::instructions::{can_be_probed, written_registers};
use crate::native::x86_64::stores::PendingStores;

/// A function that has a frame, with all of its pieces.
pub(super) struct Host<'a> {
    pub definition: Definition<'a>,
    pub graph: Graph,
}

/// The instructions that one occurrence can be seen at, each with the point before it.
pub(super) struct Run<'a>(Vec<(Instruction, Point<'a>)>, PendingStores);

impl<'a> Finder<'a, '_> {
    /// None if the linker discarded it.
    pub(super) fn host(&self, definition: Definition<'a>) -> Option<Host<'a>> {
        let mut pieces = definition.0.ranges();
        pieces.retain(|piece| self.image.has_code_at(piece.start));
        let is_cold =
            |start| self.image.functions_at(Address(start)).iter().any(|symbol| symbol.has_suffix(&["cold"]));
        let entry = pieces.iter().map(|piece| piece.start).find(|&start| !is_cold(start))?;
        Some(Host { definition, graph: Flow::graph_of(self.image, entry, &pieces) })
    }

    pub(super) fn point(
        &self,
        function: Definition<'a>,
        entry: Address,
        address: u64,
        view: u64,
    ) -> Point<'a> {
        Point {
            address,
            view,
            function: (function, entry),
            frame: if address == entry.0 { Some(FRAME) } else { self.image.frame_at(address) },
        }
    }

    pub(super) fn run(&self, host: &Host<'a>, lines: &Lines, start: u64, view: u64) -> Run<'a> {
        let point = |address| {
            self.point(
                host.definition,
                Address(host.graph.entry),
                address,
                if address == start { view } else { 0 },
            )
        };
        let stores = (host.definition.is_optimised() || host.is_optimised_by_gcc(lines))
            .then(|| PendingStores::after(&host.graph, start, point(start).frame.as_ref()));
        let instructions = host.graph.quiet_run(start).into_iter();
        Run(
            instructions.map(|instruction| (instruction, point(instruction.ip()))).collect(),
            stores.unwrap_or_default(),
        )
    }
}

impl<'a> Run<'a> {
    /// Each instruction that can be probed, with its position in the run.
    pub fn spots(&self, rank: u64, description: &str) -> impl Iterator<Item = (usize, Spot)> {
        let probeable = self.0.iter().enumerate().filter(|(_, (instruction, _))| can_be_probed(instruction));
        probeable.map(move |(position, (instruction, _))| {
            // One that was put off comes before those that begin there.
            let kind =
                SpotKind::Inside { rank: if position == 0 { 1 + rank } else { 0 }, stores: self.1.clone() };
            (position, Spot { address: Address(instruction.ip()), kind, description: description.into() })
        })
    }

    /// The first place that the variable has in the run, if that still holds. A later one may have a later value.
    pub fn locate(&self, variable: Entry<'a>, position: usize) -> Location {
        let mut places = self.0[..=position].iter().map(|(_, point)| variable.location(point)).enumerate();
        let Some((since, location)) = places.find(|(_, location)| location.is_available()) else {
            return variable.location(&self.0[0].1);
        };
        let changed = self.0[since..position]
            .iter()
            .fold(0, |changed, (instruction, _)| changed | written_registers(instruction));
        if changed & location.registers() == 0 { location } else { Location::optimised_out() }
    }
}

impl Host<'_> {
    pub fn is_optimised_by_gcc(&self, lines: &Lines) -> bool {
        !self.definition.is_from_llvm() && lines.marks_statements()
    }

    /// Where a region begins that the compiler has not marked, if its instructions prove that.
    pub fn sole_way_into(&self, lines: &Lines, is_inside: impl Fn(u64) -> bool) -> Result<u64, &'static str> {
        // The padding before a loop counts as the loop's first statement, but runs only once.
        let is_padding = |address| {
            self.graph
                .instructions
                .get(&address)
                .is_some_and(|instruction| instruction.mnemonic() == iced_x86::Mnemonic::Nop)
        };
        let is_inside = |address| is_inside(address) && !is_padding(address);
        let [start] = self.graph.ways_into(is_inside)[..] else {
            return Err("its code is entered at several places");
        };
        let position = |address| lines.at(address).map(|row| (row.file, row.line, row.column));
        let inside = || self.graph.instructions.values().filter(|instruction| is_inside(instruction.ip()));
        let mut calls = inside().filter(|instruction| {
            matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall)
        });
        let (mut seen, first) = (HashSet::new(), &self.graph.instructions[&start]);
        let repeats_a_call = calls.any(|call| !seen.insert((position(call.ip()), call.near_branch_target())));
        let begins_a_row = |address| lines.at(address).is_some_and(|row| row.address == address);
        let repeats_the_start = inside().any(|other| {
            other.ip() != start
                && other.mnemonic() == first.mnemonic()
                && position(other.ip()) == position(start)
                && begins_a_row(other.ip())
                && is_like(other, first)
        });
        if repeats_a_call || repeats_the_start {
            Err("its code was duplicated, as when a loop is unrolled")
        } else {
            Ok(start)
        }
    }
}

/// Moves that set up one call's arguments share a position, but not a destination.
fn is_like(other: &Instruction, first: &Instruction) -> bool {
    first.mnemonic() != iced_x86::Mnemonic::Mov || other.op0_register() == first.op0_register()
}
