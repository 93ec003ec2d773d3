//! Reads the memory that a JVM's threads write their records to, in the order of their stamps.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use anyhow::Result;
use foldhash::HashMap;
use pltrace_agent::pool::{
    CHUNK_WORDS, CLAIM, FIRST_RECORD, HEADER_WORDS, IS_BUSY, IS_CLOSED, PROGRESS, Pool,
};
use pltrace_common::record::{FEW_VALUES, Header, STRING};
use pltrace_monitor::{Stamp, Time};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use super::records::Decoder;
use crate::clock;
use crate::order::{Content, Item, Lane, STUCK_NANOS};
use crate::target::Process;

const EVENT_WORDS: usize = HEADER_WORDS + FEW_VALUES;
/// A writer marks its chunk before it reads the clock, but with no fence. The mark shows well within this time.
const MARGIN_NANOS: i64 = 50_000;
/// So many go to the monitor at a time, which keeps them in the cache.
const BATCH: usize = 4096;

pub struct PoolReader {
    pool: Pool,
    pid: u32,
    /// What turns the JVM's clock into the run's.
    clock_offset: i64,
    /// If the JVM has a pid namespace of its own, the threads' ids in pltrace's.
    threads: Option<HashMap<u32, u32>>,
    /// By chunk, where the next record is.
    positions: Vec<usize>,
    bytes: Vec<u8>,
    pub watermark: Time,
    reported_lost: u64,
    /// A count of losses, with a time by which they had happened.
    counted: Option<(Time, u64)>,
}

#[inline(always)]
fn load<const WORDS: usize>(words: &[AtomicU64], start: usize) -> Option<[u64; WORDS]> {
    Some(words.get(start..)?.first_chunk::<WORDS>()?.each_ref().map(|word| word.load(Relaxed)))
}

impl PoolReader {
    /// With the descriptor that the agent is to map. The memory is pltrace's, so it does not count against the JVM's limit.
    pub fn new(pid: u32, bytes: u32) -> Result<(Self, OwnedFd)> {
        let file = rustix::fs::memfd_create("pltrace", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes.into())?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let (pool, status) = (Pool::map(&file)?, procfs::process::Process::new(pid as i32)?.status()?);
        let reader = Self {
            positions: vec![FIRST_RECORD; pool.chunks().len()],
            pool,
            pid,
            clock_offset: clock::from_host_monotonic(0).nanos - clock::namespace_offset(&pid.to_string()),
            threads: status.nspid.is_some_and(|ids| ids.len() > 1).then(HashMap::default),
            bytes: Vec::new(),
            watermark: clock::now(),
            reported_lost: 0,
            counted: None,
        };
        Ok((reader, file))
    }

    pub fn set_enabled(&self, enabled: bool) {
        self.pool.control().is_enabled.store(enabled.into(), Relaxed);
    }

    fn time(&self, nanos: u64) -> Time {
        Time::from_nanos((nanos as i64).saturating_add(self.clock_offset))
    }

