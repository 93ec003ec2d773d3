//! Where each inlined copy of a function is entered.
//!
//! gcc marks that place, in the copy's entry and in the line table, and keeps a mark for each duplicate of the
//! code. Other compilers only say which instructions came from the function.

use std::ops::Range;

use iced_x86::FlowControl;
use pltrace_monitor::ast::FunctionPattern;
use pltrace_monitor::{Diagnostic, plural};

use super::inside::Host;
use super::{Alternatives, Finder, Place};
use crate::native::dwarf::{Definition, Lines};
use crate::native::location::Location;
use crate::native::x86_64::instructions::only_computes;

struct Entrance<'a> {
    copy: Definition<'a>,
    address: u64,
    view: u64,
    is_marked: bool,
}

impl<'a> Finder<'a, '_> {
    /// The inner error says why the calls cannot be counted.
    pub(super) fn inlined(
        &mut self,
        pattern: &FunctionPattern,
        copies: &[Definition<'a>],
    ) -> Result<Result<Vec<Alternatives<'a>>, String>, Diagnostic> {
        let mut by_host: Vec<(Definition, Vec<_>)> = Vec::new();
        for &copy in copies.iter().filter(|copy| !copy.is_rejoined_part()) {
            match (copy.callers().first(), by_host.last_mut()) {
                (Some(host), Some((last, siblings))) if host == last => siblings.push(copy),
                (host, _) => by_host.extend(host.map(|&host| (host, vec![copy]))),
            }
        }
        let (mut places, mut unmarked) = (Vec::new(), 0);
        for (host, copies) in by_host {
            let Some(host) = self.host(host) else { continue };
            let (caller, lines) = (self.function_name(host.graph.entry), host.definition.0.lines());
            let entrances = match entrances(&host, &lines, &copies) {
                Ok(_) if pattern.returning.is_some() => {
                    return Ok(Err(format!("is inlined in `{caller}`, where it has no return to probe")));
                }
                Ok(entrances) => entrances,
                Err(reason) => {
                    return Ok(Err(format!(
                        "is inlined in `{caller}`, where its calls cannot be counted: {reason}"
                    )));
                }
            };
            for entrance in entrances {
                unmarked += usize::from(!entrance.is_marked && entrance.copy.is_optimised());
                let alternatives = self.alternatives(
                    pattern,
                    &host,
                    &lines,
                    &entrance,
                    &format!("its inlined copy in {caller}"),
                )?;
                if alternatives.is_empty() {
                    return Ok(Err(format!(
                        "is inlined in `{caller}`, where it begins with an instruction that cannot be probed"
                    )));
                }
                places.push(alternatives);
            }
        }
        if unmarked > 0 {
            let message = format!(
                "`{}` is inlined at {} where the compiler marks no entry",
                pattern.function.text,
                plural(unmarked, "place")
            );
            self.warnings.push(
                Diagnostic::warning(pattern.function.span, message)
                    .help("a call is seen there only if some code of it is left"),
            );
        }
        Ok(Ok(places))
    }

    fn alternatives(
        &self,
        pattern: &FunctionPattern,
        host: &Host<'a>,
        lines: &Lines,
        entrance: &Entrance<'a>,
        description: &str,
    ) -> Result<Alternatives<'a>, Diagnostic> {
        let (parameters, run) = (
            self.parameters(pattern, Some(entrance.copy))?,
            self.run(host, lines, entrance.address, entrance.view),
        );
        let rank = if entrance.is_marked { entrance.view } else { entrance.copy.callers().len() as u64 };
        let place = |(position, spot)| {
            let locations = parameters.iter().map(|parameter| {
                parameter.copy.map_or_else(Location::optimised_out, |entry| run.locate(entry, position))
            });
            Place {
                spot,
                function: Some(entrance.copy),
                names: self.bind(pattern, &parameters, locations.collect()),
            }
        };
        Ok(run.spots(rank, description).map(place).collect())
    }
}

