//! The time for which a JVM's methods are hooked.

use alloc::collections::BTreeSet;
use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::c_char;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use pltrace_common::record::{FEW_VALUES, Header};
use rustix::net::{Shutdown, shutdown};
use rustix_futex_sync::Mutex;

use super::alarm::Alarm;
use super::calls::Terms;
use super::classes::{Known, Vm};
use super::jni::{Env, Object};
use super::jvmti::{CLASS_FILE_LOAD, CLASS_PREPARE, GARBAGE_COLLECTION_FINISH, OBJECT_FREE, Tool};
use super::objects::Objects;
use super::probes;
use super::rewriting::{Job, retransform};
use super::shortcut::Outcome;
use super::site::{self, Site};
use super::survey::{Findings, Survey};
use super::threads::{self, Scratch, Thread};
use super::transform::Loading;
use super::waiting::Servants;
use super::waiting::count_collection;
use crate::channel::Channel;
use crate::classfile::ClassFile;
use crate::pool::{Envelope, Mapping, Pool, REPORTING, Writer};
use crate::protocol::{Calls, Match, Member, Moment, Pattern, Report, is_called};

/// No number is used twice, since a method that was running at the end of a session keeps its hooks until it returns.
static NEXT_SITE: AtomicU32 = AtomicU32::new(1);

pub struct Session {
    pub survey: Survey,
    pub objects: Objects,
    pub jobs: Mutex<Vec<Job>>,
    /// It sounds for jobs and for deaths.
    pub alarm: Alarm,
    pub hook_class: &'static str,
    /// How many classes have been linked in its time.
    pub linked: AtomicUsize,
    tool: Tool,
    known: &'static Known,
    channel: Arc<Channel>,
    pub pool: Option<Mapping>,
    pub terms: Terms,
    pub servants: Servants,
    /// This also tells it from other sessions.
    first_site: u32,
    sites: boxcar::Vec<Site>,
    hooks: Mutex<Hooks>,
    /// By pattern.
    has_matched: Vec<AtomicBool>,
}

#[derive(Default)]
struct Hooks {
    /// Each with its class, its aim and its descriptor.
    methods: BTreeSet<(String, usize, String)>,
    /// The aims and classes to which a hooked method passes its call on.
    passed_to: BTreeSet<(usize, String)>,
}

impl Session {
    pub fn start(
        vm: Vm,
        channel: Arc<Channel>,
        (patterns, calls): (Vec<Pattern>, Calls),
        first_object: u64,
        pool: Option<Mapping>,
    ) -> Result<(), String> {
        let (objects, serves) = (
            Objects::new(first_object, &calls, patterns.iter().any(|pattern| pattern.may_be_denied)),
            calls.serves,
        );
        let session = Self {
            has_matched: patterns.iter().map(|_| false.into()).collect(),
            survey: Survey::new(patterns),
            objects,
            terms: Terms::new(calls),
            servants: Servants::default(),
            jobs: Mutex::default(),
            alarm: Alarm::new().ok_or("it has no file descriptor to spare")?,
            hook_class: site::hook_class(vm.env).ok_or("it refused the agent's class")?,
            linked: 0.into(),
            tool: vm.tool,
            known: vm.known,
            channel,
            pool,
            first_site: NEXT_SITE.fetch_add(1, Relaxed),
            sites: boxcar::Vec::new(),
            hooks: Mutex::default(),
        };
        let session = threads::publish(session);
        let callbacks = [
            (GARBAGE_COLLECTION_FINISH, count_collection as *const ()),
            (CLASS_FILE_LOAD, on_class_file as *const ()),
            (CLASS_PREPARE, on_linked as *const ()),
            (OBJECT_FREE, on_collected as *const ()),
        ];
        vm.tool
            .listen(&callbacks)
            .map_err(|error| format!("it refused to report classes ({})", vm.tool.error_name(error)))?;
        vm.env.frame(|| vm.loaded().iter().for_each(|named| session.note_loaded(&named.name)));
        Thread::in_session(|thread, _| session.order_rewrite(thread, session.survey.scan_for_all(vm)));
        session.do_jobs(vm);
        serves.then(|| session.summon());
        Ok(())
    }

