//! The JVMTI agent: where the JVM starts it, and how it serves pltrace.

mod aims;
mod alarm;
mod callers;
mod calls;
mod classes;
mod jni;
mod jvmti;
mod lineage;
mod objects;
mod probes;
mod rewriting;
mod session;
mod shortcut;
mod site;
mod survey;
mod threads;
mod transform;
mod values;
mod waiting;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_void};
use core::sync::atomic::{AtomicBool, Ordering};
use core::time::Duration;

use jni_sys::JavaVM;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SendFlags, Shutdown, SocketAddrUnix, connect, shutdown};
use rustix_futex_sync::Mutex;

use self::classes::{Known, Named, Vm};
use self::jni::{Env, MACHINE};
use self::jvmti::{Tool, VM_INIT};
use self::session::Session;
use self::survey::Survey;
use self::threads::Thread;
use crate::channel::{self, Channel};
use crate::pool::Mapping;
use crate::protocol::{Command, Report};
use crate::runtime::{sleep, spawn};

/// How long any of the program's threads waits for pltrace, before the agent gives up.
const PATIENCE: Duration = Duration::from_secs(5);
const DEATHS_IN_A_REPORT: usize = 4096;

static IS_BUSY: AtomicBool = AtomicBool::new(false);
static START_OPTIONS: Mutex<String> = Mutex::new(String::new());

/// The options are a token, a comma, and the path of pltrace's socket.
///
/// # Safety
/// Only the JVM may call this.
#[unsafe(no_mangle)]
unsafe extern "C" fn Agent_OnAttach(machine: *mut JavaVM, options: *const c_char, _: *mut c_void) -> i32 {
    // SAFETY: the arguments are the JVM's.
    if let Some(server) = Server::connect(&unsafe { remember(machine, options) }) {
        server.go_on_in_a_thread();
    }
    0
}

/// This never fails, since the JVM would then not start.
///
/// # Safety
/// Only the JVM may call this.
#[unsafe(no_mangle)]
unsafe extern "C" fn Agent_OnLoad(machine: *mut JavaVM, options: *const c_char, _: *mut c_void) -> i32 {
    // SAFETY: the arguments are the JVM's.
    *START_OPTIONS.lock() = unsafe { remember(machine, options) };
    Tool::new().map(|tool| tool.listen(&[(VM_INIT, on_started as *const ())]));
    0
}

/// # Safety
/// `options` must be null or a C string.
unsafe fn remember(machine: *mut JavaVM, options: *const c_char) -> String {
    MACHINE.store(machine, Ordering::Release);
    // SAFETY: the caller has promised that.
    let options = (!options.is_null()).then(|| unsafe { CStr::from_ptr(options) });
    options.and_then(|options| options.to_str().ok()).unwrap_or_default().into()
}

/// The program's `main` waits until its methods are hooked.
extern "C" fn on_started(_: Tool, env: Env, _thread: *mut c_void) {
    let Some(mut server) = Server::connect(&START_OPTIONS.lock()) else { return };
    _ = set_socket_timeout(&*server.channel, Timeout::Recv, Some(PATIENCE));
    while !server.has_session {
        if Thread::as_agent(|| server.obey(env)).is_none() {
            return server.finish(env);
        }
    }
    server.go_on_in_a_thread();
}

struct Server {
    channel: Arc<Channel>,
    tool: Option<Tool>,
    has_session: bool,
}

impl Server {
    fn connect(options: &str) -> Option<Self> {
        let (token, path) = options.split_once(',').filter(|_| threads::prepare())?;
        let channel = Channel(channel::socket().ok()?);
        set_socket_timeout(&channel, Timeout::Send, Some(PATIENCE)).ok()?;
        connect(&channel, &SocketAddrUnix::new(path).ok()?).ok()?;
        let is_busy = IS_BUSY.swap(true, Ordering::Acquire);
        _ = channel.send(&Report::Hello {
            token: token.into(),
            code: probes::fire as *const () as u64,
            is_busy,
        });
        (!is_busy).then(|| Self { channel: channel.into(), tool: None, has_session: false })
    }

    /// If no thread can be had, its socket closes.
    fn go_on_in_a_thread(mut self) {
        let serve = move |env| {
            // A JVM can take an agent shortly before it is ready to serve one.
            (0..2000).take_while(|_| self.vm(env).is_none()).for_each(|_| sleep(5000));
            while self.await_command(env).and_then(|()| self.obey(env)).is_some() {}
            self.finish(env);
        };
        spawn(Box::new(|| Thread::as_agent(|| jni::as_java_thread(serve))));
    }

