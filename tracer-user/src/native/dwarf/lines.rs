//! The line tables: which source each address came from.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gimli::{AttributeValue, UnitRef};

use super::{DebugInfo, Entry, Reader};

#[derive(Clone, Copy)]
pub struct Row {
    pub address: u64,
    /// How many rows at the same address come before it.
    pub view: u64,
    /// By its number in the unit's table.
    pub file: u64,
    pub line: u64,
    pub column: u64,
    pub is_statement: bool,
}

/// One unit's rows, in the order of their addresses.
pub struct Lines {
    pub rows: Vec<Row>,
    files: Vec<Option<PathBuf>>,
}

impl Lines {
    fn of(unit: UnitRef<Reader>) -> Self {
        let mut rows = Vec::<Row>::new();
        let mut program = unit.line_program.clone().map(|program| program.rows());
        let mut is_first = true;
        while let Some(Ok(Some((_, row)))) = program.as_mut().map(|program| program.next_row()) {
            let previous = rows.last().filter(|last| !is_first && last.address == row.address());
            is_first = row.end_sequence();
            let described = Row {
                address: row.address(),
                view: previous.map_or(0, |previous| previous.view + 1),
                file: row.file_index(),
                line: row.line().map_or(0, u64::from),
                column: if let gimli::ColumnType::Column(column) = row.column() { column.into() } else { 0 },
                is_statement: row.is_stmt(),
            };
            rows.extend((!row.end_sequence()).then_some(described));
        }
        rows.sort_by_key(|row| row.address);
        Self { rows, files: files(unit) }
    }

    /// When gcc optimises, it marks where each statement begins, and no other row counts as one.
    pub fn marks_statements(&self) -> bool {
        self.rows.iter().any(|row| !row.is_statement)
    }

    pub fn path(&self, row: &Row) -> Option<&Path> {
        self.files.get(row.file as usize)?.as_deref()
    }

    pub fn within(&self, range: &std::ops::Range<u64>) -> &[Row] {
        let from = &self.rows[self.rows.partition_point(|row| row.address < range.start)..];
        &from[..from.partition_point(|row| row.address < range.end)]
    }

    /// The row that the instruction at this address belongs to.
    pub fn at(&self, address: u64) -> Option<&Row> {
        self.within(&(0..address + 1)).last()
    }
}

fn files(unit: UnitRef<Reader>) -> Vec<Option<PathBuf>> {
    let count = unit.line_program.as_ref().map_or(0, |program| program.header().file_names().len() + 1);
    (0..count as u64).map(|number| file(unit, number)).collect()
}

fn file(unit: UnitRef<Reader>, number: u64) -> Option<PathBuf> {
    let as_path = |text: Reader| PathBuf::from(OsStr::from_bytes(text.slice()));
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(number)?;
    let folder = file.directory(header).and_then(|folder| unit.attr_string(folder).ok());
    let parts = [unit.comp_dir, folder, Some(unit.attr_string(file.path_name()).ok()?)];
    Some(parts.into_iter().flatten().map(as_path).collect::<PathBuf>().components().collect())
}

impl<'a> DebugInfo<'a> {
    /// The tables of the units that name a file that is wanted.
    pub fn lines_of(&'a self, is_wanted: impl Fn(&Path) -> bool) -> impl Iterator<Item = Lines> {
        self.units.iter().filter_map(move |lazy| {
            let parsed = lazy.parse().ok().filter(|unit| {
                unit.entry(unit.root_offset()).is_ok_and(|root| root.tag() == gimli::DW_TAG_compile_unit)
            })?;
            let unit = lazy.with_lines(&parsed);
            files(unit).iter().flatten().any(|path| is_wanted(path)).then(|| Lines::of(unit))
        })
    }
}

impl Entry<'_> {
    /// Those of its unit.
    pub fn lines(self) -> Lines {
        Lines::of(self.lazy.with_lines(self.unit))
    }

    pub fn source_file(self) -> Option<PathBuf> {
        let (holder, AttributeValue::FileIndex(number)) = self.inherited(gimli::DW_AT_decl_file)? else {
            return None;
        };
        file(holder.lazy.with_lines(holder.unit), number)
    }
}
