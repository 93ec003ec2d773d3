//! HotSpot's attach protocol. Its listener starts when the JVM gets SIGQUIT while a certain file exists.
//!
//! That signal ends a process that does not catch it, and a program that embeds a JVM may have its own use for it.
//! So it is sent only to a JVM whose flags and threads show that HotSpot itself is waiting for it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use procfs::process::Status;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Signal;
use rustix::thread::{Gid, Uid, set_thread_res_gid, set_thread_res_uid};

use super::hotspot;
use crate::target::{Process, Root, through};

const PATIENCE: Duration = Duration::from_secs(20);
/// A JVM drops the signal while it is starting.
const BETWEEN_SIGNALS: Duration = Duration::from_secs(2);

/// Has the JVM load an agent, and returns its answer.
pub fn load(process: &Process, root: &Root, library: &Path, options: &str) -> Result<String> {
    let mut stream = connect(process, root)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    write!(stream, "1\0load\0{}\0true\0{options}\0", library.display())?;
    let mut answer = Vec::new();
    stream.take(4096).read_to_end(&mut answer).context("it did not answer")?;
    Ok(String::from_utf8_lossy(&answer).into())
}

fn connect(process: &Process, root: &Root) -> Result<UnixStream> {
    let (start, mut trigger, mut next_signal) = (Instant::now(), None, Duration::ZERO);
    loop {
        ensure!(!process.has_exited(), "it has exited");
        let status = procfs::process::Process::new(process.pid as i32)?.status()?;
        ensure!(!status.state.starts_with(['T', 't']), "it is stopped");
        let own_pid = status.nspid.as_ref().and_then(|pids| pids.last().copied()).unwrap_or(status.pid);
        let flags = hotspot::flags(process)?.unwrap_or_default();
        let is = |flag: &str, value: bool| flags.get(flag) == Some(&value);
        ensure!(
            !is("DisableAttachMechanism", true),
            "it was started with -XX:+DisableAttachMechanism; start it with `pltrace run`"
        );
        ensure!(
            !is("EnableDynamicAgentLoading", false),
            "it was started with -XX:-EnableDynamicAgentLoading; start it with `pltrace run`"
        );
        if let Some(stream) = try_connect(process.pid, &status, root, own_pid) {
            return Ok(stream);
        }
        let catches_signal = status.sigcgt >> (Signal::QUIT.as_raw() - 1) & 1 == 1;
        let is_waiting =
            is("ReduceSignalUsage", false) && catches_signal && has_thread(process.pid, "Signal Dispatch");
        if has_thread(process.pid, "Attach Listener") && !is_waiting && start.elapsed() > BETWEEN_SIGNALS {
            bail!(
                "its socket /tmp/.java_pid{own_pid} has been removed, and under -Xrs it cannot be asked for another"
            );
        }
        if is_waiting && start.elapsed() >= next_signal {
            trigger = Some(trigger.map_or_else(|| Trigger::create(process.pid, &status, root, own_pid), Ok)?);
            process.signal(Signal::QUIT)?;
            next_signal = if next_signal.is_zero() { start.elapsed() + BETWEEN_SIGNALS } else { PATIENCE };
        }
        match (start.elapsed() < PATIENCE, &trigger) {
            (true, _) => std::thread::sleep(Duration::from_millis(5)),
            (_, Some(_)) => bail!(
                "it did not open /tmp/.java_pid{own_pid}; that folder must be writable, and the file not have been removed"
            ),
            (_, None) => bail!("it is not a HotSpot JVM that has finished starting"),
        }
    }
}

fn has_thread(pid: u32, name: &str) -> bool {
    let name_of = |thread| std::fs::read_to_string(format!("/proc/{pid}/task/{thread}/comm"));
    Process::threads(pid)
        .into_iter()
        .flatten()
        .any(|thread| name_of(thread).is_ok_and(|own| own.trim_end() == name))
}

/// Java 8 takes only its own user, and in a user namespace no JVM knows root. Ids belong to a thread.
fn as_its_user<T: Send>(status: &Status, work: impl FnOnce() -> T + Send) -> T {
    let change = || {
        _ = set_thread_res_gid(None, Gid::from_raw(status.egid), None);
        _ = set_thread_res_uid(None, Uid::from_raw(status.euid), None);
        work()
    };
    std::thread::scope(|scope| scope.spawn(change).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn try_connect(pid: u32, status: &Status, root: &Root, own_pid: i32) -> Option<UnixStream> {
    let socket = root.find(Path::new(&format!("/tmp/.java_pid{own_pid}"))).ok()?;
    // Whoever owns it could keep a blocking call waiting.
    let connect = || {
        let stream = rustix::net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )?;
        rustix::net::connect(&stream, &SocketAddrUnix::new(through(&socket))?)
            .map(|()| UnixStream::from(stream))
    };
    let stream = as_its_user(status, connect).ok().filter(|stream| stream.set_nonblocking(false).is_ok())?;
    // Anyone can make a socket of that name.
    let peer = nix::sys::socket::getsockopt(&stream, nix::sys::socket::sockopt::PeerCredentials).ok()?;
    (peer.pid() as u32 == pid).then_some(stream)
}

/// The file, by a descriptor for its folder.
struct Trigger(File, PathBuf);

impl Trigger {
    fn create(pid: u32, status: &Status, root: &Root, own_pid: i32) -> Result<Self> {
        let folders = [root.find(Path::new("/tmp")), File::open(format!("/proc/{pid}/cwd"))];
        let create = |folder: File| {
            let trigger = Self(folder, format!(".attach_pid{own_pid}").into());
            let open = || {
                File::options()
                    .write(true)
                    .create(true)
                    .mode(0o600)
                    .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                    .open(trigger.path())
            };
            as_its_user(status, open).is_ok().then_some(trigger)
        };
        folders
            .into_iter()
            .flatten()
            .find_map(create)
            .context("neither its /tmp nor its working folder can be written")
    }

    fn path(&self) -> PathBuf {
        through(&self.0).join(&self.1)
    }
}

impl Drop for Trigger {
    fn drop(&mut self) {
        _ = std::fs::remove_file(self.path());
    }
}
