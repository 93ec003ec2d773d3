//! A rule's code, its state and its pause all survive being sent elsewhere.

use pltrace_evaluator::{
    Binary, Code, Context, Effect, Evaluator, Host, Map, Op, Operand, Outcome, Path, Time, Value,
};

/// An instance with one variable, for a rule that does nothing but write it.
struct OneVariable(Value);

macro_rules! unused {
    ($(fn $name:ident($($argument:tt)*) $(-> $result:ty)?;)*) => {
        $(fn $name($($argument)*) $(-> $result)? { unreachable!(stringify!($name)) })*
    };
}

impl Host for OneVariable {
    fn own(&self, _: u32) -> &Value {
        &self.0
    }

    fn own_mut(&mut self, _: u32) -> &mut Value {
        &mut self.0
    }

    fn changed(&mut self) {}

    unused! {
        fn argument(&self, _: u32) -> &Value;
        fn outer(&self, _: u8, _: u32) -> &Value;
        fn outer_mut(&mut self, _: u8, _: u32) -> &mut Value;
        fn clock_started(&mut self, _: Operand);
        fn now(&self) -> Time;
        fn context(&self, _: Context) -> Value;
        fn matches(&self, _: u32, _: &str) -> bool;
        fn doubt(&mut self);
        fn violation(&mut self, _: u32, _: Value);
        fn log(&mut self, _: Value);
        fn notice(&mut self);
        fn emit(&mut self, _: u32, _: &mut Vec<Value>);
        fn effect(&mut self, _: Effect, _: &[Value]);
        fn done(&mut self);
    }
}

#[test]
fn another_evaluator_resumes_a_serialised_rule() {
    let (early, answer, five) = (Operand::Local(0), Operand::Local(1), Operand::Constant(0));
    let set = |key| Op::Set { path: Path { root: Operand::Own(0), keys: [key].into() }, from: five };
    let ops = vec![
        Op::Binary { operator: Binary::Multiply, to: early, left: five, right: five },
        set(early),
        Op::Ask { to: answer, call: 0, arguments: [early].into() },
        Op::Binary { operator: Binary::Subtract, to: answer, left: early, right: answer },
        set(answer),
    ];
    let (code, mut host) =
        (Code { ops, constants: vec![5.into()], locals: 2 }, OneVariable(Value::Map(Map::default())));
    let Outcome::Paused(paused) = Evaluator::default().run(&code, 0, &mut host) else {
        panic!("it must pause")
    };
    assert_eq!(paused.arguments, [25.into()]);

    let sent = serde_json::to_string(&(code, paused, host.0)).unwrap();
    let (code, paused, state) = serde_json::from_str(&sent).unwrap();
    let mut host = OneVariable(state);
    assert!(matches!(Evaluator::default().resume(&code, paused, 7.into(), &mut host), Outcome::Finished));
    assert_eq!(host.0.to_string(), "{25: 5, 18: 5}");
}
