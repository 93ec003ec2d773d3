//! Where a source line begins, in each copy of its code.

use std::collections::BTreeSet;
use std::path::Path;

use pltrace_monitor::ast::Name;
use pltrace_monitor::{Diagnostic, quoted_list};

use super::inside::Host;
use super::{Alternatives, Finder, Place};
use crate::native::capture::Operand;
use crate::native::dwarf::{Definition, Lines, Row};
use crate::native::elf::Address;

impl<'a> Finder<'a, '_> {
    pub(super) fn line(&self, file: &Name, line: u64) -> Result<Vec<Alternatives<'a>>, Diagnostic> {
        let is_meant = |path: &Path| path.ends_with(file.text.trim_start_matches("./"));
        let refuse =
            |reason: &str| Diagnostic::error(file.span, format!("line {line} of {} {reason}", file.text));
        let (mut places, mut paths, mut next_with_code) = (Vec::new(), BTreeSet::new(), None::<u64>);
        for lines in self.info.iter().flat_map(|info| info.lines_of(is_meant)) {
            let in_file = lines.rows.iter().filter(|row| {
                row.is_statement
                    && lines.path(row).is_some_and(is_meant)
                    && self.image.has_code_at(row.address)
            });
            let in_file: Vec<_> = in_file.collect();
            paths.extend(in_file.iter().filter_map(|row| Some(lines.path(row)?.display().to_string())));
            next_with_code =
                in_file.iter().map(|row| row.line).filter(|&other| other > line).chain(next_with_code).min();
            let rows: Vec<_> = in_file.into_iter().filter(|row| row.line == line).collect();
            let found = self.starts(&lines, &rows).map_err(|reason| {
                refuse(&format!("cannot be counted in {}: {reason}", self.image.name))
                    .help("choose another line")
            })?;
            places.extend(found);
        }
        match (paths.len(), next_with_code) {
            (2.., _) => Err(refuse(&format!("could be in {}", quoted_list(&Vec::from_iter(paths), "or")))
                .help("give more of its path")),
            (1, Some(next)) if places.is_empty() => {
                Err(refuse("has no statement with code")
                    .help(format!("the next line that has one is {next}")))
            }
            (1, None) if places.is_empty() => Err(refuse("is past its last statement")),
            _ => Ok(places),
        }
    }

    /// `rows` are the line's statements in one unit.
    fn starts(&self, lines: &Lines, rows: &[&Row]) -> Result<Vec<Alternatives<'a>>, &'static str> {
        let function_of = |row: &Row| self.definition_at(Address(self.image.extent(row.address)?.start));
        let (mut places, mut hosts) = (Vec::new(), Vec::new());
        rows.iter()
            .filter_map(|row| function_of(row))
            .for_each(|host| hosts.extend((!hosts.contains(&host)).then_some(host)));
        for host in hosts.into_iter().filter_map(|host| self.host(host)) {
            // The line that opens a function has its prologue, where no variable is in place yet.
            let is_own = |row: &&&Row| {
                function_of(row) == Some(host.definition) && (row.address, row.view) != (host.graph.entry, 0)
            };
            let own: Vec<_> = rows.iter().filter(is_own).copied().collect();
            for (scope, address, view) in starts_in(&host, lines, &own)? {
                if repeats_itself(&host, lines, own[0], address) {
                    return Err("its code begins inside its own loop");
                }
                let (run, [visible, hidden]) =
                    (self.run(&host, lines, address, view), scope.variables(address));
                let place = |(position, spot)| {
                    let describe = |variable: &crate::native::dwarf::Entry<'a>| {
                        Some((
                            variable.name()?.to_owned(),
                            run.locate(*variable, position),
                            variable.value_type(),
                        ))
                    };
                    // A statement's mark can lie just outside the code of its block.
                    let tracked = hidden
                        .iter()
                        .filter(|variable| !variable.has_one_location())
                        .filter_map(describe)
                        .filter(|(_, location, _)| location.is_available());
                    let names = visible
                        .iter()
                        .filter_map(describe)
                        .chain(tracked)
                        .map(|(name, location, value_type)| (name, Operand::C(location, value_type)));
                    Place { spot, function: Some(scope), names: names.collect() }
                };
                let alternatives: Vec<_> = run
                    .spots(view, &format!("the line in {}", self.function_name(host.graph.entry)))
                    .map(place)
                    .collect();
                places.push(
                    Some(alternatives)
                        .filter(|found| !found.is_empty())
                        .ok_or("it begins with an instruction that cannot be probed")?,
                );
            }
        }
        Ok(places)
    }
}

