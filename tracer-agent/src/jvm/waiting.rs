//! A thread that waits for pltrace: the calls that it makes meanwhile, and the verdict that it leaves with.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;

use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, Release};

use pltrace_common::record::Header;
use pltrace_evaluator::Value;

use super::calls::members::describe;
use super::calls::{Evaluation, Outcome};
use super::classes::Vm;
use super::jni::{self, Env, Object, Slot, Strong};
use super::jvmti::Tool;
use super::session::Session;
use super::threads::Thread;
use crate::classfile::descriptor;
use crate::pool::{Chunk, Envelope, IS_CLOSED, Order, SERVING, Writer, verb};
use crate::protocol::{CONSTRUCTOR, Errand, Report, TimedReply};
use crate::runtime::{sleep, spawn};

const MAX_SERVANTS: u32 = 32;
const NAP_MICROSECONDS: i64 = 20_000;
const SUSPENSION_NANOS: u64 = 200_000_000;

static COLLECTIONS: AtomicU32 = AtomicU32::new(0);

pub extern "C" fn count_collection(_: Tool) {
    COLLECTIONS.fetch_add(1, Relaxed);
}

/// What a hook leaves for the code that follows it.
pub enum Verdict {
    Number(u64),
    Reference(Option<Strong>),
    Exception(Strong),
}

/// The agent's own threads, and those of them that have no call to make.
#[derive(Default)]
pub struct Servants {
    all: AtomicU32,
    idle: AtomicU32,
}

fn errand(parcel: &Chunk) -> Option<Errand> {
    postcard::from_bytes(&Vec::from_iter(parcel.unpack())).ok()
}

impl Session {
    pub fn serve(&self, vm: Vm, thread: &Thread, parcel: &Chunk, is_in_hook: bool) {
        let Some(Errand::Call { term, arguments, wants_identity }) = errand(parcel) else { return };
        let reply = thread.muted(|| {
            Evaluation { vm, session: self, arguments: &arguments, is_in_hook }.reply(term, wants_identity)
        });
        let fits = |reply: &TimedReply| postcard::to_allocvec(reply).is_ok_and(|bytes| parcel.pack(&bytes));
        _ = fits(&reply) || fits(&(Err("its result is too long".into()), 0));
    }

    /// `result` is the type that the hooked method returns.
    #[cold]
    pub fn obey(&self, vm: Vm, thread: &Thread, order: Order, result: &str) {
        if let Some(parcel) = order.parcel.and_then(|parcel| self.pool.as_ref()?.chunks().get(parcel)) {
            let (errand, _) = (errand(parcel), parcel.progress.store(IS_CLOSED, Release));
            errand.into_iter().for_each(|errand| self.enforce(vm, thread, errand, result));
        }
        if order.verbs & verb::SUSPEND != 0 {
            self.await_debugger(vm);
        }
    }

    #[cold]
    pub fn enforce(&self, vm: Vm, thread: &Thread, errand: Errand, result: &str) {
        let evaluation = Evaluation { vm, session: self, arguments: &[], is_in_hook: true };
        match thread.muted(|| vm.env.frame(|| evaluation.verdict(errand, result))) {
            // Of several events at one place, the first that is denied decides.
            Ok(verdict) => _ = thread.verdict.borrow_mut().get_or_insert(verdict),
            Err(reason) => self.complain(&Report::Trouble(reason)),
        }
    }

    /// Waits until a debugger has suspended the thread, and resumed it.
    ///
    /// No other thread could tell, since a debugger suspends them all. This one is held as it enters the JVM, and
    /// otherwise only a collection holds it there for so long.
    fn await_debugger(&self, vm: Vm) {
        let Some(pool) = &self.pool else { return };
        while pool.control().has_owner() {
            sleep(NAP_MICROSECONDS);
            let (before, collections) = (pool.nanos(), COLLECTIONS.load(Relaxed));
            vm.env.frame(|| vm.tool.current_thread().is_some());
            if pool.nanos() - before > SUSPENSION_NANOS && COLLECTIONS.load(Relaxed) == collections {
                return;
            }
        }
    }

