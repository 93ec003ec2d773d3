//! System-side calls in programs that get in their way: by exceptions, signals, locks and sheer numbers.

use libtest_mimic::Trial;

use crate::harness::{Report, Scratch, pltrace, text};
use crate::{Needs, trial, trials};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![Needs::Root;
        a_signal_handler_waits_its_turn,
        a_deadlock_costs_the_time_limit_only_once,
        a_thousand_threads_wait_at_once,
        fields_are_read_as_they_are_now_and_errno_can_be_set,
    ];
    for build in ["gcc -g -O2", "clang -g -O0", "gcc -g -O2 -static"] {
        trials.push(trial(
            format!("entangling::an_exception_stops_only_its_rule ({build})"),
            Needs::Root,
            || an_exception_stops_only_its_rule(build),
        ));
    }
    trials
}

/// With what the program has printed.
fn run(source: (&str, &str), build: &str, spec: &str, options: &[&str]) -> (Report, String) {
    let scratch = Scratch::new();
    let program = scratch.compile(
        &scratch.write(source.0, format!("#include \"target.h\"\n#include <stdio.h>\n{}", source.1)),
        build,
    );
    let mut command = pltrace();
    command
        .args(["run", "--format=json", "--output=results", "--spec"])
        .arg(scratch.write("spec.plv", spec))
        .args(options);
    let output = command.arg("--").arg(program).current_dir(scratch.path("")).output().unwrap();
    let results = std::fs::read_to_string(scratch.path("results"))
        .unwrap_or_else(|_| panic!("{}", text(&output.stderr)));
    (Report::new(output.status.code(), &results), text(&output.stdout))
}

fn has_warning(report: &Report, part: &str) -> bool {
    report.messages("warning").iter().any(|warning| warning.contains(part))
}

fn an_exception_stops_only_its_rule(build: &str) {
    let code = r#"#include <exception>
        #include <map>
        std::map<int, int> limits{{0, 5}, {2, 0}}; int unwound;
        struct Guard { ~Guard() { unwound++; } };
        namespace bank { PROBED int limit_of(int user) { Guard guard; return limits.at(user); } }
        PROBED int pay(int user) { return user + 10; }
        int main() {
          for (int user = 0; user < 4; user++) printf("%d ", pay(user));
          try { limits.at(9); } catch (...) { printf("%d %d", unwound, std::uncaught_exceptions()); }
        }"#;
    for front in ["", "!isOff && "] {
        let spec = format!(
            "events {{ pay(user) = {{ pay(user) }} }} state {{ boolean isOff; }} conditions {{ systemSide {{ isLow(user) = {{ bank::limit_of(user) < 1 }} }} }}
            rules {{ pay \\ {front}isLow(user) -> deny(-1); }}"
        );
        let (report, output) = run(("throws.cpp", code), &format!("{build} -std=c++17"), &spec, &[]);
        // After a failure, a rule that reads state is suspect.
        assert_eq!(
            (report.status, &*output),
            (Some(3), if front.is_empty() { "10 11 -1 13 4 0" } else { "10 11 12 13 4 0" })
        );
        assert!(has_warning(&report, "it threw a C++ exception"), "{report:?}");
    }
}

const COUNTING: &str = "events { work(n) = { work(n) } } state { int times; } conditions { systemSide { odd(n) = { is_odd(n) } } }
    rules { work -> times++; work \\ times > 0 && odd(n) -> deny(0); }";

fn a_signal_handler_waits_its_turn() {
    let code = r#"#include <signal.h>
        #include <sys/time.h>
        volatile int ticks;
        PROBED int is_odd(int n) { return n & 1; } PROBED int work(int n) { return n; }
        void tick(int signal) { USE(signal); ticks += work(2) / 2 + work(1); }
        int main(void) {
          signal(SIGALRM, tick);
          setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL);
          while (ticks < 10) if (work(3)) return 1;
          signal(SIGALRM, SIG_IGN); printf("done");
        }"#;
    let (report, output) = run(("ticks.c", code), "gcc -g -O2", COUNTING, &["--time-limit=20s"]);
    assert_eq!((report.status, &*output), (Some(0), "done"));
}

fn a_deadlock_costs_the_time_limit_only_once() {
    let code = r#"#include <pthread.h>
        #include <time.h>
        pthread_mutex_t lock; _Atomic int is_asked, is_held;
        PROBED int is_odd(int n) { if (n) { is_asked = 1; pthread_mutex_lock(&lock); pthread_mutex_unlock(&lock); } return 0; }
        PROBED int work(int n) { return n; }
        void *hold(void *none) { pthread_mutex_lock(&lock); is_held = 1; while (!is_asked) {}
          USE(work(0)); pthread_mutex_unlock(&lock); return none; }
        int main(void) {
          int rounds = 0;
          for (time_t start = time(NULL); rounds < 30 && time(NULL) < start + 25; rounds++) {
            pthread_t other; is_asked = is_held = 0; pthread_create(&other, NULL, hold, NULL);
            while (!is_held) {}
            USE(work(1)); is_asked = 1; pthread_join(other, NULL);
          }
          printf("%d", rounds);
        }"#;
    let (report, output) = run(("locks.c", code), "gcc -g -O2", COUNTING, &["--time-limit=1s"]);
    assert_eq!((report.status, &*output), (Some(3), "30"));
    assert!(has_warning(&report, "perhaps waiting for a lock"), "{report:?}");
}

fn a_thousand_threads_wait_at_once() {
    let code = r#"#include <pthread.h>
        pthread_barrier_t all; _Atomic int served;
        PROBED int is_odd(int n) { return n & 1; } PROBED int work(int n) { USE(n); return ++served; }
        void *run(void *n) { pthread_barrier_wait(&all); USE(work((long) n)); pthread_barrier_wait(&all); return n; }
        int main(void) {
          pthread_t threads[1000]; pthread_barrier_init(&all, NULL, 1000);
          for (long n = 0; n < 1000; n++) pthread_create(&threads[n], NULL, run, (void *) n);
          for (long n = 0; n < 1000; n++) pthread_join(threads[n], NULL);
          printf("%d", served);
        }"#;
    let (report, output) = run(("crowd.c", code), "gcc -g -O2", COUNTING, &["--time-limit=60s"]);
    assert_eq!((report.status, &*output), (Some(0), "500"));
}

fn fields_are_read_as_they_are_now_and_errno_can_be_set() {
    let code = r#"#include <errno.h>
        struct account { long balance; } own = { 100 };
        PROBED int draw(struct account *from) { return from->balance = 0; }
        int main(void) { int result = draw(&own); printf("%d %d %ld", result, errno, own.balance); }"#;
    let spec = "events { draw(from) = { draw(from) } }
        conditions { systemSide { isLow(from) = { from->balance < 60 } } }
        actions { systemSide { cut(from) = { from->balance := 5; from->balance := from->balance + 1; } fail = { errno := 13 } } }
        rules { draw -> cut(from); draw \\ isLow(from) -> log(from->balance), fail, deny(-1); }";
    let (report, output) = run(("bank.c", code), "gcc -g -O2", spec, &[]);
    assert_eq!((report.status, report.messages("log"), &*output), (Some(0), vec!["100"], "-1 13 6"));
}
