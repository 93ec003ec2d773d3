//! CSV: positional, with the event's name first, or with a header row.

use std::collections::HashMap;
use std::ops::Range;

use super::csv_plain::read_plain;
use super::csv_rows::{Splitter, split_plain};
use super::lines::Lines;
use super::names::{Names, position_of};
use super::{Batch, Malformed, TraceOptions, cells};
use crate::{EventId, EventType, Input, ValueType};

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];

pub(super) struct Parser {
    options: TraceOptions,
    /// Unknown until a header or a declared event shows it.
    layout: Option<Layout>,
    /// Rows before that. They are undeclared events, unless a header follows: then they were its title.
    leading_rows: u64,
    cells: Vec<Range<usize>>,
    /// The cells of a row that has quotes, without them.
    unquoted: Vec<u8>,
}

struct Layout {
    delimiter: u8,
    /// Events without arguments show no delimiter.
    awaits_delimiter: bool,
    header: Option<Header>,
}

struct Header {
    labels: Vec<Vec<u8>>,
    event: usize,
    time: Option<usize>,
    ids: [Option<usize>; 2],
    /// Each event's columns, found when it first occurs.
    columns: HashMap<EventId, Vec<usize>, foldhash::fast::FixedState>,
}

#[derive(Clone, Copy)]
struct Row<'a> {
    text: &'a [u8],
    cells: &'a [Range<usize>],
}

impl<'a> Row<'a> {
    #[inline(always)]
    fn cell(self, column: usize) -> Option<&'a [u8]> {
        self.cells.get(column).map(|range| &self.text[range.clone()])
    }

    fn all(self) -> impl DoubleEndedIterator<Item = &'a [u8]> + ExactSizeIterator + Clone {
        self.cells.iter().map(move |range| &self.text[range.clone()])
    }
}

impl Parser {
    pub fn new(options: &TraceOptions) -> Self {
        Self {
            options: options.clone(),
            layout: None,
            leading_rows: 0,
            cells: Vec::new(),
            unquoted: Vec::new(),
        }
    }

    pub fn parse<R>(
        &mut self,
        lines: &mut Lines<R>,
        names: &mut Names,
        batch: &mut Batch,
    ) -> Result<(), Malformed> {
        while batch.has_room() {
            let Some(layout) = &mut self.layout else {
                if self.find_layout(lines, names, batch)? { continue } else { return Ok(()) }
            };
            if self.leading_rows > 0 {
                self.leading_rows -= 1;
                batch.push(Input::Undeclared(batch.time));
                continue;
            }
            if layout.awaits_delimiter {
                *layout = Layout::new(first_delimiter(lines.unread()), layout.header.take());
            }
            let (delimiter, timed, forms) = (layout.delimiter, self.options.timed, &names.forms);
            let took_plain_rows = layout.header.is_none()
                && match timed {
                    false => lines.take_each(batch, move |window, event| {
                        read_plain::<false>(window, delimiter, forms, event)
                    }),
                    true => lines.take_each(batch, move |window, event| {
                        read_plain::<true>(window, delimiter, forms, event)
                    }),
                };
            if took_plain_rows {
                continue;
            }
            if let Some(length) = split_plain(lines.unread(), layout.delimiter, &mut self.cells) {
                let parsed = layout.row(
                    Row { text: lines.unread(), cells: &self.cells },
                    self.options.timed,
                    names,
                    batch,
                );
                lines.skip(length, 1);
                parsed?;
                continue;
            }
            let mut splitter = Splitter::new(layout.delimiter, &mut self.unquoted, &mut self.cells);
            if lines.next_record(|line| splitter.add_line(line))?.is_none() {
                break;
            }
            if splitter.has_stray_quote {
                return Err(
                    "a quote that opens on an earlier line is not closed before the next one here".into()
                );
            }
            layout.row(Row { text: &self.unquoted, cells: &self.cells }, self.options.timed, names, batch)?;
        }
        Ok(())
    }

    /// Looks at one row before the layout is known. Returns false if there is none yet.
    #[cold]
    fn find_layout<R>(
        &mut self,
        lines: &mut Lines<R>,
        names: &mut Names,
        batch: &mut Batch,
    ) -> Result<bool, Malformed> {
        let Some(length) = memchr::memchr2(b'\n', b'\r', lines.unread()) else {
            self.layout = lines.is_exhausted().then_some(Layout::new(None, None));
            return Ok(self.layout.is_some());
        };
        let line = &lines.unread()[..length];
        let delimiter = first_delimiter(line);
        Splitter::new(delimiter.unwrap_or(b','), &mut self.unquoted, &mut self.cells).add_line(line);
        let row = Row { text: &self.unquoted, cells: &self.cells };
        let first = row.cell(0).unwrap_or_default();
        if names.find(first).is_some() && (lines.number() > 0 || !is_header_of(names, row, &self.options)) {
            self.layout = Some(Layout::new(delimiter, None));
            return match &self.options.time_field {
                Some(field) => Err(format!(
                    "there is no header row, so no column is called `{field}`; if the last cell is the time, use --timed"
                )),
                None => Ok(true),
            };
        }
        // Further down, `subscribe,event` is more likely an undeclared event than a header.
        let may_be_header = self.leading_rows == 0
            || row.all().filter(|cell| is_label(cell, names, &self.options)).count() > 1;
        let header = position_of(&self.options.event_field, row.all())
            .filter(|_| may_be_header)
            .map(|event| Header::new(row, event, &self.options));
        if header.is_none() && row.all().any(|cell| !cell.is_empty()) && !is_remark(first) {
            names.warn_of_case(first, batch);
            self.leading_rows += 1;
        }
        lines.next();
        if let Some(header) = header.transpose()? {
            (self.layout, self.leading_rows) = (Some(Layout::new(delimiter, Some(header))), 0);
        }
        Ok(true)
    }
}

