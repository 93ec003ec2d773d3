//! Checks one share of a spec's events, from its last checkpoint on.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use pltrace_monitor::{CheckpointError, Ending, Observer, Time};
use tokio::sync::mpsc;

use super::checkpoint::{self, Snapshot};
use super::courier::Courier;
use super::feeder::Feeder;
use super::journal::{Journal, Past};
use super::link::{Link, PATIENCE, PAUSE};
use super::merge::{Merge, Rules};
use super::remote::Remote;
use super::rivals::Rivals;
use super::roster::{Roster, Standing};
use super::stream::{self, Arrival, Position, Publisher};
use super::window::Window;
use super::wire::{self, Demand, object_on_host};
use crate::clock;
use crate::live::{Destination, Signals};
use crate::pool::Pools;
use crate::service::{Figures, Nats, Pulse, Task, Watcher};

/// A monitor that takes a share says so in the stream, under this name that no host can have.
const SIGNATURE: &str = "$monitor";
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(10);
/// No regular chore takes more than one part in so many of the time.
const CHORE_SHARE: u32 = 20;
const BYTES_AT_ONCE: usize = 256 << 10;
const HURRY_INTERVAL: Duration = Duration::from_millis(50);
/// More would not fit in a message.
const MAX_KEPT_OBJECTS: usize = 40_000;

struct Run<'a> {
    share: u32,
    path: PathBuf,
    rules: Rules,
    link: Link,
    arrivals: mpsc::Receiver<Arrival>,
    position: Position,
    last_arrival: Instant,
    merge: Merge,
    window: Window,
    feeder: Feeder<'a>,
    next_checkpoint: Instant,
    next_chores: Instant,
    /// The last watermark that the hosts were asked for, and when.
    hurried: (Time, Instant),
    rivals: Rivals,
    was_active: bool,
    signer: Publisher,
}

pub fn run(task: &Task, settings: &Nats, share: u32, pools: &Pools, signals: &mut Signals) -> Result<()> {
    let (mut run, mut pulse) = (Run::start(task, settings, share, pools)?, Pulse::default());
    let mut stopping = None;
    while stopping.is_none_or(|since: Instant| since.elapsed() < PATIENCE) {
        pools.hush();
        stopping = stopping.or(signals.say_stop().then(Instant::now));
        let is_active = run.take_the_share();
        // Nothing new is begun while a checkpoint waits for the calls that are under way.
        let is_due = stopping.is_some() || run.next_checkpoint <= Instant::now();
        let has_more = run.turn(is_due || !is_active)?;
        if is_due && run.checkpoint_if_settled()? && stopping.is_some() {
            break;
        }
        is_active.then(|| run.do_chores()).transpose()?;
        pulse.beat(
            if run.link.trouble().is_some() {
                "waiting"
            } else if is_active {
                "checking"
            } else if run.rivals.has_heard_one {
                "standing by"
            } else {
                "starting"
            },
            || run.figures(),
        )?;
        if !has_more {
            let is_busy = is_due || !run.feeder.sink.is_idle() || run.hurried.0 >= run.merge.frontier;
            signals.wait(Some(pools.bell()), if is_busy { PAUSE / 20 } else { PAUSE });
        }
    }
    run.feeder.sink.finish(Ending::Detached).map(drop)
}

/// Gives the snapshot to go on from, and a warning if some state is lost.
fn recover(
    path: &Path,
    rules: &Rules,
    restore: impl FnOnce(&[u8]) -> Result<(), CheckpointError>,
) -> Result<(Snapshot, Option<String>)> {
    let fresh = Snapshot { past: Past::starting(clock::wall()), ..Snapshot::default() };
    let Some(loaded) = checkpoint::load(path)? else { return Ok((fresh, None)) };
    let position = loaded.as_ref().map(|snapshot| snapshot.position).unwrap_or_default();
    let restored = loaded.and_then(|snapshot| match &snapshot.instances {
        _ if snapshot.terms != rules.terms => Err(CheckpointError::Foreign),
        Some(instances) => restore(instances).map(|()| snapshot),
        None => Ok(snapshot),
    });
    match restored {
        Ok(snapshot) if snapshot.is_cut_short => Ok((snapshot, Some("the checkpoint's last entry is cut short; if a crash did not do that, one action may be repeated".into()))),
        Ok(snapshot) => Ok((snapshot, None)),
        Err(error @ CheckpointError::Newer(_)) => bail!("cannot use {}: {error}", path.display()),
        Err(error) => {
            let aside = path.with_added_extension("old");
            std::fs::rename(path, &aside).with_context(|| format!("cannot write {}", aside.display()))?;
            Ok((
                Snapshot { position, ..fresh },
                Some(format!(
                    "starting afresh, since the checkpoint cannot be used: {error}; it is now {}",
                    aside.display()
                )),
            ))
        }
    }
}

