//! What a wrong spec is told.

use pltrace_monitor::{Spec, SpecError};

/// Each mistake as `text at the caret: message (help)`.
fn mistakes(spec: &str) -> Vec<String> {
    let (sources, diagnostics) = match Spec::parse(spec) {
        Err(SpecError::Mistakes { sources, diagnostics }) => (sources, diagnostics),
        other => other.map(|spec| (spec.sources().clone(), spec.warnings().to_vec())).unwrap(),
    };
    assert_eq!(sources.render(&diagnostics, false).matches("-->").count(), diagnostics.len());
    let describe = |mistake: pltrace_monitor::Diagnostic| {
        format!("{}: {} ({})", sources.text(mistake.span), mistake.message, mistake.help.unwrap_or_default())
    };
    diagnostics.into_iter().map(describe).collect()
}

#[test]
fn each_mistake_has_its_place_and_a_way_out() {
    let prelude = "events { open(int file, string mode); close(file); } state { int count; boolean[] seen; clock timer; }";
    for (spec, expected) in [
        ("rules { opne(f, _) -> Done; }", "opne: event `opne` is not declared (did you mean `open`?)"),
        (
            "rules { open(f) -> Done; }",
            "open(f): `open` has 2 parameters, but this gives 1 (it is declared as `open(file, mode)`",
        ),
        ("rules { close -> cuont++; }", "cuont: `cuont` is not declared (did you mean `count`?)"),
        (
            "rules { close -> violaton(\"x\"); }",
            "violaton: there is no action named `violaton` (did you mean `violation`?)",
        ),
        ("rules { close -> log(\"a {fiel} b\"); }", "fiel: `fiel` is not declared (did you mean `file`?)"),
        ("rules { close -> count = 1; }", "=: expected `:=`, found `=` (assignment is written `:=`)"),
        ("rules { close -> count == 1; }", "count == 1: this does nothing (to assign, write `:=`)"),
        ("rules { close \\ count = 1 -> Done; }", "=: expected `->`, found `=` (compare with `==`"),
        (
            "rules { close \\ seen[1]->Done; }",
            ";: expected `->`, found `;` (`->` with no space around it reads a field",
        ),
        ("rules { open -> count := mode; }", "mode: expected an int, but this is a string"),
        (
            "rules { open -> count := $time; }",
            "$time: expected an int, but this is a float (times are floats too",
        ),
        ("rules { open \\ mode == 1 -> Done; }", "mode == 1: a string and an int never match"),
        ("rules { open \\ seen -> Done; }", "seen: expected a single value, but this is a map (`boolean[]`)"),
        (
            "rules { open \\ timer > 1s -> Done; }",
            "timer: expected a single value, but this is a clock (read a clock with `elapsed(clock)`)",
        ),
        ("rules { open -> file := 1; }", "file: `file` cannot be assigned to"),
        ("rules { count@1s -> Done; }", "count: expected a clock, but this is an int"),
        ("rules { timer@5sec -> Done; }", "5sec: `5sec` is not a number or a duration"),
        ("rules { timer@1s -> deny(); }", "deny: `deny` needs a call that waits"),
        (
            "rules { open \\ matches(mode, \"(\") -> Done; }",
            "\"(\": this is not a regular expression (unclosed group)",
        ),
        (
            "rules { open \\ file == 0644 -> Done; }",
            "0644: `0644` could be octal or decimal (write `0o644` or `644`)",
        ),
        ("rules { open -> log(“x”); }", "“: expected a value, found `“` (use a straight quote"),
        ("rules { open -> Done; ", "{: this `{` is never closed"),
        ("rule { open -> Done; }", "rule: `rule` is not a kind of block (did you mean `rules`?)"),
        ("/* open", "/*: this comment never ends"),
        ("state { bool flag; }", "bool: `bool` is not a type (did you mean `boolean`?)"),
        ("state { int count; }", "count: `count` is already declared in this scope"),
        ("events { close(f); }", "close: `close` is declared differently at spec:1"),
        (
            "events { e(size) = { f(sise) } }",
            "size: the pattern gives `size` no value (did you mean `sise`?)",
        ),
        ("conditions { a = a; }", "a: `a` uses itself"),
        ("conditions { a = { count++; true } }", "count: a condition cannot change state"),
        (
            "upon (open(k, m)) { rules { open(m, _) -> Done; } }",
            "m: `m` is a string, but this parameter is an int",
        ),
        (
            "foreach (f, g) { rules { open(f, g) -> log(1); close(f) -> Done; } }",
            "Done: `Done` is not allowed in a `foreach` where an event omits a key (`close(f)` at spec:2",
        ),
        (
            "foreach (f, g) { rules { open(f, g) -> count++; close(f) -> log(1); } }",
            "count: a write to outer state is not allowed",
        ),
        ("foreach (f, g) { rules { close(f) -> log(1); } }", "g: no rule names the key `g`"),
        ("automaton m { a -> a [close]; }", "m: this automaton has no start state"),
        (
            "automaton m { start idle; accepting done; idle -> done [close]; idel -> done [open]; }",
            "idel: no transition leads to `idel` (did you mean `idle`?)",
        ),
        (
            "events { event@a p(object o); event@b q(object o); } upon (p(o)) { rules { q(o) -> Done; } }",
            "o: key `o` is an object of `a`",
        ),
        (
            "upon (open(handle, _)) { rules { close(handel) -> Done; } }",
            "handel: `handel` is not a key, so this rule goes to every `handle`",
        ),
        (
            "events { e(count); } rules { e -> log(count); }",
            "e: the event's parameter `count` hides the variable",
        ),
        ("import \"no-such.plv\";", "\"no-such.plv\": cannot import no-such.plv"),
    ] {
        let found = mistakes(&format!("{prelude}\n{spec}"));
        assert!(matches!(&found[..], [only] if only.starts_with(expected)), "{spec}\n{found:#?}");
    }
}

