//! The rights that pltrace needs, and those that it hands on.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{Gid, Uid, User, getgrouplist};

use crate::cli::{Engine, Live};

/// For the kernel's tracing files and a process's mapped files. It includes `CAP_BPF` and `CAP_PERFMON`.
const CAP_SYS_ADMIN: u32 = 21;
/// The tracing files are root's.
const CAP_DAC_OVERRIDE: u32 = 1;

/// The inline engine needs only the right to ptrace its targets, and says so when it lacks that.
pub fn require_for(engine: Engine) -> Result<()> {
    if engine == Engine::Inline { Ok(()) } else { require() }
}

pub fn can_trace_all() -> bool {
    const CAP_SYS_PTRACE: u32 = 19;
    let status = procfs::process::Process::myself().and_then(|own| own.status());
    status.is_ok_and(|status| status.capeff >> CAP_SYS_PTRACE & 1 == 1)
}

pub fn require() -> Result<()> {
    let held = procfs::process::Process::myself()?.status()?.capeff;
    let lacks = |capability: u32| held >> capability & 1 == 0;
    if lacks(CAP_SYS_ADMIN) {
        bail!(
            "permission denied: probing needs CAP_SYS_ADMIN (for CAP_BPF, CAP_PERFMON and tracefs); run pltrace with sudo"
        );
    }
    if lacks(CAP_DAC_OVERRIDE) && !Uid::effective().is_root() {
        bail!(
            "permission denied: probing as another user than root also needs CAP_DAC_OVERRIDE; run pltrace with sudo"
        );
    }
    Ok(())
}

/// Fails if anyone but root and this user could change what a path leads to.
pub fn require_guarded(path: &Path, user: u32) -> Result<()> {
    let path = std::path::absolute(path)?;
    for part in path.ancestors() {
        let found = part.symlink_metadata().with_context(|| format!("cannot read {}", part.display()))?;
        ensure!([0, user].contains(&found.uid()), "{} belongs to another user", part.display());
        if found.is_symlink() {
            // A loop would have no metadata.
            part.metadata().with_context(|| format!("cannot read {}", part.display()))?;
            require_guarded(&part.with_file_name(part.read_link()?), user)?;
        } else {
            // In a sticky folder, others cannot replace what is there already.
            let is_sticky = part != path && found.mode() & libc::S_ISVTX != 0;
            ensure!(
                found.mode() & 0o022 == 0 || is_sticky,
                "{} can be written by other users",
                part.display()
            );
        }
    }
    Ok(())
}

/// A user that a program is run as.
#[derive(Clone)]
pub struct Identity {
    pub user: User,
    pub groups: Vec<Gid>,
}

impl Identity {
    /// By name or number.
    pub fn named(name: &str) -> Result<Self> {
        let user =
            name.parse().map_or_else(|_| User::from_name(name), |uid| User::from_uid(Uid::from_raw(uid)));
        let user = user?.with_context(|| format!("there is no user `{name}`"))?;
        Ok(Self { groups: getgrouplist(&CString::new(user.name.clone())?, user.gid)?, user })
    }

    pub fn to_run_as(options: &Live) -> Result<Option<Self>> {
        options.run_as.as_deref().map_or_else(Self::invoking, |name| Self::named(name).map(Some))
    }

    /// The user who ran `sudo`, if that is how pltrace became root.
    pub fn invoking() -> Result<Option<Self>> {
        std::env::var("SUDO_UID")
            .ok()
            .filter(|_| Uid::effective().is_root())
            .map(|uid| Self::named(&uid))
            .transpose()
    }
}
