//! Generates the code of one rule.

mod marks;

use pltrace_evaluator::{Code, Op, Operand, Path, Value, Variable};

use super::ScopePlan;
use crate::model::{Assignment, Expression, Model, Place, Root, Statement, VariableId};

pub(super) fn generate(
    model: &Model,
    plans: &[ScopePlan],
    scope: usize,
    body: &[Statement],
    locals: u32,
) -> Code {
    let code = Code { locals, ..Code::default() };
    let mut generator =
        Generator { model, plans, scope, code, labels: Vec::new(), exits: Vec::new(), trusts_state: false };
    let end = generator.label();
    generator.exits.push((end, Operand::Local(0)));
    generator.statements(body);
    generator.finish(end)
}

/// Code for [`Evaluator::compute`](pltrace_evaluator::Evaluator::compute), from an expression that reads no state.
pub(crate) fn generate_value(model: &Model, expression: Expression) -> Code {
    generate(model, &[], 0, &[Statement::Log(expression)], 0)
}

#[derive(Clone, Copy)]
struct Label(u32);

struct Generator<'a> {
    model: &'a Model,
    plans: &'a [ScopePlan],
    scope: usize,
    /// Until [`Self::finish`], a jump's target is a label.
    code: Code,
    labels: Vec<u32>,
    /// The end of the rule and of each open condition, with the place of its result.
    exits: Vec<(Label, Variable)>,
    /// What is being read cannot affect whether anything is reported.
    trusts_state: bool,
}

