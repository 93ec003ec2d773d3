//! What a piece of a rule reads, writes and does.

use pltrace_evaluator::{Effect, Value};

use crate::EventId;
use crate::model::{Expression, KeySet, Place, Root, Statement, VariableId};

#[derive(Debug, Default)]
pub(crate) struct Usage {
    pub keys: KeySet,
    pub reads: Vec<VariableId>,
    /// Each with the value written, if that is a constant.
    pub writes: Vec<(VariableId, Option<Value>)>,
    /// It affects the rest of its rule: it writes a local, or ends the rule.
    pub steers: bool,
    /// It reports, or acts on the system.
    pub reports: bool,
    /// It emits an event or ends its instance.
    pub spreads: bool,
    pub ends: bool,
    pub emits: Vec<EventId>,
    /// For each `emit`, which of the instance's keys each of its arguments is.
    pub emitted_keys: Vec<(EventId, Vec<Option<usize>>)>,
    pub asks: bool,
    /// Each question counts as an [`Effect::Call`].
    pub effects: Vec<Effect>,
}

impl Usage {
    pub fn of(statements: &[Statement]) -> Self {
        let mut usage = Self::default();
        usage.statements(statements);
        usage
    }

    pub fn of_expression(expression: &Expression) -> Self {
        let mut usage = Self::default();
        usage.expression(expression);
        usage
    }

    pub fn variables(&self) -> impl Iterator<Item = VariableId> {
        self.reads.iter().copied().chain(self.writes.iter().map(|&(variable, _)| variable))
    }

    fn statements(&mut self, statements: &[Statement]) {
        statements.iter().for_each(|statement| self.statement(statement));
    }

    fn statement(&mut self, statement: &Statement) {
        self.reports |= matches!(
            statement,
            Statement::Violation { .. } | Statement::Log(_) | Statement::Effect { .. } | Statement::Notice
        );
        self.spreads |= matches!(statement, Statement::Emit { .. } | Statement::Done);
        self.ends |= matches!(statement, Statement::Done);
        match *statement {
            Statement::Emit { event, ref arguments } => {
                let key = |argument: &Expression| {
                    if let &Expression::Key(key) = argument { Some(key) } else { None }
                };
                self.emits.push(event);
                self.emitted_keys.push((event, arguments.iter().map(key).collect()));
            }
            Statement::Effect { effect, .. } => self.effects.push(effect),
            _ => {}
        }
        match statement {
            Statement::Assign { place, value, .. } => {
                self.expression(value);
                self.write(
                    place,
                    if let Expression::Constant(value) = value { Some(value.clone()) } else { None },
                );
            }
            Statement::Delete(place) => self.write(place, None),
            Statement::If { condition, then, otherwise } => {
                self.expression(condition);
                self.statements(then);
                self.statements(otherwise);
            }
            Statement::For { map, body, .. } => {
                self.read(map);
                self.statements(body);
            }
            Statement::Reset(clock) | Statement::Stop(clock) => self.writes.push((*clock, None)),
            Statement::Violation { message: value, .. }
            | Statement::Log(value)
            | Statement::Return(value) => {
                self.expression(value);
            }
            Statement::Emit { arguments, .. } | Statement::Effect { arguments, .. } => {
                self.expressions(arguments)
            }
            Statement::EndRule => self.steers = true,
            Statement::Notice | Statement::Done => {}
        }
    }

    fn expressions(&mut self, expressions: &[Expression]) {
        expressions.iter().for_each(|expression| self.expression(expression));
    }

    fn expression(&mut self, expression: &Expression) {
        if let &Expression::Ask { call, .. } = expression {
            self.asks = true;
            self.effects.push(Effect::Call(call));
        }
        match expression {
            Expression::Constant(_) | Expression::Argument(_) | Expression::Context(_) => {}
            Expression::Key(key) => self.keys = self.keys.with(KeySet::only(*key)),
            Expression::Read { place, .. } | Expression::Has(place) | Expression::Size(place) => {
                self.read(place)
            }
            Expression::Elapsed(clock) => self.reads.push(*clock),
            Expression::Unary(_, operand)
            | Expression::Not(operand)
            | Expression::Matches { text: operand, .. } => {
                self.expression(operand);
            }
            Expression::Binary(_, operands) | Expression::Compare(_, operands) => {
                self.expressions(&**operands)
            }
            Expression::Conditional(operands) => self.expressions(&**operands),
            Expression::All(operands)
            | Expression::Any(operands)
            | Expression::Tuple(operands)
            | Expression::Format(operands)
            | Expression::Ask { arguments: operands, .. } => self.expressions(operands),
            Expression::Block(statements) => {
                // A condition's locals end with it.
                let steers = self.steers;
                self.statements(statements);
                self.steers = steers;
            }
        }
    }

    fn read(&mut self, place: &Place) {
        self.expressions(&place.keys);
        if let Root::State(variable) = place.root {
            self.reads.push(variable);
        }
    }

    fn write(&mut self, place: &Place, constant: Option<Value>) {
        self.expressions(&place.keys);
        match place.root {
            Root::State(variable) => self.writes.push((variable, constant.filter(|_| place.keys.is_empty()))),
            Root::Local(_) => self.steers = true,
        }
    }
}
