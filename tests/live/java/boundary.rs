//! Blocking events, enforcement and system-side bodies in a JVM, and calls between it and native code.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use libtest_mimic::Trial;
use nix::sys::signal::Signal;

use super::{Java, VERSIONS};
use crate::attaching::setup;
use crate::harness::{Process, assert_refused, free_port, pltrace, project, text, wait_until};
use crate::sampling::{PAIRS, keys_in_the_share};
use crate::shortcuts::while_stopped;
use crate::{Needs, trial, trials};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![Needs::Java;
                a_slow_call_holds_up_only_its_instance,
                a_stored_object_stays_alive_and_a_key_does_not,
                a_native_event_asks_a_jvm_and_the_reverse,
                a_suspended_jvm_is_ready_for_a_debugger,
                failures_are_named,
        front_conditions_need_no_round_trip,
    blocks_and_enums_work_on_classes_that_have_yet_to_load,
    a_sample_has_the_keys_that_native_code_has,
            ];
    for version in VERSIONS {
        trials.push(trial(
            format!("java::boundary::calls_are_denied_on_the_programs_word (JDK {version})"),
            Needs::Java,
            move || calls_are_denied_on_the_programs_word(version),
        ));
    }
    trials
}

const PAY: &str = "events { pay(customer, cents) = { Customer customer.pay(cents) } }";

fn open(version: u32, rules: &str) -> (Java, Process, Process) {
    let java = Java::with_target(version, "Shop");
    let shop = java.start("Shop");
    let monitor = Process::attach(
        shop.pid(),
        &java.spec(&format!("{PAY} {rules}")),
        &["--time-limit=60s".as_ref(), "--assume-fresh".as_ref()],
    );
    (java, shop, monitor)
}

fn calls_are_denied_on_the_programs_word(version: u32) {
    let rules = r#"
        events {
          leave(customer) = { Customer customer.leave() }  discount(customer) = { Customer customer.discount(_) }
          greeting(customer) = { Customer customer.greeting() }  rank(customer) = { Customer customer.rank() }
          checked() = { Customer c.isGreylisted() }
        }
        conditions { systemSide {
          grey(customer) = { customer.isGreylisted() }
          kinds(customer, cents) = { "" + Shop.kind(cents) + Shop.kind(7) + Shop.kind(5000000000) + Shop.kind(customer) + Shop.kind("x") + Shop.BLOCKED.get((Long) 1) }
          doubled(customer, cents) = java {
            import java.util.function.LongSupplier;
            LongSupplier twice = () -> 2 * cents + customer.paid;
            return twice.getAsLong();
          }
        } }
        actions { systemSide { strike(customer) = { customer.strikes += 2; Shop.checks := Shop.checks + 10; } } }
        foreach (customer) {
          state { boolean isRefused; }
          rules {
            pay \ cents > 10 && grey(customer) -> isRefused := true, deny(false);
            pay \ cents == 7 -> strike(customer), log("{kinds(customer, cents)} {doubled(customer, cents)}");
            pay \ cents > 99 && !isRefused -> throw("SecurityException", "{cents} is too much");
            leave \ isRefused -> deny();
            discount \ isRefused -> deny(0.5);
            greeting \ isRefused -> deny("né");
            rank \ isRefused -> deny(9);
          }
        }
        rules { checked -> violation("a call of pltrace's raised an event"); }"#;
    let (_java, mut shop, mut monitor) = open(version, rules);
    let script = [
        ("pay bob 5", "true -1 2.0 hello 0 0"),
        ("pay ann 50", "true -1 2.0 hello 0 1"),
        ("pay bob 50", "false 0 0.5 né 9 2"),
        ("pay ann 7", "true -1 2.0 hello 2 12"),
        ("pay ann 100", "java.lang.SecurityException: 100 is too much"),
    ];
    let answers = script.map(|(command, _)| shop.ask(command));
    let report = monitor.interrupt();
    assert_eq!(
        (report.status, report.messages("warning"), report.messages("log")),
        (Some(0), vec![], vec!["longintlongobjecttextone 14"])
    );
    assert_eq!(answers, script.map(|(_, answer)| answer));
    assert_eq!(
        (shop.ask("pay bob 100"), shop.finish()),
        ("true -1 2.0 hello 0 13".into(), (Some(0), String::new()))
    );
}

fn front_conditions_need_no_round_trip() {
    let rules = r#"events { visit(customer) = { Shop.visit(customer) } }
        conditions { systemSide { grey(customer) = { customer.isGreylisted() } } }
        actions { systemSide { strike(customer) = { customer.strikes += 1 } } }
        rules { pay \ cents > 99 -> violation("{cents}"), throw("SecurityException", "{cents} is too much"); }
        upon (visit(customer)) { rules { pay \ grey(customer) -> deny(false); } }
        foreach (customer) { rules { pay \ cents == 7 -> strike(customer); } }"#;
    let (_java, mut shop, mut monitor) = open(17, rules);
    let answers = while_stopped(&monitor, || {
        let answers = ["pay ann 7", "pay ann 100"].map(|command| shop.ask(command));
        shop.send("pay bob 1\n");
        answers
    });
    assert_eq!(answers, ["true -1 2.0 hello 1 1", "java.lang.SecurityException: 100 is too much"]);
    assert_eq!(shop.line(), "true -1 2.0 hello 0 3");
    let report = monitor.interrupt();
    assert_eq!((report.messages("violation"), report.messages("warning")), (vec!["100"], vec![]));
}