impl Generator<'_> {
    fn finish(mut self, end: Label) -> Code {
        self.place_label(end);
        while matches!(self.code.ops.last(), Some(Op::Jump { target }) if *target == end.0) {
            self.code.ops.pop();
        }
        for op in &mut self.code.ops {
            if let Op::Jump { target }
            | Op::JumpOn { target, .. }
            | Op::JumpOnComparison { target, .. }
            | Op::Next { target, .. } = op
            {
                *target = self.labels[*target as usize];
            }
        }
        self.code
    }

    fn push(&mut self, op: Op) {
        self.code.ops.push(op);
    }

    fn label(&mut self) -> Label {
        self.labels.push(0);
        Label(self.labels.len() as u32 - 1)
    }

    fn place_label(&mut self, label: Label) {
        self.labels[label.0 as usize] = self.code.ops.len() as u32;
    }

    fn temporary(&mut self) -> Variable {
        self.code.locals += 1;
        Operand::Local(self.code.locals - 1)
    }

    fn constant(&mut self, value: impl Into<Value>) -> Operand {
        self.code.constants.push(value.into());
        Operand::Constant(self.code.constants.len() as u32 - 1)
    }

    /// Pushes an operation that has a result, and returns where the result is.
    fn computed(&mut self, op: impl FnOnce(Variable) -> Op) -> Operand {
        let to = self.temporary();
        self.push(op(to));
        to
    }

    fn slot(&self, scope: usize, slot: usize) -> Variable {
        match scope == self.scope {
            true => Operand::Own(slot as u32),
            false => Operand::Outer { depth: self.model.scopes[scope].depth, slot: slot as u32 },
        }
    }

    fn variable(&self, VariableId { scope, index }: VariableId) -> Variable {
        self.slot(scope, self.plans[scope].layout.keys + index)
    }

    fn root(&self, root: Root) -> Variable {
        match root {
            Root::Local(local) => Operand::Local(local),
            Root::State(variable) => self.variable(variable),
        }
    }

    fn path(&mut self, place: &Place) -> Path {
        Path { root: self.root(place.root), keys: self.operands(&place.keys) }
    }

    fn statements(&mut self, statements: &[Statement]) {
        statements.iter().for_each(|statement| self.statement(statement));
    }

    fn statement(&mut self, statement: &Statement) {
        let op = match statement {
            Statement::Assign { place, value, kind } => return self.assign(place, value, *kind),
            Statement::Delete(place) => {
                let path = self.path(place);
                self.mark_written(place.root, &path.keys);
                Op::Delete { path }
            }
            Statement::If { condition, then, otherwise } => {
                return self.conditional(condition, then, otherwise);
            }
            Statement::For { locals, map, body } => return self.map_loop(locals, map, body),
            Statement::Reset(clock) => return self.set_clock(*clock, true),
            Statement::Stop(clock) => return self.set_clock(*clock, false),
            Statement::Violation { site, message } => {
                Op::Violation { site: *site, message: self.trusted(message) }
            }
            Statement::Log(message) => Op::Log { message: self.trusted(message) },
            Statement::Notice => Op::Notice,
            Statement::Emit { event, arguments } => {
                Op::Emit { event: event.0, arguments: self.operands(arguments) }
            }
            Statement::Effect { effect, arguments } => {
                Op::Effect { effect: *effect, arguments: self.operands(arguments) }
            }
            Statement::Done => Op::Done,
            Statement::Return(result) => {
                let (end, to) = self.exits[self.exits.len() - 1];
                self.evaluate_into(result, to);
                Op::Jump { target: end.0 }
            }
            Statement::EndRule => Op::Jump { target: self.exits[0].0.0 },
        };
        self.push(op);
    }

    fn assign(&mut self, place: &Place, value: &Expression, kind: Assignment) {
        let path = self.path(place);
        let trusted = std::mem::replace(&mut self.trusts_state, kind == Assignment::Count);
        if path.keys.is_empty() {
            self.evaluate_into(value, path.root);
        } else {
            let from = self.operand(value);
            self.push(Op::Set { path: path.clone(), from });
        }
        self.trusts_state = trusted;
        let is_balance = self.is_balance(place.root);
        let is_informative = kind == Assignment::Plain || kind == Assignment::Count && !is_balance;
        // A key that is in its map needs no mark, unless counting alone can have put it there.
        if is_informative && (path.keys.is_empty() || is_balance) {
            self.mark_written(place.root, &path.keys);
        }
    }

    fn conditional(&mut self, condition: &Expression, then: &[Statement], otherwise: &[Statement]) {
        let (skip, end) = (self.label(), self.label());
        self.jump(condition, false, skip);
        self.statements(then);
        if !otherwise.is_empty() {
            self.push(Op::Jump { target: end.0 });
        }
        self.place_label(skip);
        self.statements(otherwise);
        self.place_label(end);
    }

    fn map_loop(&mut self, locals: &[u32], map: &Place, body: &[Statement]) {
        let path = self.read_path(map);
        let (keys, zero) = (self.computed(|to| Op::Keys { to, path }), self.constant(0));
        let cursor = self.computed(|to| Op::Copy { to, from: zero });
        let (again, end) = (self.label(), self.label());
        self.place_label(again);
        if let [local] = *locals {
            self.push(Op::Next { to: Operand::Local(local), keys, cursor, target: end.0 });
        } else {
            let tuple = self.computed(|to| Op::Next { to, keys, cursor, target: end.0 });
            for (&local, position) in locals.iter().zip(0..) {
                self.push(Op::Item { to: Operand::Local(local), tuple, position, of: locals.len() as u32 });
            }
        }
        self.statements(body);
        self.push(Op::Jump { target: again.0 });
        self.place_label(end);
    }

    fn set_clock(&mut self, id: VariableId, starts: bool) {
        let (clock, layout) = (self.variable(id), &self.plans[id.scope].layout);
        self.push(if starts { Op::Reset { clock } } else { Op::Stop { clock } });
        for deadline in
            layout.deadlines.iter().filter(|deadline| deadline.clock_slot == layout.keys + id.index)
        {
            let (to, after) = (self.slot(id.scope, deadline.slot), self.model.timers[deadline.timer].after);
            let op = if starts {
                Op::Deadline { to, after }
            } else {
                Op::Copy { to, from: self.constant(Value::Null) }
            };
            self.push(op);
        }
        self.mark_written(Root::State(id), &[]);
    }

    /// Jumps to `target` if the condition's truth is `when`.
    fn jump(&mut self, condition: &Expression, when: bool, target: Label) {
        match condition {
            Expression::Constant(Value::Boolean(constant)) if *constant != when => {}
            Expression::Not(inner) => self.jump(inner, !when, target),
            Expression::All(operands) | Expression::Any(operands) => {
                // The value of an operand that decides the whole.
                let decisive = matches!(condition, Expression::Any(_));
                let past = self.label();
                operands.iter().for_each(|operand| {
                    self.jump(operand, decisive, if decisive == when { target } else { past })
                });
                if decisive != when {
                    self.push(Op::Jump { target: target.0 });
                }
                self.place_label(past);
            }
            Expression::Compare(comparison, operands) => {
                let (left, right) = (self.operand(&operands[0]), self.operand(&operands[1]));
                self.push(Op::JumpOnComparison {
                    when,
                    comparison: *comparison,
                    left,
                    right,
                    target: target.0,
                });
            }
            _ => {
                let operand = self.operand(condition);
                self.push(Op::JumpOn { when, operand, target: target.0 });
            }
        }
    }

    fn operands(&mut self, expressions: &[Expression]) -> Box<[Operand]> {
        expressions.iter().map(|expression| self.operand(expression)).collect()
    }

    fn trusted(&mut self, expression: &Expression) -> Operand {
        let trusted = std::mem::replace(&mut self.trusts_state, true);
        let operand = self.operand(expression);
        self.trusts_state = trusted;
        operand
    }

    fn operand(&mut self, expression: &Expression) -> Operand {
        match expression {
            Expression::Constant(value) => self.constant(value.clone()),
            Expression::Argument(position) => Operand::Argument(*position),
            Expression::Key(key) => Operand::Own(*key as u32),
            Expression::Read { place, .. } if place.keys.is_empty() => self.read_path(place).root,
            _ => {
                let to = self.temporary();
                self.evaluate_into(expression, to);
                to
            }
        }
    }

    /// `to` is written once, after everything has been read.
    fn evaluate_into(&mut self, expression: &Expression, to: Variable) {
        let op = match expression {
            Expression::Read { place, absent } if !place.keys.is_empty() => {
                Op::Get { to, path: self.read_path(place), absent: self.constant(absent.clone()) }
            }
            Expression::Constant(_)
            | Expression::Argument(_)
            | Expression::Key(_)
            | Expression::Read { .. } => Op::Copy { to, from: self.operand(expression) },
            Expression::Context(name) => Op::Context { to, name: *name },
            Expression::Has(place) => Op::Has { to, path: self.read_path(place) },
            Expression::Size(place) => Op::Size { to, path: self.read_path(place) },
            Expression::Elapsed(clock) => {
                Op::Elapsed { to, clock: self.read_path(&Root::State(*clock).into()).root }
            }
            Expression::Unary(operator, operand) => {
                Op::Unary { operator: *operator, to, operand: self.operand(operand) }
            }
            Expression::Binary(operator, operands) => Op::Binary {
                operator: *operator,
                to,
                left: self.operand(&operands[0]),
                right: self.operand(&operands[1]),
            },
            Expression::Compare(..) | Expression::Not(_) | Expression::All(_) | Expression::Any(_) => {
                return self.choose(
                    expression,
                    &Expression::Constant(true.into()),
                    &Expression::Constant(false.into()),
                    to,
                );
            }
            Expression::Conditional(operands) => {
                return self.choose(&operands[0], &operands[1], &operands[2], to);
            }
            Expression::Tuple(items) => Op::Tuple { to, items: self.operands(items) },
            Expression::Format(parts) => Op::Format { to, parts: self.operands(parts) },
            Expression::Matches { text, regex } => {
                Op::Matches { to, text: self.operand(text), regex: *regex }
            }
            Expression::Ask { call, arguments } => {
                Op::Ask { to, call: *call, arguments: self.operands(arguments) }
            }
            Expression::Block(statements) => {
                let end = self.label();
                self.exits.push((end, to));
                self.statements(statements);
                self.exits.pop();
                return self.place_label(end);
            }
        };
        self.push(op);
    }

    fn choose(&mut self, condition: &Expression, then: &Expression, otherwise: &Expression, to: Variable) {
        let (skip, end) = (self.label(), self.label());
        self.jump(condition, false, skip);
        self.evaluate_into(then, to);
        self.push(Op::Jump { target: end.0 });
        self.place_label(skip);
        self.evaluate_into(otherwise, to);
        self.place_label(end);
    }
}
