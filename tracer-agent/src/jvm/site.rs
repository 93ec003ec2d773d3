//! One hook in one method, and the native methods through which hooks reach the agent.

use alloc::collections::BTreeMap;
use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering};

use pltrace_evaluator::{Process, Value};
use rustix_futex_sync::{Mutex, OnceLock};

use super::aims::Aim;
use super::callers::Caller;
use super::classes::Vm;
use super::jni::{Env, Id, Object, Slot, Weak};
use super::session::Session;
use super::threads::{Scratch, Thread};
use super::values::{Path, Start};
use super::waiting::verdict_natives;
use crate::classfile::{
    HOOK_METHOD, HOOK_WIDTHS, Local, STATIC, VERDICT_METHODS, descriptor, hook_class_file, native_methods,
};
use crate::message;
use crate::protocol::{CONSTRUCTOR, Member, Moment, Pattern, Root};

pub struct Site {
    pub aim: usize,
    pub pattern: usize,
    pub class: String,
    /// The type that the method returns, or [`CONSTRUCTOR`].
    result: String,
    paths: Vec<Path>,
    /// The word with the receiver, which must be an instance of one of these.
    heirs: Option<(usize, Vec<Weak>)>,
    /// The word with the exception, if that must be of a certain class.
    exception: Option<usize>,
    /// Whether a call counts depends on who made it.
    pub checks_caller: AtomicBool,
    pub callers: Mutex<BTreeMap<Id, Caller>>,
}

impl Site {
    /// With the values that its hook must pass.
    pub fn new(
        (number, aim): (usize, &Aim),
        pattern: &Pattern,
        (class, method): (&str, &Member),
        heirs: Vec<Weak>,
    ) -> (Self, Vec<(Local, u8)>) {
        // Its fields are those of the class that the pattern names, wherever the method is.
        let this = (
            Local::This,
            format!("L{};", pattern.class.as_deref().filter(|_| aim.lambda.is_none()).unwrap_or_default()),
        );
        let has_receiver = method.flags & STATIC == 0;
        let parameters = descriptor::parameters(&method.descriptor)
            .enumerate()
            .map(|(position, parameter)| (Local::Parameter(position), parameter.into()));
        let mut arguments = Vec::from_iter(parameters.map(Some));
        if let Some(lambda) = &aim.lambda {
            let earlier = (0..lambda.arity)
                .map(|_| None)
                .chain([(has_receiver && method.name != CONSTRUCTOR).then(|| this.clone())]);
            arguments = earlier.chain(arguments).collect();
            arguments.drain(..arguments.len() - lambda.arity);
        }
        let local = |root: &Root| match (root, pattern.moment) {
            (Root::Receiver, _) => aim.lambda.is_none().then(|| this.clone()),
            (Root::Argument(position), _) => arguments.get(*position).cloned().flatten(),
            (Root::Outcome, Moment::Throw) => Some((Local::Outcome, "Ljava/lang/Throwable;".into())),
            (Root::Outcome, _) if method.name == CONSTRUCTOR => Some(this.clone()),
            (Root::Outcome, _) => Some((Local::Outcome, descriptor::result(&method.descriptor).into())),
            (Root::Class(_), _) => None,
        };
        let guarded = (has_receiver && !heirs.is_empty()).then(|| this.clone());
        let thrown = (pattern.moment == Moment::Throw && pattern.outcome_type.is_some())
            .then(|| local(&Root::Outcome))
            .flatten();
        let mut values = Vec::new();
        for (local, descriptor) in pattern
            .reads
            .iter()
            .filter_map(|read| local(&read.root))
            .chain(guarded.clone())
            .chain(thrown.clone())
        {
            let value = (local, descriptor::letter(&descriptor));
            values.extend((!values.contains(&value)).then_some(value));
        }
        values.sort_by_key(|&(_, letter)| letter == b'L');
        let word = |local: Local| values.iter().position(|value| value.0 == local).unwrap_or_default();
        let start = |root: &Root| match (root, local(root)) {
            (_, Some((local, descriptor))) => {
                Start::Word(word(local), descriptor::letter(&descriptor), descriptor)
            }
            (Root::Class(name), _) => Start::Class(name.clone(), Default::default(), usize::MAX.into()),
            _ => Start::Lambda,
        };
        let site = Self {
            aim: number,
            pattern: aim.pattern,
            class: class.into(),
            result: if method.name == CONSTRUCTOR {
                CONSTRUCTOR
            } else {
                descriptor::result(&method.descriptor)
            }
            .into(),
            paths: pattern.reads.iter().map(|read| Path::new(start(&read.root), read)).collect(),
            heirs: guarded.map(|(this, _)| (word(this), heirs)),
            exception: thrown.map(|(thrown, _)| word(thrown)),
            checks_caller: aim.lambda.as_ref().is_some_and(|lambda| !lambda.is_exclusive).into(),
            callers: Mutex::default(),
        };
        (site, values)
    }