    /// Restores the classes, if a session has begun. Returns whether every thread has left it.
    pub fn stop(vm: Vm) -> bool {
        _ = vm.tool.listen(&[]);
        threads::withdraw(|session| {
            let names: BTreeSet<_> =
                session.hooks.lock().methods.iter().map(|(class, ..)| class.clone()).collect();
            let hooked = vm.env.frame(|| {
                let hooked = vm.loaded().into_iter().filter(|named| names.contains(&named.name));
                Vec::from_iter(hooked.filter_map(|named| vm.env.weak(named.class)))
            });
            vm.env.frame(|| {
                retransform(vm, &Vec::from_iter(hooked.iter().filter_map(|class| vm.env.upgrade(class))))
            });
        })
    }

    #[inline(always)]
    pub fn vm(&self, env: Env) -> Vm {
        Vm { env, tool: self.tool, known: self.known }
    }

    /// pltrace needs only a pattern's first match, and every obstacle. If it cannot be told, the session ends.
    pub fn tell(&self, found: Match) {
        let position = self.survey.patterns.iter().position(|pattern| pattern.number == found.pattern);
        let is_first = position.is_some_and(|position| !self.has_matched[position].swap(true, Relaxed));
        (is_first || found.obstacle.is_some()).then(|| self.complain(&Report::Found(found)));
    }

    pub fn complain(&self, report: &Report) {
        if self.channel.send(report).is_err() {
            _ = shutdown(&*self.channel, Shutdown::Both);
        }
    }

    fn note_loaded(&self, class: &str) {
        let is_named = |pattern: &&Pattern| {
            pattern.moment == Moment::Throw
                && pattern.outcome_type.as_ref().is_some_and(|name| is_called(class, name))
        };
        self.survey
            .patterns
            .iter()
            .filter(is_named)
            .for_each(|pattern| _ = self.channel.send(&Report::KnowsException(pattern.number)));
    }

    pub fn add_site(&self, site: Site) -> u32 {
        let hooks = self.hooks.lock();
        site.checks_caller.fetch_or(hooks.passed_to.contains(&(site.aim, site.class.clone())), Relaxed);
        let number = self.first_site + self.sites.push(site) as u32;
        NEXT_SITE.fetch_max(number + 1, Relaxed);
        number
    }

    #[inline(always)]
    pub fn site(&self, number: u32) -> Option<&Site> {
        self.sites.get(number.checked_sub(self.first_site)? as usize)
    }

    pub fn note_hooked(&self, aim: usize, class: &str, method: &Member, passed_to: &[String]) {
        let mut hooks = self.hooks.lock();
        hooks.methods.insert((class.into(), aim, method.descriptor.clone()));
        if !passed_to.is_empty() {
            hooks.passed_to.extend(passed_to.iter().map(|class| (aim, class.clone())));
            let reached =
                self.sites.iter().filter(|(_, site)| site.aim == aim && passed_to.contains(&site.class));
            reached.for_each(|(_, site)| site.checks_caller.store(true, Relaxed));
        }
    }

    pub fn is_hooked(&self, aim: usize, class: String, descriptor: String) -> bool {
        self.hooks.lock().methods.contains(&(class, aim, descriptor))
    }

    #[inline(always)]
    pub fn is_enabled(&self, pattern: &Pattern) -> bool {
        self.pool.as_ref().filter(|_| pattern.is_pooled).is_none_or(|pool| pool.control().takes_events())
    }

