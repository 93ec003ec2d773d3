//! The agent in one address space: how it gets there, and how it comes to hook each file that is mapped.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE};
use pltrace_agent::hooks::layout::{ENTRY_SYMBOL, Home, LIVE, Own, REGIONS, UNWINDER_SYMBOL, may};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};

use super::hooking::Hooking;
use super::image::{AGENT, Loadable};
use super::lodging::{Lodging, POOL_NAME};
use super::records::Haste;
use super::region::Region;
use crate::inject::{Memory, Remote, Sandbox, Stopped, Vdso};
use crate::native::calls::Linkage;
use crate::native::coverage::Coverage;
use crate::native::decode::Decoder;
use crate::pool::{PoolReader, Pools, Size};
use crate::target::{FileIdentity, Roles};

static ALIGNED_AGENT: LazyLock<Vec<u64>> = LazyLock::new(|| bytemuck::pod_collect_to_vec(AGENT));

pub struct Resident {
    pub memory: Rc<Memory>,
    pub lodging: Lodging,
    pub reader: PoolReader,
    pub decoder: Decoder,
    /// Where a hook calls.
    pub entry: u64,
    unwinder_table: u64,
    pub linkage: Rc<RefCell<Linkage>>,
    pub haste: Haste,
    pool_size: Size,
    /// By inode, the files that are mapped.
    files: HashMap<u64, Option<FileIdentity>>,
    /// By file and bias, the place of its region.
    hooked: HashMap<(FileIdentity, u64), usize>,
}

/// What a process is to its agent.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub pid: u32,
    pub roles: Roles,
    pub generation: u64,
    pub pools: &'a Pools,
}

/// The agent's own system calls that these filters allow.
pub fn allowed_by(sandbox: &Sandbox) -> u32 {
    const ANY: u64 = 0x7000_0000_1000;
    let futex = |operation: i32| sandbox.allows(libc::SYS_futex, [ANY, operation as u64, 1, ANY, 0, 0]);
    let mask = |how: i32| sandbox.allows(libc::SYS_rt_sigprocmask, [how as u64, ANY, ANY, 8, 0, 0]);
    let source = std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    let needs_no_call = source
        .is_ok_and(|source| ["tsc", "kvm-clock", "hyperv_clocksource_tsc_page"].contains(&source.trim()));
    let rights = [
        (
            may::READ_CLOCK,
            needs_no_call
                || sandbox.allows(libc::SYS_clock_gettime, [libc::CLOCK_MONOTONIC as u64, ANY, 0, 0, 0, 0]),
        ),
        (
            may::SLEEP,
            futex(libc::FUTEX_WAIT)
                && futex(libc::FUTEX_WAKE)
                && sandbox.allows(libc::SYS_restart_syscall, [0; 6]),
        ),
        (
            may::TIME_CALLS,
            sandbox.allows(libc::SYS_clock_gettime, [libc::CLOCK_THREAD_CPUTIME_ID as u64, ANY, 0, 0, 0, 0]),
        ),
        (may::ASK_IDS, sandbox.allows(libc::SYS_gettid, [0; 6])),
        (may::READ_MEMORY, sandbox.allows(libc::SYS_process_vm_readv, [1, ANY, 1, ANY, 1, 0])),
        (may::MASK_SIGNALS, mask(libc::SIG_BLOCK) && mask(libc::SIG_SETMASK)),
    ];
    rights.into_iter().filter(|&(_, is_allowed)| is_allowed).fold(0, |all, (right, _)| all | right)
}

