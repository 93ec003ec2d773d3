//! Reads a pool's records in the order of their stamps.
//!
//! A thread can be preempted between reading the clock and publishing its record, which then comes too late for its
//! stamp. It gets the watermark's instead: the thread was still in its hook at that time, so no order is broken.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use anyhow::Result;
use foldhash::HashMap;
use pltrace_agent::pool::{CHUNK_WORDS, Control, Envelope, HEADER_WORDS, IS_CLOSED, Plain};
use pltrace_common::record::{FEW_VALUES, Header};
use pltrace_monitor::{Stamp, Time};

use super::waiter::parcel;
use super::{Owned, Pools, Size, Waiter};
use crate::clock;
use crate::order::{Content, Item, Lane};
use crate::target::Process;

/// So many go to the monitor at a time, which keeps them in the cache.
const BATCH: usize = 4096;

pub struct PoolReader {
    owned: Owned,
    pid: u32,
    /// What turns the target's clock into the run's.
    clock_offset: i64,
    /// If the target has a pid namespace of its own, the threads' ids in pltrace's.
    threads: Option<HashMap<u32, u32>>,
    /// The last record's, in both.
    last_thread: (u32, u32),
    /// By chunk, where the next record is.
    positions: Vec<usize>,
    /// For each chunk with records: the next one's time, the chunk's claim and number, and its end.
    heads: BinaryHeap<Reverse<(Time, u64, usize, usize)>>,
    finished: Vec<usize>,
    body: Vec<u64>,
    pub watermark: Time,
    reported_lost: u64,
}

pub struct Record<'a> {
    pub header: Header,
    pub envelope: Envelope,
    pub stamp: Stamp,
    pub body: &'a [u64],
    pub waiter: Option<Waiter>,
}

pub trait Taker {
    fn take(&mut self, record: Record, lane: &mut Lane);

    /// The same for a record with few words and nothing else to it, which is most of them. It may decline.
    fn take_plain(&mut self, kind: u32, stamp: Stamp, words: [u64; FEW_VALUES], lane: &mut Lane) -> bool;
}

impl PoolReader {
    /// `file` is an empty memfd, which the process is to map.
    pub fn new(pools: &Pools, pid: u32, file: BorrowedFd, size: Size) -> Result<Self> {
        let (owned, status) = (pools.own(file, size)?, procfs::process::Process::new(pid as i32)?.status()?);
        Ok(Self {
            positions: vec![0; owned.pool.chunks().len()],
            owned,
            pid,
            clock_offset: clock::from_host_monotonic(0).nanos - clock::namespace_offset(&pid.to_string()),
            threads: status.nspid.is_some_and(|ids| ids.len() > 1).then(HashMap::default),
            last_thread: (0, 0),
            heads: BinaryHeap::new(),
            finished: Vec::new(),
            body: Vec::new(),
            watermark: clock::now(),
            reported_lost: 0,
        })
    }

    pub fn control(&self) -> &Control {
        self.owned.pool.control()
    }

    pub fn set_enabled(&self, enabled: bool) {
        self.control().is_enabled.store(enabled.into(), SeqCst);
    }

    pub fn set_asleep(&self, is_asleep: bool) {
        self.control().is_asleep.store(is_asleep.into(), SeqCst);
    }

    /// `pack` is as for a parcel. With none, or if that fails, the threads wait for pltrace.
    pub fn give_shortcuts(&self, pack: Option<impl FnOnce(u64) -> Vec<u8>>) {
        let chunk = pack.and_then(|pack| parcel(&self.owned.pool, |offset| Ok(pack(offset))).ok());
        self.control().shortcuts.store(chunk.map_or(0, |chunk| chunk as u64 + 1), SeqCst);
    }

    /// What the target's clock showed at a time.
    pub fn nanos_at(&self, time: Time) -> u64 {
        time.nanos.saturating_sub(self.clock_offset).max(0) as u64
    }

    /// Its hooks go quiet, and its threads wait no longer. What they have written can still be read.
    pub fn disown(&self) {
        self.owned.disown();
    }

    #[inline(always)]
    fn next_time(&self, words: &[AtomicU64], chunk: usize) -> Option<Time> {
        let nanos = words.get(self.positions[chunk])?.load(Relaxed);
        Some(Time::from_nanos((nanos as i64).saturating_add(self.clock_offset)))
    }

