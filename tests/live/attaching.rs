//! Attaching to programs that are already running, and leaving them as they were.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::process::Command;

use libtest_mimic::Trial;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{ENGINE, Process, Report, Scratch, pltrace, project, text, wait_until};
use crate::{Needs, trials, trials_of_both_engines};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![Needs::Root;
        a_killed_pltrace_leaves_nothing_behind,
        state_from_before_the_attach_is_only_suspect,
        pids_are_those_of_pltraces_namespace,
        a_violation_is_told_with_its_rule_and_history,
        a_terminal_shows_the_status_line,
        run_drops_to_the_invoking_user,
    ];
    trials.extend(trials![Needs::Inheritance; other_processes_of_the_file_are_not_probed]);
    trials.extend(trials_of_both_engines![Needs::Root; interrupt_restores_the_code, losses_are_counted_and_never_accuse, a_clock_fires_while_no_event_comes, components_take_their_own_events, a_deleted_program_is_still_probed]);
    trials
}

pub const WORK: &str = "events { work(round) = { work(round) } }";

pub struct Setup {
    pub scratch: Scratch,
    pub program: PathBuf,
    pub spec: PathBuf,
    pub target: Process,
}

pub fn setup(spec: &str) -> Setup {
    let scratch = Scratch::new();
    let program = scratch.compile(&project("tests/targets/calls.c"), "gcc -g -O2");
    Setup { spec: scratch.write("spec.plv", spec), target: Process::calls(&program), program, scratch }
}

/// The program's code as it is in the process's memory.
pub fn code_of(process: &Process) -> Vec<u8> {
    let maps = procfs::process::Process::new(process.pid() as i32).unwrap().maps().unwrap();
    let (start, end) =
        maps.iter().find(|map| map.perms.contains(procfs::process::MMPermissions::EXECUTE)).unwrap().address;
    let mut code = vec![0; (end - start) as usize];
    File::open(format!("/proc/{}/mem", process.pid())).unwrap().read_exact_at(&mut code, start).unwrap();
    code
}

fn has_definitions(pltrace: u32) -> bool {
    let script = "mount -t tracefs none /sys/kernel/tracing; cat /sys/kernel/tracing/uprobe_events";
    let listing = Command::new("unshare").args(["--mount", "sh", "-c", script]).output().unwrap();
    assert!(listing.status.success());
    text(&listing.stdout).contains(&format!("pltrace_{pltrace}_"))
}

fn interrupt_restores_the_code() {
    let Setup { spec, mut target, scratch: _scratch, .. } =
        setup(&format!("{WORK} rules {{ $end -> violation(\"not on detach\"); }}"));
    let original = code_of(&target);
    target.call(1, 10);
    let mut monitor = Process::attach(target.pid(), &spec, &[]);
    assert!(code_of(&target) != original);
    assert_eq!(has_definitions(monitor.pid()), ENGINE.get() != "--engine=inline");
    target.call(4, 1000);
    let report = monitor.interrupt();
    assert_eq!((report.status, &report.summary()["counts"]), (Some(0), &json!({"work": 4000})));
    assert!(code_of(&target) == original && !has_definitions(monitor.pid()));
    target.call(1, 10);
    assert_eq!(target.finish().0, Some(0));
}

fn a_killed_pltrace_leaves_nothing_behind() {
    let Setup { spec, mut target, scratch: _scratch, .. } =
        setup("events { done(r) = { work() uponReturning(r) } }");
    let original = code_of(&target);
    let monitor = Process::attach(target.pid(), &spec, &[]);
    target.send("2 1000000\n");
    monitor.signal(Signal::SIGKILL);
    target.line();
    wait_until("the probes are gone", || code_of(&target) == original && !has_definitions(monitor.pid()));
    assert_eq!(target.finish().0, Some(0));
}

