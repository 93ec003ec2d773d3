//! Scopes: their keys, their declarations, and what a sliced one may not do.

use std::collections::HashSet;

use pltrace_evaluator::Value;

use super::routines::Routine;
use super::types::{Type, zero};
use super::{Check, Checker, Frame, Meaning, RuleContext, ScopeNames};
use crate::model::{Expression, KeySet, Rule, Scope, ScopeKind, Statement, Trigger, Variable, VariableId};
use crate::profile::{MARK, Piece};
use crate::syntax::ast::{self, Item, ScopeHead};
use crate::usage::Usage;
use crate::{Diagnostic, Span, ValueType, limits};

impl<'a> Checker<'a> {
    pub(super) fn scope(&mut self, scope: &'a ast::Scope, parent: Option<usize>) {
        let id = self.open_scope(scope.span, parent);
        let Ok(kind) = self.head(&scope.head, id) else { return };
        self.model.scopes[id].kind = kind;
        let routines: Vec<_> = scope.items.iter().filter_map(|item| self.declare(item, id)).collect();
        routines.into_iter().for_each(|routine| self.routine_alone(routine));
        for item in &scope.items {
            match item {
                Item::Rule(rule) => _ = self.rule(rule, id),
                Item::Automaton(automaton) => _ = self.automaton(automaton, id),
                Item::Scope(inner) => {
                    self.scopes[id].beyond_slicing.push((inner.span, "an inner scope"));
                    self.scope(inner, Some(id));
                }
                _ => {}
            }
        }
        if let ScopeHead::Foreach(keys) = &scope.head {
            self.close_foreach(id, keys);
        }
    }

    fn open_scope(&mut self, span: Span, parent: Option<usize>) -> usize {
        let outer = parent.map(|parent| &self.model.scopes[parent]);
        let keys = outer.map(|outer| outer.keys.clone()).unwrap_or_default();
        let depth = outer.map_or(0, |outer| outer.depth + 1);
        let (kind, outer_keys) = (ScopeKind::File, keys.len());
        self.model.scopes.push(Scope {
            kind,
            span,
            parent,
            depth,
            keys,
            outer_keys,
            variables: vec![],
            rules: vec![],
        });
        let key_types = parent.map(|parent| self.scopes[parent].key_types.clone()).unwrap_or_default();
        self.scopes.push(ScopeNames { key_types, ..ScopeNames::default() });
        self.begin_rule(self.scopes.len() - 1, "");
        self.scopes.len() - 1
    }

    pub(super) fn begin_rule(&mut self, scope: usize, name: &str) {
        self.rule = RuleContext { scope, name: name.into(), ..RuleContext::default() };
        self.frame = Frame { scope, ..Frame::default() };
    }

    fn head(&mut self, head: &ScopeHead, id: usize) -> Check<ScopeKind> {
        match head {
            ScopeHead::File => Ok(ScopeKind::File),
            ScopeHead::Foreach(keys) => {
                self.distinct_names(keys)?;
                self.each(keys, |checker, key| checker.add_key(key, id))?;
                Ok(ScopeKind::Foreach)
            }
            ScopeHead::Upon(event) => {
                for name in self.names_in(event) {
                    if !self.model.scopes[id].keys.contains(&name.text) {
                        self.add_key(&name, id)?;
                    }
                }
                // The rules are worth checking even if the head is wrong.
                Ok(self.starting_trigger(event).map_or(ScopeKind::File, ScopeKind::Upon))
            }
        }
    }

    fn add_key(&mut self, name: &ast::Name, id: usize) -> Check<()> {
        self.ordinary_name(name)?;
        let keys = &mut self.model.scopes[id].keys;
        if keys.contains(&name.text) {
            let message = format!("`{}` is already a key of an enclosing scope", name.text);
            return self
                .fail(Diagnostic::error(name.span, message).help("leave it out: inner scopes see it"));
        }
        if keys.len() == limits::KEYS {
            return self.fail(Diagnostic::error(
                name.span,
                format!("a scope has at most {} keys in all", limits::KEYS),
            ));
        }
        self.scopes[id].names.insert(name.text.clone(), Meaning::Key(keys.len()));
        self.scopes[id].key_types.push(self.types.fresh(ValueType::Any));
        keys.push(name.text.clone());
        Ok(())
    }

