//! Turns the records of one process's agent into events, with the threads that wait for them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use foldhash::HashMap;
use pltrace_agent::hooks::layout::{HAS_ENFORCED, HAS_THROWN, SHORTCUT_ANSWERS, request};
use pltrace_agent::pool::{REPORTING, SERVING};
use pltrace_common::interpreter::extract;
use pltrace_common::record::{FEW_VALUES, Header};
use pltrace_monitor::{Stamp, Time, Value};

use super::Member;
use super::family::Request;
use super::resident::Resident;
use super::waiting::{Handover, WaitingThread};
use crate::boundary::shortcut::{MAX_PROMISES, Promise, Report};
use crate::inject::Memory;
use crate::native::calls::{Answers, Linkage, Shortcuts, THREW};
use crate::native::capture::Reading;
use crate::native::decode::{Decoder, Layout, Part, read};
use crate::order::{Content, Item, Lane};
use crate::pool::{PoolReader, Record, Taker};
use crate::target::Roles;

/// A thread may still be running the last ones, so their chunk is never freed.
const MAX_SHORTCUT_CHUNKS: usize = 8;

/// The shortcuts that the agent has been given, and the threads that are on one.
#[derive(Default)]
pub struct Haste {
    given: Vec<Vec<u8>>,
    /// By kind of record.
    answers: BTreeMap<u32, Answers>,
    /// By thread, with its event's kind.
    promises: HashMap<u32, (u32, Handover, Promise)>,
}

impl Haste {
    #[cold]
    fn renew(&mut self, reader: &PoolReader, layouts: &[Layout], linkage: &Linkage) {
        let shortcuts = Shortcuts::new(layouts, linkage);
        let contents = shortcuts.contents(0);
        if self.given.last().map_or(shortcuts.answers.is_empty(), |last| *last == contents) {
            return;
        }
        // A report could not be read if its shortcut had been replaced by one with other answers.
        let is_alike =
            |(kind, new): (_, &Answers)| self.answers.get(kind).is_none_or(|old| new.starts_with(old));
        let is_wanted = self.given.len() < MAX_SHORTCUT_CHUNKS && shortcuts.answers.iter().all(is_alike);
        reader.give_shortcuts(is_wanted.then_some(|offset| shortcuts.contents(linkage.pool + offset)));
        if is_wanted {
            self.answers.extend(shortcuts.answers);
            self.given.push(contents);
        }
    }
}

impl Member {
    pub(super) fn read(
        &mut self,
        until: (Time, bool),
        lane: &mut Lane,
        layouts: &[Layout],
        requests: &mut Vec<Request>,
    ) -> bool {
        let Some(Resident { reader, decoder, memory, linkage, haste, .. }) = &mut self.resident else {
            return false;
        };
        if std::mem::take(&mut linkage.borrow_mut().has_changed) {
            haste.renew(reader, layouts, &linkage.borrow());
        }
        let (guests, roles) = (&self.guests, self.roles);
        reader.drain(
            until,
            lane,
            &mut Reception { decoder, memory, linkage, haste, guests, roles, layouts, requests },
        )
    }
}

struct Reception<'a> {
    decoder: &'a mut Decoder,
    memory: &'a Rc<Memory>,
    linkage: &'a Rc<RefCell<Linkage>>,
    haste: &'a mut Haste,
    guests: &'a std::collections::HashMap<u32, u32>,
    roles: Roles,
    layouts: &'a [Layout],
    requests: &'a mut Vec<Request>,
}

