//! An executable with the libraries that it has, or will have, loaded.

use std::path::{Path, PathBuf};

use super::elf::libraries::Search;
use super::wanted::{is_called, is_file};
use crate::target::{CodeFile, Roles, Setting, Target};

#[derive(Clone)]
pub struct Program {
    /// The executable comes first.
    pub files: Vec<CodeFile>,
    pub setting: Setting,
    pub roles: Roles,
}

impl Program {
    pub fn of(target: &Target) -> Self {
        let mut program =
            Self { files: target.files.clone(), setting: target.setting.clone(), roles: target.role };
        if target.is_starting() {
            program.add_needed(0);
            program.add_virtual_machine();
        }
        program
    }

    /// Java's launcher loads HotSpot, with its USDT probes, from a folder that no loader searches.
    fn add_virtual_machine(&mut self) {
        let launcher =
            self.files.iter().find(|file| file.path.ends_with("libjli.so")).map(|file| file.path.clone());
        for place in ["server/libjvm.so", "../server/libjvm.so"] {
            launcher.iter().for_each(|launcher| self.add_loaded(&launcher.with_file_name(place)));
        }
    }

    /// Each file for which `find` has something, with that.
    pub fn files_with<T>(&self, find: impl Fn(&CodeFile) -> Option<T>) -> Vec<(&CodeFile, T)> {
        self.files.iter().filter_map(|file| Some((file, find(file)?))).collect()
    }

    /// Adds what its files from `first` on need.
    pub fn add_needed(&mut self, first: usize) {
        Search::new(&self.files[0], &self.setting).add_needed(&mut self.files, first);
    }

    /// Adds what `dlopen` would load for this name.
    pub fn add_loaded(&mut self, name: &Path) {
        let first = self.files.len();
        let found = Search::new(&self.files[0], &self.setting).find(name);
        found.into_iter().for_each(|file| file.add_to(&mut self.files));
        self.add_needed(first);
    }

    /// Adds the files that `in "wanted"` may come to mean, unless it means one already. A probe belongs to its
    /// file, so it is there from the first instruction that is run from that.
    pub fn add_expected(&mut self, wanted: &str) {
        if self.files.iter().any(|file| is_file(file, wanted)) {
            return;
        }
        let (search, setting) = (Search::new(&self.files[0], &self.setting), &self.setting);
        let paths: Vec<PathBuf> = if wanted.contains('/') {
            [wanted.into()].into_iter().chain(std::path::absolute(wanted)).collect()
        } else {
            let near =
                self.files.iter().filter_map(|file| file.path.parent()).chain([&*setting.working_folder]);
            let mut folders: Vec<_> = near.chain(search.folders().map(PathBuf::as_path)).collect();
            folders.sort();
            folders.dedup();
            folders
                .into_iter()
                .flat_map(|folder| setting.root.list(folder))
                .filter(|path| is_called(path, wanted))
                .collect()
        };
        paths.iter().filter_map(|path| search.find(path)).for_each(|file| file.add_to(&mut self.files));
    }
}