impl<'a> Run<'a> {
    fn start(task: &'a Task, settings: &Nats, share: u32, pools: &Pools) -> Result<Self> {
        let Nats { max_skew, silence, forget, .. } = *settings;
        let (rules, roster) =
            (Rules { terms: wire::terms(task), max_skew, silence, forget }, Roster::default());
        let (path, link) = (
            task.state.join(format!("{}.{share}.checkpoint", task.name)),
            Link::open(task, settings, pools)?,
        );
        let (mut session, mut boundary) =
            (task.session(!task.entry.assume_fresh, Some(roster.clone()))?, task.boundary(pools)?);
        let (Snapshot { position, mut merge, window, past, instances, .. }, warning) =
            recover(&path, &rules, |bytes| session.monitor.restore(bytes))?;
        // It goes on in the middle of the stream, with no state.
        if instances.is_none()
            && position != Position::default()
            && (warning.is_none() || task.entry.assume_fresh)
        {
            session.monitor.gap(None);
        }
        warning.into_iter().for_each(|warning| session.reporter().warning(&warning));
        let courier = Rc::new(Courier::new(&link, &task.spec, rules.terms, &roster));
        boundary.remote = Some(
            Remote {
                courier: courier.clone(),
                journal: Journal { past, file: None, failure: None },
                signals: Vec::new(),
            }
            .into(),
        );
        merge.has_new_peers = true;
        let now = Instant::now();
        let mut run = Self {
            share,
            path,
            rules,
            arrivals: stream::read(&link, share, position),
            rivals: Rivals::new(&link, share)?,
            was_active: false,
            signer: Publisher::start(&link, share, SIGNATURE),
            link,
            position,
            last_arrival: now,
            merge,
            window: Window::new(&task.spec, max_skew, window),
            feeder: Feeder::new(crate::live::Sink::new(session, boundary), courier, max_skew),
            next_checkpoint: now,
            next_chores: now,
            hurried: (Time::from_nanos(-1), now),
        };
        run.checkpoint(true)?;
        Ok(run)
    }

    fn journal(&mut self) -> &mut Journal {
        &mut self.feeder.sink.boundary().remote.as_mut().expect("a monitor has one").journal
    }

    /// Returns whether it has it. Whatever comes before it takes over from another was for that one to act on.
    fn take_the_share(&mut self) -> bool {
        const NEVER: Time = Time::from_nanos(i64::MAX);
        let (is_active, acts_from) = (self.rivals.tend(), self.journal().past.acts_from);
        if is_active && acts_from == NEVER || self.rivals.has_heard_one && acts_from != NEVER {
            self.journal().past.acts_from = if is_active { clock::wall() } else { NEVER };
            self.next_checkpoint = Instant::now();
            let news = if is_active {
                "this monitor takes the share over"
            } else {
                "another monitor has this share, so this one stands by"
            };
            self.feeder.sink.session.reporter().warning(news);
        }
        if !std::mem::replace(&mut self.was_active, is_active) && is_active {
            let signature = wire::encode(&self.journal().past.signature);
            self.signer.add(0, signature.into());
        }
        is_active
    }

    /// Returns whether there is more to do at once.
    fn turn(&mut self, is_pausing: bool) -> Result<bool> {
        let (mut bytes, is_full) = (0, self.feeder.sink.is_full());
        // What has come is passed on before more is read, so that it waits in the stream and not in memory.
        let wants_more =
            self.feeder.awaits_report() || !is_full && !is_pausing && self.merge.next_time().is_none();
        while bytes < BYTES_AT_ONCE
            && wants_more
            && let Ok(arrival) = self.arrivals.try_recv()
        {
            (self.position, self.last_arrival, bytes) =
                (arrival.position, Instant::now(), bytes + arrival.bytes.len());
            if arrival.host != SIGNATURE {
                self.merge.add(&arrival.host, arrival.stored, arrival.bytes, &self.rules);
            } else if let past = &mut self.journal().past
                && arrival.bytes != wire::encode(&past.signature)
            {
                // Another monitor has had the share since, for all that is known until now.
                past.acts_from = past.acts_from.max(clock::wall());
            }
        }
        if std::mem::take(&mut self.merge.has_new_peers) {
            self.feeder.courier.roster.0.replace(self.merge.peers().cloned().collect());
        }
        self.feeder.keep_promises(&mut self.merge);
        self.hurry();
        let has_more = !is_pausing && !is_full && self.window.release(&mut self.merge, &mut self.feeder);
        let boundary = self.feeder.sink.boundary();
        boundary.failures.extend(boundary.remote.iter_mut().flat_map(|remote| remote.failures()));
        self.feeder.sink.poll();
        if let Some(error) = self.journal().failure.take() {
            bail!("cannot write {}: {error}", self.path.display());
        }
        if !self.feeder.sink.tend() {
            // A replay would only come to the same end.
            self.checkpoint(false)?;
            bail!("a limit was reached, so the monitor starts afresh");
        }
        Ok(has_more || (self.feeder.awaits_report() || !is_pausing && !is_full) && !self.arrivals.is_empty())
    }