    /// Gives a declaration's name its meaning. Returns the routine, if it is one.
    fn declare(&mut self, item: &'a Item, scope: usize) -> Option<Routine<'a>> {
        let (name, meaning) = match item {
            Item::Variable(variable) => {
                (&variable.name, self.variable(variable, scope).unwrap_or(Meaning::Broken))
            }
            Item::Condition(declaration) | Item::Action(declaration) => {
                let is_condition = matches!(item, Item::Condition(_));
                (&declaration.name, Meaning::Routine(Routine { declaration, scope, is_condition }))
            }
            _ => return None,
        };
        self.ordinary_name(name).ok()?;
        if self.scopes[scope].names.contains_key(&name.text)
            || self.model.scopes[scope].keys.contains(&name.text)
        {
            let message = format!("`{}` is already declared in this scope", name.text);
            self.diagnostics.push(Diagnostic::error(name.span, message).help("rename one of them"));
            return None;
        }
        self.scopes[scope].names.insert(name.text.clone(), meaning);
        if let Meaning::Routine(routine) = meaning { Some(routine) } else { None }
    }

    fn variable(&mut self, variable: &ast::Variable, scope: usize) -> Check<Meaning<'a>> {
        let declared = &variable.declared_type;
        let value_type = self.declared_type(declared)?;
        let initial = match &variable.initial {
            None => zero(self.base_type(declared)?, declared.map_depth),
            Some(initial) => match self.assigned(value_type, initial)? {
                Expression::Constant(value) => value,
                _ => {
                    return self.fail(
                        Diagnostic::error(initial.span, "state starts as a constant")
                            .help("assign this in a rule"),
                    );
                }
            },
        };
        Ok(Meaning::Variable(self.add_variable(scope, initial), value_type))
    }

    pub(super) fn declared_type(&mut self, declared: &ast::Type) -> Check<Type> {
        match (self.base_type(declared)?, declared.map_depth) {
            (base, 0) => Ok(Type::Scalar(self.types.fresh(base))),
            (ValueType::Clock, _) => self.fail(
                Diagnostic::error(declared.base.span, "a map cannot hold clocks")
                    .help("declare one clock in a scope that has the map's key as its key"),
            ),
            (element, depth) => Ok(Type::Map { element, depth }),
        }
    }

    pub(super) fn add_variable(&mut self, scope: usize, initial: Value) -> VariableId {
        let variables = &mut self.model.scopes[scope].variables;
        variables.push(Variable::new(initial));
        VariableId { scope, index: variables.len() - 1 }
    }

    fn rule(&mut self, rule: &ast::Rule, scope: usize) -> Check<()> {
        let place = self.sources.locate(rule.span).to_string();
        self.begin_rule(scope, rule.name.as_ref().map_or(&place, |name| &name.text));
        let (trigger, mut condition, mut actions) = self.rule_parts(rule)?;
        if self.has_marks {
            condition = rule
                .condition
                .iter()
                .flat_map(conjuncts)
                .map(|test| self.marked_test(test))
                .collect::<Check<_>>()?;
            actions.insert(0, self.mark(None, Usage::of(&actions)));
        }
        let body = if condition.is_empty() {
            actions
        } else {
            vec![Statement::when(Expression::All(condition), actions)]
        };
        self.add_rule(trigger, body);
        Ok(())
    }

    fn marked_test(&mut self, written: &ast::Expression) -> Check<Expression> {
        let test = self.condition(written)?;
        Ok(Expression::Block(vec![
            self.mark(Some(written.span), Usage::of_expression(&test)),
            Statement::Return(test),
        ]))
    }