#[test]
fn all_mistakes_come_at_once_and_none_follows_from_another() {
    let spec = r#"
        events { open(f) = f(x); close(f); }
        state { int count
                strng name; }
        rules {
          open(f) -> count++;
          close(f) -> name := 1, total++;
          close(f) count++;
          close(f, g) -> Done;
        }"#;
    let places: Vec<_> =
        mistakes(spec).iter().map(|mistake| mistake.split(':').next().unwrap().to_owned()).collect();
    assert_eq!(places, ["f", "count", "strng", "total", "count", "close(f, g)"]);
}

#[test]
fn a_spec_past_a_limit_is_refused() {
    let rule = |condition: String| format!("events {{ e(); }} rules {{ e \\ {condition} -> Done; }}");
    let doubling: String = (1..40).map(|n| format!("c{n} = c{0} && c{0};", n - 1)).collect();
    for (spec, expected) in [
        (rule("(".repeat(100_000)), "nests more than"),
        (rule("!".repeat(100_000) + "true"), "nests more than"),
        (rule("1 + ".repeat(100_000) + "1"), "nests more than"),
        ("foreach () {".repeat(10_000), "nest more than"),
        (format!("conditions {{ c0 = true; {doubling} }}"), "more than 2000000 parts"),
        (" ".repeat(5 << 20), "at most 4 MiB"),
    ] {
        assert!(mistakes(&spec).iter().any(|mistake| mistake.contains(expected)), "{expected}");
    }
    assert_eq!(mistakes(&rule("(".repeat(190) + &"1 + ".repeat(190) + "1" + &")".repeat(190))), [""; 0]);
}

#[test]
fn a_damaged_spec_never_panics() {
    let spec = concat!(
        include_str!("../../specs/mail.plv"),
        include_str!("../../specs/unsafe-map-iterator.plv"),
        include_str!("../../specs/fraud.plv")
    );
    let pieces = [
        "{", "}", "(", ")", "[", "]", ";", ",", "\"", "\\", "->", "@", "é", "_", "$end", "if", "in", "*",
        ".", "=", "|", "'",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let refused = (0..3000).filter(|_| {
        let mut damaged = spec.to_owned();
        for _ in 0..random.usize(1..4) {
            let start = damaged.floor_char_boundary(random.usize(..damaged.len()));
            damaged.replace_range(
                start..damaged.floor_char_boundary(start + random.usize(..12)),
                pieces[random.usize(..pieces.len())],
            );
        }
        Spec::parse(&damaged).map_err(|error| error.to_string()).is_err()
    });
    assert!(refused.count() > 1500);
}