    /// Raises the watermark, and returns whether more is ready. With `is_last`, no thread writes any more.
    pub fn drain(&mut self, is_last: bool, decoder: &mut Decoder, lane: &mut Lane) -> bool {
        let lost = self.pool.control().lost.load(Relaxed);
        let now = clock::now();
        let (mut limit, mut heads) = (
            Time::from_nanos(if is_last { now.nanos + 1 } else { now.nanos - MARGIN_NANOS }),
            BinaryHeap::new(),
        );
        for number in Vec::from_iter(self.pool.taken()) {
            let chunk = &self.pool.chunks()[number];
            let progress = chunk[PROGRESS].load(Acquire);
            let end = (progress as u32 as usize).clamp(FIRST_RECORD, CHUNK_WORDS);
            if progress & IS_BUSY != 0 && !is_last {
                let last = (end > FIRST_RECORD).then(|| self.time(chunk[end - EVENT_WORDS].load(Relaxed)));
                let longest = Time::from_nanos(now.nanos - STUCK_NANOS);
                limit = limit.min(last.unwrap_or(self.watermark).max(self.watermark).max(longest));
            }
            match load::<1>(&chunk[..end], self.positions[number]) {
                Some([nanos]) => {
                    heads.push(Reverse((self.time(nanos), chunk[CLAIM].load(Relaxed), number, end)))
                }
                None if progress & IS_CLOSED != 0 => self.release(number),
                None => {}
            }
        }
        let mut room = BATCH;
        while let Some(Reverse((mut time, claim, number, end))) =
            heads.pop().filter(|Reverse((time, ..))| *time < limit)
        {
            if room == 0 {
                self.watermark = time.max(self.watermark);
                return true;
            }
            // A thread's records mostly come in runs.
            let rival = heads.peek().map_or(limit, |Reverse((time, ..))| limit.min(*time));
            loop {
                self.read(number, end, decoder, lane);
                room -= 1;
                let Some([nanos]) = load(&self.pool.chunks()[number][..end], self.positions[number]) else {
                    (self.pool.chunks()[number][PROGRESS].load(Acquire) == end as u64 | IS_CLOSED)
                        .then(|| self.release(number));
                    break;
                };
                time = self.time(nanos);
                if time >= rival || room == 0 {
                    heads.push(Reverse((time, claim, number, end)));
                    break;
                }
            }
        }
        self.watermark = limit.max(self.watermark);
        // These may have had no record after them.
        let (time, lost) = if is_last { (now, lost) } else { *self.counted.get_or_insert((now, lost)) };
        if time < self.watermark {
            self.counted = None;
            self.report_losses(Time::from_nanos(self.watermark.nanos - 1), lost, lane);
        }
        false
    }

    fn release(&mut self, chunk: usize) {
        self.positions[chunk] = FIRST_RECORD;
        self.pool.release(chunk);
    }

    #[inline(always)]
    fn report_losses(&mut self, time: Time, lost: u64, lane: &mut Lane) {
        if lost > self.reported_lost {
            lane.push(Item::at(time, Content::Lost(lost - std::mem::replace(&mut self.reported_lost, lost))));
        }
    }

    #[inline(always)]
    fn read(&mut self, chunk: usize, end: usize, decoder: &mut Decoder, lane: &mut Lane) {
        let record =
            self.copy_record(chunk, end).filter(|(header, _)| self.time(header.nanos) >= self.watermark);
        let Some((header, words)) = record else {
            self.positions[chunk] = end;
            return lane.push(Item::at(
                self.watermark,
                Content::Blind(format!("a record of JVM {} came too late, or was damaged", self.pid)),
            ));
        };
        let mut stamp = Stamp { time: self.time(header.nanos), pid: self.pid, tid: self.thread(header.tid) };
        self.report_losses(stamp.time, header.lost, lane);
        let content = decoder.decode(&mut stamp, &words, &self.bytes, &mut lane.values);
        lane.push(Item { stamp, lost: 0, content });
    }

    #[inline(always)]
    fn copy_record(&mut self, number: usize, end: usize) -> Option<(Header, [u64; FEW_VALUES])> {
        let (chunk, position) = (&self.pool.chunks()[number][..end], &mut self.positions[number]);
        let header = |position| load(chunk, position).map(bytemuck::cast::<[u64; HEADER_WORDS], Header>);
        self.bytes.clear();
        if let Header { kind: STRING, detail, .. } = header(*position)? {
            let words = chunk.get(*position + HEADER_WORDS..)?.get(..(detail as usize).div_ceil(8))?;
            words.iter().for_each(|word| self.bytes.extend(word.load(Relaxed).to_le_bytes()));
            self.bytes.truncate(detail as usize);
            *position += HEADER_WORDS + words.len();
        }
        let record = (header(*position)?, load(chunk, *position + HEADER_WORDS)?);
        *position += EVENT_WORDS;
        Some(record)
    }

    /// A thread that has already gone keeps the id that it had inside.
    #[inline(always)]
    fn thread(&mut self, inside: u32) -> u32 {
        let Some(threads) = &mut self.threads else { return inside };
        if !threads.contains_key(&inside) {
            let own_id = |thread: u32| {
                procfs::process::Process::new(thread as i32)
                    .ok()?
                    .status()
                    .ok()?
                    .nspid?
                    .last()
                    .map(|&id| (id as u32, thread))
            };
            threads.extend(Process::threads(self.pid).into_iter().flatten().filter_map(own_id));
        }
        *threads.entry(inside).or_insert(inside)
    }
}