/// Whether a first row is a header although it starts with an event's name, as `event,file` could.
fn is_header_of(names: &Names, row: Row, options: &TraceOptions) -> bool {
    row.cells.len() > 1
        && position_of(&options.event_field, row.all()).is_some()
        && row.all().all(|cell| is_label(cell, names, options))
}

fn is_label(cell: &[u8], names: &Names, options: &TraceOptions) -> bool {
    let parameters =
        names.spec.events().flat_map(|event| &event.parameters).map(|parameter| &*parameter.name);
    let mut labels =
        parameters.chain([options.time_field.as_deref().unwrap_or("time"), &options.event_field]);
    labels.any(|label| label.as_bytes().eq_ignore_ascii_case(cell))
}

/// The first delimiter in the first line of `text`.
fn first_delimiter(text: &[u8]) -> Option<u8> {
    text.iter().copied().take_while(|byte| !b"\r\n".contains(byte)).find(|byte| DELIMITERS.contains(byte))
}

/// A comment, or the line by which a spreadsheet announces its delimiter.
fn is_remark(first_cell: &[u8]) -> bool {
    first_cell.starts_with(b"#") || first_cell == b"sep="
}

impl Header {
    fn new(row: Row, event: usize, options: &TraceOptions) -> Result<Self, Malformed> {
        let column = |name: &str| position_of(name, row.all());
        let time = match &options.time_field {
            Some(field) => Some(column(field).ok_or_else(|| format!("the header has no column `{field}`"))?),
            None => column("time").or(options.timed.then(|| row.cells.len() - 1)),
        };
        let labels = row.all().map(<[u8]>::to_vec).collect();
        Ok(Self { labels, event, time, ids: [column("pid"), column("tid")], columns: HashMap::default() })
    }

    fn columns(&mut self, event: &EventType) -> Result<&[usize], Malformed> {
        if !self.columns.contains_key(&event.id) {
            let labels = self.labels.iter().map(Vec::as_slice);
            let column = |name: &str| match position_of(name, labels.clone()) {
                Some(column) if !self.labels[column + 1..].contains(&self.labels[column]) => Ok(column),
                Some(_) => Err(format!("the header has two columns called `{name}`")),
                None => Err(format!("`{}` needs a column `{name}`, which the header lacks", event.name)),
            };
            let columns: Result<_, _> =
                event.parameters.iter().map(|parameter| column(&parameter.name)).collect();
            self.columns.insert(event.id, columns?);
        }
        Ok(&self.columns[&event.id])
    }
}

impl Layout {
    fn new(delimiter: Option<u8>, header: Option<Header>) -> Self {
        Self { delimiter: delimiter.unwrap_or(b','), awaits_delimiter: delimiter.is_none(), header }
    }

    #[inline(always)]
    fn row(
        &mut self,
        mut row: Row,
        timed: bool,
        names: &mut Names,
        batch: &mut Batch,
    ) -> Result<(), Malformed> {
        let name = row.cell(self.header.as_ref().map_or(0, |header| header.event)).unwrap_or_default();
        let event = names.find(name);
        if event.is_none() && !self.is_event(row, name)? {
            return Ok(());
        }
        let mut ids = [0; 2];
        if let Some(header) = &self.header {
            let filled = |column: Option<usize>| row.cell(column?).filter(|cell| !cell.is_empty());
            batch.time = filled(header.time).map_or(Ok(batch.time), cells::time)?;
            for ((id, column), field) in ids.iter_mut().zip(header.ids).zip(["pid", "tid"]) {
                *id = filled(column).map_or(Ok(0), |cell| cells::id(cell, field))?;
            }
        } else if timed {
            // A spreadsheet pads short rows with empty cells.
            let last = row
                .all()
                .rposition(|cell| !cell.is_empty())
                .filter(|&last| last > 0)
                .ok_or("the time is missing")?;
            batch.time = cells::time(row.cell(last).unwrap_or_default())?;
            row.cells = &row.cells[..last];
        }
        let Some(event) = event else {
            names.skip(name, batch);
            return Ok(());
        };
        let columns = self.header.as_mut().map(|header| header.columns(event)).transpose()?;
        let places = batch.arguments(event.parameters.len());
        for (position, (place, parameter)) in places.iter_mut().zip(&event.parameters).enumerate() {
            let cell = row.cell(columns.map_or(position + 1, |columns| columns[position]));
            let cell = cell.filter(|cell| !cell.is_empty() || parameter.value_type == ValueType::String);
            cells::read_into(place, cell.ok_or_else(|| cells::missing(parameter, event))?, parameter, event)?;
        }
        batch.push_event(event.id, event.parameters.len(), ids);
        Ok(())
    }

    /// Whether a row that names no declared event is an event at all.
    fn is_event(&self, row: Row, name: &[u8]) -> Result<bool, Malformed> {
        let first = row.cell(0).unwrap_or_default();
        let repeats_header =
            self.header.as_ref().is_some_and(|header| row.all().eq(header.labels.iter().map(Vec::as_slice)));
        if row.all().all(<[u8]>::is_empty) || is_remark(first) || repeats_header {
            return Ok(false);
        }
        if name.is_empty() {
            return Err("the event's name is missing".into());
        }
        if row.cells.len() == 1 && name.iter().any(|byte| DELIMITERS.contains(byte)) {
            return Err(format!(
                "earlier lines separate their cells with {:?}, but this one does not",
                char::from(self.delimiter)
            ));
        }
        Ok(true)
    }
}