    #[inline(always)]
    pub fn send(&self, (vm, thread): (Vm, &Thread), pattern: &Pattern, result: &str, scratch: &mut Scratch) {
        let Some(pool) = self.pool.as_ref().filter(|_| pattern.is_pooled) else {
            return probes::fire(&scratch.message);
        };
        if scratch.writer.0 != self.first_site {
            scratch.writer = (self.first_site, Default::default());
        }
        let Scratch { message, writer: (_, writer), .. } = scratch;
        let Some((mut header, mut envelope)) = write(pool, writer, thread, (&message.words, &message.bytes))
        else {
            return;
        };
        if !pattern.blocks {
            writer.commit(pool, header, envelope);
            return writer.pause(pool);
        }
        if pattern.shortcut.is_some() {
            writer.commit(pool, header, Envelope { takes_shortcut: true, ..envelope });
            let Outcome { report, verdict, goes_on } = self.take_shortcut((vm, thread), pattern, scratch);
            let (writer, words) = (&mut scratch.writer.1, [u64::from(verdict.is_some()); FEW_VALUES]);
            verdict
                .into_iter()
                .filter(|_| goes_on)
                .for_each(|verdict| self.enforce(vm, thread, verdict, result));
            let Some(written) = write(pool, writer, thread, (&words, &report)) else { return };
            (header, envelope) = (Header { kind: REPORTING, ..written.0 }, written.1);
            if goes_on {
                writer.commit(pool, header, envelope);
                return writer.pause(pool);
            }
        }
        let writer = &mut scratch.writer.1;
        let order = writer
            .commit_and_wait(pool, header, envelope, &mut |parcel| self.serve(vm, thread, parcel, true));
        writer.pause(pool);
        order
            .into_iter()
            .filter(|order| order.verbs != 0)
            .for_each(|order| self.obey(vm, thread, order, result));
    }

    /// Follows the end of a thread.
    pub fn release(&self, Scratch { writer, .. }: &mut Scratch) {
        self.pool.iter().filter(|_| writer.0 == self.first_site).for_each(|pool| writer.1.close(pool));
    }
}

unsafe extern "C" fn on_class_file(
    _: Tool,
    env: Env,
    class: Option<Object>,
    loader: Option<Object>,
    _name: *const c_char,
    _protection: Option<Object>,
    length: i32,
    bytes: *const u8,
    new_length: &mut i32,
    new_bytes: &mut *mut u8,
) {
    // SAFETY: the JVM passes a class file of that length.
    let bytes = unsafe { core::slice::from_raw_parts(bytes, length as usize) };
    Thread::in_session(|thread, session| {
        let file = &ClassFile::parse(bytes)?;
        session.note_loaded(file.name);
        let new =
            env.frame(|| session.transform(session.vm(env), thread, &Loading { file, loader, class }))?;
        // A loader can take so long that the session has ended, and another has its sites' numbers.
        threads::is_current(session).then_some(())?;
        (*new_bytes, *new_length) = (session.tool.give(&new).ok()?, new.len() as i32);
        Some(())
    });
}

/// This catches what a class file does not show: inherited methods, and lambdas.
extern "C" fn on_linked(_: Tool, env: Env, _thread: Option<Object>, class: Object) {
    Thread::in_session(|thread, session| {
        let (vm, mut findings) = (session.vm(env), Findings::default());
        session.linked.fetch_add(1, Relaxed);
        session.survey.consider(vm, class, |_| true, &mut findings);
        session.survey.scan(vm, Vec::new(), &mut findings);
        session.order_rewrite(thread, findings);
    });
}

extern "C" fn on_collected(_: Tool, tag: u64) {
    Thread::in_session(|_, session| session.objects.note_death(tag).then(|| session.alarm.sound()));
}

/// Writes the body of a record, and gives what it is to be committed with.
#[inline(always)]
fn write(
    pool: &Pool,
    writer: &mut Writer,
    thread: &Thread,
    (words, bytes): (&[u64; FEW_VALUES], &[u8]),
) -> Option<(Header, Envelope)> {
    let length = FEW_VALUES + bytes.len().div_ceil(8);
    let (first, rest) = writer.reserve(pool, length)?.split_at_checked(FEW_VALUES)?;
    first.iter().zip(words).for_each(|(place, &word)| place.store(word, Relaxed));
    Writer::fill(rest, bytes);
    let header = Header {
        nanos: pool.nanos(),
        tid: thread.tid.get(),
        detail: bytes.len() as u32,
        ..Header::default()
    };
    Some((header, Envelope { words: length as u16, ..Envelope::default() }))
}