fn other_processes_of_the_file_are_not_probed() {
    let Setup { spec, mut target, program, scratch: _scratch } = setup(WORK);
    let (mut earlier, original) = (Process::calls(&program), code_of(&target));
    let mut monitor = Process::attach(target.pid(), &spec, &[]);
    let mut later = Process::calls(&program);
    for process in [&mut earlier, &mut later, &mut target] {
        process.call(1, 100);
    }
    assert!(code_of(&earlier) == original && code_of(&later) == original);
    target.finish();
    assert_eq!(monitor.report().summary()["events"], 100);
}

fn losses_are_counted_and_never_accuse() {
    let rules = "state { int next; } rules { work(n) \\ n != 0 && n != next -> violation(\"skipped\"); work(n) -> next := n + 1; }";
    let Setup { spec, mut target, scratch, .. } = setup(&format!("{WORK} {rules}"));
    let recording = scratch.path("recording.jsonl");
    let options = ["--buffer".as_ref(), "1".as_ref(), "--record".as_ref(), recording.as_os_str()];
    let mut monitor = Process::attach(target.pid(), &spec, &options);
    monitor.signal(Signal::SIGSTOP);
    let is_stopped =
        || procfs::process::Process::new(monitor.pid() as i32).unwrap().stat().unwrap().state == 'T';
    wait_until("pltrace has stopped", is_stopped);
    target.call(1, 100_000);
    // pltrace wakes up in the middle of these, and finds that the rounds have jumped.
    target.send("1 1000000\n");
    std::thread::sleep(std::time::Duration::from_millis(20));
    monitor.signal(Signal::SIGCONT);
    target.finish();
    let report = monitor.report();
    let count = |field: &str| report.summary()[field].as_u64().unwrap();
    assert_eq!(
        (report.status, count("violations"), count("events") + count("lost")),
        (Some(3), 0, 1_100_000)
    );
    assert!(count("lost") > 80_000 && report.messages("warning")[0].contains("lost"));
    assert_eq!(Report::of_check(&spec, &recording).results(), report.results());
}

fn state_from_before_the_attach_is_only_suspect() {
    let Setup { spec, mut target, scratch, .. } = setup(&format!(
        "{WORK} state {{ boolean open; }} rules {{ work \\ !open -> violation(\"closed\"); }}"
    ));
    let recording = scratch.path("recording.jsonl");
    let mut wary = Process::attach(target.pid(), &spec, &["--record".as_ref(), recording.as_ref()]);
    let mut trusting = Process::attach(target.pid(), &spec, &["--assume-fresh".as_ref()]);
    target.call(1, 1);
    let (wary, trusting) = (wary.interrupt(), trusting.interrupt());
    assert_eq!((wary.status, wary.messages("suspect")), (Some(3), vec!["closed"]));
    assert_eq!((trusting.status, trusting.messages("violation")), (Some(1), vec!["closed"]));
    assert_eq!(Report::of_check(&spec, &recording).results(), wary.results());
}

fn a_clock_fires_while_no_event_comes() {
    let rules = "upon (work(round)) { state { clock c; } rules { work -> reset(c); c@100ms -> violation(\"late\"); } }";
    let Setup { spec, mut target, scratch: _scratch, .. } = setup(&format!("{WORK} {rules}"));
    let mut monitor = Process::attach(target.pid(), &spec, &["--stop-on-violation".as_ref()]);
    target.call(1, 1);
    assert_eq!(monitor.report().messages("violation"), ["late"]);
    assert!(target.is_alive());
}

fn components_take_their_own_events() {
    let events = "events { event@front a() = { work() } event@back b() = { work() } both() = { mix() } }";
    let Setup { spec, mut target, program, scratch: _scratch } = setup(events);
    let mut other = Process::calls(&program);
    let pids = [format!("--pid=front={}", target.pid()), format!("--pid={}", other.pid())];
    let mut monitor = Process::ready(
        pltrace().args(["attach", "--format=json", ENGINE.get(), "--spec"]).arg(spec).args(pids),
    );
    target.call(1, 3);
    target.finish();
    other.call(1, 5);
    other.finish();
    assert_eq!(monitor.report().summary()["counts"], json!({"a": 3, "b": 5, "both": 8}));
}

