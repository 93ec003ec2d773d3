//! A folder in a JVM's file system, with the agent's library and the socket at which the agent reports.
//!
//! It is pltrace's, and others can only pass through it. An agent proves itself by a token from its options.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pltrace_agent::channel::{self, Channel};
use rustix::fs::{Mode, OFlags, ResolveFlags, StatVfsMountFlags};
use rustix::net::{SocketAddrUnix, SocketFlags};

use crate::target::{CodeFile, Root, Setting, through};

static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/jvm.so"));

const PLACES: [&str; 4] = ["/tmp", "/var/tmp", "/dev/shm", "/run"];
const SOCKET: &str = "socket";

pub struct Stage {
    /// As the JVM knows it.
    path: PathBuf,
    parent: File,
    folder: File,
    listener: OwnedFd,
    pub token: String,
    /// A JVM that is told of a library that has gone does not start.
    pub is_still_needed: bool,
}

/// It differs between builds, since a JVM may still hold the agent of an earlier one.
pub fn library_name() -> String {
    format!("libpltrace-{:08x}.so", crc32fast::hash(AGENT))
}

fn random() -> io::Result<String> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(format!("{:016x}", u64::from_ne_bytes(bytes)))
}

fn open_within(folder: &File, name: &OsStr, flags: OFlags) -> io::Result<File> {
    let only_there = ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
    Ok(rustix::fs::openat2(folder, name, flags | OFlags::CLOEXEC, Mode::empty(), only_there)?.into())
}

impl Stage {
    pub fn for_launch() -> Result<Self> {
        Self::anywhere(&Setting::own()?.root)
    }

    pub fn anywhere(root: &Root) -> Result<Self> {
        let name = format!("pltrace-{}", random()?);
        let stage = PLACES.iter().find_map(|place| Self::at(root, Path::new(place).join(&name)).ok());
        stage.with_context(|| {
            format!(
                "the agent's library needs one of {} to be writable and not mounted noexec",
                PLACES.join(", ")
            )
        })
    }

    /// The folder must not exist.
    pub fn at(root: &Root, path: PathBuf) -> Result<Self> {
        let (place, name) = path
            .parent()
            .zip(path.file_name())
            .filter(|(place, _)| PLACES.map(Path::new).contains(place))
            .context("it is no place for an agent")?;
        let parent = root.find(place)?;
        anyhow::ensure!(!rustix::fs::fstatvfs(&parent)?.f_flag.contains(StatVfsMountFlags::NOEXEC));
        rustix::fs::mkdirat(&parent, name, Mode::RWXU)?;
        // Whoever controls the place can put something else there at any moment, so only descriptors are changed.
        let folder = open_within(&parent, name, OFlags::DIRECTORY)?;
        let (metadata, is_empty) =
            (folder.metadata()?, std::fs::read_dir(through(&folder))?.next().is_none());
        anyhow::ensure!(
            metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o077 == 0 && is_empty
        );
        let stage = Self {
            path,
            parent,
            folder,
            listener: channel::socket()?,
            token: random()?,
            is_still_needed: false,
        };
        let [library, socket] = stage.contents();
        let mut library = File::create_new(&library)?;
        library.write_all(AGENT)?;
        rustix::net::bind(&stage.listener, &SocketAddrUnix::new(&socket)?)?;
        rustix::net::listen(&stage.listener, 128)?;
        rustix::io::ioctl_fionbio(&stage.listener, true)?;
        let socket = open_within(&stage.folder, SOCKET.as_ref(), OFlags::PATH)?;
        anyhow::ensure!(
            socket.metadata().is_ok_and(|metadata| metadata.file_type().is_socket() && metadata.nlink() == 1)
        );
        for (file, mode) in [(&library, 0o555), (&socket, 0o666), (&stage.folder, 0o711)] {
            std::fs::set_permissions(through(file), Permissions::from_mode(mode))?;
        }
        Ok(stage)
    }

    fn contents(&self) -> [PathBuf; 2] {
        [&library_name(), SOCKET].map(|name| through(&self.folder).join(name))
    }

    pub fn agent_path(&self) -> PathBuf {
        self.path.join(library_name())
    }

    pub fn library(&self) -> io::Result<CodeFile> {
        CodeFile::open(&self.agent_path(), &self.contents()[0])
    }

    pub fn options(&self) -> String {
        format!("{},{}", self.token, self.path.join(SOCKET).display())
    }

    /// A connection that is waiting.
    pub fn accept(&self) -> Option<Channel> {
        rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC).ok().map(Channel)
    }
}

impl AsFd for Stage {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.contents()
            .iter()
            .skip(self.is_still_needed.into())
            .for_each(|path| _ = std::fs::remove_file(path));
        _ = std::fs::remove_dir(through(&self.parent).join(self.path.file_name().unwrap_or_default()));
    }
}
