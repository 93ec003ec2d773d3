//! Attaches to a busy program again and again, and kills pltrace at any moment. `cargo xtask test --stress` does it at length.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use libtest_mimic::Trial;
use nix::sys::signal::Signal;
use procfs::process::{MMPermissions, MMapPath};

use crate::harness::{Process, Scratch, pltrace, project};
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    trials![Needs::Root; attaching_and_detaching_leaves_no_trace, a_kill_at_any_moment_does_no_harm]
}

const SPEC: &str = r#"
    events {
      allocated(size) = { malloc(size_t size) in "libc" } when (size == 16)
      root() = { cbrt() in "libm" }
      work(round, weight) = { work(round, weight) }
      worked(round, weight, result) = { work(round, weight) uponReturning(result) }
    }
    rules {
      work \ round < 0 -> deny(0);
      worked \ result != round * 3 + weight -> violation("{round} {weight} {result}");
    }"#;

fn rounds(short: u32, long: u32) -> u32 {
    if std::env::var_os("PLTRACE_STRESS").is_some() { long } else { short }
}

fn start(scratch: &Scratch) -> Process {
    Process::calls(&scratch.compile(&project("tests/targets/busy.c"), "gcc -g -O2"))
}

/// All of its code that stays mapped, and how many mappings of code have no file.
fn footprint(target: &Process) -> (Vec<u8>, usize) {
    let process = procfs::process::Process::new(target.pid() as i32).unwrap();
    let (mut code, mut anonymous, memory) = (Vec::new(), 0, process.mem().unwrap());
    for map in process.maps().unwrap().iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE)) {
        match &map.pathname {
            MMapPath::Anonymous => anonymous += 1,
            MMapPath::Path(path) if path.ends_with("libm.so.6") => {}
            MMapPath::Vsyscall => {}
            _ => {
                let mut bytes = vec![0; (map.address.1 - map.address.0) as usize];
                memory.read_exact_at(&mut bytes, map.address.0).unwrap();
                code.extend(bytes);
            }
        }
    }
    (code, anonymous)
}

fn attaching_and_detaching_leaves_no_trace() {
    let scratch = Scratch::new();
    let (mut target, spec) = (start(&scratch), scratch.write("spec.plv", SPEC));
    let (code, _) = footprint(&target);
    for round in 0..rounds(20, 1000) {
        let mut monitor = Process::attach(target.pid(), &spec, &["--engine=inline".as_ref()]);
        assert_eq!(target.ask(""), "0 interruptions");
        let report = monitor.interrupt();
        assert_eq!((report.status, report.messages("warning")), (Some(0), vec![]), "round {round}");
        assert_eq!(target.ask(""), "0 interruptions");
        let (now, anonymous) = footprint(&target);
        assert!(now == code, "round {round} left the code changed");
        // The agent stays mapped while a thread may be in it, but only until the next attach.
        assert!(anonymous <= 4, "round {round} left {anonymous} mappings");
    }
    assert_eq!(target.finish().0, Some(0));
}

fn a_kill_at_any_moment_does_no_harm() {
    let (scratch, mut random) = (Scratch::new(), fastrand::Rng::with_seed(6));
    let (mut target, spec) = (start(&scratch), scratch.write("spec.plv", SPEC));
    let (pid, mut interruptions) = (target.pid(), 0);
    let is_traced = || procfs::process::Process::new(pid as i32).unwrap().status().unwrap().tracerpid != 0;
    for round in 0..rounds(21, 201) {
        let mut command = pltrace();
        command
            .args(["attach", "--engine=inline", "--format=json", "--pid", &pid.to_string(), "--spec"])
            .arg(&spec);
        let mut monitor = Process::start(&mut command);
        // A third of the kills come in the injection, a third in the run, and a third in the detach.
        (round % 3 > 0).then(|| assert_eq!(monitor.line(), r#"{"kind":"ready"}"#));
        (round % 3 == 2).then(|| monitor.signal(Signal::SIGINT));
        let start = Instant::now();
        while round % 3 != 1 && !is_traced() && monitor.is_alive() && start.elapsed().as_secs() < 5 {}
        std::thread::sleep(Duration::from_micros(random.u64(..if round % 3 == 1 { 30_000 } else { 6000 })));
        drop(monitor);
        let said = target.ask("");
        interruptions += said.strip_suffix(" interruptions").expect(&said).parse::<u32>().unwrap();
        assert!(interruptions <= round + 1, "a kill lets at most one EINTR through");
    }
    eprintln!("the kills let {interruptions} EINTRs through");
    let report =
        Process::attach(pid, &spec, &["--engine=inline".as_ref(), "--duration=50ms".as_ref()]).report();
    assert_eq!((report.status, target.finish().0), (Some(0), Some(0)));
}