fn entrances<'a>(
    host: &Host<'a>,
    lines: &Lines,
    copies: &[Definition<'a>],
) -> Result<Vec<Entrance<'a>>, &'static str> {
    let ranges: Vec<_> = copies.iter().map(|copy| copy.0.ranges()).collect();
    let covers = |ranges: &[Range<u64>], address| ranges.iter().any(|range| range.contains(&address));
    let mut found = Vec::new();
    for (&copy, ranges) in copies.iter().zip(&ranges) {
        found.push(match copy.marked_entry() {
            Some((address, view)) => Entrance { copy, address, view, is_marked: true },
            None => Entrance {
                copy,
                address: host.sole_way_into(lines, |address| covers(ranges, address))?,
                view: 0,
                is_marked: false,
            },
        });
    }
    for (address, view) in further_marks(host, lines, &found) {
        let is_at = |ranges: &&Vec<Range<u64>>| {
            host.graph.block_from(address).take(4).any(|instruction| covers(ranges, instruction.ip()))
        };
        let owner = ranges
            .iter()
            .position(|ranges| covers(ranges, address))
            .or_else(|| ranges.iter().position(|ranges| is_at(&ranges)));
        let owner = owner
            .or((copies.len() == 1).then_some(0))
            .ok_or("some were duplicated, and left no code of their own")?;
        found.push(Entrance { copy: copies[owner], address, view, is_marked: true });
    }
    for entrance in &found {
        let (graph, own) = (&host.graph, entrance.copy.0.ranges());
        let is_branch =
            |address| graph.instructions[&address].flow_control() == FlowControl::ConditionalBranch;
        // A mark lies between two instructions, so a label at the same address may be on either side of it.
        if entrance.is_marked && !graph.is_jump_target(entrance.address) {
            continue;
        }
        let before = graph.backward(entrance.address, |address| !is_branch(address));
        let after = graph.forward([entrance.address], |address| !is_branch(address) || covers(&own, address));
        if before.intersection(&after).any(|&address| is_branch(address) && covers(&own, address)) {
            return Err("a loop leads back to its first instruction");
        }
        let does_nothing = |address| {
            only_computes(&graph.instructions[&address])
                || graph.instructions[&address].is_jmp_short_or_near()
        };
        let quietly_before = graph.backward(entrance.address, does_nothing);
        let is_shared = found.iter().any(|other| {
            other.address != entrance.address
                && quietly_before.contains(&other.address)
                && does_nothing(other.address)
        });
        let has_code = graph.block_from(entrance.address).any(|instruction| covers(&own, instruction.ip()));
        if entrance.is_marked && (is_shared || !has_code) {
            return Err("it begins where paths meet, and has no code of its own there");
        }
    }
    Ok(found)
}

/// The marks that only the line table has: those of code that was duplicated after it was inlined.
fn further_marks(host: &Host, lines: &Lines, known: &[Entrance]) -> Vec<(u64, u64)> {
    let Some(first) = known.iter().find(|entrance| entrance.is_marked) else { return Vec::new() };
    let (position, file) = (first.copy.0.position(), first.copy.0.source_file());
    // All that a macro defines has one position, so its statements look like marks.
    if first
        .copy
        .parameters()
        .iter()
        .filter_map(|parameter| parameter.copy)
        .any(|parameter| parameter.position() == position && position.1.is_some())
    {
        return Vec::new();
    }
    let pieces = host.definition.0.ranges();
    let rows = pieces.iter().flat_map(|piece| lines.within(piece));
    let mut marks: Vec<_> = rows
        .filter(|row| {
            row.is_statement
                && (Some(row.line), Some(row.column)) == position
                && lines.path(row) == file.as_deref()
        })
        .collect();
    for entrance in known {
        let nearest = (0..marks.len())
            .filter(|&mark| marks[mark].address == entrance.address)
            .min_by_key(|&mark| marks[mark].view.abs_diff(entrance.view));
        nearest.into_iter().for_each(|mark| _ = marks.remove(mark));
    }
    let is_rejoined = |address| {
        host.definition.inlined_at(address).iter().any(|copy| {
            copy.is_rejoined_part() && copy.marked_entry().is_some_and(|(start, _)| start == address)
        })
    };
    let is_own_entry = |address, view| (address, view) == (host.graph.entry, 0);
    marks
        .into_iter()
        .map(|row| (row.address, row.view))
        .filter(|&(address, view)| !is_rejoined(address) && !is_own_entry(address, view))
        .collect()
}