impl Taker for Reception<'_> {
    #[inline(always)]
    fn take_plain(&mut self, kind: u32, stamp: Stamp, words: [u64; FEW_VALUES], lane: &mut Lane) -> bool {
        let Some(&Layout::Event { id, roles, is_plain: true, ref parts, .. }) =
            self.layouts.get(kind as usize)
        else {
            return false;
        };
        if roles & self.roles == 0 {
            return false;
        }
        for part in parts {
            let &Part::Word(position, ref narrowing, reading) = part else { unreachable!("it is plain") };
            let word = extract(narrowing, words[position % FEW_VALUES]);
            match reading {
                Reading::Int { is_signed } if is_signed || word as i64 >= 0 => {
                    push_in_place(&mut lane.values, || Value::Int(word as i64))
                }
                _ => lane.values.push(read(word, reading, || self.decoder.process(stamp.pid))),
            }
        }
        lane.push_event(stamp, id, parts.len());
        true
    }

    fn take(&mut self, Record { header, envelope, mut stamp, body, waiter }: Record, lane: &mut Lane) {
        let &mut Self { ref mut decoder, memory, linkage, ref mut haste, layouts, ref mut requests, .. } =
            self;
        let (host, parent) = (stamp.pid, stamp.tid);
        if envelope.is_from_guest
            && let Some(&guest) = self.guests.get(&parent)
        {
            (stamp.pid, stamp.tid) = (guest, guest);
        }
        // A thread's strings and reports are kept apart from those of its signal handlers.
        let header = Header { pid: stamp.pid, tid: header.tid ^ u32::from(envelope.depth) << 24, ..header };
        let thread = |waiter, handover| WaitingThread::boxed(waiter, (memory, linkage), handover);
        match header.kind {
            SERVING => {
                let servant =
                    waiter.map(|waiter| Content::Servant(thread(waiter, Handover::of_servant(stamp))));
                return servant.into_iter().for_each(|content| lane.push(Item { stamp, lost: 0, content }));
            }
            REPORTING => {
                let Some((kind, mut handover, promise)) = haste.promises.remove(&header.tid) else {
                    return;
                };
                let (words, times) = body.split_at_checked(SHORTCUT_ANSWERS).unwrap_or_default();
                let asked =
                    haste.answers.get(&kind).into_iter().flatten().zip(words.iter().zip(times)).enumerate();
                let answers =
                    asked.filter_map(|(position, (&(call, reading), (&word, &nanos)))| match nanos {
                        HAS_THROWN => Some((call, Err(THREW.into()), 0)),
                        _ if header.detail >> position & 1 == 1 => None,
                        _ => {
                            let value = reading.map_or(Value::Null, |reading| {
                                read(word, reading, || decoder.process(stamp.pid))
                            });
                            handover.note(&value);
                            Some((call, Ok(value), nanos))
                        }
                    });
                let (answers, has_enforced) = (answers.collect(), header.detail & HAS_ENFORCED != 0);
                return promise.keep(Report {
                    answers,
                    has_enforced,
                    thread: waiter.map(|waiter| thread(waiter, handover)),
                });
            }
            kind @ request::FIRST.. => {
                let words = body.first_chunk().copied().unwrap_or_default();
                return requests.extend(waiter.map(|waiter| Request {
                    kind,
                    host,
                    parent,
                    stamp,
                    words,
                    waiter,
                }));
            }
            _ => {}
        }
        let layout = layouts.get(header.kind as usize);
        let content = match layout {
            Some(Layout::Event { roles, .. }) if roles & self.roles == 0 => Some(Content::damaged(host)),
            _ => decoder.take(header, &mut stamp, bytemuck::cast_slice(body), layouts, &mut lane.values),
        };
        let content = match (content, layout) {
            (Some(Content::Event(id, arguments)), Some(Layout::Event { denial, addresses, .. }))
                if waiter.is_some() || envelope.takes_shortcut && haste.promises.len() < MAX_PROMISES =>
            {
                let strings =
                    addresses.iter().filter_map(|&(position, word)| Some((position, *body.get(word)?)));
                let mut handover = Handover {
                    event: Some((id, *denial)),
                    strings: strings.collect(),
                    ..Handover::of_servant(stamp)
                };
                lane.values[arguments.clone()].iter().for_each(|value| handover.note(value));
                let thread = match waiter {
                    Some(waiter) => thread(waiter, handover),
                    None => {
                        let (promise, thread) = Promise::new(stamp.pid);
                        haste.promises.insert(header.tid, (header.kind, handover, promise));
                        thread
                    }
                };
                Content::Blocking(id, arguments, thread)
            }
            (Some(content), _) => content,
            (None, _) => return,
        };
        lane.push(Item { stamp, lost: 0, content });
    }
}

/// A value that is built first and then copied would stall the processor.
#[inline(always)]
fn push_in_place(values: &mut Vec<Value>, value: impl Fn() -> Value) {
    values.extend(std::iter::once_with(value));
}
