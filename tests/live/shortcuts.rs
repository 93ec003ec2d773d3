//! What a thread sees to by itself. pltrace is stopped meanwhile, so a thread that waited for it would hang.

use libtest_mimic::Trial;
use nix::sys::signal::Signal;

use crate::calling::open;
use crate::harness::{Process, wait_until};
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    trials![Needs::Root; system_side_rules_need_no_round_trip, a_rule_waits_only_past_its_front_conditions]
}

pub fn while_stopped<T>(monitor: &Process, work: impl FnOnce() -> T) -> T {
    monitor.signal(Signal::SIGSTOP);
    wait_until("pltrace has stopped", || monitor.state() == 'T');
    (work(), monitor.signal(Signal::SIGCONT)).0
}

fn system_side_rules_need_no_round_trip() {
    let rules = r#"
        conditions { systemSide {
          banned(who) = { is_banned(who) }
          overdrawn(who) = c { return who->loans >= rules.most_loans; }
          isBob(title) = { find(title) == find("bob") && shelf_of(title) % 10 == 2 }
        } }
        actions { systemSide { recheck(who) = { is_banned(find("bob")) } } }
        rules {
          lend \ !isBob(title) && (banned(who) || overdrawn(who)) -> violation("{title}"), deny(false);
          lend \ who->number == 2 -> recheck(who);
        }"#;
    let mut library = open("gcc -g -O2", rules, &["--time-limit=60s"]);
    // The block is linked when it is first called.
    assert_eq!(library.program.ask("lend 0 a"), "ann yes, 1 loans, 1 checks, errno 0");
    assert!(
        library.program.ask("lend 1 first").starts_with("bob no") && library.monitor.line().contains("first")
    );
    let script = [
        ("lend 1 b", "bob no, 0 loans, 3 checks, errno 0"),
        ("lend 1 bob", "bob yes, 1 loans, 3 checks, errno 0"),
        ("lend 0 c", "ann yes, 2 loans, 4 checks, errno 0"),
        ("lend 0 d", "ann no, 2 loans, 5 checks, errno 0"),
        ("lend 2 e", "cyd yes, 1 loans, 7 checks, errno 0"),
    ];
    let answers = while_stopped(&library.monitor, || script.map(|(command, _)| library.program.ask(command)));
    assert_eq!(answers, script.map(|(_, answer)| answer));
    let report = library.monitor.interrupt();
    assert_eq!((report.messages("violation"), report.messages("warning")), (vec!["b", "d"], vec![]));
    assert_eq!(library.program.ask("lend 2 f"), "cyd yes, 2 loans, 7 checks, errno 0");
}

fn a_rule_waits_only_past_its_front_conditions() {
    let rules = r#"conditions { systemSide { banned(who) = { is_banned(who) } } }
        foreach (who) {
          state { int tries; }
          rules { lend -> tries++; lend \ banned(who) && tries > 2 -> log("{tries}"), deny(false); }
        }"#;
    let mut library = open("gcc -g -O2", rules, &["--time-limit=60s"]);
    assert_eq!(library.program.ask("lend 1 a"), "bob yes, 1 loans, 1 checks, errno 0");
    while_stopped(&library.monitor, || {
        assert_eq!(library.program.ask("lend 0 b"), "ann yes, 1 loans, 2 checks, errno 0");
        library.program.send("lend 1 c\nlend 1 d\n");
    });
    assert_eq!(library.program.line(), "bob yes, 2 loans, 3 checks, errno 0");
    assert_eq!(library.program.line(), "bob no, 2 loans, 4 checks, errno 0");
    assert_eq!(library.close().messages("log"), ["3"]);
}