fn a_deleted_program_is_still_probed() {
    let Setup { spec, mut target, program, scratch: _scratch } = setup(WORK);
    fs::remove_file(&program).unwrap();
    fs::copy("/bin/true", program).unwrap();
    let mut monitor = Process::attach(target.pid(), &spec, &[]);
    target.call(1, 7);
    assert_eq!(monitor.interrupt().summary()["events"], 7);
}

fn pids_are_those_of_pltraces_namespace() {
    let Setup { spec, program, scratch, .. } =
        setup(&format!("{WORK} rules {{ work -> log(\"{{$pid}}\"); $exit(pid) -> log(\"{{pid}}\"); }}"));
    let mut command = Command::new("unshare");
    command
        .args(["--pid", "--time", "--monotonic", "100000", "--mount-proc", "--kill-child"])
        .arg(pltrace().get_program());
    command
        .args(["run", "--format", "json", "--spec"])
        .arg(spec)
        .arg("--output")
        .arg(scratch.path("out"))
        .arg(program);
    let mut process = Process::start(&mut command);
    process.send("1 1\n");
    let report = Report::new(process.finish().0, &fs::read_to_string(scratch.path("out")).unwrap());
    assert_eq!((report.status, report.messages("log")), (Some(0), vec!["2", "2"]));
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    assert!((now - report.lines[0]["time"].as_f64().unwrap()).abs() < 1000.0);
}

fn a_violation_is_told_with_its_rule_and_history() {
    let rules =
        r#"upon (work(round)) { rules { third = work \ round == 2 -> violation("round {round}"); } }"#;
    let Setup { mut target, scratch, .. } = setup(&format!("{WORK} {rules}"));
    let arguments = [
        "attach",
        "--stop-on-violation",
        "--spec=spec.plv",
        "--output=out",
        "--pid",
        &target.pid().to_string(),
    ];
    let mut monitor = Process::start(pltrace().args(arguments).current_dir(scratch.path("")));
    wait_until("it has found a violation", || (target.call(1, 3), !monitor.is_alive()).1);
    let report = fs::read_to_string(scratch.path("out")).unwrap();
    assert_eq!(monitor.finish().0, Some(1));
    for part in ["violation: round 2", "third at spec.plv:1", "instance  round = 2", "work(round = 2)"] {
        assert!(report.contains(part), "`{part}` is not in: {report}");
    }
}

fn a_terminal_shows_the_status_line() {
    let Setup { spec, mut target, scratch: _scratch, .. } =
        setup(&format!("{WORK} upon (work(round)) {{ }}"));
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut command = pltrace();
    command.args(["attach", "--format=json", "--pid", &target.pid().to_string(), "--spec"]).arg(spec);
    let _monitor = Process::ready(command.env("TERM", "xterm").stderr(terminal.slave));
    drop(command);
    target.call(1, 1234);
    let mut shown = String::new();
    while !shown.contains("events/s | 1,234 live instances | 0 lost") {
        let mut buffer = [0; 4096];
        let length = nix::unistd::read(&terminal.master, &mut buffer).unwrap();
        shown += &String::from_utf8_lossy(&buffer[..length]);
        assert!(shown.len() < 20_000, "{shown}");
    }
}

fn run_drops_to_the_invoking_user() {
    let scratch = Scratch::new();
    let (spec, recording) = (
        scratch.write("spec.plv", "events { asked() = { geteuid() in \"libc\" } }"),
        scratch.path("recording.jsonl"),
    );
    let mut command = pltrace();
    command
        .env("SUDO_UID", "65534")
        .args(["run", "--spec"])
        .arg(spec)
        .arg("--record")
        .arg(&recording)
        .args(["id", "-u"]);
    let output = command.output().unwrap();
    assert_eq!((output.status.code(), text(&output.stdout).lines().next()), (Some(0), Some("65534")));
    let metadata = recording.metadata().unwrap();
    assert_eq!((metadata.uid(), metadata.mode() & 0o777), (65534, 0o600));
}
