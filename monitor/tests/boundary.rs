//! Seeded random specs with system-side calls, in which neither a shortcut nor overtaking may change what happens.

use fastrand::Rng;
use pltrace_monitor::{
    Action, Claims, Dependencies, Effect, Event, Monitor, Observer, Pending, Question, Spec, Stamp, Value,
    Violation,
};

const SEEDS: u64 = 3000;

fn pick(random: &mut Rng, choices: &[&str]) -> String {
    choices[random.usize(..choices.len())].into()
}

fn rules(random: &mut Rng, key: &str, own: &str) -> String {
    let rule = |_| {
        let tests = [
            "odd(v)",
            "odd(v)",
            "!odd(v + 1)",
            "v > 1",
            "weight(v) < 1",
            "6 / v > 2",
            "total > 1",
            "OWN < 2",
        ];
        let [first, second] = [(); 2].map(|()| pick(random, &tests));
        let condition = pick(random, &["true", "FIRST", "FIRST", "FIRST && SECOND", "FIRST || SECOND"]);
        let actions = [
            "deny(1)",
            "deny(v)",
            "touch(v)",
            "touch(v)",
            "OWN++",
            "total++",
            "OWN := 6 / v",
            "emit note(v)",
            "violation(\"{v}\")",
            "violation(\"{OWN}\")",
        ];
        let mut actions = Vec::from_iter((0..random.u8(1..3)).map(|_| pick(random, &actions)));
        actions.extend((key == "k" && random.u8(..6) == 0).then(|| "Done".into()));
        let (event, key) = (
            pick(random, &["a", "a", "b"]),
            if key == "_" { pick(random, &["_", "_", "1"]) } else { key.into() },
        );
        let rule = format!("{event}({key}, v) \\ {condition} -> {};", actions.join(", "));
        rule.replace("FIRST", &first).replace("SECOND", &second).replace("OWN", own)
    };
    format!("state {{ int {own}; }} rules {{ {} }}\n", String::from_iter((0..2).map(rule)))
}

fn spec(random: &mut Rng) -> (Spec, String) {
    let mut text = String::from(
        "events { a(p, q); b(p, q); note(n); } state { int total; }
         conditions { systemSide { odd(n) = { is_odd(n) } weight(n) = { weigh(n) } } }
         actions { systemSide { touch(n) = { poke(n) } } }
         rules { note(3) -> violation(); }\n",
    );
    for number in 0..random.u8(1..3) {
        let own = format!("own{number}");
        text += &match random.u8(..5) {
            0 | 1 => rules(random, "_", &own),
            2 | 3 => format!("foreach (k) {{ {} }}", rules(random, "k", &own)),
            _ => format!("upon (b(k, _)) {{ {} }}", rules(random, "k", &own)),
        };
    }
    (Spec::parse(&text).unwrap(), text)
}

fn events(random: &mut Rng) -> Vec<(&'static str, [Value; 2])> {
    (0..40)
        .map(|_| (["a", "b"][random.usize(..2)], [random.i64(0..3).into(), random.i64(0..4).into()]))
        .collect()
}

fn answer(arguments: &[Value]) -> Value {
    ((arguments[0].as_int().unwrap() % 2) as i64).into()
}

#[derive(Default)]
struct Witness {
    effects: Vec<(Effect, Vec<Value>)>,
    violations: Vec<String>,
}

impl Observer for Witness {
    fn violation(&mut self, Violation { rule, message, instance, history, .. }: &Violation) {
        self.violations
            .push(format!("{rule} {message} {instance:?} {:?}", history.last().map(|past| past.stamp.tid)));
    }

    fn ask(&mut self, question: &Question) -> Option<Value> {
        self.effects.push((Effect::Call(question.number), question.arguments.into()));
        Some(answer(question.arguments))
    }

    fn act(&mut self, action: &Action) {
        self.effects.push((action.effect, action.arguments.into()));
    }
}

#[test]
fn a_shortcut_does_what_the_monitor_would() {
    let (mut whole, mut partial) = (0, 0);
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let (spec, text) = spec(random);
        let mut monitor = Monitor::new(&spec, Witness::default());
        for (name, arguments) in events(random) {
            (random.u8(..30) == 0).then(|| monitor.gap(Some(1)));
            monitor.send(name, &arguments).unwrap();
            let (wanted, mut done) = (std::mem::take(&mut monitor.observer_mut().effects), Vec::new());
            let Some(shortcut) = &spec.event(name).unwrap().shortcut else { continue };
            let goes_on = shortcut.take(&arguments, &mut |effect, arguments| {
                done.push((effect, arguments.to_vec()));
                Some(answer(arguments))
            });
            // A question may turn out to have been needless.
            let is_question =
                |effect| matches!(effect, Effect::Call(call) if spec.call(call).result.is_some());
            done.retain(|made| !is_question(made.0) || wanted.contains(made));
            assert!(
                if goes_on { done == wanted } else { wanted.starts_with(&done) },
                "seed {seed}: {name}{arguments:?}\n{text}"
            );
            *(if goes_on { &mut whole } else { &mut partial }) += u64::from(!done.is_empty());
        }
    }
    assert!(whole > SEEDS && partial > SEEDS, "{whole} and {partial}");
}

#[test]
fn events_whose_claims_do_not_conflict_can_overtake() {
    let mut overtaken = 0;
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let ((spec, text), events) = (spec(random), events(random));
        let event = |position: usize| Event {
            id: spec.event(events[position].0).unwrap().id,
            arguments: &events[position].1,
            stamp: Stamp { tid: position as u32, ..Stamp::default() },
        };
        let ([mut in_order, mut monitor], dependencies) =
            ([(); 2].map(|()| Monitor::new(&spec, Witness::default())), Dependencies::of(&spec));
        let mut waiting: Vec<(Claims, Pending)> = Vec::new();
        let resume = |waiting: &mut Vec<(Claims, Pending)>,
                      monitor: &mut Monitor<Witness>,
                      random: &mut Rng| {
            let (claims, pending) = waiting.swap_remove(random.usize(..waiting.len()));
            let value = answer(pending.question(&spec).arguments);
            waiting.extend(monitor.resume(pending, Some(value)).unwrap().map(|pending| (claims, pending)));
        };
        for event in (0..events.len()).map(event) {
            in_order.feed(&event).unwrap();
            let claims = dependencies.of_event(&event);
            while waiting.iter().any(|(held, _)| held.conflict(&claims)) {
                resume(&mut waiting, &mut monitor, random);
            }
            overtaken += u64::from(!waiting.is_empty());
            waiting.extend(monitor.begin(&event).unwrap().map(|pending| (claims, pending)));
        }
        while !waiting.is_empty() {
            resume(&mut waiting, &mut monitor, random);
        }
        let [wanted, found] = [in_order, monitor].map(|monitor| {
            let mut violations = monitor.into_observer().violations;
            violations.sort();
            violations
        });
        assert_eq!(found, wanted, "seed {seed}:\n{text}");
    }
    assert!(overtaken > 5 * SEEDS, "{overtaken}");
}