impl Resident {
    /// It has no hooks yet.
    pub fn inject(stopped: &mut Stopped, part: Part, pool_size: Size) -> Result<Self> {
        let pool_bytes = pool_size.bytes;
        let (memory, agent) = (Memory::of(stopped.id())?, Loadable::parse(&ALIGNED_AGENT)?);
        let (vdso, thread) = (Vdso::find(&stopped.maps()?, &memory)?, stopped.id());
        let status = std::fs::read_to_string(format!("/proc/{thread}/status"))?;
        ensure!(
            !status.lines().any(|line| line.starts_with("x86_Thread_features:") && line.contains("shstk")),
            "it has a shadow stack, which a moved call would not match"
        );
        let mut remote = Remote::new(stopped, &memory, vdso)?;
        let (bytes, flags) =
            (size_of::<Home>() as u64 + pool_bytes, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
        let home = remote.map((0, bytes), PROT_READ | PROT_WRITE, flags, -1)?;
        let mut lodging = Lodging { home, pool_bytes, vdso, regions: vec![None; REGIONS] };
        let mut furnish = || {
            let own = [
                lodging.at(offset_of!(Home, own)),
                size_of::<Own>() as u64,
                libc::MADV_WIPEONFORK as u64,
                0,
                0,
                0,
            ];
            remote.call(("madvise", libc::SYS_madvise), own, &[])?;
            memory.write(lodging.at(offset_of!(Home, inherited.clock)), vdso.clock)?;
            memory.write(lodging.at(offset_of!(Home, inherited.pool_bytes)), pool_bytes)?;
            memory.write(lodging.at(offset_of!(Home, inherited.allowed)), allowed_by(&remote.sandbox))?;
            let reader = settle(&mut remote, (&memory, thread), (&lodging, pool_size), part)?;
            let base = lodging.load(&mut remote, &memory, &agent, false)?;
            Ok((reader, base + agent.offset_of(ENTRY_SYMBOL)?, base + agent.offset_of(UNWINDER_SYMBOL)?))
        };
        let (reader, entry, unwinder_table) =
            furnish().inspect_err(|_: &anyhow::Error| _ = remote.unmap((home, bytes)))?;
        drop(remote);
        let (files, hooked) = Default::default();
        let linkage = RefCell::new(Linkage { pool: lodging.pool(), ..Linkage::default() }).into();
        Ok(Self {
            pool_size,
            memory: memory.into(),
            haste: Haste::default(),
            linkage,
            lodging,
            reader,
            decoder: Decoder::default(),
            entry,
            unwinder_table,
            files,
            hooked,
        })
    }

    /// Gives a child that this process has forked a pool of its own.
    pub fn fork(&self, part: Part, is_enabled: bool) -> Result<Self> {
        let (mut stopped, memory) = (Stopped::one(part.pid)?, Memory::of(part.pid)?);
        let lodging = Lodging::find(&stopped.maps()?, &memory)?
            .into_iter()
            .find(|lodging| lodging.home == self.lodging.home);
        let lodging = lodging.context("it has no agent")?;
        let reader = settle(
            &mut Remote::new(&mut stopped, &memory, lodging.vdso)?,
            (&memory, part.pid),
            (&lodging, self.pool_size),
            part,
        )?;
        reader.set_enabled(is_enabled);
        // Another thread may have loaded a file since the fork.
        let hooked =
            self.hooked.clone().into_iter().filter(|&(_, place)| lodging.regions[place].is_some()).collect();
        let (memory, files) = (memory.into(), self.files.clone());
        Ok(Self {
            memory,
            haste: Haste::default(),
            linkage: RefCell::new(Linkage { has_changed: true, ..self.linkage.borrow().clone() }).into(),
            lodging,
            reader,
            decoder: Decoder::default(),
            entry: self.entry,
            unwinder_table: self.unwinder_table,
            pool_size: self.pool_size,
            files,
            hooked,
        })
    }

    /// Hooks the files that have been mapped, and frees the hooks of those that have gone. `stop` holds any threads
    /// that could be running the new ones.
    pub fn keep_up<S: std::borrow::BorrowMut<Stopped>>(
        &mut self,
        (thread, part): (u32, Part),
        coverage: &mut Coverage,
        stop: impl FnOnce() -> Result<S>,
    ) -> Result<()> {
        let maps = procfs::process::Process::new(thread as i32)?.maps()?.0;
        let code = || {
            maps.iter().filter(|map| {
                map.perms.contains(MMPermissions::EXECUTE) && matches!(map.pathname, MMapPath::Path(_))
            })
        };
        self.files.retain(|&inode, _| code().any(|map| map.inode == inode));
        if code().any(|map| !self.files.contains_key(&map.inode)) {
            let files = coverage.learn(part.pid, part.roles, self.files.is_empty())?;
            let library = coverage.resolver.agent.libraries.get(&(files[0].identity, part.roles));
            library.into_iter().for_each(|library| self.linkage.borrow_mut().library = library.clone());
            for map in code() {
                let is_named = |path: &std::path::Path| matches!(&map.pathname, MMapPath::Path(mapped) if mapped == path);
                let file = files
                    .iter()
                    .find(|file| file.identity.inode == map.inode)
                    .or_else(|| files.iter().find(|file| is_named(&file.path)));
                self.files.insert(map.inode, file.map(|file| file.identity));
            }
        }
        let hooking_of = |map: &MemoryMap| {
            let file = self.files[&map.inode]?;
            let hooking = coverage.resolver.agent.hookings.get(&file)?;
            Some((
                (file, address_in(map, hooking.offset)?.wrapping_sub(hooking.hooks[0].post.address)),
                hooking,
            ))
        };
        let mut wanted: HashMap<_, _> = code().filter_map(hooking_of).collect();
        let gone = Vec::from_iter(self.hooked.extract_if(|key, _| wanted.remove(key).is_none()));
        let has_blocks = self.link(&Vec::from_iter(code()));
        self.name_unwinder()?;
        if has_blocks && wanted.is_empty() && gone.is_empty() {
            return Ok(());
        }
        let mut stopped = stop()?;
        self.change(stopped.borrow_mut(), gone.into_iter().map(|(_, place)| place), wanted)
    }

    /// Notes where the files that calls need are. Returns whether the blocks are all there too.
    fn link(&self, code: &[&MemoryMap]) -> bool {
        let Linkage { library, biases, blocks, has_changed, .. } = &mut *self.linkage.borrow_mut();
        *has_changed = true;
        let bias_of = |map: &&MemoryMap| {
            let file = self.files[&map.inode]?;
            let &(address, offset) = library.anchors.get(&file)?;
            Some((file, address_in(map, offset)?.wrapping_sub(address)))
        };
        *biases = code.iter().filter_map(bias_of).collect();
        library.routines.iter().all(|(call, routine)| routine.block.is_none() || blocks.contains_key(call))
    }

    fn name_unwinder(&self) -> Result<()> {
        let linkage = self.linkage.borrow();
        let functions = linkage.library.unwinder.iter().map(|&symbol| linkage.address(symbol, 0));
        let functions = functions.collect::<Result<Vec<_>>>().unwrap_or_default();
        self.memory.write_all(self.unwinder_table, bytemuck::cast_slice(&functions))
    }

    fn change(
        &mut self,
        stopped: &mut Stopped,
        mut gone: impl Iterator<Item = usize>,
        wanted: HashMap<(FileIdentity, u64), &Rc<Hooking>>,
    ) -> Result<()> {
        let (memory, thread, mut fresh) =
            (&*self.memory, procfs::process::Process::new(stopped.id() as i32)?, Vec::new());
        ensure!(self.lodging.is_in(&stopped.maps()?), "it no longer has the agent");
        let mut remote = Remote::new(stopped, memory, self.lodging.vdso)?;
        gone.try_for_each(|place| self.lodging.remove(&mut remote, memory, place))?;
        for (key @ (_, bias), hooking) in wanted {
            let region = Region::hooking(
                (&mut remote, memory, &thread.maps()?.0),
                (hooking, bias),
                (self.lodging.home, self.entry),
            )?;
            self.hooked.insert(key, self.lodging.add(memory, region.clone())?);
            fresh.push(region);
        }
        let Linkage { library, blocks, .. } = &mut *self.linkage.borrow_mut();
        for (&call, block) in
            library.routines.iter().filter_map(|(call, routine)| Some((call, routine.block.as_ref()?)))
        {
            if let Entry::Vacant(place) = blocks.entry(call) {
                place.insert(self.lodging.load(&mut remote, memory, &Loadable::parse(block)?, true)?);
            }
        }
        drop(remote);
        fresh.iter().try_for_each(|region| region.open(stopped, memory))
    }
}

/// Where a mapping has this offset of its file.
fn address_in(map: &MemoryMap, offset: u64) -> Option<u64> {
    offset
        .checked_sub(map.offset)
        .map(|within| map.address.0 + within)
        .filter(|&address| address < map.address.1)
}

/// Maps a new pool, and tells the agent whose it is.
fn settle(
    remote: &mut Remote,
    (memory, thread): (&Memory, u32),
    (lodging, size): (&Lodging, Size),
    part: Part,
) -> Result<PoolReader> {
    let flags = u64::from(libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
    ensure!(remote.sandbox.allows(libc::SYS_close, [3; 6]), "its seccomp filter forbids `close`");
    let file = remote.call(
        ("memfd_create", libc::SYS_memfd_create),
        [0, flags, 0, 0, 0, 0],
        format!("{}\0", *POOL_NAME).as_bytes(),
    )?;
    let mut share = || {
        let own = File::options().read(true).write(true).open(format!("/proc/{thread}/fd/{file}"))?;
        // Only a memfd can be sealed, so no other file is ever resized, whatever another thread has put there.
        ensure!(rustix::fs::fcntl_get_seals(&own)?.is_empty(), "its pool has been tampered with");
        let reader = PoolReader::new(part.pools, part.pid, own.as_fd(), size)?;
        remote
            .map((lodging.pool(), size.bytes), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file as i32)
            .map(|_| reader)
    };
    let reader = share();
    remote.call(("close", libc::SYS_close), [file, 0, 0, 0, 0, 0], &[])?;
    let (reader, inside) = (reader?, crate::target::Process::id_inside(part.pid).unwrap_or(part.pid));
    memory.write(lodging.at(offset_of!(Home, own.pid)), inside)?;
    memory.write(lodging.at(offset_of!(Home, own.roles)), [part.roles, part.generation])?;
    memory.write(lodging.at(offset_of!(Home, own.life)), LIVE).map(|()| reader)
}
