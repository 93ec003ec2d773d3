//! The commands that only look: `list`, `explain`, `doctor`, and those that write references.

use std::process::{Command, Stdio};

use libtest_mimic::Trial;

use crate::harness::{Report, Scratch, assert_refused, pltrace, text};
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![Needs::Nothing; list_shows_what_can_be_named, explain_shows_places_values_and_broad_rules, completions_and_the_manual_know_every_option, a_damaged_program_gives_an_error_or_a_list];
    trials.extend(trials![Needs::Root; doctor_finds_what_is_missing]);
    trials
}

const SHOP: &str = r#"
    #include <sys/sdt.h>
    typedef struct { unsigned level : 3; char *tags[2]; } label;
    struct cart { long cents; label label; };
    static inline __attribute__((always_inline)) void note(int cents) { STAP_PROBE2(shop, sale, cents, 1L); }
    PROBED int pay(struct cart *cart, const char *card) { USE(card); note(cart->cents); return 0; }
    int main(void) { return pay(&(struct cart){0}, ""); }"#;

fn output(scratch: &Scratch, arguments: &[&str]) -> String {
    let output = pltrace().args(arguments).current_dir(scratch.path("")).output().unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));
    text(&output.stdout)
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "`{part}` is not in: {text}"));
}

fn list_shows_what_can_be_named() {
    let scratch = Scratch::new();
    scratch.build("shop", SHOP, "");
    let parts = [
        "pay(struct cart *cart, char *card) -> int32_t\n",
        "note(int32_t cents)  // always inlined",
        "struct cart { int64_t cents; label label; }",
        "label { uint32_t level : 3; char *tags[2]; }",
        "usdt shop:sale(int32_t, int64_t)  // 1 site",
    ];
    assert_has(&output(&scratch, &["list", "shop"]), &parts);
    let names = |arguments: &[&str]| {
        let report = Report::new(None, &output(&scratch, &[&["list", "--format=json"], arguments].concat()));
        report
            .lines
            .iter()
            .map(|line| format!("{} {}", line["file"].as_str().unwrap(), line["name"].as_str().unwrap()))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        names(&["--exe", "shop", "P?Y", "puts*nt"]),
        ["shop pay", "libc.so.6 putsgent", "libc.so.6 putspent"]
    );
    assert_eq!(names(&["shop", "--only=structs", "car"]), ["shop struct cart"]);
    assert_refused(
        &pltrace().arg("list").arg(scratch.path("shop.c")).output().unwrap(),
        &["shop.c is not an x86-64 program"],
    );
}

fn explain_shows_places_values_and_broad_rules() {
    let scratch = Scratch::new();
    scratch.build("shop", SHOP, "");
    let spec = "events { paid(cart, card, cents) = { pay(cart, card) } where { cents := cart->cents; } noted() = { note() } closed(); }
        upon (paid(cart, _, _)) { rules { shut = closed -> Done; } }";
    scratch.write("spec.plv", spec);
    let parts = [
        "paid(cart, card, cents)  spec.plv:1\n  the entry of pay in shop\n    cart   the object at rdi\n    card   the string at rsi\n    cents  u64[rdi]\n",
        "its inlined copy in pay in shop",
        "µs each time, by the kernel engine",
        "rule shut takes `closed` to every instance of its scope",
    ];
    assert_has(&output(&scratch, &["explain", "--spec=spec.plv", "--exe=shop"]), &parts);
    assert_has(&output(&scratch, &["explain", "--spec=spec.plv"]), &parts[3..]);
    let sharing = [
        (
            "foreach (k) { rules { a(k) -> violation(); b -> log(k); } }",
            "several monitors can share this spec, by `k`",
        ),
        ("state { int all; } foreach (k) { rules { a(k) -> all++; } }", "cannot share this spec, since rule"),
        (
            "rules { b -> violation(); } foreach (k) { rules { a(k) -> log(k); } }",
            "since each would run rule",
        ),
        ("foreach (k) { rules { a(k) -> log(k); b -> deny(); } }", "`b` blocks"),
        ("foreach (k) { rules { a(k) -> log($pid); } }", "cannot span hosts"),
    ];
    for (rules, said) in sharing {
        scratch.write("keys.plv", format!("events {{ a(k) = {{ f(k) }} b() = {{ g() }} }} {rules}"));
        assert_has(&output(&scratch, &["explain", "--spec=keys.plv"]), &[said]);
    }
}

fn completions_and_the_manual_know_every_option() {
    let scratch = Scratch::new();
    scratch.write("completions", output(&scratch, &["completions", "bash"]));
    let complete = "source completions; COMP_WORDS=(pltrace attach --ex); COMP_CWORD=2; _pltrace pltrace --ex attach; echo ${COMPREPLY[@]}";
    assert_eq!(scratch.shell(&format!("bash -c '{complete}'")), "--exe\n");
    scratch.write("pltrace.1", output(&scratch, &["manual"]));
    let page = scratch.shell("groff -man -Tascii -ww -P-cbou pltrace.1 2>warnings; test ! -s warnings");
    assert_has(
        &page,
        &["PLTRACE ATTACH", "--stop-on-violation", "PLTRACE LIST", "the verdict is inconclusive"],
    );
}

fn a_damaged_program_gives_an_error_or_a_list() {
    let scratch = Scratch::new();
    let (whole, mut random) =
        (std::fs::read(scratch.build("shop", SHOP, "")).unwrap(), fastrand::Rng::with_seed(1));
    scratch.write("spec.plv", r#"events { a(c) = { pay(p) uponReturning(_) } where { c := p->label.level; } b(c) = { note(c) } | { usdt shop:sale(c) } d() = { at "shop.c":7 } }"#);
    for round in 0..150 {
        let mut damaged = whole.clone();
        // The debug information, the symbols and the section headers are at the end.
        let start = if round % 3 == 0 { 0 } else { whole.len() * 2 / 3 };
        (0..12).for_each(|_| damaged[random.usize(start..whole.len())] = random.u8(..));
        scratch.write("damaged", damaged);
        for arguments in [&["list", "damaged"][..], &["explain", "--spec=spec.plv", "--exe=damaged"]] {
            let output = pltrace()
                .args(arguments)
                .current_dir(scratch.path(""))
                .stdout(Stdio::null())
                .output()
                .unwrap();
            assert!(
                matches!(output.status.code(), Some(0 | 2)),
                "round {round}: {}",
                String::from_utf8_lossy(&output.stderr)
            );
        }
    }
}

fn doctor_finds_what_is_missing() {
    assert_has(&output(&Scratch::new(), &["doctor"]), &["ok       eBPF", "ok       uprobes"]);
    let mut without_rights = Command::new("setpriv");
    let output = without_rights
        .arg("--bounding-set=-sys_admin")
        .arg(pltrace().get_program())
        .arg("doctor")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert_has(&text(&output.stdout), &["broken   rights", "CAP_SYS_ADMIN", "sudo"]);
}
