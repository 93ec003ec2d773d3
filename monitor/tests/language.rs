//! The meaning of specs, on small traces, under both strategies.

use pltrace_monitor::trace::{Format, Trace, TraceOptions};
use pltrace_monitor::{
    Action, Effect, Indexing, Input, Log, Monitor, Observer, Options, Question, Spec, Time, Value, Verdict,
    Violation,
};

/// Everything that a run reported, as `index kind text`.
#[derive(Default)]
struct Transcript(Vec<String>);

impl Observer for Transcript {
    fn violation(&mut self, violation: &Violation) {
        self.0.push(format!(
            "{} {}{}",
            violation.index,
            if violation.is_suspect { "suspect " } else { "" },
            violation.message
        ));
    }

    fn log(&mut self, log: &Log) {
        self.0.push(format!("{} {}", log.index, log.message));
    }

    fn warning(&mut self, message: &str) {
        self.0.push(message.rsplit_once("): ").map_or(message, |(_, reason)| reason).into());
    }

    fn ask(&mut self, question: &Question) -> Option<Value> {
        self.0.push(format!("ask {} {:?}", question.call, question.arguments));
        (question.call != "silent()").then_some(true.into())
    }

    fn act(&mut self, action: &Action) {
        self.0.push(format!("{:?}", (action.effect == Effect::Deny, action.call, action.arguments)));
    }
}

/// `trace` is CSV with spaces between the rows. A row `gap` is a lost event; `@5` moves time to five seconds.
fn run_with(spec: &str, trace: &str, joined_late: bool) -> (Vec<String>, Verdict) {
    let spec = Spec::parse(spec).unwrap();
    let [fast, plain] = [Indexing::Fast, Indexing::Plain].map(|indexing| {
        let mut monitor = Monitor::with_options(
            &spec,
            Options { indexing, joined_late, ..Options::default() },
            Transcript::default(),
        );
        for row in trace.split_whitespace() {
            match row.strip_prefix('@') {
                Some(seconds) => _ = monitor.advance_to(Time::parse(seconds.as_bytes()).unwrap()),
                None if row == "gap" => monitor.gap(Some(1)),
                None => {
                    let line = format!("{row},{}", monitor.now());
                    let mut trace = Trace::new(
                        &spec,
                        line.as_bytes(),
                        &TraceOptions { timed: true, ..Format::Csv.into() },
                    )
                    .unwrap();
                    trace
                        .next_batch()
                        .unwrap()
                        .unwrap()
                        .inputs()
                        .for_each(|input: Input| _ = monitor.apply(&input));
                }
            }
        }
        let verdict = monitor.finish(pltrace_monitor::Ending::Complete).verdict;
        (monitor.into_observer().0, verdict)
    });
    assert_eq!(fast, plain);
    fast
}

fn run(spec: &str, trace: &str) -> Vec<String> {
    run_with(spec, trace, false).0
}

fn evaluate(expression: &str) -> String {
    run(&format!("events {{ e(); }} rules {{ e -> log({expression}); }}"), "e")
        .concat()
        .trim_start_matches("1 ")
        .into()
}