    #[inline(always)]
    fn fire(&self, vm: Vm, thread: &Thread, session: &Session, words: &[u64]) -> Option<()> {
        let pattern =
            session.survey.patterns.get(self.pattern).filter(|pattern| session.is_enabled(pattern))?;
        let is_plain =
            self.heirs.is_none() && self.exception.is_none() && !self.checks_caller.load(Ordering::Relaxed);
        (is_plain || self.counts(vm, session, pattern, words)).then_some(())?;
        let scratch = &mut *thread.scratch.try_borrow_mut().ok()?;
        scratch.message.begin(pattern.number);
        let (first, rest) =
            self.paths.split_at_checked(pattern.filter.as_ref().map_or(0, |filter| filter.1))?;
        if let Some((filter, _)) = &pattern.filter {
            first.iter().for_each(|path| path.capture(vm, session, words, scratch));
            let Scratch { message, values, evaluator, .. } = scratch;
            values.clear();
            message::decode(&message.words, &message.bytes, Process::default(), values)?;
            (evaluator.compute(filter, values, &()) != Ok(Value::Boolean(false))).then_some(())?;
        }
        rest.iter().for_each(|path| path.capture(vm, session, words, scratch));
        if let Some((read, share)) = pattern.sample {
            let Scratch { message, values, .. } = scratch;
            values.clear();
            message::decode(&message.words, &message.bytes, Process::default(), values)?;
            values.get(read).is_none_or(|key| share.includes(key)).then_some(())?;
        }
        if thread.is_carrier.get() != Some(false) {
            virtual_thread(vm, thread).inspect(|&number| scratch.message.set_virtual_thread(number));
        }
        session.send((vm, thread), pattern, &self.result, scratch);
        Some(())
    }

    #[inline(never)]
    fn counts(&self, vm: Vm, session: &Session, pattern: &Pattern, words: &[u64]) -> bool {
        let object = |word: usize| Object::new(words[word] as _);
        let is_heir = |(word, heirs): &(usize, Vec<Weak>)| {
            object(*word).is_some_and(|this| heirs.iter().any(|heir| vm.env.is_instance_of_weak(this, heir)))
        };
        let is_wanted = |(word, wanted): (usize, &str)| {
            let class = object(word).and_then(|thrown| vm.env.class_of(thrown));
            class.is_some_and(|class| {
                vm.ancestry(class).iter().any(|named| crate::protocol::is_called(&named.name, wanted))
            })
        };
        self.heirs.as_ref().is_none_or(is_heir)
            && self
                .exception
                .zip(pattern.outcome_type.as_deref())
                .is_none_or(|thrown| vm.env.frame(|| is_wanted(thrown)))
            && (!self.checks_caller.load(Ordering::Relaxed) || session.is_call_of_its_own(vm, self))
    }
}

#[inline(never)]
fn virtual_thread(vm: Vm, thread: &Thread) -> Option<u32> {
    let current = vm.tool.current_thread()?;
    let is_virtual = vm.env.is_virtual_thread(current);
    if thread.is_carrier.get().is_none() {
        let class = vm.env.class_of(current).map(|class| vm.tool.class_name(class));
        thread
            .is_carrier
            .set(Some(is_virtual || class.is_some_and(|class| class == "jdk/internal/misc/CarrierThread")));
    }
    match is_virtual.then(|| vm.env.field(current, vm.known.thread_number, b'J', false))? {
        Slot::Number(_, number) => Some(number as u32),
        Slot::Reference(_) => None,
    }
}

#[inline(always)]
fn hook(env: Env, site: u32, words: &[u64]) {
    Thread::in_session(|thread, session| {
        let site = session.site(site).filter(|_| !thread.is_muted())?;
        site.fire(session.vm(env), thread, session, words)
    });
}

extern "C" fn narrow_hook(env: Env, _: Object, site: u32, first: u64, second: u64, third: u64) {
    hook(env, site, &[first, second, third]);
}

/// The calling convention puts such a structure where it puts the arguments that follow the sixth.
#[repr(C)]
struct OnStack<const WORDS: usize>([u64; WORDS]);

extern "C" fn wide_hook<const WORDS: usize>(
    env: Env,
    _: Object,
    site: u32,
    first: u64,
    second: u64,
    third: u64,
    rest: OnStack<WORDS>,
) {
    let mut words = [0; HOOK_WIDTHS[2]];
    words
        .iter_mut()
        .zip([first, second, third].into_iter().chain(rest.0))
        .for_each(|(place, word)| *place = word);
    hook(env, site, &words);
}

extern "C" fn bits(_: Env, _: Object, number: f64) -> u64 {
    number.to_bits()
}

/// Defines the class of the native methods, once for this copy of the agent, and returns its name.
///
/// Every loader passes `java.*` on to the JVM's own, and a module whose class an agent has changed may use that
/// loader's unnamed module.
pub fn hook_class(env: Env) -> Option<&'static str> {
    static NAME: OnceLock<Option<String>> = OnceLock::new();
    let define = || {
        let name = format!("java/pltrace/Hooks{:x}", (&raw const NAME).addr());
        let (bytes, methods) = (hook_class_file(&name)?, native_methods());
        let native = |(method, descriptor): (&str, String)| {
            let verdict =
                VERDICT_METHODS.iter().zip(verdict_natives()).find(|((name, _), _)| *name == method);
            let code = match descriptor::parameters(&descriptor).count().saturating_sub(1) {
                _ if let Some((_, code)) = verdict => code,
                _ if method != HOOK_METHOD => bits as *const (),
                width if width == HOOK_WIDTHS[0] => narrow_hook as *const (),
                width if width == HOOK_WIDTHS[1] => wide_hook::<{ HOOK_WIDTHS[1] - 3 }> as *const (),
                _ => wide_hook::<{ HOOK_WIDTHS[2] - 3 }> as *const (),
            };
            Some((CString::new(method).ok()?, CString::new(descriptor).ok()?, code))
        };
        env.define_class(&bytes, &methods.into_iter().map(native).collect::<Option<Vec<_>>>()?).map(|_| name)
    };
    NAME.get_or_init(define).as_deref()
}
