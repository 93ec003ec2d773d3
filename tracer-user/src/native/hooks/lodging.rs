//! All that pltrace has put in one address space, and how that is taken out again.

use std::mem::offset_of;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};
use pltrace_agent::hooks::layout::{CALLS, Calls, DIVERTED, FRAME_BITS, Home, REGIONS, THREADS, Thread};
use pltrace_common::plan::KEPT_VALUES;
use procfs::process::{MMapPath, MemoryMap};

use super::image::{AGENT, Loadable};
use super::region::{PAGE_BYTES, Region};
use crate::inject::{Memory, Remote, Stopped, Vdso};

/// The name of a pool's file tells this agent's from that of another version.
pub static POOL_NAME: LazyLock<String> =
    LazyLock::new(|| format!("pltrace-hooks-{:08x}", crc32fast::hash(AGENT)));

/// A thread that is in a hook is let go this often, each time for a little longer, in the hope that it comes out.
const ATTEMPTS: u32 = 12;

#[derive(Clone)]
pub struct Lodging {
    pub home: u64,
    pub pool_bytes: u64,
    pub vdso: Vdso,
    /// By their place in the home's table.
    pub regions: Vec<Option<Region>>,
}

pub fn is_pool(map: &MemoryMap) -> bool {
    let is_named = |name: &str| {
        name.strip_prefix("/memfd:").and_then(|name| name.strip_suffix(" (deleted)")) == Some(&POOL_NAME)
    };
    matches!(&map.pathname, MMapPath::Path(path) if path.to_str().is_some_and(is_named))
}

impl Lodging {
    /// Those in a process, whichever pltrace put them there.
    pub fn find(maps: &[MemoryMap], memory: &Memory) -> Result<Vec<Self>> {
        let read = |&MemoryMap { address: (start, end), .. }: &MemoryMap| {
            let home = start.wrapping_sub(size_of::<Home>() as u64);
            let starts = memory
                .read_all::<u64>(home.wrapping_add(offset_of!(Home, inherited.regions) as u64), REGIONS)?;
            let regions = starts
                .into_iter()
                .map(|start| (start != 0).then(|| Region::read(memory, start).ok())?)
                .collect();
            Ok(Self { home, pool_bytes: end - start, vdso: Vdso::find(maps, memory)?, regions })
        };
        maps.iter().filter(|map| is_pool(map)).map(read).collect()
    }

    pub fn at(&self, offset: usize) -> u64 {
        self.home.wrapping_add(offset as u64)
    }

    pub fn pool(&self) -> u64 {
        self.at(size_of::<Home>())
    }

    /// False if the process has started another program.
    pub fn is_in(&self, maps: &[MemoryMap]) -> bool {
        maps.iter().any(|map| map.address.0 == self.pool() && is_pool(map))
    }

    fn note(&self, memory: &Memory, place: usize, start: u64) -> Result<()> {
        memory.write(self.at(offset_of!(Home, inherited.regions) + 8 * place), start)
    }

    pub fn add(&mut self, memory: &Memory, region: Region) -> Result<usize> {
        let place = self
            .regions
            .iter()
            .position(Option::is_none)
            .with_context(|| format!("it has hooks in more than {REGIONS} files"))?;
        self.note(memory, place, region.start)?;
        self.regions[place] = Some(region);
        Ok(place)
    }

    /// Returns where the object starts.
    pub fn load(
        &mut self,
        remote: &mut Remote,
        memory: &Memory,
        object: &Loadable,
        has_variables: bool,
    ) -> Result<u64> {
        let region = Region::plain(remote, memory, object.bytes(), libc::PROT_READ | libc::PROT_EXEC)?;
        let (start, end) = (region.code, region.start + region.bytes);
        self.add(memory, region)?;
        memory.write_all(start, &object.at(start)?)?;
        if let Some(variables) = object
            .writable_from()
            .filter(|_| has_variables)
            .map(|offset| start + offset / PAGE_BYTES * PAGE_BYTES)
        {
            remote.call(
                ("mprotect", libc::SYS_mprotect),
                [variables, end - variables, (libc::PROT_READ | libc::PROT_WRITE) as u64, 0, 0, 0],
                &[],
            )?;
        }
        Ok(start)
    }

