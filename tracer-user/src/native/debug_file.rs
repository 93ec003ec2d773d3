//! Finds debug information that is kept apart from its program.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::Object;
use rustix::fs::{Mode, ResolveFlags, openat2};

use super::image::{Elf, Storage};
use crate::target::READ_WITHOUT_WAITING;

/// Looks where gdb does, inside each of `roots`. A file that was made for another build is passed over.
pub fn find<'a>(elf: &Elf, path: &Path, roots: &[File], storage: &'a Storage) -> Option<Elf<'a>> {
    if elf.has_debug_symbols() {
        return None;
    }
    let (build_id, link) = (elf.build_id().ok().flatten(), elf.gnu_debuglink().ok().flatten());
    let mut candidates: Vec<PathBuf> = Vec::new();
    if let Some([first, rest @ ..]) = build_id {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        candidates.push(format!("/usr/lib/debug/.build-id/{first:02x}/{rest}.debug").into());
    }
    if let Some((name, folder)) =
        link.and_then(|(name, _)| Path::new(OsStr::from_bytes(name)).file_name()).zip(path.parent())
    {
        let mirrored = Path::new("/usr/lib/debug").join(folder.strip_prefix("/").unwrap_or(folder));
        candidates.extend([folder.join(name), folder.join(".debug").join(name), mirrored.join(name)]);
    }
    let belongs = |debug: &Elf| match build_id {
        Some(_) => debug.build_id().ok().flatten() == build_id,
        None => link.is_some_and(|(_, checksum)| crc32fast::hash(debug.data()) == checksum),
    };
    let open = |root, path| {
        openat2(root, path, READ_WITHOUT_WAITING, Mode::empty(), ResolveFlags::IN_ROOT).ok().map(File::from)
    };
    let files = roots.iter().flat_map(|root| candidates.iter().filter_map(move |path| open(root, path)));
    files.filter_map(|file| storage.parse(&file)).find(|debug| debug.has_debug_symbols() && belongs(debug))
}