    fn mark(&mut self, span: Option<Span>, usage: Usage) -> Statement {
        let (rule, event) = (self.rule.name.clone(), self.current_event().expect("a rule has an event"));
        self.model.pieces.push(Piece { rule, event, scope: self.rule.scope, span, usage });
        Statement::Log(Expression::Constant(format!("{MARK}{}", self.model.pieces.len() - 1).into()))
    }

    /// A rule's or a transition's trigger, the conjuncts of its condition, and its actions.
    pub(super) fn rule_parts(
        &mut self,
        rule: &ast::Rule,
    ) -> Check<(Trigger, Vec<Expression>, Vec<Statement>)> {
        self.frame.bindings.clear();
        let trigger = self.rule_trigger(&rule.event)?;
        self.rule.trigger = Some(trigger.clone());
        let condition = rule.condition.as_ref().map(|condition| self.condition(condition)).transpose();
        let actions = self.statements(&rule.actions)?;
        let conjuncts = match condition? {
            Some(Expression::All(conjuncts)) => conjuncts,
            other => other.into_iter().collect(),
        };
        Ok((trigger, conjuncts, actions))
    }

    pub(super) fn add_rule(&mut self, trigger: Trigger, body: Vec<Statement>) {
        let rule = Rule { name: self.rule.name.clone(), trigger, body, locals: self.rule.locals };
        self.model.scopes[self.rule.scope].rules.push(rule);
    }

    fn close_foreach(&mut self, id: usize, keys: &[ast::Name]) {
        // The scopes after this one are all inside it so far.
        let inside = &self.model.scopes[id..];
        let from_outside =
            inside.iter().flat_map(Scope::triggers).filter(|trigger| !self.model.is_timer(trigger.event));
        let named = from_outside.fold(KeySet::default(), |named, trigger| named.with(trigger.keys.named));
        if self.diagnostics.iter().all(|diagnostic| !diagnostic.is_error) && self.broken_names.is_empty() {
            for key in inside[0].own_keys().without(named).iter().map(|key| &keys[key - inside[0].outer_keys])
            {
                let message =
                    format!("no rule names the key `{}`, so this scope would have no instances", key.text);
                self.diagnostics.push(
                    Diagnostic::error(key.span, message).help("use it as an event's argument, or remove it"),
                );
            }
        }
        let Some(omission) = self.scopes[id].omission else { return };
        self.model.scopes[id].kind = ScopeKind::Sliced;
        let (event, place) = (self.sources.text(omission), self.sources.locate(omission));
        for &(span, what) in &self.scopes[id].beyond_slicing {
            let error = Diagnostic::error(
                span,
                format!("{what} is not allowed in a `foreach` where an event omits a key"),
            );
            self.diagnostics.push(
                error.help(format!("`{event}` at {place} omits one; name every key there, or use `upon`")),
            );
        }
    }

    pub(super) fn ordinary_name(&mut self, name: &ast::Name) -> Check<()> {
        if name.text.starts_with('$') || matches!(&*name.text, "true" | "false" | "null" | "NULL") {
            let error = Diagnostic::error(name.span, format!("`{}` cannot be declared", name.text));
            return self
                .fail(error.help("`true`, `false`, `null` and names with a `$` belong to the language"));
        }
        Ok(())
    }

    pub(super) fn distinct_names<'n>(&mut self, names: impl IntoIterator<Item = &'n ast::Name>) -> Check<()> {
        let mut seen = HashSet::new();
        let check = |checker: &mut Self, name: &'n ast::Name| match seen.insert(&name.text)
            || name.text == "_"
        {
            true => checker.ordinary_name(name),
            false => checker.fail(
                Diagnostic::error(name.span, format!("`{}` is named twice", name.text)).help("rename one"),
            ),
        };
        self.each(names, check).map(drop)
    }
}

/// The operands of its outermost `&&`s.
fn conjuncts(test: &ast::Expression) -> Vec<&ast::Expression> {
    match &test.kind {
        ast::ExpressionKind::Infix(ast::Infix::And, operands) => {
            operands.iter().flat_map(conjuncts).collect()
        }
        _ => vec![test],
    }
}