    /// A thread waits until every host's watermark has passed its event, so they are asked for one at once.
    fn hurry(&mut self) {
        let due = Time::from_nanos(self.merge.awaited.nanos.saturating_add(self.rules.max_skew.nanos));
        let is_awaited =
            due >= self.merge.frontier && clock::wall().nanos - due.nanos < self.link.pools.patience.nanos;
        if is_awaited && (due > self.hurried.0 || self.hurried.1.elapsed() > HURRY_INTERVAL) {
            self.hurried = (due, Instant::now());
            self.link.tell(self.link.subject("hurry"), wire::encode(&(self.share, due)));
        }
    }

    /// Returns whether it has made one.
    fn checkpoint_if_settled(&mut self) -> Result<bool> {
        let waited = self.next_checkpoint.elapsed();
        // An order that is still on its way is lost in a crash, and its host then says so.
        if self.feeder.sink.is_idle() && (self.feeder.courier.is_idle() || waited > PAUSE) {
            return self.checkpoint(true).map(|()| true);
        }
        if waited > PATIENCE {
            self.next_checkpoint = Instant::now() + CHECKPOINT_INTERVAL;
        }
        Ok(false)
    }

    fn checkpoint(&mut self, keeps_instances: bool) -> Result<()> {
        let (start, Self { position, rules, merge, window, feeder, path, .. }) = (Instant::now(), &mut *self);
        // Whatever the checkpoint is past is never reported again.
        feeder.sink.session.reporter().service.iter_mut().try_for_each(|log| log.sync())?;
        let monitor = &feeder.sink.session.monitor;
        let (now, instances) = (monitor.now(), keeps_instances.then(|| monitor.checkpoint().into()));
        let journal = &mut feeder.sink.boundary().remote.as_mut().expect("a monitor has one").journal;
        journal.past.forget_before(now);
        let snapshot = Snapshot {
            position: *position,
            terms: rules.terms,
            merge: &*merge,
            window: &window.state,
            past: &journal.past,
            instances,
            is_cut_short: false,
        };
        journal.file = Some(checkpoint::save(path, &snapshot)?);
        self.next_checkpoint = Instant::now() + CHECKPOINT_INTERVAL.max(start.elapsed() * CHORE_SHARE);
        Ok(())
    }

    fn do_chores(&mut self) -> Result<()> {
        let start = Instant::now();
        if self.next_chores <= start {
            self.release_objects()?;
            self.next_chores = Instant::now() + Duration::from_secs(1).max(start.elapsed() * CHORE_SHARE);
        }
        Ok(())
    }

    /// A JVM's agent keeps the objects that it has sent alive, until it hears which of them are stored.
    fn release_objects(&self) -> Result<()> {
        let needed = std::cell::LazyCell::new(|| self.feeder.sink.needed_objects());
        for (host, _) in (0..=u16::MAX)
            .zip(self.merge.peers())
            .filter(|(_, peer)| peer.keeps_objects && peer.standing == Standing::Present)
        {
            let own = needed.1.iter().filter(|object| object.process.host == host).take(MAX_KEPT_OBJECTS);
            let demand = Demand::Keep {
                share: self.share,
                before: needed.0,
                objects: own.map(|&object| object_on_host(object, 0)).collect(),
            };
            self.feeder.courier.send(
                host,
                demand,
                Time::from_nanos(clock::wall().nanos + Time::NANOS_PER_SECOND),
            )?;
        }
        Ok(())
    }

    fn figures(&mut self) -> Figures {
        let mut figures = self.feeder.sink.figures();
        // When none speaks, the stream cannot show that they are silent.
        let are_all_quiet = self.last_arrival.elapsed().as_nanos() as i64 > self.rules.silence.nanos
            && self.arrivals.is_empty();
        for peer in self.merge.peers().skip(1) {
            match peer.standing {
                Standing::Present if !are_all_quiet => figures.hosts += 1,
                Standing::Gone => {}
                _ => figures.silent_hosts.push(peer.name.clone()),
            }
        }
        let is_expecting = self.merge.peers().any(|peer| peer.standing == Standing::Present);
        if are_all_quiet && is_expecting {
            self.feeder.sink.warn_once("all hosts are silent");
        }
        figures.lag = Time::from_nanos(if is_expecting {
            clock::wall().nanos - self.feeder.sink.session.monitor.now().nanos
        } else {
            0
        })
        .as_float();
        figures.doubts.extend(self.link.trouble().into_iter().chain(self.window.blindness().cloned()));
        Figures { unordered: self.window.state.unordered, ..figures }
    }
}
