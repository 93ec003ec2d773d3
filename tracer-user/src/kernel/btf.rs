//! Finds the few kernel structure fields that the probes read, in the kernel's own type information.
//!
//! aya keeps the members of a type to itself, and rustc cannot emit the relocations that would make it look.

use anyhow::{Context, Result};
use pltrace_common::kernel::Offsets;

const PATH: &str = "/sys/kernel/btf/vmlinux";
const STRUCT: u32 = 4;

pub fn offsets(abilities: super::Abilities) -> Result<Offsets> {
    let bytes = std::fs::read(PATH)
        .with_context(|| format!("cannot read {PATH}; the kernel needs CONFIG_DEBUG_INFO_BTF"))?;
    let types =
        Types::parse(&bytes).with_context(|| format!("{PATH} is in a format that pltrace does not know"))?;
    let offset = |structure: &str, field: &str| {
        let mut named =
            types.entries.iter().filter(|entry| kind(entry) == STRUCT && types.is_named(entry, structure));
        named
            .find_map(|entry| types.offset_in(entry, field))
            .with_context(|| format!("this kernel's `struct {structure}` has no `{field}`"))
    };
    Ok(Offsets {
        task_group_leader: offset("task_struct", "group_leader")?,
        task_thread_pid: offset("task_struct", "thread_pid")?,
        task_signal: offset("task_struct", "signal")?,
        task_uprobes: offset("task_struct", "utask").context("the kernel needs CONFIG_UPROBES")?,
        signal_live: offset("signal_struct", "live")?,
        pid_level: offset("pid", "level")?,
        pid_numbers: offset("pid", "numbers")?,
        namespace_inode: offset("pid_namespace", "ns")? + offset("ns_common", "inum")?,
        uprobes_depth: offset("uprobe_task", "depth")?,
        uprobes_dispatch: if abilities.names_returning_function() {
            0
        } else {
            offset("uprobe_task", "vaddr")?
        },
        task_perf_context: offset("task_struct", "perf_event_ctxp")
            .context("the kernel needs CONFIG_PERF_EVENTS")?,
        binary_path: offset("linux_binprm", "interp")?,
        binary_file: offset("linux_binprm", "file")?,
        file_inode: offset("file", "f_inode")?,
        inode_number: offset("inode", "i_ino")?,
        inode_size: offset("inode", "i_size")?,
    })
}

/// The format is that of the kernel's `Documentation/bpf/btf.rst`.
struct Types<'a> {
    /// Each type's words, by its id less one: name, kind and count, size, then what its kind adds.
    entries: Vec<&'a [[u8; 4]]>,
    strings: &'a [u8],
}

fn word(words: &[[u8; 4]], position: usize) -> Option<u32> {
    words.get(position).copied().map(u32::from_le_bytes)
}

fn kind(entry: &[[u8; 4]]) -> u32 {
    word(entry, 1).unwrap_or_default() >> 24 & 0x1F
}

impl<'a> Types<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = |position| word(bytes.as_chunks().0, position).map(|value| value as usize);
        let section = |position| bytes.get(header(1)? + header(position)?..)?.get(..header(position + 1)?);
        let (mut rest, mut entries) = (section(2)?.as_chunks().0, Vec::new());
        while let Some(info) = word(rest, 1) {
            let count = (info & 0xFF_FFFF) as usize;
            let added = match kind(rest) {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 1,
                3 => 3,
                6 | 13 => 2 * count,
                4 | 5 | 15 | 19 => 3 * count,
                _ => return None,
            };
            entries.push(rest.split_off(..3 + added)?);
        }
        Some(Self { entries, strings: section(4)? })
    }

    fn is_named(&self, words: &[[u8; 4]], name: &str) -> bool {
        let text = word(words, 0).and_then(|start| self.strings.get(start as usize..)).unwrap_or_default();
        text.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0))
    }

    /// Looks inside members that have no name, too.
    fn offset_in(&self, entry: &[[u8; 4]], field: &str) -> Option<u64> {
        entry[3..].chunks(3).find_map(|member| {
            let offset = u64::from(word(member, 2)? & 0xFF_FFFF) / 8;
            if !self.is_named(member, "") {
                return self.is_named(member, field).then_some(offset);
            }
            let inner = self
                .entries
                .get((word(member, 1)? as usize).checked_sub(1)?)
                .filter(|inner| matches!(kind(inner), 4 | 5))?;
            Some(offset + self.offset_in(inner, field)?)
        })
    }
}
