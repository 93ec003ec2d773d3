//! The library, as a Rust program uses it.

use pltrace_monitor::{Indexing, MachineError, Monitor, Options, Spec, StateMachine, Violation};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Create,
    Update,
    Next,
}

fn iterator_machine() -> StateMachine<u8, Call> {
    let machine = StateMachine::starting_in(0)
        .event(Call::Create, ["list", "cursor"])
        .event(Call::Update, ["list"])
        .event(Call::Next, ["cursor"]);
    machine.transition(0, Call::Create, 1).transition(1, Call::Update, 2).transition(2, Call::Next, 3).bad(3)
}

#[test]
fn a_state_machine_reports_the_binding_under_either_strategy() {
    for indexing in [Indexing::Fast, Indexing::Plain] {
        let mut matches = Vec::new();
        let machine = iterator_machine().options(Options { indexing, ..Options::default() });
        let mut monitor = machine.monitor(|found| matches.push(format!("{found:?}"))).unwrap();
        for (call, keys) in [
            (Call::Create, "la"),
            (Call::Update, "l"),
            (Call::Create, "lb"),
            (Call::Next, "b"),
            (Call::Next, "a"),
        ] {
            monitor.send(call, keys.chars()).unwrap();
        }
        assert_eq!(
            monitor.send(Call::Next, []),
            Err(MachineError::WrongKeys { event: "Next".into(), expected: 1, given: 0 })
        );
        assert_eq!(
            matches,
            [r#"Match { state: 3, event: Next, index: 5, binding: [("list", 'l'), ("cursor", 'a')] }"#]
        );
    }
}

#[test]
fn a_malformed_state_machine_is_refused() {
    let refusal = |machine: StateMachine<u8, Call>| machine.monitor::<u8, _>(|_| ()).err().unwrap();
    assert_eq!(refusal(iterator_machine().event(Call::Next, [])), MachineError::Duplicate("Next".into()));
    assert_eq!(
        refusal(StateMachine::starting_in(0).transition(0, Call::Next, 1)),
        MachineError::UnknownEvent("Next".into())
    );
    assert_eq!(
        refusal(StateMachine::starting_in(0).event(Call::Next, ["cursor"])),
        MachineError::UnusedParameter("cursor".into())
    );
}

#[test]
fn monitors_of_one_spec_run_apart_on_any_thread() {
    let spec = Spec::parse(r"events { e(int n); } state { int sum; } rules { e(n) -> sum += n; e \ sum > 10 -> violation(sum); }").unwrap();
    let threads = [4, 6].map(|step| {
        let mut monitor = Monitor::new(&spec, Vec::<Violation>::new());
        std::thread::spawn(move || {
            (0..3).for_each(|_| monitor.send("e", &[step.into()]).unwrap());
            monitor.into_observer().into_iter().map(|violation| violation.message).collect::<Vec<_>>()
        })
    });
    assert_eq!(threads.map(|thread| thread.join().unwrap()), [vec!["12"], vec!["12", "18"]]);
}

#[test]
fn a_wrong_event_is_explained() {
    let mut monitor = Monitor::new(&Spec::parse("events { pay(user, int sum); }").unwrap(), Vec::new());
    assert_eq!(
        monitor.send("pya", &[]).unwrap_err().to_string(),
        "the spec has no event `pya`; did you mean `pay`?"
    );
    let error = monitor.send("pay", &[1.into(), "x".into()]).unwrap_err();
    assert_eq!(error.to_string(), "`pay` takes (user, sum: an int), but was given (int, string)");
}