    pub fn remove(&mut self, remote: &mut Remote, memory: &Memory, place: usize) -> Result<()> {
        let Some(region) = self.regions[place].take() else { return Ok(()) };
        self.note(memory, place, 0).and_then(|()| remote.unmap((region.start, region.bytes)))
    }

    /// Its pool must have no owner. If a thread stays in a hook, the code is restored all the same, and the rest stays.
    pub fn clear(&mut self, pid: u32, memory: &Memory) -> Result<()> {
        for attempt in 0..ATTEMPTS {
            let mut stopped = Stopped::all(pid)?;
            if !self.is_in(&stopped.maps()?) {
                break;
            }
            self.regions.iter_mut().flatten().try_for_each(|region| region.close(&mut stopped, memory))?;
            if self.is_empty(&mut stopped, memory)? {
                self.end_diversions(memory)?;
                // A sandbox may forbid it, and the mappings do no harm.
                _ = Remote::new(&mut stopped, memory, self.vdso).and_then(|mut remote| {
                    (0..self.regions.len()).try_for_each(|place| self.remove(&mut remote, memory, place))?;
                    remote.unmap((self.home, size_of::<Home>() as u64 + self.pool_bytes))
                });
                break;
            }
            drop(stopped);
            std::thread::sleep(Duration::from_micros(100) * attempt.pow(2));
        }
        Ok(())
    }

    /// Whether no thread is in it, or will come back to it.
    fn is_empty(&self, stopped: &mut Stopped, memory: &Memory) -> Result<bool> {
        let mut is_used = memory.read::<u64>(self.at(offset_of!(Home, own.strangers)))? != 0;
        is_used |= memory.read::<u32>(self.at(offset_of!(Home, inherited.catching.calls)))? != 0;
        let threads = memory
            .read_all::<[u32; size_of::<Thread>() / 4]>(self.at(offset_of!(Home, own.threads)), THREADS)?;
        is_used |= threads.iter().any(|thread| thread[offset_of!(Thread, is_busy) / 4] != 0);
        // The agent reads the clock while a child waits for its pool, before it has marked the thread.
        stopped.redirect(memory, |place, _| {
            is_used |= self.regions.iter().flatten().any(|region| region.contains(place))
                || self.vdso.is_running(place) && self.is_unborn(memory);
            None
        })?;
        Ok(!is_used)
    }

    fn is_unborn(&self, memory: &Memory) -> bool {
        memory
            .read(self.at(offset_of!(Home, own.life)))
            .is_ok_and(|life: u32| life != pltrace_agent::hooks::layout::LIVE)
    }

    /// Gives the calls in progress their return addresses back.
    fn end_diversions(&self, memory: &Memory) -> Result<()> {
        type Values = [u64; KEPT_VALUES + 1];
        let calls = offset_of!(Home, inherited.calls);
        let keys = memory.read_all::<u64>(self.at(calls + offset_of!(Calls, keys)), CALLS)?;
        for (place, key) in
            keys.into_iter().enumerate().filter(|(_, key)| key >> FRAME_BITS == u64::from(DIVERTED))
        {
            let [count, addresses @ ..] = memory
                .read::<Values>(self.at(calls + offset_of!(Calls, values) + place * size_of::<Values>()))?;
            let frame = key % (1 << FRAME_BITS);
            if memory
                .read(frame)
                .is_ok_and(|address: u64| Some(&address) == addresses.get((count as usize).wrapping_sub(1)))
            {
                memory.write(frame, addresses[0])?;
            }
        }
        Ok(())
    }
}
