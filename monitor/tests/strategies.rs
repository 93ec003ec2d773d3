//! Seeded random specs and traces, on which the fast strategy must agree with the plain one, whether it takes
//! events one by one or in batches.

use std::io::Read;

use fastrand::Rng;
use pltrace_monitor::trace::{Format, Trace};
use pltrace_monitor::{
    Closeness, Ending, Event, Indexing, Monitor, Options, Spec, Stamp, Time, Value, Violation,
};

const DECLARATIONS: &str = "events { a(p); b(p); c(p, q); d(p, q); e(p, q, r); f(); note(n); }\n";
const EVENTS: [(&str, usize); 6] = [("a", 1), ("b", 1), ("c", 2), ("d", 2), ("e", 3), ("f", 0)];

struct Generator {
    random: Rng,
    names: usize,
    /// One scope with few rules, so that most events take the short ways.
    is_sparse: bool,
    /// The arguments are objects, which cannot be compared with numbers.
    has_objects: bool,
}

/// What a rule may refer to, and whether it may reach outside its instance.
#[derive(Clone, Default)]
struct Context {
    keys: Vec<String>,
    /// The keys that every event must name.
    required: Vec<String>,
    /// The numbers of the visible sets of variables. The last is the scope's own.
    variables: Vec<usize>,
    is_sliced: bool,
    /// The rule calls one of its event's arguments `v`.
    names_argument: bool,
}

impl Generator {
    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())].clone()
    }

    fn event(&mut self, context: &Context) -> String {
        let fitting: Vec<_> =
            EVENTS.into_iter().filter(|&(_, arity)| arity >= context.required.len()).collect();
        let (name, arity) = self.pick(&fitting);
        let mut arguments = context.required.clone();
        while arguments.len() < arity {
            arguments.push(match self.random.u8(..10) {
                0..7 if !context.keys.is_empty() => self.pick(&context.keys),
                7 if !self.has_objects => self.random.u8(..2).to_string(),
                _ => "_".into(),
            });
        }
        self.random.shuffle(&mut arguments);
        if let Some(unnamed) =
            arguments.iter_mut().find(|argument| *argument == "_" && context.names_argument)
        {
            *unnamed = "v".into();
        }
        format!("{name}({})", arguments.join(", "))
    }

    fn trigger(&mut self, context: &Context) -> String {
        match self.random.u8(..14) {
            0 => "$end".into(),
            1 | 2 => format!("t{}@{}s", self.pick(&context.variables), self.random.u8(1..4)),
            _ => self.event(context),
        }
    }

    fn value(&mut self, context: &Context) -> String {
        match self.random.u8(..10) {
            0 if !context.keys.is_empty() && !self.has_objects => self.pick(&context.keys),
            3..6 if context.names_argument && !self.has_objects => {
                self.pick(&["v".into(), format!("m{}[v]", context.variables[context.variables.len() - 1])])
            }
            1 => format!("size(m{})", self.pick(&context.variables)),
            2 => format!("m{}[{}]", self.pick(&context.variables), self.random.u8(..2)),
            3..7 => format!("{}{}", self.pick(&["x", "y"]), context.variables[context.variables.len() - 1]),
            7 => format!("x{}", self.pick(&context.variables)),
            _ => self.random.u8(..3).to_string(),
        }
    }

    fn condition(&mut self, context: &Context) -> String {
        let mut test = || {
            format!("{} {} {}", self.value(context), self.pick(&["==", "!=", "<", ">="]), self.value(context))
        };
        let (first, second) = (test(), test());
        self.pick(&[
            "true".into(),
            first.clone(),
            format!("{first} && {second}"),
            format!("{first} || {second}"),
        ])
    }

    fn action(&mut self, context: &Context) -> String {
        let own = context.variables[context.variables.len() - 1];
        let written = if context.is_sliced { own } else { self.pick(&[own, own, context.variables[0]]) };
        match self.random.u8(..14) {
            0..3 => format!("violation(\"{{{}}}\")", self.value(context)),
            3 => format!("{}{written}++", self.pick(&["x", "y"])),
            4 => format!("m{written}[{}] := {}", self.value(context), self.value(context)),
            5 => format!("delete(m{written}, {})", self.value(context)),
            6 | 7 => format!("{}(t{written})", self.pick(&["reset", "reset", "stop"])),
            8 if !context.is_sliced && own > 1 => "Done".into(),
            9 if !context.is_sliced => format!("emit note({})", self.value(context)),
            10 => format!("x{written} := {} {} y{own}", self.value(context), self.pick(&["+", "-"])),
            _ => format!("{}{written} := {}", self.pick(&["x", "y"]), self.value(context)),
        }
    }

    fn automaton(&mut self, context: &Context) -> String {
        let mut transition = || {
            let condition = if self.random.u8(..4) == 0 { self.condition(context) } else { "true".into() };
            format!(
                "s{} -> s{} [{} \\ {condition}];",
                self.random.u8(..3),
                self.random.u8(..4),
                self.event(context)
            )
        };
        format!("automaton m {{ start s0; bad s3; {} }}\n", (0..6).map(|_| transition()).collect::<String>())
    }

    fn body(&mut self, mut context: Context, depth: u8) -> String {
        self.names += 1;
        let number = self.names;
        context.variables.push(number);
        let mut text =
            format!("state {{ int x{number}; int y{number}; int[] m{number}; clock t{number}; }}\n");
        if self.is_sparse && depth == 0 {
            return text + &self.scope(context, 1);
        }
        for _ in 0..if self.is_sparse { self.random.u8(..4) } else { self.random.u8(1..6) } {
            let trigger = self.trigger(&Context { names_argument: true, ..context.clone() });
            let context = Context { names_argument: trigger.contains('v'), ..context.clone() };
            let actions: Vec<_> = (0..self.random.u8(1..3)).map(|_| self.action(&context)).collect();
            text += &format!(
                "rules {{ {trigger} \\ {} -> {}; }}\n",
                self.condition(&context),
                actions.join(", ")
            );
        }
        if self.random.bool() {
            text += &self.automaton(&context);
        }
        if !context.is_sliced && context.required.is_empty() && (!self.has_objects || self.random.bool()) {
            text += &format!("rules {{ note(n) \\ n == {} -> violation(n); }}\n", self.value(&context));
        }
        for _ in 0..if context.is_sliced || self.is_sparse || depth == 2 {
            0
        } else {
            self.random.u8(1 - depth..3 - depth)
        } {
            text += &self.scope(context.clone(), depth + 1);
        }
        text
    }

    fn scope(&mut self, mut context: Context, depth: u8) -> String {
        let room = 3 - context.required.len();
        let own: Vec<_> =
            (0..self.random.usize(1..4).min(room)).map(|key| format!("k{depth}_{key}")).collect();
        context.keys.extend(own.clone());
        let head = match self.random.u8(..4) {
            0 => format!(
                "upon ({})",
                self.event(&Context { required: [&context.required[..], &own].concat(), ..context.clone() })
            ),
            kind => {
                context.is_sliced = kind > 1;
                context.required.extend(own.iter().filter(|_| kind == 1).cloned());
                format!("foreach ({})", own.join(", "))
            }
        };
        format!("{head} {{\n{}}}\n", self.body(context, depth))
    }
}