fn a_slow_call_holds_up_only_its_instance() {
    let rules = r#"conditions { systemSide { cleared(customer) = { customer.isCleared() } } }
        foreach (customer) { state { int times; } rules { pay \ times == 0 && cleared(customer) -> times++, log(customer.name); } }"#;
    let (_java, mut shop, mut monitor) = open(21, rules);
    shop.send("start slow 1\n");
    (0..3).for_each(|_| _ = shop.ask("pay ann 1"));
    shop.ask("release");
    assert_eq!(monitor.interrupt().messages("log"), ["ann", "ann", "ann", "slow"]);
}

fn a_stored_object_stays_alive_and_a_key_does_not() {
    let rules = r#"events { visit(customer) = { Shop.visit(customer) } }
        state { object last; }
        conditions { systemSide { grey(customer) = { customer.isGreylisted() } } }
        foreach (customer) { state { int visits; } rules { visit -> visits++; } }
        rules { visit \ customer.name == "bob" -> last := customer; pay -> log("{grey(last)}"), last := null; }"#;
    let (_java, mut shop, mut monitor) = open(17, rules);
    shop.ask("visit ann");
    wait_until("a key has been collected", || shop.ask("collect") == "collected");
    shop.ask("visit bob");
    std::thread::sleep(std::time::Duration::from_millis(1500));
    assert_eq!(shop.ask("collect"), "alive");
    shop.ask("pay ann 1");
    wait_until("it is no longer stored", || shop.ask("collect") == "collected");
    assert_eq!(monitor.interrupt().messages("log"), ["true"]);
}

fn a_native_event_asks_a_jvm_and_the_reverse() {
    let rules = r#"events { event@worker work(round) = { work(round) }  event@shop pay(cents) = { Customer c.pay(cents) } }
        conditions {
          systemSide@shop { blocked(round) = { Shop.BLOCKED.containsKey((Long) round) } }
          systemSide@library threadSafe { banned(number) = { is_banned(&members[number]) } }
        }
        rules { work \ blocked(round) -> log("work {round}"), deny(0); pay \ banned(cents) -> deny(false); }"#;
    let (mut worker, java) = (setup(rules), Java::with_target(17, "Shop"));
    let (mut shop, library) = (
        java.start("Shop"),
        Process::calls(&worker.scratch.compile(&project("tests/targets/library.c"), "gcc -g -O2")),
    );
    let targets = [("worker", &worker.target), ("shop", &shop), ("library", &library)]
        .map(|(name, process)| format!("--pid={name}={}", process.pid()));
    for engine in ["--engine=auto", "--engine=inline"] {
        let mut monitor = Process::ready(
            pltrace().args(["attach", "--format=json", engine, "--spec"]).arg(&worker.spec).args(&targets),
        );
        worker.target.call(3, 3);
        assert_eq!(
            ["pay ann 1", "pay ann 2"].map(|command| shop.ask(command).starts_with("true")),
            [false, true]
        );
        let report = monitor.interrupt();
        assert_eq!((report.status, report.messages("log")), (Some(0), vec!["work 1"; 3]));
    }
    let mut monitor = Process::ready(
        pltrace()
            .args(["attach", "--format=json", "--time-limit=1h", "--spec"])
            .arg(&worker.spec)
            .args(&targets),
    );
    worker.target.call(1, 1);
    shop.finish();
    worker.target.call(1, 3);
    assert!(
        monitor
            .interrupt()
            .messages("warning")
            .iter()
            .any(|warning| warning.contains("its component has ended"))
    );
}

