//! Which processes are watched, and how they are told apart.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::attaching::{Setup, WORK, code_of, setup};
use crate::harness::{ENGINE, Process, Report, Scratch, pltrace, wait_until};
use crate::{Needs, trials, trials_of_both_engines};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![Needs::Root;
        exe_follows_a_new_build_and_lets_go_of_a_file_that_is_overwritten,
        a_semaphore_falls_when_pltrace_is_killed,
    ];
    trials.extend(trials![Needs::Inheritance; a_setuid_program_makes_the_run_inconclusive]);
    trials.extend(trials_of_both_engines![Needs::Root; exe_takes_present_and_future_processes, exe_sees_the_first_call_of_every_brief_process, components_share_one_order, a_reused_pid_is_another_process, threads_hand_over_in_order, a_program_in_a_container_is_probed_in_its_own_files]);
    trials
}

const BRIEF: &str = "#include <stdlib.h>
    PROBED void work(long round) { USE(round); }
    __attribute__((constructor)) static void early(void) { work(-1); }
    int main(int count, char **words) { if (count > 1) work(atol(words[1])); }";

fn attach_to(spec: &Path, targets: &[String]) -> Process {
    Process::ready(
        pltrace().args(["attach", "--format=json", ENGINE.get(), "--spec"]).arg(spec).args(targets),
    )
}

fn exe(component: &str, program: &Path) -> String {
    format!("--exe={component}{}", program.display())
}

fn exe_takes_present_and_future_processes() {
    let Setup { spec, mut target, program, scratch } =
        setup(&format!("{WORK} rules {{ $exit(pid) -> log(\"{{pid}}\"); }}"));
    scratch.shell("cp calls copy");
    let mut monitor = attach_to(&spec, &[exe("", &program)]);
    let (mut later, mut other) = (Process::calls(&program), Process::calls(&scratch.path("copy")));
    for (process, calls) in [(&mut target, 1), (&mut later, 20), (&mut other, 300)] {
        process.call(1, calls);
        process.finish();
    }
    assert!(monitor.is_alive());
    let report = monitor.interrupt();
    assert_eq!((report.status, &report.summary()["counts"]), (Some(0), &json!({"work": 21})));
    assert_eq!(report.messages("log"), [target.pid().to_string(), later.pid().to_string()]);
}

fn exe_follows_a_new_build_and_lets_go_of_a_file_that_is_overwritten() {
    let scratch = Scratch::new();
    let (program, spec) = (scratch.build("brief", BRIEF, ""), scratch.write("spec.plv", WORK));
    scratch.build("other", BRIEF, "-O0");
    let mut monitor = attach_to(&spec, &[exe("", &program)]);
    scratch.shell("./brief; cp other new; mv new brief");
    assert!(monitor.line().contains("brief was replaced"));
    scratch.shell("./brief 1");
    scratch.build("other", BRIEF, "-Os");
    scratch.shell("cp other brief; ./brief 2");
    let report = monitor.report();
    assert_eq!((report.status, &report.summary()["counts"]), (Some(3), &json!({"work": 3})));
    assert!(report.messages("warning")[0].contains("about to be overwritten"));
}

fn exe_sees_the_first_call_of_every_brief_process() {
    let scratch = Scratch::new();
    let program = scratch.build("brief", BRIEF, "");
    // Nothing ran before the attach, so the state is trusted.
    let rules = "state { boolean[] began; } rules { work(-1) -> began[$pid] := true; work(n) \\ n == 7 && !began[0] -> violation(\"seven\"); }";
    let mut monitor = attach_to(&scratch.write("spec.plv", format!("{WORK} {rules}")), &[exe("", &program)]);
    scratch.shell("for round in $(seq 200); do ./brief $round; done");
    let report = monitor.interrupt();
    assert_eq!(
        (report.summary()["counts"]["work"].as_u64(), report.messages("violation")),
        (Some(400), vec!["seven"])
    );
    assert_eq!(report.messages("warning"), [""; 0]);
}

fn components_share_one_order() {
    let events =
        "events { event@front asked(n) = { work(n) } event@back served(n) = { work(n) } when (n >= 0) }";
    let Setup { spec, mut target, scratch, .. } =
        setup(&format!("{events} rules {{ asked -> log(\"asked\"); served -> log(\"served {{n}}\"); }}"));
    let brief = scratch.build("brief", BRIEF, "");
    let mut monitor = attach_to(&spec, &[format!("--pid=front={}", target.pid()), exe("back=", &brief)]);
    for round in 0..3 {
        target.call(1, 1);
        scratch.shell(&format!("./brief {round}"));
    }
    assert_eq!(
        monitor.interrupt().messages("log"),
        ["asked", "served 0", "asked", "served 1", "asked", "served 2"]
    );
}

fn run(command: &mut Command, scratch: &Scratch, spec: &str, program: &[&str]) -> Report {
    command
        .args(["run", "--format=json", ENGINE.get(), "--output=results", "--spec"])
        .arg(scratch.write("spec.plv", spec));
    let status = command.args(program).current_dir(scratch.path("")).status().unwrap();
    Report::new(status.code(), &fs::read_to_string(scratch.path("results")).unwrap())
}

