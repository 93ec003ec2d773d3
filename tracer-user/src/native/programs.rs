//! Notices when a target starts a program that has the spec's functions but no probes.

use std::collections::HashMap;
use std::path::Path;

use super::function;
use super::image::{Image, Storage};
use crate::target::{CodeFile, FileIdentity, Target};

pub struct Programs {
    functions: Vec<String>,
    /// For each file looked at so far, whether calls in it would be missed.
    hides_events: HashMap<FileIdentity, bool>,
}

impl Programs {
    pub fn new(functions: Vec<String>, targets: &[Target]) -> Self {
        Self {
            functions,
            hides_events: targets.iter().map(|target| (target.files[0].identity, false)).collect(),
        }
    }

    /// Why events may be missed now that a process runs `path`, unless none can be.
    pub fn blind_spot(&mut self, pid: u32, path: &Path) -> Option<String> {
        // The process may have exited, or moved on to yet another program.
        let candidates = [
            format!("/proc/{pid}/exe").into(),
            Path::new(&format!("/proc/{pid}/cwd")).join(path),
            path.into(),
        ];
        let files = candidates
            .iter()
            .filter(|through| through.is_file())
            .filter_map(|through| CodeFile::open(path, through).ok());
        let verdicts: Vec<_> = files.take(2).map(|file| self.hides_events(&file)).collect();
        let reason = match verdicts[..] {
            [] => "could not be read",
            _ if verdicts.contains(&true) => "has functions of the spec",
            _ => return None,
        };
        Some(format!(
            "a target started {}, which {reason} and is not probed",
            pltrace_monitor::Printable(&path.to_string_lossy())
        ))
    }

    fn hides_events(&mut self, file: &CodeFile) -> bool {
        *self.hides_events.entry(file.identity).or_insert_with(|| {
            let storage = Storage::default();
            let image = storage.parse(&file.file).map(|elf| Image::new(elf, file.name(), None));
            image.is_some_and(|image| {
                self.functions.iter().any(|name| function::entries(&image, name).next().is_some())
            })
        })
    }
}