fn a_suspended_jvm_is_ready_for_a_debugger() {
    let (java, mut shop, mut monitor) = open(17, "rules { pay \\ cents > 9 -> suspend; }");
    shop.send("pay ann 10\n");
    wait_until("it has stopped", || shop.state() == 'T');
    shop.signal(Signal::SIGCONT);
    assert!(shop.line().starts_with("true"));
    assert_eq!(monitor.interrupt().status, Some(0));

    // JDWP's own agent does not pass the checks of JNI.
    let address = format!("127.0.0.1:{}", free_port());
    let mut shop = java.start(&format!(
        "-XX:-CheckJNICalls -agentlib:jdwp=transport=dt_socket,server=y,suspend=n,quiet=y,address={address} Shop"
    ));
    let spec = java.spec(&format!(r#"{PAY} rules {{ pay \ cents > 9 -> log("caught"), suspend; }}"#));
    let mut monitor = Process::attach(shop.pid(), &spec, &[]);
    shop.send("pay ann 10\n");
    monitor.line();
    let mut jdb = Command::new(java.tool("jdb"))
        .args(["-attach", &address])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, output) = (jdb.stdin.take().unwrap(), BufReader::new(jdb.stdout.take().unwrap()));
    input.write_all(b"suspend\nwhere all\n").unwrap();
    let mut lines = output.lines().map(Result::unwrap);
    assert!(lines.by_ref().any(|line| line.contains("Shop$Customer.pay")));
    std::thread::sleep(std::time::Duration::from_millis(500));
    input.write_all(b"resume\n").unwrap();
    assert!(shop.line().starts_with("true"));
    _ = (jdb.kill(), jdb.wait());
    assert_eq!(monitor.interrupt().status, Some(0));
}

fn failures_are_named() {
    let bodies = [
        ("customer.isGrey()", "Shop$Customer has no method `isGrey`"),
        ("Shop.BLOCKED.containsKey(1 + 1)", "as in `(Integer) n` or `(Long) n`"),
        ("Shop.kind(1 + 1) == \"int\"", "choose one with a cast"),
        ("Long.parseLong(\"x\") > 0", "it threw java.lang.NumberFormatException"),
        ("Shopp.checks > 0", "no class `Shopp`"),
        ("customer.greeting()", "it gave a string where the spec needs a condition"),
    ];
    let rule = |(number, (body, _))| {
        format!(
            "conditions {{ systemSide {{ odd{number}(customer) = {{ {body} }} }} }} rules {{ pay \\ odd{number}(customer) -> violation(); }}"
        )
    };
    let (java, mut shop, mut monitor) =
        open(17, &String::from_iter(bodies.into_iter().enumerate().map(rule)));
    assert!(shop.ask("pay ann 1").starts_with("true"));
    let report = monitor.interrupt();
    assert_eq!(report.status, Some(3));
    bodies.iter().for_each(|(_, part)| {
        assert!(report.messages("warning").iter().any(|warning| warning.contains(part)), "{part}: {report:?}")
    });
    let refused: [(&str, &[&str]); 3] = [
        ("rules { pay -> deny(); }", &["returns boolean"]),
        ("events { made() = { new Customer(_) } } rules { made -> deny(); }", &["can only `throw`"]),
        (
            "conditions { systemSide { odd(customer) = java { return customer.age > 1; } } } rules { pay \\ odd(customer) -> violation(); }",
            &["spec.plv:1: cannot find symbol: variable age"],
        ),
    ];
    for (rules, parts) in refused {
        let output = pltrace()
            .args(["attach", "--pid", &shop.pid().to_string(), "--spec"])
            .arg(java.spec(&format!("{PAY} {rules}")))
            .output();
        assert_refused(&output.unwrap(), parts);
    }
}

fn blocks_and_enums_work_on_classes_that_have_yet_to_load() {
    let (java, code) = (
        Java::new(21),
        r#"package shop; public class Till {
        enum Tier { PLAIN, GOLD }
        static class Customer { int years = 7; Tier tier(long cents) { return Tier.PLAIN; } }
        public static void main(String[] words) { System.out.println(new Customer().tier(1) + " " + new Customer().tier(2)); } }"#,
    );
    let source = java.scratch.write("Till.java", code);
    let java = java.compile(&[&source]);
    let run = |class: &str, rules: &str| {
        let spec = format!("events {{ tier(c, cents) = {{ {class} c.tier(cents) }} made() = {{ new {class}() }} }}
            conditions {{ systemSide {{ isLoyal(c, cents) = java {{ c.years * cents > 10 }} }} }} rules {{ {rules} }}");
        pltrace()
            .args(["run", "--output=/dev/null", "--spec"])
            .arg(java.spec(&spec))
            .arg("--")
            .args(java.arguments("shop.Till"))
            .output()
            .unwrap()
    };
    for class in ["Customer", "shop.Till.Customer"] {
        let output = run(class, r#"tier \ isLoyal(c, cents) -> deny("GOLD");"#);
        assert_eq!(
            (output.status.code(), text(&output.stdout)),
            (Some(0), "PLAIN GOLD\n".into()),
            "{output:?}"
        );
    }
    assert_refused(&run("Customer", "made -> deny();"), &["can only `throw`"]);
}

fn a_sample_has_the_keys_that_native_code_has() {
    let java = Java::with_main(
        17,
        r#"static void open(Object key) {} static void close(Object key) {}
        public static void main(String[] words) throws Exception {
          System.out.println("ready"); System.in.read();
          for (int key = 0; key < 1000; key++) {
            String text = (key + "-é-abcdefghijklmnopqrstuvwxyz-0123456789-" + key).substring(0, key % 40);
            open(key - 500); close(key - 500L); open(text); close(text);
          } }"#,
    );
    let (mut target, events) =
        (java.start("Main"), "events { opened(key) = { Main.open(key) } closed(key) = { Main.close(key) } }");
    let options = ["--sample=1/3", "--assume-fresh"].map(AsRef::as_ref);
    let mut monitor = Process::attach(target.pid(), &java.spec(&format!("{events} {PAIRS}")), &options);
    target.finish();
    assert_eq!(monitor.report().messages("log"), keys_in_the_share());
}
