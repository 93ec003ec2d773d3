//! Blocking events in native code, and the actions that change what a program does.

use std::process::Command;

use libtest_mimic::Trial;
use nix::sys::signal::Signal;

use crate::harness::{Process, Report, Scratch, assert_refused, pltrace, text, wait_until};
use crate::{Needs, trials, trials_of_both_engines};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![Needs::Root;
        a_suspended_program_is_ready_for_gdb,
        a_thread_goes_on_at_the_time_limit,
        a_suspect_rule_denies_nothing,
        programs_are_run_with_no_shell_and_processes_signalled,
        exec_for_every_process_of_a_file_needs_a_user,
    ];
    trials.extend(trials_of_both_engines![Needs::Root; denied_calls_do_not_run]);
    trials
}

const BANK: &str = r#"
    #include <stdbool.h>
    #include <stdio.h>
    long balance = 100;
    PROBED bool withdraw(long amount, const char *who) { USE(who); balance -= amount; return true; }
    PROBED double rate(int years) { return years * 1.5; }
    PROBED const char *owner(int account) { return account ? "ann" : "bank"; }
    PROBED void charge(long fee) { balance -= fee; }
    PROBED void audit(long amount) { USE(amount); }
    int main(void) {
        long amount;
        for (puts("ready"); fflush(stdout), scanf("%ld", &amount) == 1;) {
            audit(amount);
            bool paid = withdraw(amount, "ann");
            charge(amount / 10);
            const char *name = owner(amount);
            printf("%d %ld %g %s\n", paid, balance, rate(amount), name ? name : "nobody");
        }
    }"#;

const WITHDRAW: &str = "events { withdraw(amount) = { withdraw(amount) } }";

fn start(scratch: &Scratch, rules: &str, options: &[&str]) -> (Process, Process) {
    let bank = Process::calls(&scratch.build("bank", BANK, ""));
    let options = Vec::from_iter(options.iter().map(AsRef::as_ref));
    let monitor =
        Process::attach(bank.pid(), &scratch.write("spec.plv", format!("{WITHDRAW} {rules}")), &options);
    (bank, monitor)
}

fn denied_calls_do_not_run() {
    let (scratch, rules) = (
        Scratch::new(),
        r#"events {
          audit(amount) = { audit(amount) }
          tried(who) = { withdraw(_, who) }
          paid(amount) = { withdraw(amount) uponReturning(_) }
          charge(fee) = { charge(fee) }  rate(years) = { rate(years) }  owner(account) = { owner(account) }
          refuse();
        }
        upon (audit(_)) {
          state { int audited; }
          rules {
            audit(amount) -> audited := amount;
            withdraw \ audited > 50 -> violation("{amount}"), deny(false);
            charge \ audited > 50 -> emit refuse();
            refuse -> deny();
            rate \ years > 50 -> deny(0.25);
            owner \ account > 50 -> deny(null);
            tried -> log(who);
            paid -> log("{amount}");
          }
        }"#,
    );
    let recording = scratch.path("recording.jsonl");
    let (mut bank, mut monitor) = start(&scratch, rules, &["--record", recording.to_str().unwrap()]);
    assert_eq!(
        ["20", "60", "10"].map(|amount| bank.ask(amount)),
        ["1 78 30 ann", "0 78 0.25 nobody", "1 67 15 ann"]
    );
    let report = monitor.interrupt();
    assert_eq!(
        (report.messages("violation"), report.messages("log")),
        (vec!["60"], vec!["ann", "20", "ann", "ann", "10"])
    );
    assert_eq!(Report::of_check(&scratch.path("spec.plv"), &recording).results(), report.results());
    assert_eq!(bank.ask("60"), "1 1 90 ann");
}

