//! Native events through the agent's hooks: the processes that have it, and those that they come to start.

mod family;
pub mod hooking;
mod image;
mod lodging;
mod records;
mod region;
mod resident;
mod summoning;
mod waiting;

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use pltrace_agent::pool::DOZING;
use pltrace_monitor::Time;

use self::family::{Following, Request};
pub use self::image::Loadable;
use self::lodging::{Lodging, is_pool};
use self::resident::{Part, Resident};

use super::coverage::Coverage;
use super::decode::Layout;
use crate::clock;
use crate::inject::{Memory, Stopped};
use crate::kernel::Abilities;
use crate::order::{Content, Item, Lane};
use crate::pool::{Pools, Size};
use crate::report::console;
use crate::target::{Executable, Executions, Process, Roles, Target};

/// Its threads wait when it is full, so each process gets only this share of `--buffer`.
const POOLS_IN_A_BUFFER: u64 = 8;
const MIN_POOL_BYTES: u64 = 1 << 20;
/// The bit in `AT_HWCAP2` that allows `rdfsbase`.
const HAS_FSGSBASE: u64 = 2;

pub struct Hooks {
    pools: Pools,
    pool_size: Size,
    members: BTreeMap<u32, Member>,
    /// The agents of programs that have ended, each with its process, until they have been read out.
    departed: Vec<(u32, Member)>,
    following: Vec<Following>,
    executables: Vec<Executable>,
    executions: Option<Executions>,
    exits: Epoll,
    requests: Vec<Request>,
    /// What is to go into the lane with the next drain.
    news: Vec<Item>,
    generation: u64,
    last_check: Time,
    is_enabled: bool,
    is_detached: bool,
    lacks_servant: bool,
}

struct Member {
    process: Option<Process>,
    roles: Roles,
    /// Absent for a child that shares its parent's, and where it could not be injected.
    resident: Option<Resident>,
    /// When the program got it, until the decoder has been told the program's epoch.
    since: Option<Time>,
    generation: u64,
    /// By thread, the child that it has last vforked.
    guests: HashMap<u32, u32>,
    is_forked: bool,
    has_servant: bool,
    has_leftovers: bool,
    /// Its events are being missed.
    is_dark: bool,
}