/// Whether `start` lies in a loop that the line itself closes.
fn repeats_itself(Host { graph, definition }: &Host, lines: &Lines, line: &Row, start: u64) -> bool {
    let number =
        |address| lines.at(address).filter(|row| lines.path(row) == lines.path(line)).map(|row| row.line);
    let is_earlier = |address| {
        number(address).is_some_and(|number| (1..line.line).contains(&number))
            && definition.inlined_at(address).len() == definition.inlined_at(start).len()
    };
    graph.forward([start], |address| !is_earlier(address)).into_iter().any(|address| {
        let Some(jump) = graph.instructions.get(&address) else { return false };
        let head = jump.near_branch_target();
        graph.jumps_to(head).any(|from| from == address)
            && (head..=address).contains(&start)
            && number(address) == Some(line.line)
            && graph.forward([head], |address| !is_earlier(address)).contains(&start)
    })
}

/// Each start, with the function or the inlined copy whose line it is.
fn starts_in<'a>(
    host: &Host<'a>,
    lines: &Lines,
    rows: &[&Row],
) -> Result<Vec<(Definition<'a>, u64, u64)>, &'static str> {
    let (Some(first), graph) = (rows.first(), &host.graph) else { return Ok(Vec::new()) };
    let is_on_line = |address| {
        lines.at(address).is_some_and(|row| row.line == first.line && lines.path(row) == lines.path(first))
    };
    let scope_at = |address| {
        let around = [host.definition].into_iter().chain(host.definition.inlined_at(address));
        let could_hold = around.filter(|scope| {
            scope.0.position().0 <= Some(first.line) && scope.0.source_file().as_deref() == lines.path(first)
        });
        could_hold.max_by_key(|scope| scope.0.position().0).unwrap_or(host.definition)
    };
    if host.is_optimised_by_gcc(lines) {
        let is_call_mark =
            |row: &Row| scope_at(row.address).0.position() == (Some(row.line), Some(row.column));
        let statements = || rows.iter().filter(|row| !is_call_mark(row));
        let leftmost = statements().map(|row| row.column).min();
        let marks = statements().filter(|row| Some(row.column) == leftmost);
        let is_certain = |row: &Row| {
            !graph.is_jump_target(row.address)
                || graph.block_from(row.address).any(|instruction| {
                    is_on_line(instruction.ip()) || !host.definition.inlined_at(instruction.ip()).is_empty()
                })
        };
        let start = |row: &&Row| {
            is_certain(row)
                .then(|| (scope_at(row.address), row.address, row.view))
                .ok_or("it begins where paths meet, and has no code of its own there")
        };
        return marks.map(start).collect();
    }
    let (mut starts, mut scopes) = (Vec::new(), Vec::new());
    rows.iter()
        .map(|row| scope_at(row.address))
        .for_each(|scope| scopes.extend((!scopes.contains(&scope)).then_some(scope)));
    for scope in scopes {
        let ranges = scope.0.ranges();
        let is_inside = |address| {
            address >= first.address
                && is_on_line(address)
                && ranges.iter().any(|range| range.contains(&address))
        };
        let ways = if host.definition.is_optimised() {
            vec![host.sole_way_into(lines, is_inside)?]
        } else {
            graph.ways_into(is_inside)
        };
        starts.extend(ways.into_iter().map(|address| (scope, address, 0)));
    }
    Ok(starts)
}