    /// Raises the watermark as far as `now`, and returns whether more is ready. With `is_last`, no thread writes any more.
    #[inline(always)]
    pub fn drain(&mut self, (now, is_last): (Time, bool), lane: &mut Lane, taker: &mut impl Taker) -> bool {
        let (control, mut heads) = (self.owned.pool.control(), std::mem::take(&mut self.heads));
        let (lost, mut finished) = (control.lost.load(Acquire), std::mem::take(&mut self.finished));
        if control.is_stalled.load(Relaxed) != 0 {
            control.is_stalled.store(0, Relaxed);
        }
        heads.clear();
        self.owned.pool.for_each_taken(|number, chunk| {
            let progress = chunk.progress.load(Acquire);
            let end = (progress as u32 as usize).min(CHUNK_WORDS);
            match self.next_time(&chunk.words[..end], number) {
                // A stamp from the future would hold its chunk up for ever.
                Some(time) if time >= now && !is_last && time <= clock::now() => {}
                Some(time) => heads.push(Reverse((time, chunk.claim.load(Relaxed), number, end))),
                None if progress & IS_CLOSED != 0 => finished.push(number),
                None => {}
            }
        });
        let mut room = BATCH;
        while room > 0
            && let Some(Reverse((mut time, claim, number, end))) = heads.pop()
        {
            // A thread's records mostly come in runs.
            let rival = heads.peek().map_or(now, |Reverse((time, ..))| now.min(*time));
            loop {
                let plain = self.read_plainly((number, end), (rival, room), lane, taker);
                if plain == 0 {
                    self.read((number, end), time.min(now).max(self.watermark), lane, taker);
                }
                room -= plain.max(1);
                let chunk = &self.owned.pool.chunks()[number];
                let Some(next) = self.next_time(&chunk.words[..end], number) else {
                    finished
                        .extend((chunk.progress.load(Acquire) == end as u64 | IS_CLOSED).then_some(number));
                    break;
                };
                time = next;
                if time >= rival || room == 0 {
                    heads.extend((time < now || is_last).then_some(Reverse((time, claim, number, end))));
                    break;
                }
            }
        }
        for chunk in finished.drain(..) {
            self.positions[chunk] = 0;
            self.owned.pool.release(chunk);
        }
        let next = heads.peek().map(|Reverse((time, ..))| *time);
        (self.heads, self.finished) = (heads, finished);
        self.watermark = next.unwrap_or(now).min(now).max(self.watermark);
        // These may have had no record after them.
        next.is_none().then(|| self.report_losses(Time::from_nanos(self.watermark.nanos - 1), lost, lane));
        next.is_some()
    }

    #[inline(always)]
    fn report_losses(&mut self, time: Time, lost: u64, lane: &mut Lane) {
        if lost > self.reported_lost {
            lane.push(Item::at(time, Content::Lost(lost - std::mem::replace(&mut self.reported_lost, lost))));
        }
    }

    /// Passes on up to `most` plain records that come before `limit`, and returns how many.
    #[inline(never)]
    fn read_plainly(
        &mut self,
        (chunk, end): (usize, usize),
        (limit, most): (Time, usize),
        lane: &mut Lane,
        taker: &mut impl Taker,
    ) -> usize {
        const WORDS: usize = HEADER_WORDS + FEW_VALUES;
        let (records, _) =
            self.owned.pool.chunks()[chunk].words[self.positions[chunk]..end].as_chunks::<WORDS>();
        let (mut count, mut thread) = (0, self.last_thread);
        for record in records.iter().take(most) {
            let word = |position: usize| record[position].load(Relaxed);
            let Some(Plain { nanos, tid, kind }) = Plain::of(word, self.reported_lost) else { break };
            let time = Time::from_nanos((nanos as i64).saturating_add(self.clock_offset));
            thread = if self.threads.is_none() { (tid, tid) } else { thread };
            let stamp = Stamp { time: time.max(self.watermark), pid: self.pid, tid: thread.1 };
            if time >= limit
                || tid != thread.0
                || !taker.take_plain(
                    kind,
                    stamp,
                    std::array::from_fn(|position| word(HEADER_WORDS + position)),
                    lane,
                )
            {
                break;
            }
            count += 1;
        }
        self.positions[chunk] += count * WORDS;
        count
    }

    #[inline(never)]
    fn read(&mut self, (chunk, end): (usize, usize), time: Time, lane: &mut Lane, taker: &mut impl Taker) {
        let Some((envelope, header)) = self.copy_record(chunk, end) else {
            self.positions[chunk] = end;
            return lane.push(Item::at(time, Content::damaged(self.pid)));
        };
        let (stamp, ticket) = (Stamp { time, pid: self.pid, tid: self.thread(header.tid) }, envelope.ticket);
        self.report_losses(time, header.lost, lane);
        let waiter =
            (ticket != 0).then(|| Waiter { pool: self.owned.pool.clone(), chunk, ticket, parcel: None });
        self.last_thread = (header.tid, stamp.tid);
        taker.take(Record { header, envelope, stamp, body: &self.body, waiter }, lane);
    }

    #[inline(always)]
    fn copy_record(&mut self, chunk: usize, end: usize) -> Option<(Envelope, Header)> {
        let rest = &self.owned.pool.chunks()[chunk].words[self.positions[chunk]..end];
        let (header, rest) = rest.split_first_chunk::<HEADER_WORDS>()?;
        let (envelope, header) = Envelope::unwrap(header.each_ref().map(|word| word.load(Relaxed)));
        self.body.clear();
        self.body.extend(rest.get(..envelope.words.into())?.iter().map(|word| word.load(Relaxed)));
        self.positions[chunk] += HEADER_WORDS + self.body.len();
        Some((envelope, header))
    }

    /// A thread that has already gone keeps the id that it had inside.
    #[inline(always)]
    fn thread(&mut self, inside: u32) -> u32 {
        let Some(threads) = &mut self.threads else { return inside };
        if !threads.contains_key(&inside) {
            let own_id = |thread: u32| Some((Process::id_inside(thread)?, thread));
            threads.extend(Process::threads(self.pid).into_iter().flatten().filter_map(own_id));
        }
        *threads.entry(inside).or_insert(inside)
    }
}