#[test]
fn expressions_follow_c_with_exact_numbers() {
    for (expression, value) in [
        ("1 + 2 * 3 - 8 / 3 % 5", "5"),
        ("-7 / 2", "-3"),
        ("1 << 4 | 0x0f & ~3 ^ 1", "29"),
        ("9223372036854775807 + 1", "9223372036854775808"),
        ("18446744073709551615 > -1", "true"),
        ("7 / 2.0", "3.5"),
        ("1 < 2 == true && !(2 <= 1) ? 'a' : 0", "97"),
        ("250ms + 2m", "120.25"),
        ("0.1s + 0.2s == 0.3", "true"),
        (r#""n" + 1 + len("café")"#, "n14"),
        (r#"matches("a12", "^a\d{2}$") && contains("abc", "b") && !endsWith("abc", "b")"#, "true"),
        ("min(3, 4) + max(3, 4) + abs(-2) + int(2.9)", "11"),
        (r#""{{{1 + 1}}} {len(\"ab\")}""#, "{2} 2"),
        ("18446744073709551615 + 1", "a number overflowed"),
        ("1 % 0", "it divided by zero"),
    ] {
        assert_eq!(evaluate(expression), value, "{expression}");
    }
}

#[test]
fn a_fault_stops_only_its_rule_and_makes_the_run_inconclusive() {
    let spec = r#"events { e(n); } rules { e(n) -> log("a"), log(6 / n), log("b"); e(_) -> log("c"); }"#;
    assert_eq!(
        run_with(spec, "e,0", false),
        (["1 a", "it divided by zero", "1 c"].map(String::from).into(), Verdict::Inconclusive)
    );
    assert_eq!(run_with(spec, "other", false).1, Verdict::Inconclusive);
}

#[test]
fn maps_keep_insertion_order_and_reading_adds_no_key() {
    let spec = r#"
        events { put(a, b); drop(a); show(); }
        state { int[][] nested; boolean[] pairs; }
        rules {
          put(a, b) \ nested[b][a] == 0 -> nested[a][b]++, pairs[a, b] := true;
          drop(a) -> delete(nested, a), for (x, y in pairs) { if (x == a) delete(pairs, x, y); };
          show -> log("{nested} {size(pairs)} {(3, 1) in pairs}"), for (k in nested) { nested[k + 10][0] := 1; log(k); };
        }"#;
    let trace = "put,3,1 put,2,5 put,3,1 put,1,9 drop,2 put,2,6 show";
    assert_eq!(run(spec, trace), ["7 {3: {1: 2}, 1: {9: 1}, 2: {6: 1}} 3 true", "7 3", "7 1", "7 2"]);
}

#[test]
fn routines_take_scalars_by_value_and_maps_by_name() {
    let spec = r#"
        events { e(n); }
        state { int total := 1; int[] seen; }
        conditions {
          has(map, wanted) = { for (k in map) { if (k == wanted) return true; } false }
          large(n) = n > 5;
        }
        actions { add(amount, map) = { total += amount; total += amount; map[amount] := total } }
        rules {
          e(n) \ !has(seen, n) -> add(total, seen), log("{total} {seen}");
          e \ large -> violation("large {n}");
        }"#;
    assert_eq!(run(spec, "e,7 e,1"), ["1 3 {1: 3}", "1 large 7"]);
}

#[test]
fn inner_scopes_come_after_all_outer_instances_and_end_with_theirs() {
    let spec = r#"
        events { login(u); open(u, f); any(f); ping(); logout(u); }
        upon (login(u)) {
          state { int files; }
          upon (open(u, f)) {
            rules { open -> files++; ping -> log("file {u} {f} of {files}"); $end -> violation("{f} left open"); }
          }
          upon (any(g)) { rules { any(g) -> log("any {u} {g}"); } }
          rules { ping -> log("user {u}"); logout(u) -> Done; }
        }"#;
    let trace = "open,1,x login,1 login,2 open,2,a open,1,b open,2,c ping any,z logout,2 ping";
    let expected = [
        "7 user 1",
        "7 user 2",
        "7 file 2 a of 2",
        "7 file 1 b of 1",
        "7 file 2 c of 2",
        "8 any 1 z",
        "8 any 2 z",
    ];
    assert_eq!(
        run(spec, trace),
        [&expected[..], &["10 user 1", "10 file 1 b of 1", "10 b left open"]].concat()
    );
}

#[test]
fn a_foreach_starts_for_its_inner_scopes_and_afresh_after_done() {
    let spec = r#"
        events { open(u, f); use(f); quit(u); }
        foreach (u) {
          state { int uses; }
          rules { quit(u) -> Done; }
          upon (open(u, f)) { rules { use(f) -> uses++, log("{u} {uses}"); } }
        }"#;
    assert_eq!(run(spec, "open,1,a use,a use,a quit,1 use,a open,1,a use,a"), ["2 1 1", "3 1 2", "7 1 1"]);
}

#[test]
fn emitted_events_are_first_in_first_out_and_routed_by_key() {
    let spec = r#"
        events { start(k); go(); to(k); all(); }
        rules { go -> emit to(2), emit all, log("go"); }
        upon (start(k)) { rules { to(k) -> log("to {k}"), if (k == 2) emit to(1); all -> log("all {k}"); } }"#;
    assert_eq!(run(spec, "start,1 start,2 go"), ["3 go", "3 to 2", "3 all 1", "3 all 2", "3 to 1"]);
}

#[test]
fn a_runaway_cascade_or_clock_stops_the_monitor() {
    for rules in ["e -> emit e, emit e;", "e -> reset(c); c@0s -> reset(c);"] {
        let (transcript, verdict) =
            run_with(&format!("events {{ e(); }} state {{ clock c; }} rules {{ {rules} }}"), "e @1 e", false);
        assert!(
            matches!(&transcript[..], [warning] if warning.contains("the spec may loop")),
            "{transcript:?}"
        );
        assert_eq!(verdict, Verdict::Inconclusive);
    }
}

#[test]
fn clocks_fire_once_at_their_deadline_and_reach_inner_scopes() {
    let spec = r#"
        events { go(); halt(); open(f); }
        state { clock c; }
        rules { go -> reset(c); halt -> stop(c), log(elapsed(c)); c@1s -> log("one {$time}"); c@1500ms -> reset(c); }
        upon (open(f)) { rules { c@1s -> log(f); } }"#;
    assert_eq!(
        run(spec, "halt go open,a go @2.7 halt @9 halt"),
        ["1 0", "4 one 1", "4 a", "4 one 2.5", "4 a", "5 1.2", "6 1.2"]
    );
}

#[test]
fn an_automaton_takes_one_transition_even_through_different_keys() {
    let spec = r#"
        events { link(a, b); touch(x); }
        upon (link(a, b)) {
          automaton m {
            start idle; bad twice; accepting done;
            idle -> once [touch(a)];  idle -> done [touch(b)];
            once -> twice [touch(b) \ \ log("{a} {b}")];
          }
        }"#;
    assert_eq!(
        run(spec, "link,1,1 link,2,1 touch,1 touch,2 touch,1"),
        ["5 touch in state once leads to twice", "5 1 1"]
    );
}

#[test]
fn slices_inherit_the_past_but_do_not_report_it() {
    let spec = r#"
        events { left(a); right(b); }
        foreach (a, b) { state { int lefts; } rules { left(a) -> lefts++, log("L {a} {b} {lefts}"); right(b) -> log("R {a} {b} {lefts}"); } }"#;
    let expected = ["4 R 1 x 2", "4 R 2 x 1", "5 R 1 y 2", "5 R 2 y 1", "6 L 2 x 2", "6 L 2 y 2"];
    assert_eq!(run(spec, "left,1 left,2 left,1 right,x right,y left,2"), expected);
}

#[test]
fn a_slice_whose_state_depends_on_a_later_key_is_replayed() {
    let spec = r#"
        events { mark(a); ask(b); }
        foreach (a, b) { state { int hits; } rules { mark(a) \ a < b -> hits++; ask(b) -> log("{a} {b} {hits}"); } }"#;
    assert_eq!(run(spec, "mark,1 mark,5 mark,1 ask,3"), ["4 1 3 2", "4 5 3 0"]);
    assert!(Spec::parse(spec).unwrap().warnings()[0].message.contains("keeps the whole trace"));
}

#[test]
fn slicing_keeps_the_objects_rather_than_their_product() {
    let spec = Spec::parse(include_str!("../../specs/access-control.plv")).unwrap();
    let mut monitor = Monitor::new(&spec, Vec::new());
    for id in 0..1000 {
        monitor.send("login", &[id.into()]).unwrap();
        monitor.send("open", &[id.into()]).unwrap();
        (0..=id.min(20)).for_each(|user| monitor.send("access", &[user.into(), id.into()]).unwrap());
    }
    assert!(monitor.observer().is_empty() && monitor.live_instances() < 6000, "{}", monitor.live_instances());
}

#[test]
fn a_foreach_forgets_instances_that_are_back_in_their_first_state() {
    let spec = Spec::parse(
        "events { open(f); close(f); } foreach (f) { state { boolean o; } rules { open -> o := true; close -> o := false; } }",
    );
    let mut monitor = Monitor::new(&spec.unwrap(), Vec::new());
    for file in 0..300_000 {
        ["open", "close"].into_iter().for_each(|event| monitor.send(event, &[file.into()]).unwrap());
    }
    assert!(monitor.live_instances() < 100_000, "{}", monitor.live_instances());
}

#[test]
fn after_a_gap_only_what_it_cannot_explain_accuses() {
    let spec = r#"
        events { open(k); bad(k); e(n); }
        state { int x; }
        rules { e(n) \ n < 0 -> violation("stateless"); e(_) \ x == 0 -> violation("file"), deny(); }
        upon (open(k)) { rules { bad(k) -> violation("upon {k}"); } }"#;
    let expected = ["3 suspect upon 1", "4 upon 2", "5 stateless", "5 suspect file"];
    assert_eq!(run(spec, "open,1 gap open,2 bad,1 bad,2 e,-1"), expected);
}

#[test]
fn what_a_suspect_rule_starts_is_suspect_too() {
    let spec = r#"
        events { stop(); ask(k); refused(k); use(k); }
        state { boolean isStopped; }
        rules { stop -> isStopped := true; ask(k) \ isStopped -> emit refused(k); }
        upon (refused(k)) { rules { use(k) -> violation("used {k}"); } }"#;
    assert_eq!(run(spec, "stop ask,1 use,1"), ["3 used 1"]);
    assert_eq!(run(spec, "stop gap ask,1 use,1"), ["3 suspect used 1"]);
}

#[test]
fn joining_late_doubts_state_until_an_event_writes_it() {
    let late = |spec: &str, trace| {
        run_with(&format!("events {{ open(f); close(f); write(f); }} {spec}"), trace, true).0
    };
    let trace = "write,1 open,1 close,1 write,1 write,2";
    let expected = ["1 suspect 1", "4 1", "5 suspect 2"];
    assert_eq!(
        late(
            r"foreach (f) { state { boolean o; } rules { open -> o := true; close -> o := false; write \ !o -> violation(f); } }",
            trace
        ),
        expected
    );
    assert_eq!(
        late(
            r"state { boolean[] o; } rules { open -> o[f] := true; close -> delete(o, f); write \ !o[f] -> violation(f); }",
            trace
        ),
        expected
    );
    // Counting up from an unknown start is a lower bound, but counting both ways shows nothing.
    assert_eq!(
        late(r"state { int n; } rules { write -> n++; write \ n > 2 -> violation(n); }", trace),
        ["5 3"]
    );
    assert_eq!(
        late(
            r"state { int n; } rules { open -> n++; close -> n--; close \ n < 0 -> violation(n); }",
            "close,1"
        ),
        ["1 suspect -1"]
    );
    let automaton = "foreach (f) { automaton m { start shut; bad broken; shut -> broken [write]; broken -> broken [write]; } }";
    assert!(late(automaton, "write,1 write,1").iter().all(|line| line.contains("suspect")));
}

#[test]
fn a_rule_pauses_for_the_system_side_only_when_it_must() {
    let spec = r#"
        events { pay(user, int sum); }
        conditions { systemSide@store { risky(user) = user.isGreylisted(); mute = silent(); } }
        actions { systemSide { freeze(user) = { Bank.freeze(user); } } }
        rules {
          pay(user, sum) \ sum > 100 && risky(user) -> violation("{sum}"), deny(false), freeze(user);
          pay(_, 0) \ mute -> violation("never");
        }"#;
    let expected = [
        "ask user.isGreylisted() [Int(2)]",
        "2 500",
        "(true, None, [Boolean(false)])",
        r#"(false, Some("Bank.freeze(user)"), [Int(2)])"#,
        "ask silent() []",
        "a value could not be read: its call gave no answer",
    ];
    assert_eq!(run(spec, "pay,1,5 pay,2,500 pay,3,0"), expected);
}

#[test]
fn every_spelling_of_the_language_parses() {
    let spec = r#"
        /* Event names are never reserved. */
        events { event(start); async event@a rules = { shop.Account a.pay(String, ...) uponThrowing(e) } | { send {ok, X} } event state() }
        events { event(start) }
        upon event(k) { state { remoteSide { integer n = 1, m; } } rules { state \ true -> n++ } }
        upon { event(k) } { conditions { systemSide@a threadSafe { ok(k) = c { return k == '}'; } } } rules { event(k)->log("{k}"); } }
        conditions { systemSide { old(u) = { Query q = em.create(u); return q.size() > 2; } } }
        events { q(x) = { usdt pg:query__start(x) }; l(x) = { at "mail.c":120 } where { x := (long) n } when (x > 0); }"#;
    assert_eq!(run(spec, "event,4"), ["1 4"]);
}

#[test]
fn imports_are_taken_once_from_the_importing_file() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("lib")).unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write("lib/events.plv", "\u{feff}import \"rule.plv\";\r\nevents { e(); }\r\n");
    write("lib/rule.plv", "import \"events.plv\"; import \"../main.plv\";\nrules { e -> violation(); }");
    write("main.plv", r#"import "lib/events.plv"; import "lib/rule.plv";"#);
    let mut monitor = Monitor::new(&Spec::load(folder.path().join("main.plv")).unwrap(), Vec::new());
    monitor.send("e", &[]).unwrap();
    assert!(matches!(&monitor.observer()[..], [only] if only.rule.ends_with("lib/rule.plv:2")));
}