    fn vm(&mut self, env: Env) -> Option<Vm> {
        self.tool = self.tool.or_else(|| Tool::new().filter(|tool| tool.add_capabilities().is_ok()));
        Some(Vm { env, tool: self.tool?, known: Known::get(env)? })
    }

    /// Only the agent's own thread may call this, since it waits for as long as pltrace is there.
    fn report(&self, report: &Report) -> Option<()> {
        core::iter::repeat_with(|| self.channel.send(report)).find(|sent| *sent != Err(Errno::AGAIN))?.ok()
    }

    /// Meanwhile it does the jobs, and reports deaths as fast as pltrace takes them.
    fn await_command(&self, env: Env) -> Option<()> {
        let mut deaths = Vec::new();
        let until_command = |_: &Thread, session: &Session| loop {
            let wanted = if deaths.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
            let mut awaited =
                [PollFd::new(&*self.channel, wanted), PollFd::new(&session.alarm, PollFlags::IN)];
            if poll(&mut awaited, None).is_ok() && !(awaited[0].revents() - PollFlags::OUT).is_empty() {
                return;
            }
            session.alarm.silence();
            session.do_jobs(session.vm(env));
            let rest = deaths.len().saturating_sub(DEATHS_IN_A_REPORT);
            if !deaths.is_empty()
                && self
                    .channel
                    .send_with(&Report::Deaths(deaths[rest..].into()), None, SendFlags::DONTWAIT)
                    .is_ok()
            {
                deaths.truncate(rest);
            }
            if deaths.is_empty() {
                // A collection reports many, one after another.
                sleep(1000);
                deaths = session.objects.take_deaths();
            }
        };
        if self.has_session { Thread::in_session(until_command) } else { Some(()) }
    }

    /// Carries out one command. Returns nothing if that is the end.
    fn obey(&mut self, env: Env) -> Option<()> {
        let (command, file) = self.channel.receive(RecvFlags::empty()).ok()?;
        let Some(vm) = self.vm(env) else {
            return self
                .report(&Report::Failed("it lacks a part of JVMTI or JNI that pltrace needs".into()))
                .and(None);
        };
        let describe = |classes: Vec<Named>, with_members| {
            classes.into_iter().try_for_each(|named| {
                self.report(&Report::Class(env.frame(|| vm.describe(named, with_members))))
            })
        };
        match command {
            Command::ListClasses => env.frame(|| describe(vm.loaded(), false))?,
            Command::Describe(names) => env.frame(|| {
                describe(vm.loaded().into_iter().filter(|named| names.contains(&named.name)).collect(), true)
            })?,
            Command::DescribeFamily(name) => env.frame(|| describe(vm.family(&name), true))?,
            Command::Survey(patterns) => {
                let findings = Survey::new(patterns).scan_for_all(vm);
                findings.matches.into_iter().try_for_each(|found| self.report(&Report::Found(found)))?;
            }
            Command::Setting => self.report(&Report::Setting {
                class_path: vm.tool.property(c"java.class.path"),
                version: vm.tool.property(c"java.vm.specification.version"),
            })?,
            Command::Keep(stored) => {
                return Thread::in_session(|_, session| {
                    stored.iter().for_each(|&number| _ = session.objects.touch(number))
                });
            }
            Command::Release(before) => {
                return Thread::in_session(|_, session| session.objects.release(before));
            }
            Command::Start { patterns, first_object, calls } if !self.has_session => {
                self.has_session = true;
                let pool =
                    file.map(Mapping::of).transpose().map_err(|_| "it cannot map the shared memory".into());
                if let Err(reason) = pool.and_then(|pool| {
                    Session::start(vm, self.channel.clone(), (patterns, calls), first_object, pool)
                }) {
                    return self.report(&Report::Failed(reason)).and(None);
                }
            }
            Command::Start { .. } | Command::Stop => return None,
        }
        self.report(&Report::Done)
    }

    fn finish(&mut self, env: Env) {
        if let Some(vm) =
            self.tool.and_then(|_| self.vm(env)).filter(|&vm| !self.has_session || Session::stop(vm))
        {
            // SAFETY: no other thread has it.
            unsafe { vm.tool.dispose() };
        }
        IS_BUSY.store(false, Ordering::Release);
        _ = shutdown(&*self.channel, Shutdown::Both);
    }
}