    /// Starts one of the agent's own threads.
    pub fn summon(&self) {
        if self.servants.all.fetch_add(1, Relaxed) < MAX_SERVANTS {
            self.servants.idle.fetch_add(1, Relaxed);
            spawn(Box::new(|| {
                jni::as_java_thread(|env| {
                    _ = Thread::in_session(|thread, session| session.offer(session.vm(env), thread))
                })
            }));
        }
    }

    fn offer(&self, vm: Vm, thread: &Thread) -> Option<Order> {
        let (pool, mut writer) = (self.pool.as_ref()?, Writer::default());
        writer.reserve(pool, 0)?;
        let header =
            Header { nanos: pool.nanos(), tid: thread.tid.get(), kind: SERVING, ..Header::default() };
        writer.commit_and_wait(pool, header, Envelope::default(), &mut |parcel| {
            (self.servants.idle.fetch_sub(1, Relaxed) == 1).then(|| self.summon());
            self.serve(vm, thread, parcel, false);
            self.servants.idle.fetch_add(1, Relaxed);
        })
    }
}

impl Evaluation<'_> {
    fn verdict(&self, errand: Errand, result: &str) -> Outcome<Verdict> {
        let (env, no_memory) = (self.vm.env, || String::from("there is no memory for a reference"));
        match (errand, descriptor::letter(result)) {
            (Errand::Throw { class: name, text }, _) => {
                let class = self.find_class(&name)?;
                let is_thrown = self.vm.superclasses(class).any(|named| named.name == "java/lang/Throwable");
                let constructor =
                    |descriptor| env.method_id(class, c"<init>", descriptor, false).filter(|_| is_thrown);
                let made = match (constructor(c"(Ljava/lang/String;)V"), constructor(c"()V")) {
                    (Some(with_text), _) => {
                        env.construct(class, with_text, &[Slot::Reference(env.new_string(&text))])
                    }
                    (_, Some(plain)) => env.construct(class, plain, &[]),
                    _ => return Err(format!("`{name}` is no exception that can be made from a text")),
                };
                made.map_err(|thrown| describe(self.vm, thrown))?
                    .and_then(|made| env.strong(made))
                    .map(Verdict::Exception)
                    .ok_or_else(no_memory)
            }
            _ if result == CONSTRUCTOR => Err("a constructor can only `throw`".into()),
            (Errand::Deny(Some(Value::Text(name))), b'L')
                if let Some(constant) = self.enum_constant(result, &name) =>
            {
                env.strong(constant).map(|constant| Verdict::Reference(Some(constant))).ok_or_else(no_memory)
            }
            (Errand::Deny(None), b'V') => Ok(Verdict::Number(0)),
            (Errand::Deny(Some(value)), ..b'V' | b'Z') => {
                match self.operand(&value)?.as_type(self.vm, result)? {
                    Slot::Number(_, word) => Ok(Verdict::Number(word)),
                    Slot::Reference(object) => object
                        .map(|object| env.strong(object).ok_or_else(no_memory))
                        .transpose()
                        .map(Verdict::Reference),
                }
            }
            _ => Err(format!("the method returns {}", descriptor::in_source(result))),
        }
    }
}

/// The natives of [`VERDICT_METHODS`](crate::classfile::VERDICT_METHODS), in order. They need no session.
pub fn verdict_natives() -> [*const (); 4] {
    extern "C" fn is_denied(env: Env, _: Object) -> bool {
        let thread = Thread::current();
        match thread.verdict.take() {
            Some(Verdict::Exception(exception)) => {
                let local = env.local(&exception);
                drop(exception);
                local.inspect(|&exception| env.throw(exception)).is_some()
            }
            other => (other.is_some(), thread.result.replace(other)).0,
        }
    }
    extern "C" fn integer(_: Env, _: Object) -> u64 {
        if let Some(Verdict::Number(word)) = Thread::current().result.take() { word } else { 0 }
    }
    extern "C" fn real(env: Env, class: Object) -> f64 {
        f64::from_bits(integer(env, class))
    }
    extern "C" fn object(env: Env, _: Object) -> Option<Object> {
        if let Some(Verdict::Reference(object)) = Thread::current().result.take() {
            env.local(&object?)
        } else {
            None
        }
    }
    [is_denied as *const (), integer as *const (), real as *const (), object as *const ()]
}
