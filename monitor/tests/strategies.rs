//! Seeded random specs and traces, on which the fast strategy must agree with the plain one.

use fastrand::Rng;
use pltrace_monitor::{Ending, Indexing, Monitor, Options, Spec, Time, Value, Violation};

const EVENTS: [(&str, usize); 6] = [("a", 1), ("b", 1), ("c", 2), ("d", 2), ("e", 3), ("f", 0)];

struct Generator {
    random: Rng,
    names: usize,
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
                7 => self.random.u8(..2).to_string(),
                _ => "_".into(),
            });
        }
        self.random.shuffle(&mut arguments);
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
            0 if !context.keys.is_empty() => self.pick(&context.keys),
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
        for _ in 0..self.random.u8(1..6) {
            let actions: Vec<_> = (0..self.random.u8(1..3)).map(|_| self.action(&context)).collect();
            text += &format!(
                "rules {{ {} \\ {} -> {}; }}\n",
                self.trigger(&context),
                self.condition(&context),
                actions.join(", ")
            );
        }
        if self.random.bool() {
            text += &self.automaton(&context);
        }
        if !context.is_sliced && context.required.is_empty() {
            text += &format!("rules {{ note(n) \\ n == {} -> violation(n); }}\n", self.value(&context));
        }
        for _ in 0..if context.is_sliced || depth == 2 { 0 } else { self.random.u8(1 - depth..3 - depth) } {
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

fn violations(spec: &Spec, options: Options, seed: u64) -> Vec<String> {
    let (mut random, mut found) = (Rng::with_seed(seed), Vec::new());
    let observer = |violation: &Violation| {
        let Violation { rule, index, time, instance, message, is_suspect, .. } = violation;
        found.push(format!("{index} {time} {rule} {instance:?} {message} {is_suspect}"));
    };
    let mut monitor = Monitor::with_options(spec, options, observer);
    let values = random.i32(2..5);
    for step in 0..60 {
        // Time mostly moves on, and now and then steps back.
        monitor.advance_to(Time::from_seconds(step / 3 - i64::from(random.u8(..20) == 0)).unwrap()).unwrap();
        if random.u8(..150) == 0 {
            monitor.gap(Some(1));
        }
        let (name, arity) = EVENTS[random.usize(..EVENTS.len())];
        monitor
            .send(name, &(0..arity).map(|_| random.i32(0..values).into()).collect::<Vec<Value>>())
            .unwrap();
    }
    monitor.finish(Ending::Complete);
    drop(monitor);
    found
}

#[test]
fn the_strategies_agree() {
    let seeds = std::env::var("PLTRACE_SEEDS").map_or(2500, |seeds| seeds.parse().unwrap());
    let (mut telling, mut shared) = (0, 0);
    for seed in 0..seeds {
        let declarations = "events { a(p); b(p); c(p, q); d(p, q); e(p, q, r); f(); note(n); }\n";
        let text = declarations.to_owned()
            + &Generator { random: Rng::with_seed(seed), names: 0 }.body(Context::default(), 0);
        // A random `foreach` may leave a key unused.
        let Ok(spec) = Spec::parse(&text) else { continue };
        let options = Options { joined_late: seed % 4 == 0, ..Options::default() };
        let [fast, plain] = [Indexing::Fast, Indexing::Plain]
            .map(|indexing| violations(&spec, Options { indexing, ..options }, seed));
        let first_difference = fast.iter().zip(&plain).find(|(fast, plain)| fast != plain);
        assert!(
            fast == plain,
            "seed {seed}: {first_difference:?}, of {} and {}\n{text}",
            fast.len(),
            plain.len()
        );
        telling += u64::from(!fast.is_empty());
        shared += u64::from(spec.warnings().iter().all(|warning| !warning.message.contains("whole trace")));
    }
    assert!(telling > seeds / 2 && shared > seeds / 2, "{telling} and {shared} of {seeds}");
}
