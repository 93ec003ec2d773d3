//! Checks the `where` and `when` of Java patterns, in which each path stands for a value that the program supplies.

use pltrace_evaluator::Value;

use super::fields::rerooted;
use super::types::{Scalar, Type};
use super::{Check, Checker, Typed};
use crate::compile::generate_value;
use crate::extraction::Formula;
use crate::model::Expression;
use crate::syntax::ast::{self, ExpressionKind, Name, Pattern};
use crate::{Diagnostic, Extraction, Parameter, Read, Step, ValueType};

/// The reads of one source so far.
pub(super) type Reads = Vec<(Read, Scalar)>;

/// If the expression is a path: its first name, and its steps.
fn as_path(expression: &ast::Expression) -> Option<(Name, Vec<Step>)> {
    let (base, step) = match &expression.kind {
        ExpressionKind::Name(name) if !name.starts_with('$') => {
            return Some((Name { text: name.clone(), span: expression.span }, Vec::new()));
        }
        ExpressionKind::Field(base, field) => (base, Step::Field(field.text.clone())),
        ExpressionKind::Index(base, keys) => match keys[..] {
            [ast::Expression { kind: ExpressionKind::Literal(Value::Int(position)), .. }] => {
                (base, Step::Element(position.try_into().ok()?))
            }
            _ => return None,
        },
        _ => return None,
    };
    as_path(base).map(|(root, steps)| (root, [steps, vec![step]].concat()))
}

fn root_of(path: &ast::Expression) -> &ast::Expression {
    match &path.kind {
        ExpressionKind::Field(base, _) | ExpressionKind::Index(base, _) => root_of(base),
        _ => path,
    }
}

impl Checker<'_> {
    /// This comes after the rules, whose fields are further parameters.
    pub(super) fn extractions(&mut self) {
        // The spec's own names mean nothing in a program.
        let file_names = std::mem::take(&mut self.scopes[0]);
        for event in 0..self.model.events.len() {
            for source in self.model.events[event].sources.clone() {
                self.begin_rule(0, "");
                self.reads = matches!(source.pattern, Pattern::Method(_)).then(Vec::new);
                let extraction = self.reads.is_some().then(|| self.extraction(event, &source).ok()).flatten();
                let (reads, types) = self.reads.take().into_iter().flatten().unzip();
                self.events.read_types.push(types);
                self.model.events[event]
                    .extractions
                    .push(extraction.map(|extraction| Extraction { reads, ..extraction }));
            }
        }
        self.scopes[0] = file_names;
    }

    fn extraction(&mut self, event: usize, source: &ast::Source) -> Check<Extraction> {
        let filter = source.filter.as_ref().map(|filter| self.condition(filter)).transpose()?;
        let needed = self.reads.iter().flatten().count();
        let filter =
            filter.map(|filter| (generate_value(&self.model, Expression::All(vec![filter])), needed));
        let parameters = self.model.events[event]
            .parameters
            .clone()
            .into_iter()
            .zip(self.events.parameter_types[event].clone());
        let formulas = self.each(parameters, |checker, (parameter, scalar)| {
            let value = checker.value_of(&parameter, source)?;
            Ok(match checker.assigned(Type::Scalar(scalar), &value)? {
                Expression::Argument(position) => Formula::Read(position as usize),
                computed => Formula::Computed(generate_value(&checker.model, computed)),
            })
        })?;
        let is_own_read = |(position, formula): (usize, &Formula)| matches!(formula, Formula::Read(read) if *read == position);
        let is_plain = filter.is_none() && formulas.iter().enumerate().all(is_own_read);
        Ok(Extraction { reads: Vec::new(), filter, formulas, is_plain })
    }

    fn value_of(&mut self, parameter: &Parameter, source: &ast::Source) -> Check<ast::Expression> {
        let given = |name: &str| {
            let bound =
                source.bindings.iter().find(|(bound, _)| bound.text == name).map(|(_, value)| value.clone());
            let named = source
                .pattern
                .arguments()
                .filter_map(|argument| argument.name.as_ref())
                .find(|named| named.text == name);
            let span = named.map_or(source.span, |named| named.span);
            bound.unwrap_or(ast::Expression { kind: ExpressionKind::Name(name.into()), span })
        };
        let Some(path) = &parameter.field else { return Ok(given(&parameter.name)) };
        match &root_of(path).kind {
            ExpressionKind::Name(root) if as_path(&given(root)).is_some() => Ok(rerooted(path, given(root))),
            _ => self
                .fail(Diagnostic::error(path.span, "this value is computed in `where`, so it has no fields")),
        }
    }

    /// Nothing, unless a Java source is being checked and the expression is for the program to supply.
    pub(super) fn read(&mut self, expression: &ast::Expression) -> Option<Check<Typed>> {
        let reads = self.reads.as_mut()?;
        let Some((root, steps)) = as_path(expression) else {
            let help = match expression.kind {
                ExpressionKind::MethodCall(..) => {
                    "pltrace runs none of the program's code; read a field instead"
                }
                ExpressionKind::Cast(..) => "leave it out: a field is found in the object's own class",
                ExpressionKind::Field(..) | ExpressionKind::Index(..) => {
                    "a path has only fields, and elements at fixed positions"
                }
                _ => return None,
            };
            return Some(self.fail(
                Diagnostic::error(expression.span, "this cannot be read in a Java program").help(help),
            ));
        };
        let known = reads.iter().position(|(read, _)| read.root.text == root.text && read.steps == steps);
        let position = known.unwrap_or_else(|| {
            let read = Read { root, steps, span: expression.span, value_type: ValueType::Any };
            reads.push((read, self.types.fresh(ValueType::Any)));
            reads.len() - 1
        });
        Some(Ok(Typed {
            expression: Expression::Argument(position as u32),
            value_type: Type::Scalar(reads[position].1),
        }))
    }

    pub(super) fn settle_reads(&mut self) {
        let extractions = self.model.events.iter_mut().flat_map(|event| &mut event.extractions);
        for (extraction, types) in extractions.zip(&self.events.read_types) {
            let reads = extraction.iter_mut().flat_map(|extraction| &mut extraction.reads);
            reads.zip(types).for_each(|(read, &scalar)| read.value_type = self.types.of(scalar));
        }
    }
}