fn a_suspended_program_is_ready_for_gdb() {
    let scratch = Scratch::new();
    let (mut bank, mut monitor) = start(&scratch, "rules { withdraw \\ amount > 50 -> suspend; }", &[]);
    bank.ask("1");
    for balance in [33, -33] {
        bank.send("60\n");
        wait_until("it has stopped", || bank.state() == 'T');
        let mut gdb = Command::new("gdb");
        let shown = text(
            &gdb.args(["-batch", "-nx", "-ex", "bt", "-p", &bank.pid().to_string()]).output().unwrap().stdout,
        );
        assert!(
            shown.contains("#0  withdraw (amount=")
                && shown.contains("60, who=")
                && shown.contains(" in main ()"),
            "{shown}"
        );
        bank.signal(Signal::SIGCONT);
        assert_eq!(bank.line(), format!("1 {balance} 90 ann"));
    }
    let report = monitor.interrupt();
    assert_eq!((report.status, &report.summary()["events"]), (Some(0), &3.into()));
}

fn a_thread_goes_on_at_the_time_limit() {
    let scratch = Scratch::new();
    let (mut bank, mut monitor) =
        start(&scratch, "rules { withdraw -> deny(false); }", &["--time-limit=200ms"]);
    monitor.signal(Signal::SIGSTOP);
    wait_until("pltrace has stopped", || monitor.state() == 'T');
    assert_eq!(bank.ask("10"), "1 89 15 ann");
    monitor.signal(Signal::SIGCONT);
    assert!(monitor.line().contains("stopped waiting at the time limit"));
    assert_eq!(monitor.interrupt().status, Some(3));
}

fn a_suspect_rule_denies_nothing() {
    let rules = "state { boolean isOpen; } events { opened() = { audit(n) } when (n == 0) }
        rules { opened -> isOpen := true; withdraw \\ !isOpen -> violation(), deny(false); }";
    let (mut bank, mut monitor) = start(&Scratch::new(), rules, &[]);
    assert_eq!(bank.ask("10"), "1 89 15 ann");
    assert_eq!(monitor.interrupt().messages("suspect").len(), 1);
}

fn programs_are_run_with_no_shell_and_processes_signalled() {
    let scratch = Scratch::new();
    let (file, rules) =
        (scratch.path("5; $(true) x"), r#"withdraw(7) -> exec("/no/such"); withdraw(9) -> signal("TERM");"#);
    let rules = format!(
        r#"rules {{ withdraw(5) -> exec("touch", "{}{{amount}}; $(true) x"); {rules} }}"#,
        scratch.path("").display()
    )
    .replace("withdraw(5)", "withdraw \\ amount == 5");
    let (mut bank, mut monitor) = start(&scratch, &rules, &[]);
    bank.ask("5");
    wait_until("the program has run", || file.exists());
    bank.ask("7");
    assert!(monitor.line().contains("cannot run /no/such"));
    drop(monitor);
    let mut monitor = Process::attach(bank.pid(), &scratch.path("spec.plv"), &[]);
    bank.send("9\n");
    assert_eq!((monitor.report().status, bank.finish().0), (Some(0), None));
}

fn exec_for_every_process_of_a_file_needs_a_user() {
    let scratch = Scratch::new();
    let (program, spec) = (
        scratch.build("bank", BANK, ""),
        scratch.write(
            "spec.plv",
            format!(r#"{WITHDRAW} rules {{ withdraw -> log("{{amount}}"), exec("true"); }}"#),
        ),
    );
    for engine in ["--engine=kernel", "--engine=inline"] {
        let mut command = pltrace();
        command.args(["attach", "--format=json", engine, "--spec"]).arg(&spec).arg("--exe").arg(&program);
        assert_refused(&command.output().unwrap(), &["`exec`", "--user"]);
        let mut monitor = Process::ready(command.arg("--user=nobody"));
        scratch.shell("echo 1 | ./bank; echo 2 | setpriv --reuid=65534 --regid=65534 --clear-groups ./bank");
        assert_eq!(monitor.interrupt().messages("log"), ["2"]);
    }
}