impl Hooks {
    /// The hooks start muted.
    pub fn attach(
        targets: &[&Target],
        pools: &Pools,
        buffer_bytes: u32,
        coverage: &mut Coverage,
    ) -> Result<Self> {
        // SAFETY: it only looks a number up.
        let abilities = unsafe { libc::getauxval(libc::AT_HWCAP2) };
        ensure!(
            abilities & HAS_FSGSBASE != 0 && is_x86_feature_detected!("xsave"),
            "the agent needs a processor with FSGSBASE and XSAVE"
        );
        let mut hooks = Self {
            pools: pools.clone(),
            pool_size: Size::new(
                MIN_POOL_BYTES.max(u64::from(buffer_bytes) / POOLS_IN_A_BUFFER),
                if coverage.resolver.spec.events().any(|event| event.blocks) {
                    buffer_bytes.into()
                } else {
                    0
                },
            ),
            members: BTreeMap::new(),
            departed: Vec::new(),
            following: Vec::new(),
            executables: Vec::new(),
            executions: None,
            exits: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            requests: Vec::new(),
            news: Vec::new(),
            generation: 0,
            last_check: clock::now(),
            is_enabled: false,
            is_detached: false,
            lacks_servant: false,
        };
        let mut present = BTreeMap::<u32, (Roles, &Target)>::new();
        for &target in targets {
            target.process.is_none().then(|| hooks.include(target)).transpose()?;
            target
                .pids()?
                .into_iter()
                .for_each(|pid| present.entry(pid).or_insert((0, target)).0 |= target.role);
        }
        for (pid, (roles, target)) in present {
            let stop = || {
                if target.is_held { Stopped::after_exec(pid, true) } else { Stopped::all(pid) }
            };
            let outcome = stop().and_then(|mut stopped| hooks.inject(pid, roles, &mut stopped, coverage));
            // One of a file's processes may end at any time.
            if target.process.is_some() || Process::runs(pid, target.files[0].identity) {
                outcome.with_context(|| format!("cannot put the agent into process {pid}"))?;
            }
        }
        let start = clock::now();
        while hooks.summon() && targets.iter().all(|target| !target.is_held) {
            ensure!(
                clock::now().nanos - start.nanos < pools.patience.nanos,
                "a `threadSafe` body needs a thread of its own, and no thread of its program is ever idle enough to start one"
            );
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        Ok(hooks)
    }

    /// Makes the future processes of an executable targets.
    pub fn include(&mut self, target: &Target) -> Result<()> {
        if self.executions.is_none() {
            ensure!(
                Abilities::current()?.holds_executions(),
                "hooking every process of a file needs Linux 6.8 or later; use --pid, or `pltrace run`"
            );
            let executions = self.executions.insert(Executions::new()?);
            self.exits.add(executions, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        self.executables.push(target.executable());
        self.executions.iter().try_for_each(|executions| executions.add(&target.files[0]))
    }

    fn join(&mut self, pid: u32, roles: Roles) -> Result<&mut Member> {
        let process = Process::find(pid)?;
        self.exits.add(&process, EpollEvent::new(EpollFlags::EPOLLIN, pid.into()))?;
        self.retire(pid, false);
        self.generation += 1;
        let (since, generation, guests) = (Some(clock::now()), self.generation, HashMap::new());
        let member = Member {
            process: Some(process),
            roles,
            resident: None,
            since,
            generation,
            guests,
            is_forked: false,
            has_servant: false,
            has_leftovers: false,
            is_dark: false,
        };
        Ok(self.members.entry(pid).or_insert(member))
    }

    /// The program of a process has ended.
    fn retire(&mut self, pid: u32, has_left: bool) {
        if let Some(mut member) = self.members.remove(&pid) {
            member.process = member.process.filter(|process| self.exits.delete(process).is_ok() && has_left);
            self.news.extend(member.is_dark.then(|| Item::at(clock::now(), Content::SightReturns)));
            self.departed.push((pid, member));
        }
    }

    fn inject(
        &mut self,
        pid: u32,
        roles: Roles,
        stopped: &mut Stopped,
        coverage: &mut Coverage,
    ) -> Result<()> {
        let (pools, pool_size, is_enabled) = (self.pools.clone(), self.pool_size, self.is_enabled);
        let member = self.join(pid, roles)?;
        member.has_leftovers = stopped.maps()?.iter().any(is_pool);
        let part = Part { pid, roles, generation: member.generation, pools: &pools };
        let resident = member.resident.insert(Resident::inject(stopped, part, pool_size)?);
        resident.reader.set_enabled(is_enabled);
        resident.keep_up((stopped.id(), part), coverage, || Ok(stopped))
    }

    /// Gives the agents that need a thread one. Returns whether any still lacks it.
    fn summon(&mut self) -> bool {
        let (served, mut is_lacking) = (
            self.members
                .values()
                .filter(|member| member.has_servant)
                .fold(0, |roles, member| roles | member.roles),
            false,
        );
        for (&pid, member) in
            self.members.iter_mut().filter(|(_, member)| !member.has_servant && !member.is_dark)
        {
            let Some(resident) = &mut member.resident else { continue };
            let library = resident.linkage.borrow().library.clone();
            if library.threading.is_some()
                && (!member.is_forked || library.serves_in_each_process || served & member.roles == 0)
            {
                member.has_servant = resident.summon(pid).unwrap_or_default();
                is_lacking |= !member.has_servant;
            }
        }
        self.lacks_servant = is_lacking;
        is_lacking
    }

    fn residents(&self) -> impl Iterator<Item = &Resident> {
        self.members.values().filter_map(|member| member.resident.as_ref())
    }

    pub fn set_enabled(&mut self, enabled: bool) {
        self.is_enabled = enabled;
        self.residents().for_each(|resident| resident.reader.set_enabled(enabled));
    }

    pub fn set_asleep(&self, is_asleep: bool) {
        self.residents().for_each(|resident| resident.reader.set_asleep(is_asleep));
    }

    /// See [`Source::doze`](crate::technology::Source::doze).
    pub fn doze(&self) -> bool {
        self.residents().for_each(|resident| resident.reader.control().is_asleep.store(DOZING, SeqCst));
        self.following.is_empty() && !self.lacks_servant
    }

    pub fn wake_descriptor(&self) -> BorrowedFd<'_> {
        self.exits.0.as_fd()
    }

    pub fn is_member(&self, pid: u32) -> bool {
        self.members.contains_key(&pid)
    }

    pub fn has_ended(&self) -> bool {
        self.members.is_empty() && self.departed.is_empty() && self.executables.is_empty()
    }

    /// Returns the watermark, and whether more is ready. `epoch_at` is there if the kernel follows the processes, and
    /// then that reports their exits too.
    pub fn drain(
        &mut self,
        lane: &mut Lane,
        layouts: &[Layout],
        epoch_at: Option<&dyn Fn(u32, Time) -> u16>,
    ) -> (Time, bool) {
        let now = clock::now();
        let (mut watermark, mut is_behind) = (now, false);
        lane.is_unsorted |= self.members.len() + self.departed.len() > 1;
        self.news.drain(..).for_each(|item| lane.push(item));
        let mut read = |pid: u32, member: &mut Member, is_last: bool, lane: &mut Lane| {
            let Some(resident) = &mut member.resident else { return false };
            if let Some(since) = member.since.take() {
                let counted = (member.generation % u64::from(u16::MAX)) as u16;
                resident.decoder.begin(pid, epoch_at.map_or(counted, |epoch_at| epoch_at(pid, since)));
                resident.linkage.borrow_mut().process = resident.decoder.process(pid);
            }
            let has_more = member.read((now, is_last), lane, layouts, &mut self.requests);
            watermark = member
                .resident
                .iter()
                .fold(watermark, |least, resident| least.min(resident.reader.watermark));
            is_behind |= has_more;
            has_more
        };
        self.members.iter_mut().for_each(|(&pid, member)| _ = read(pid, member, self.is_detached, lane));
        self.departed.retain_mut(|(pid, member)| {
            let has_more = read(*pid, member, true, lane);
            if !has_more
                && member
                    .resident
                    .as_ref()
                    .is_some_and(|resident| resident.reader.control().forks.load(Relaxed) != 0)
            {
                lane.push(Item::at(
                    now,
                    Content::Blind(format!("process {pid} may have forked a child that was not seen")),
                ));
            }
            (!has_more && member.process.is_some() && epoch_at.is_none()).then(|| lane.push_exit(now, *pid));
            has_more
        });
        (watermark, is_behind)
    }

    /// Restores the targets' code. One more drain then gets everything.
    pub fn detach(&mut self) {
        if std::mem::replace(&mut self.is_detached, true) {
            return;
        }
        self.executions = None;
        self.residents().for_each(|resident| resident.reader.disown());
        self.requests.clear();
        self.following.drain(..).for_each(Following::abandon);
        for (&pid, member) in &mut self.members {
            let Some(Resident { lodging, memory, reader, .. }) = &mut member.resident else { continue };
            // A thread may by now have left what an earlier pltrace had to leave there.
            let outcome = lodging
                .clear(pid, memory)
                .inspect(|()| _ = member.has_leftovers.then(|| evict_the_dead(pid)));
            if reader.control().forks.load(Relaxed) != 0 {
                let children =
                    Process::threads(pid).unwrap_or_default().into_iter().flat_map(Process::children);
                children.for_each(|child| _ = evict_the_dead(child));
            }
            if let Err(error) = outcome
                && !member.process.as_ref().is_some_and(Process::has_exited)
            {
                console::warning(&format!(
                    "the hooks in process {pid} are quiet, but could not be removed: {error:#}"
                ));
            }
        }
    }
}

impl Drop for Hooks {
    fn drop(&mut self) {
        self.detach();
    }
}

/// Removes what a pltrace that has died left in a process. Fails if one that lives has hooks there.
pub fn evict_the_dead(pid: u32) -> Result<()> {
    let thread = Process::living_thread(pid)?;
    let maps = procfs::process::Process::new(thread as i32)?.maps()?.0;
    if !maps.iter().any(is_pool) {
        return Ok(());
    }
    let memory = Memory::of(thread)?;
    for mut lodging in Lodging::find(&maps, &memory)? {
        if memory.read::<u32>(lodging.pool())? & libc::FUTEX_TID_MASK != 0 {
            bail!("another pltrace has its hooks there");
        }
        lodging.clear(pid, &memory)?;
    }
    Ok(())
}
