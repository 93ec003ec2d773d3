//! Finds debug information that is kept apart from its program. A file of another build is passed over.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use object::Object;

use super::{Elf, Storage};
use crate::report::console;
use crate::target::Root;

const DEBUG_FOLDER: &str = "/usr/lib/debug";

/// Looks where gdb does.
pub fn find<'a>(
    elf: &Elf,
    path: &Path,
    root: &Root,
    may_download: bool,
    storage: &'a Storage,
) -> Option<Elf<'a>> {
    if elf.has_debug_symbols() {
        return None;
    }
    let (build_id, link) = (elf.build_id().ok().flatten(), elf.gnu_debuglink().ok().flatten());
    let name = link.and_then(|(name, _)| Path::new(OsStr::from_bytes(name)).file_name());
    let linked = name.zip(path.parent()).into_iter().flat_map(|(name, folder)| {
        let mirrored = Path::new(DEBUG_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
        [folder.join(name), folder.join(".debug").join(name), mirrored.join(name)]
    });
    let belongs = |debug: &Elf| match build_id {
        Some(_) => debug.build_id().ok().flatten() == build_id,
        None => link.is_some_and(|(_, checksum)| crc32fast::hash(debug.data()) == checksum),
    };
    let files = candidates(linked, build_id, root, may_download);
    files.filter_map(|file| storage.parse(&file)).find(|debug| debug.has_debug_symbols() && belongs(debug))
}

/// The file that `dwz` moved the shared part of the debug information to.
pub fn shared<'a>(link: (&[u8], &[u8]), path: &Path, root: &Root, storage: &'a Storage) -> Option<Elf<'a>> {
    let (name, build_id) = (Path::new(OsStr::from_bytes(link.0)), Some(link.1));
    let in_debug_folder = name.iter().skip_while(|part| *part != ".dwz").collect::<PathBuf>();
    let paths = [path.with_file_name(name), Path::new(DEBUG_FOLDER).join(in_debug_folder)];
    let on_host = File::open(&paths[1]).into_iter();
    let files = on_host.chain(candidates(paths.into_iter(), build_id, root, true));
    files.filter_map(|file| storage.parse(&file)).find(|shared| shared.build_id().ok().flatten() == build_id)
}

fn candidates(
    paths: impl Iterator<Item = PathBuf>,
    build_id: Option<&[u8]>,
    root: &Root,
    may_download: bool,
) -> impl Iterator<Item = File> {
    let id = build_id
        .filter(|id| !id.is_empty())
        .map(|id| id.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
    let by_id = id
        .as_ref()
        .map(|id| PathBuf::from(format!("{DEBUG_FOLDER}/.build-id/{}/{}.debug", &id[..2], &id[2..])));
    let in_target = by_id.clone().into_iter().chain(paths).filter_map(|path| root.open(&path).ok());
    let on_host = by_id.into_iter().filter_map(|path| File::open(path).ok());
    in_target
        .chain(on_host)
        .chain(id.into_iter().filter(move |_| may_download).filter_map(|id| download(&id)))
}

/// Asks the debuginfod servers that the user has named, through the cache that their other clients use.
fn download(id: &str) -> Option<File> {
    let (servers, variable) =
        (std::env::var("DEBUGINFOD_URLS").ok()?, |name| std::env::var_os(name).map(PathBuf::from));
    let own_cache = || {
        Some(
            variable("XDG_CACHE_HOME")
                .or(std::env::home_dir().map(|home| home.join(".cache")))?
                .join("debuginfod_client"),
        )
    };
    let folder = variable("DEBUGINFOD_CACHE_PATH").or_else(own_cache)?.join(id);
    let cached = File::open(folder.join("debuginfo"))
        .ok()
        .filter(|file| file.metadata().is_ok_and(|metadata| metadata.len() > 0));
    let fetch = |server: &str| -> anyhow::Result<File> {
        let limits = ureq::get(format!("{}/buildid/{id}/debuginfo", server.trim_end_matches('/'))).config();
        let limits = limits
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_global(Some(Duration::from_secs(900)));
        let mut body = limits.build().call()?.into_body().into_reader();
        std::fs::create_dir_all(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        std::io::copy(&mut body, &mut file)?;
        Ok(file.persist(folder.join("debuginfo"))?)
    };
    let try_server = |server: &str| match fetch(server) {
        Err(error) if !matches!(error.downcast_ref(), Some(ureq::Error::StatusCode(404))) => {
            console::warning(&format!("cannot download debug information from {server}: {error}"));
            None
        }
        outcome => outcome.ok(),
    };
    cached.or_else(|| servers.split_whitespace().find_map(try_server))
}
