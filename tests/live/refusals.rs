//! Bad input gets one clear line and status 2, and the target is not touched.

use std::os::unix::process::CommandExt;
use std::process::{Command, Output};

use libtest_mimic::Trial;

use crate::harness::{Process, Scratch, assert_refused, pltrace, project};
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![Needs::Nothing; no_such_pid];
    trials.extend(trials![Needs::Root; no_permission, patterns_that_do_not_fit, no_debug_information, values_that_clang_drops, what_optimised_code_cannot_show, a_refused_program_never_runs]);
    trials
}

const TARGET: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>
#include "target.h"
struct mail { int id; char *recipient; };
PROBED void send_mail(struct mail *mail, double weight, void *context) { USE(mail); USE(weight > 1); USE(context); }
PROBED void *allocate(size_t size) { return malloc(size); }
static inline __attribute__((always_inline)) void always(int value) { USE(value); }
int main(int argc, char **argv) {
    always(argc);
    void *volatile switcher = swapcontext;
    USE(switcher);
    puts("ready");
    fflush(stdout);
    return argv[1] ? 0 : getchar() + 1;
}"#;

fn attach(scratch: &Scratch, pid: u32, spec: &str) -> Output {
    pltrace()
        .args(["attach", "--duration=0s", "--pid", &pid.to_string(), "--spec"])
        .arg(scratch.write("spec.plv", spec))
        .output()
        .unwrap()
}

fn start(scratch: &Scratch, build: &str) -> Process {
    Process::calls(&scratch.compile(&scratch.write("sender.c", TARGET), build))
}

fn no_such_pid() {
    assert_refused(
        &attach(&Scratch::new(), 99_999_999, "events { e() = { f() } }"),
        &["there is no process 99999999"],
    );
}

fn no_permission() {
    let scratch = Scratch::new();
    let (target, copy) = (start(&scratch, "gcc -g"), scratch.path("pltrace"));
    // Another process writes the copy, or a child that a parallel test forks could hold it open.
    assert!(Command::new("cp").arg(pltrace().get_program()).arg(&copy).status().unwrap().success());
    let spec = scratch.write("spec.plv", std::fs::read(project("specs/redis-clients.plv")).unwrap());
    let output = Command::new(copy)
        .uid(65534)
        .args(["attach", "--pid", &target.pid().to_string(), "--spec"])
        .arg(spec)
        .output();
    assert_refused(&output.unwrap(), &["permission denied", "CAP_SYS_ADMIN", "sudo"]);
}

fn patterns_that_do_not_fit() {
    let scratch = Scratch::new();
    let mut target = start(&scratch, "gcc -g -O2 -fno-ipa-icf");
    let cases: &[(&str, &[&str])] = &[
        (
            "e() = { send_mial() }",
            &["spec.plv:1:18", "no function `send_mial` in sender", "did you mean `send_mail`?"],
        ),
        (
            "e(x) = { send_mail(m) } where { x := m->recipent; }",
            &["`struct mail` has no field `recipent`", "did you mean `recipient`?"],
        ),
        ("e(x) = { send_mail(m) } where { x := m->zzz; }", &["it has `id` and `recipient`"]),
        ("e(x) = { send_mail(_, _, c) } where { x := c->id; }", &["`c` is `void *`, not a struct", "cast"]),
        (
            "e(x) = { send_mail(_, _, _, x) }",
            &["`send_mail(struct mail *, double, void *)` has only 3 parameters"],
        ),
        ("e(int x) = { send_mail(x) }", &["`x` is `struct mail *`, not an int", "address(pointer)"]),
        ("e(x) = { send_mail() uponReturning(x) }", &["the function returns nothing"]),
        ("e() = { send_mail(m) } when (m->id == LIMIT)", &["`LIMIT` is neither in the pattern nor a global"]),
        ("e() = { send_mail(m) } when (matches(m->recipient, \"a\"))", &["use it in a rule"]),
        (
            "e() = { always() uponReturning(_) }",
            &["`always` in sender is inlined in `main`", "no return to probe"],
        ),
        ("e() = { gettimeofday() in \"libc\" }", &["IFUNC that can choose code outside its file"]),
        ("e() = { memcpy() in \"libc\" }", &["was merged with"]),
        (
            "e() = { at \"sender.c\":6 }",
            &["line 6 of sender.c has no statement with code", "the next line that has one is 7"],
        ),
        ("e() = { at \"sendr.c\":7 }", &["no debug information of sender", "has code from sendr.c"]),
        ("e() = { usdt mail:sent() }", &["there is no USDT probe `mail:sent`"]),
        ("e() = { allocate() uponReturning(_) }", &["could crash the program", "can switch stacks"]),
        ("e() = { f() in \"libabsent\" }", &["sender has no library `libabsent` loaded"]),
        ("e() = { shop.Account a.pay() }", &["no target that could raise its event is a JVM"]),
        ("e() = { send_mail() } } rules { e -> deny(0);", &["returns nothing, so write `deny()`"]),
        ("e() = { allocate() } } rules { e -> deny();", &["write it as in `deny(0)`"]),
        ("e() = { allocate() } } rules { e -> deny(7);", &["cannot return the int 7"]),
        ("e() = { always() } } rules { e -> deny();", &["has no entry of its own"]),
        ("e() = { send_mail() uponReturning(_) } } rules { e -> deny();", &["the call has run"]),
        ("e() = { exit() in \"libc\" } } rules { e -> deny();", &["never returns"]),
        ("e() = { send_mail() } } rules { e -> throw(\"E\");", &["native code has no exceptions"]),
        ("e() = { send_mail() } } rules { e -> signal(\"TREM\");", &["`TREM` is not a signal"]),
        ("e();", &["nothing to probe"]),
    ];
    for (events, parts) in cases {
        assert_refused(&attach(&scratch, target.pid(), &format!("events {{ {events} }}")), parts);
    }
    assert_eq!(target.finish().0, Some(0));
}