/// JSON Lines in parts, each of which becomes a batch.
fn trace(seed: u64) -> Vec<String> {
    let mut random = Rng::with_seed(seed);
    // Only with many values do lists grow long enough for rows to rest.
    let values = if seed % 16 == 3 { 7 } else { random.i32(2..5) };
    let mut line = |step: i32| {
        // Time mostly moves on, and now and then steps back.
        let time = 1 + step / 3 - i32::from(random.u8(..20) == 0);
        let gap = if random.u8(..200) == 0 { "{\"$gap\":1}\n" } else { "" };
        let (name, arity) = EVENTS[random.usize(..EVENTS.len())];
        let fields =
            ["p", "q", "r"][..arity].iter().map(|name| format!(r#","{name}":{}"#, random.i32(0..values)));
        format!(r#"{gap}{{"event":"{name}","time":{time}{}}}"#, fields.collect::<String>()) + "\n"
    };
    (0..10).map(|part| (0..8).map(|step| line(8 * part + step)).collect()).collect()
}

/// The same events about a few objects at a time, each of which is replaced when it dies.
fn trace_with_deaths(seed: u64) -> Vec<String> {
    let (mut random, mut living, mut born) = (Rng::with_seed(seed), [1, 2, 3], 3);
    let object =
        |address: i32| format!(r#"{{"$object":{{"address":{address},"pid":1,"host":0,"epoch":0}}}}"#);
    let mut line = |step: i32| {
        if random.u8(..6) == 0 {
            born += 1;
            return format!(
                "{{\"$died\":{}}}\n",
                object(std::mem::replace(&mut living[random.usize(..3)], born))
            );
        }
        let (name, arity) = EVENTS[random.usize(..EVENTS.len())];
        let fields = ["p", "q", "r"][..arity]
            .iter()
            .map(|name| format!(r#","{name}":{}"#, object(living[random.usize(..3)])));
        format!(r#"{{"event":"{name}","time":{}{}}}"#, 1 + step / 3, fields.collect::<String>()) + "\n"
    };
    (0..10).map(|part| (0..8).map(|step| line(8 * part + step)).collect()).collect()
}

/// With the instances that were left.
fn violations(
    spec: &Spec,
    options: Options,
    in_batches: bool,
    parts: Vec<String>,
) -> (Vec<Violation>, usize) {
    let chain = |all: Box<dyn Read>, part| Box::new(all.chain(std::io::Cursor::new(part))) as Box<dyn Read>;
    let reader = parts.into_iter().fold(Box::new(std::io::empty()) as _, chain);
    let mut trace = Trace::new(spec, reader, &Format::JsonLines.into()).unwrap();
    let mut monitor = Monitor::with_options(spec, options, Vec::new());
    while let Some(batch) = trace.next_batch().unwrap() {
        match in_batches {
            true => monitor.apply_batch(batch).unwrap(),
            false => batch.inputs().for_each(|input| monitor.apply(&input).unwrap()),
        }
    }
    let left = monitor.live_instances();
    monitor.finish(Ending::Complete);
    (monitor.into_observer(), left)
}

fn assert_agree(left: &[Violation], right: &[Violation], with_history: bool, case: &str) {
    let describe =
        |Violation { rule, index, time, instance, message, is_suspect, history, .. }: &Violation| {
            let history = history.iter().filter(|_| with_history).collect::<Vec<_>>();
            format!("{index} {time} {rule} {instance:?} {message} {is_suspect} {history:?}")
        };
    let difference =
        left.iter().map(describe).zip(right.iter().map(describe)).find(|(left, right)| left != right);
    assert_eq!((difference, left.len()), (None, right.len()), "{case}");
}

#[test]
fn the_strategies_agree() {
    let seeds = std::env::var("PLTRACE_SEEDS").map_or(6000, |seeds| seeds.parse().unwrap());
    let (mut telling, mut shared) = (0, 0);
    for seed in 0..seeds {
        let text = DECLARATIONS.to_owned()
            + &Generator {
                random: Rng::with_seed(seed),
                names: 0,
                is_sparse: seed % 3 > 0,
                has_objects: false,
            }
            .body(Context::default(), 0);
        // A random `foreach` may leave a key unused.
        let Ok(spec) = Spec::parse(&text) else { continue };
        let options = Options { joined_late: seed % 4 == 0, ..Options::default() };
        let (fast, case) =
            (violations(&spec, options, false, trace(seed)).0, format!("seed {seed}:\n{text}"));
        assert_agree(&fast, &violations(&spec, options, true, trace(seed)).0, true, &case);
        // The plain strategy shows an instance even the events that cannot affect it, so its histories differ.
        let plain = violations(&spec, Options { indexing: Indexing::Plain, ..options }, false, trace(seed)).0;
        assert_agree(&fast, &plain, false, &case);
        telling += u64::from(!fast.is_empty());
        shared += u64::from(spec.warnings().iter().all(|warning| !warning.message.contains("whole trace")));
    }
    assert!(telling > seeds / 4 && shared > seeds / 2, "{telling} and {shared} of {seeds}");
}

#[test]
fn a_monitor_goes_on_from_a_checkpoint_as_if_it_had_never_stopped() {
    let mut telling = 0;
    for seed in 0..2000 {
        let has_objects = seed % 5 == 0;
        let mut generator =
            Generator { random: Rng::with_seed(seed), names: 0, is_sparse: seed % 3 > 0, has_objects };
        let text = DECLARATIONS.to_owned() + &generator.body(Context::default(), 0);
        let Ok(spec) = Spec::parse(&text) else { continue };
        let options = Options { joined_late: seed % 4 == 0, ..Options::default() };
        let parts = if has_objects { trace_with_deaths(seed) } else { trace(seed) };
        let (whole, mut monitor) = (parts.concat(), Monitor::with_options(&spec, options, Vec::new()));
        let mut trace = Trace::new(&spec, whole.as_bytes(), &Format::JsonLines.into()).unwrap();
        while let Some(batch) = trace.next_batch().unwrap() {
            for input in batch.inputs() {
                monitor.apply(&input).unwrap();
                if generator.random.u8(..10) == 0 {
                    let saved = monitor.checkpoint();
                    monitor = Monitor::with_options(&spec, options, monitor.into_observer());
                    monitor.restore(&saved).unwrap();
                }
            }
        }
        monitor.finish(Ending::Complete);
        assert_agree(
            monitor.observer(),
            &violations(&spec, options, false, parts).0,
            false,
            &format!("seed {seed}:\n{text}"),
        );
        telling += u64::from(!monitor.observer().is_empty());
    }
    assert!(telling > 500, "{telling}");
}

/// Each event comes from one of two hosts, whose clocks differ. Whatever is then reported for sure must be true.
#[test]
fn a_skew_within_the_bound_causes_no_false_violation() {
    const BOUND: i64 = 250_000_000;
    let (mut sure, mut spared) = (0, 0);
    for seed in 0..std::env::var("PLTRACE_SEEDS").map_or(4000, |seeds| seeds.parse().unwrap()) {
        let mut generator =
            Generator { random: Rng::with_seed(seed), names: 0, is_sparse: true, has_objects: false };
        let text = DECLARATIONS.to_owned() + &generator.body(Context::default(), 0);
        let Some(spec) =
            Spec::parse(&text).ok().filter(|_| !text.contains("elapsed") && !text.contains("$time"))
        else {
            continue;
        };
        let (random, mut nanos) = (&mut generator.random, BOUND);
        let events = Vec::from_iter((0..40).map(|_| {
            nanos += random.i64(1..1000) * 1_000_003;
            let (name, arity) = EVENTS[random.usize(..EVENTS.len())];
            (
                nanos,
                random.u16(..2),
                spec.event(name).unwrap().id,
                Vec::from_iter((0..arity).map(|_| Value::Int(random.i64(0..4)))),
            )
        }));
        let run =
            |skew: i64, is_wary: bool| {
                let stamped = events.iter().map(|(nanos, host, id, arguments)| {
                    let stamp =
                        Stamp { time: Time::from_nanos(nanos + skew * i64::from(*host)), ..Stamp::default() };
                    (Event { id: *id, arguments, stamp }, *host)
                });
                let mut stamped = Vec::from_iter(stamped);
                stamped.sort_by_key(|(event, _)| event.stamp.time);
                let (mut monitor, mut closeness) =
                    (Monitor::new(&spec, Vec::new()), Closeness::new(&spec, Time::from_nanos(BOUND)));
                let mut ahead = stamped.iter().filter(|_| is_wary).peekable();
                for (event, host) in &stamped {
                    while let Some((later, host)) =
                        ahead.next_if(|(later, _)| later.stamp.time.nanos <= event.stamp.time.nanos + BOUND)
                    {
                        closeness.note(later, *host);
                        monitor.doubt_clocks_near(later, Time::from_nanos(BOUND));
                    }
                    closeness.is_close(event, *host).then(|| monitor.doubt_order());
                    monitor.feed(event).unwrap();
                }
                monitor.advance_to(Time::from_nanos(nanos + 100 * BOUND)).unwrap();
                let found = monitor.into_observer().into_iter().filter(|violation| !violation.is_suspect);
                Vec::from_iter(found.map(|Violation { rule, instance, message, .. }| {
                    format!("{rule} {instance:?} {message}")
                }))
            };
        let (truth, wary) = (run(0, false), run(BOUND - 1, true));
        assert_eq!(wary.iter().find(|violation| !truth.contains(violation)), None, "seed {seed}:\n{text}");
        sure += u64::from(!wary.is_empty());
        spared += u64::from(run(BOUND - 1, false).iter().any(|violation| !truth.contains(violation)));
    }
    assert!(sure > 100 && spared > 10, "{sure} and {spared}");
}

#[test]
fn freeing_the_instances_of_dead_objects_changes_no_verdict() {
    let seeds = std::env::var("PLTRACE_SEEDS").map_or(4000, |seeds| seeds.parse().unwrap());
    let mut telling = 0;
    for seed in 0..seeds {
        let mut generator =
            Generator { random: Rng::with_seed(seed), names: 0, is_sparse: seed % 3 > 0, has_objects: true };
        let text = DECLARATIONS.to_owned() + &generator.body(Context::default(), 0);
        let Ok(spec) = Spec::parse(&text) else { continue };
        let (options, parts) =
            (Options { joined_late: seed % 4 == 0, ..Options::default() }, trace_with_deaths(seed));
        let immortal = parts
            .iter()
            .map(|part| part.split_inclusive('\n').filter(|line| !line.contains("$died")).collect());
        let (kept, all) = violations(&spec, options, false, immortal.collect());
        let (freed, left) = violations(&spec, options, seed % 2 == 0, parts);
        assert_agree(&freed, &kept, false, &format!("seed {seed}:\n{text}"));
        telling += u64::from(left < all && !kept.is_empty());
    }
    assert!(telling > seeds / 10, "{telling} of {seeds}");
}
