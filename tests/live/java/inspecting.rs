//! `list` and `explain` on Java, and what is said of patterns that do not fit.

use std::process::Output;

use libtest_mimic::Trial;

use super::Java;
use crate::harness::{assert_refused, pltrace, text};
use crate::{Needs, debian, trials};

pub fn trials() -> Vec<Trial> {
    trials![Needs::Java; list_shows_a_jvm_or_a_jar, explain_shows_each_method, mistakes_are_named]
}

const SHOP: &str = r#"interface Payer { void pay(String card, long cents); }
    static class Account implements Payer {
        private Account parent; private int balance;
        public void pay(String card, long cents) {} void pay(int voucher) {} native void audit(); }
    public static void main(String[] words) throws Exception { new Account().pay(Math.max(1, 2)); System.out.println("ready"); System.in.read(); }"#;

fn on(java: &Java, pid: u32, command: &[&str], event: &str) -> Output {
    pltrace()
        .args(command)
        .args(["--pid", &pid.to_string(), "--spec"])
        .arg(java.spec(&format!("events {{ {event} }}")))
        .output()
        .unwrap()
}

fn list_shows_a_jvm_or_a_jar() {
    let java = Java::with_main(8, SHOP);
    let target = java.start("Main");
    let list = |arguments: &[&str]| text(&pltrace().arg("list").args(arguments).output().unwrap().stdout);
    let (pid, jar) = (target.pid().to_string(), debian::unpacked("usr/share/java/h2.jar"));
    let own = list(&["--pid", &pid]);
    for line in [
        "Main.Account.pay(String, long)  // void",
        "new Main.Account()",
        "Main.Account.audit()  // native void",
        "Main.Account.balance  // int",
    ] {
        assert!(own.contains(line), "{line} is not in {own}");
    }
    assert!(
        !own.contains("java.util")
            && list(&["--pid", &pid, "ArrayList.add"]).contains("java.util.ArrayList.add(int, Object)")
    );
    assert!(
        list(&[jar.to_str().unwrap(), "JdbcStatement.executeQuery"])
            .contains("org.h2.jdbc.JdbcStatement.executeQuery(String)  // java.sql.ResultSet")
    );
}

fn explain_shows_each_method() {
    let java = Java::with_main(17, SHOP);
    let target = java.start("Main");
    let shown = text(
        &on(
            &java,
            target.pid(),
            &["explain"],
            "e(left) = { Payer p.pay(_, cents) } where { left := p.balance - cents; }",
        )
        .stdout,
    );
    for part in [
        &*format!("the entry of Main.Account.pay(String, long) in JVM {}", target.pid()),
        "p.balance  from the receiver, of type int",
        "argument 2",
    ] {
        assert!(shown.contains(part), "{part} is not in {shown}");
    }
}

fn mistakes_are_named() {
    for version in [8, 25] {
        let java = Java::with_main(version, SHOP);
        let mut target = java.start("Main");
        let attach = |event| on(&java, target.pid(), &["attach", "--duration=0s"], event);
        for (event, part) in [
            ("e() = { Account.pai(...) }", "Main.Account has no method `pai`; did you mean `pay`?"),
            ("e() = { Account.pay(long) }", "does not fit `Main.Account.pay("),
            (
                "e(n) = { Account a.pay(int) } where { n := a.parent.balanse; }",
                "has no field `balanse`; did you mean `balance`?",
            ),
            ("e(n) = { Account a.pay(int) } where { n := balance; }", "write a field as `this.balance`"),
            (
                "e(int card) = { Account.pay(card, _) }",
                "uses `card` as an int, but its type is java.lang.String",
            ),
            ("e(n) = { account.pay(int) } where { n := account.balance; }", "put its class before it"),
            ("e() = { Account.pay(...) uponThrowing(String) }", "`String` is not an exception"),
            ("e() = { Account.audit() }", "`Main.Account.audit()` is native"),
            ("e() = { java.lang.Math.max(int, int) }", "is an intrinsic"),
            ("e() = { new Account() uponThrowing }", "no handler around the whole of a constructor"),
        ] {
            assert_refused(&attach(event), &[part]);
        }
        let output = attach("e() = { Acount.pay(...) }");
        let said = text(&[output.stderr, output.stdout].concat());
        assert!(
            output.status.code() == Some(3)
                && said.contains("has loaded no class `Acount` so far; did you mean `Account`?"),
            "{said}"
        );
        let output = attach("e() = { Account.pay(...) uponThrowing(RuntimeExeption) }");
        assert!(
            text(&[output.stderr, output.stdout].concat())
                .contains("no JVM loaded a class `RuntimeExeption`")
        );
        assert_eq!(target.finish(), (Some(0), String::new()));
    }
}
