//! Finds the libraries that a program will load, as its loader would, without running anything.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::read::elf::Dyn;
use object::{Object, ObjectSection, elf};

use super::{Elf, Storage};
use crate::target::{CodeFile, Root, Setting};

const SYSTEM_FOLDERS: [&str; 5] = ["/lib64", "/usr/lib64", "/lib", "/usr/lib", "/usr/local/lib"];

pub struct Search<'s> {
    setting: &'s Setting,
    program: PathBuf,
    /// The program's `RPATH`, which holds for all of its libraries, and then the environment's folders.
    first: Vec<PathBuf>,
    /// The program's `RUNPATH`.
    own: Vec<PathBuf>,
    last: Vec<PathBuf>,
}

impl<'s> Search<'s> {
    pub fn new(program: &CodeFile, setting: &'s Setting) -> Self {
        let storage = Storage::default();
        let elf = storage.parse(&program.file);
        let written = |tag| elf.iter().flat_map(|elf| folders(elf, tag, &program.path)).collect::<Vec<_>>();
        let is_musl =
            elf.as_ref().and_then(loader_of).is_some_and(|loader| loader.to_string_lossy().contains("musl"));
        let mut last = Vec::new();
        read_configuration(
            &setting.root,
            Path::new(if is_musl { "/etc/ld-musl-x86_64.path" } else { "/etc/ld.so.conf" }),
            3,
            &mut last,
        );
        last.extend(SYSTEM_FOLDERS.map(PathBuf::from));
        Self {
            setting,
            program: program.path.clone(),
            first: [written(elf::DT_RPATH), setting.library_folders.clone()].concat(),
            own: written(elf::DT_RUNPATH),
            last,
        }
    }

    /// Every folder that the program itself could load a library from by name.
    pub fn folders(&self) -> impl Iterator<Item = &PathBuf> {
        self.first.iter().chain(&self.own).chain(&self.last)
    }

    /// A name as `dlopen` takes it.
    pub fn find(&self, name: &Path) -> Option<CodeFile> {
        self.find_with(&with_origin(name.into(), &self.program), &self.own)
    }

    fn find_with(&self, name: &Path, own: &[PathBuf]) -> Option<CodeFile> {
        let open = |path: &Path| {
            self.setting.open(path).ok().filter(|library| Storage::default().parse(&library.file).is_some())
        };
        if name.as_os_str().as_bytes().contains(&b'/') {
            return open(name);
        }
        self.first.iter().chain(own).chain(&self.last).find_map(|folder| open(&folder.join(name)))
    }

    /// Adds what the files from `first` on need, and what that needs in turn.
    pub fn add_needed(&self, files: &mut Vec<CodeFile>, first: usize) {
        let mut position = first;
        while let Some(file) = files.get(position) {
            let storage = Storage::default();
            let found = storage.parse(&file.file).map_or_else(Vec::new, |elf| {
                let (own, loader) = (folders(&elf, elf::DT_RUNPATH, &file.path), loader_of(&elf));
                let preloaded = self
                    .setting
                    .preloaded
                    .iter()
                    .map(PathBuf::as_path)
                    .filter(|_| position == 0 && loader.is_some());
                let names = preloaded.chain(dynamic_texts(&elf, elf::DT_NEEDED).map(Path::new)).chain(loader);
                names.filter_map(|name| self.find_with(name, &own)).collect()
            });
            found.into_iter().for_each(|library| library.add_to(files));
            position += 1;
        }
    }
}

/// The program that loads an executable's libraries.
fn loader_of<'a>(elf: &Elf<'a>) -> Option<&'a Path> {
    Some(OsStr::from_bytes(elf.section_by_name(".interp")?.data().ok()?.strip_suffix(b"\0")?).as_ref())
}

pub(super) fn dynamic_numbers<'a>(
    elf: &Elf<'a>,
    tag: elf::DynamicTag,
) -> impl Iterator<Item = u64> + use<'a> {
    let (endian, entries) =
        (elf.endian(), elf.elf_section_table().dynamic(elf.endian(), elf.data()).ok().flatten());
    let entries = entries.into_iter().flat_map(|(entries, _)| entries);
    entries.filter(move |entry| entry.d_tag(endian) == tag).map(move |entry| entry.d_val(endian))
}

fn dynamic_texts<'a>(elf: &Elf<'a>, tag: elf::DynamicTag) -> impl Iterator<Item = &'a OsStr> + use<'a> {
    let strings = elf.elf_dynamic_symbol_table().strings();
    dynamic_numbers(elf, tag)
        .filter_map(move |offset| Some(OsStr::from_bytes(strings.get(offset.try_into().ok()?).ok()?)))
}

fn folders(elf: &Elf, tag: elf::DynamicTag, path: &Path) -> Vec<PathBuf> {
    dynamic_texts(elf, tag).flat_map(std::env::split_paths).map(|folder| with_origin(folder, path)).collect()
}

/// Puts the folder of `origin` where a path asks for it.
fn with_origin(path: PathBuf, origin: &Path) -> PathBuf {
    match ["$ORIGIN", "${ORIGIN}"].iter().find_map(|variable| path.strip_prefix(variable).ok()) {
        Some(rest) => origin.with_file_name(rest),
        None => path,
    }
}

/// A list of folders, which may include every file of another folder.
fn read_configuration(root: &Root, path: &Path, depth: u8, folders: &mut Vec<PathBuf>) {
    let mut text = String::new();
    _ = root.open(path).and_then(|file| file.take(1 << 20).read_to_string(&mut text));
    for line in text.lines().map(|line| line.split('#').next().unwrap_or_default().trim()) {
        match line
            .strip_prefix("include ")
            .and_then(|pattern| Some(Path::new("/etc").join(pattern.trim()).parent()?.to_owned()))
        {
            Some(folder) if depth > 0 => {
                root.list(&folder).iter().for_each(|path| read_configuration(root, path, depth - 1, folders))
            }
            _ => folders.extend(line.split(':').filter(|folder| folder.starts_with('/')).map(PathBuf::from)),
        }
    }
}