fn a_reused_pid_is_another_process() {
    let scratch = Scratch::new();
    let code = r#"
        #include <stdio.h>
        #include <sys/wait.h>
        #include <unistd.h>
        static int object;
        PROBED void acquire(int *object) { USE(object); }
        int main(void) {
            for (int round = 0; round < 3; round++) {
                FILE *last = fopen("/proc/sys/kernel/ns_last_pid", "w");
                fputs("499", last);
                fclose(last);
                if (fork() == 0) return acquire(&object), 0;
                wait(NULL);
            }
        }"#;
    scratch.build("forker", code, "");
    let spec = r#"events { acquire(object) = { acquire(object) } }
        foreach (object) { state { int times; } rules { acquire -> times++, log("{$pid} {times}"); } }"#;
    let mut command = Command::new("unshare");
    command.args(["--pid", "--mount-proc", "--kill-child"]).arg(pltrace().get_program());
    assert_eq!(run(&mut command, &scratch, spec, &["./forker"]).messages("log"), ["500 1"; 3]);
}

fn a_program_in_a_container_is_probed_in_its_own_files() {
    let Setup { spec, program, scratch, target: _on_the_host } =
        setup(&format!("{WORK} rules {{ work -> log(\"{{$pid}}\"); }}"));
    // The host has another program at the same path, and none of the debug information.
    scratch.shell(
        "mkdir lower upper inside; objcopy --only-keep-debug calls lower/calls.debug
         objcopy --strip-all --add-gnu-debuglink=lower/calls.debug calls lower/calls; cp /bin/true inside/calls",
    );
    let script = "mount -t tmpfs none upper; mkdir upper/files upper/work
        mount -t overlay none -o lowerdir=lower,upperdir=upper/files,workdir=upper/work inside; exec inside/calls";
    let mut command = Command::new("unshare");
    let mut container = Process::start(
        command
            .args(["--mount", "--pid", "--kill-child", "sh", "-ec", script])
            .current_dir(program.with_file_name("")),
    );
    assert_eq!(container.line(), "ready");
    let pid = fs::read_to_string(format!("/proc/{0}/task/{0}/children", container.pid()))
        .unwrap()
        .trim()
        .to_owned();
    let through_its_root = PathBuf::from(format!("/proc/{pid}/root"))
        .join(scratch.path("inside/calls").strip_prefix("/").unwrap());
    let untyped = scratch.write("untyped.plv", "events { work() = { work() } }");
    let mut by_pid = attach_to(&spec, &[format!("--pid={pid}")]);
    container.call(1, 2);
    assert_eq!(by_pid.interrupt().messages("log"), [&pid, &pid]);
    let mut by_file = attach_to(&untyped, &[exe("", &through_its_root)]);
    container.call(1, 2);
    assert_eq!(by_file.interrupt().summary()["events"], 2);
}

fn threads_hand_over_in_order() {
    let scratch = Scratch::new();
    let code = "#include <pthread.h>
        #include <sched.h>
        static _Atomic long turn;
        PROBED void work(long round) { USE(round); }
        static void *play(void *first) {
            for (long round = (long)first; round < 20000; round += 2) {
                while (turn != round) sched_yield();
                cpu_set_t processors;
                CPU_ZERO(&processors);
                CPU_SET(round / 1000 % 2 ^ (long)first, &processors);
                if (round % 1000 < 2) sched_setaffinity(0, sizeof processors, &processors);
                work(round);
                turn++;
            }
            return NULL;
        }
        int main(void) { pthread_t other; pthread_create(&other, NULL, play, (void *)1); play(NULL); pthread_join(other, NULL); }";
    scratch.build("players", code, "-D_GNU_SOURCE -Wno-parentheses");
    let spec = format!(
        "{WORK} state {{ int next; }} rules {{ work(n) -> if (n != next) violation(\"{{n}}\"), next := n + 1; }}"
    );
    let report = run(&mut pltrace(), &scratch, &spec, &["./players"]);
    assert_eq!((report.status, &report.summary()["events"]), (Some(0), &20_000.into()));
}

fn a_semaphore_falls_when_pltrace_is_killed() {
    let scratch = Scratch::new();
    let code = r#"
        #define _SDT_HAS_SEMAPHORES 1
        #include <stdio.h>
        #include <sys/sdt.h>
        __attribute__((section(".probes"))) volatile unsigned short shop_sale_semaphore;
        int main(void) {
            for (puts("ready"); fflush(stdout), getchar() > 0; printf("%d\n", shop_sale_semaphore))
                if (shop_sale_semaphore) STAP_PROBE(shop, sale);
        }"#;
    let mut target = Process::calls(&scratch.build("shop", code, "-s"));
    let original = code_of(&target);
    let monitor = Process::attach(
        target.pid(),
        &scratch.write("spec.plv", "events { sale() = { usdt shop:sale } }"),
        &[],
    );
    let mut count = || {
        target.send("\n");
        target.line()
    };
    assert_eq!(count(), "1");
    monitor.signal(Signal::SIGKILL);
    wait_until("the semaphore has fallen", || count() == "0");
    wait_until("the probe is gone", || code_of(&target) == original);
}

fn a_setuid_program_makes_the_run_inconclusive() {
    let scratch = Scratch::new();
    let code = "#include <unistd.h>
        PROBED void work(long round) { USE(round); }
        int main(int count, char **words) { work(count); if (count > 1) execl(words[1], words[1], NULL); }";
    let program = scratch.build("raiser", code, "");
    std::os::unix::fs::chown(&program, Some(65534), None).unwrap();
    fs::set_permissions(&program, PermissionsExt::from_mode(0o4755)).unwrap();
    scratch.shell("cp raiser plain; chmod 755 plain");
    let report = run(&mut pltrace(), &scratch, WORK, &["./plain", "./raiser"]);
    assert_eq!(report.status, Some(3));
    assert!(report.messages("warning")[0].contains("./raiser with other rights"), "{report:?}");
}