fn no_debug_information() {
    let scratch = Scratch::new();
    let target = start(&scratch, "gcc -O2");
    let output = attach(&scratch, target.pid(), "events { e(n, p) = { allocate(n) uponReturning(p) } }");
    assert_refused(
        &output,
        &["sender has no debug information", "`allocate(<type> n) uponReturning(<type> p)`"],
    );
}

fn values_that_clang_drops() {
    let scratch = Scratch::new();
    let source = r#"
        #include <stdio.h>
        __attribute__((noinline)) void ignore(int used, __attribute__((unused)) int unused) { printf("%c", used); }
        static __attribute__((noinline)) int unheard(void) { return puts("eady") + 1; }
        int main(void) { ignore('r', 77); unheard(); fflush(stdout); return getchar() + 1; }"#;
    let target = Process::calls(&scratch.compile(&scratch.write("dropper.c", source), "clang -g -O2"));
    for pattern in ["ignore(_, x)", "unheard() uponReturning(x)"] {
        assert_refused(
            &attach(&scratch, target.pid(), &format!("events {{ e(x) = {{ {pattern} }} }}")),
            &["optimised out"],
        );
    }
}

fn a_refused_program_never_runs() {
    let scratch = Scratch::new();
    let (program, spec) = (
        scratch.compile(&scratch.write("sender.c", TARGET), "gcc -g"),
        scratch.write("spec.plv", "events { e() = { nothing() } }"),
    );
    let output = pltrace().args(["run", "--spec"]).arg(&spec).arg(program).arg("quit").output().unwrap();
    assert_refused(&output, &["no function `nothing`"]);
    assert!(output.stdout.is_empty());
    assert_refused(
        &pltrace().args(["run", "--spec"]).arg(spec).arg("/no/such/program").output().unwrap(),
        &["cannot run /no/such/program"],
    );
}

fn what_optimised_code_cannot_show() {
    let scratch = Scratch::new();
    let code = "int puts(const char *); int balance; volatile int left;
        static void deposit(int sum) { balance += sum; }
        PROBED void count_down(int count) {
            puts(\"down\");
            while (count > 0)
                count -= 2, left = count;
        }
        int main(int count, char **words) { deposit(count); deposit(count + 1); USE(words); }";
    let explain = |flags: &str, event: &str| {
        let spec = scratch.write("spec.plv", format!("events {{ {event} }}"));
        let program =
            scratch.compile(&scratch.write("bank.c", format!("#include \"target.h\"\n{code}")), flags);
        pltrace().args(["explain", "--spec"]).arg(spec).arg("--exe").arg(program).output().unwrap()
    };
    let before = "e(before) = { deposit() } where { before := balance; }";
    assert_refused(&explain("gcc -g -O2", before), &["can be out of date at its inlined copy in main"]);
    assert!(explain("gcc -g -O0", before).status.success());
    assert_refused(&explain("clang -g -O0", "e() = { at \"bank.c\":6 }"), &["inside its own loop"]);
}
