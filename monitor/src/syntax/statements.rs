//! The grammar of statements, which are also a rule's actions.

use pltrace_evaluator::Binary;

use super::ast::*;
use super::parser::{Parse, Parser};

impl Parser<'_> {
    /// Statements or blocks separated by commas, as after a rule's arrow.
    pub fn actions(&mut self) -> Parse<Vec<Statement>> {
        let mut actions = self.branch()?;
        while self.eat(",") {
            actions.extend(self.branch()?);
        }
        Ok(actions)
    }

    pub fn statements_until(&mut self, close: &str) -> Parse<Vec<Statement>> {
        let mut statements = Vec::new();
        while !self.at(close) {
            statements.push(self.statement()?);
            if !self.eat(",") && !self.at(close) {
                self.end_of_item()?;
            }
        }
        Ok(statements)
    }

    /// A braced block, or one statement.
    fn branch(&mut self) -> Parse<Vec<Statement>> {
        if !self.eat("{") {
            return Ok(vec![self.statement()?]);
        }
        let statements = self.statements_until("}")?;
        self.expect("}")?;
        Ok(statements)
    }

    fn statement(&mut self) -> Parse<Statement> {
        let start = self.peek().span;
        self.deepen()?;
        let kind = if self.eat("if") {
            self.conditional()?
        } else if self.eat("for") {
            self.map_loop()?
        } else if self.eat("return") {
            StatementKind::Return(self.expression()?)
        } else if self.eat_keyword("emit") {
            StatementKind::Emit(self.event_use()?)
        } else if self.eat_keyword("var") {
            let name = self.name("a variable's name")?;
            self.expect(":=")?;
            StatementKind::Declare(name, self.expression()?)
        } else {
            self.assignment_or_call()?
        };
        self.depth -= 1;
        Ok(Statement { kind, span: self.span_from(start) })
    }

    fn conditional(&mut self) -> Parse<StatementKind> {
        self.expect("(")?;
        let condition = self.expression()?;
        self.expect(")")?;
        let then = self.branch()?;
        if self.at(";") && self.ahead(1).text == "else" {
            self.advance();
        }
        let otherwise = if self.eat("else") { self.branch()? } else { Vec::new() };
        Ok(StatementKind::If { condition, then, otherwise })
    }

    fn map_loop(&mut self) -> Parse<StatementKind> {
        self.expect("(")?;
        let bracketed = self.eat("(");
        let names =
            self.list(if bracketed { ")" } else { "in" }, |parser| parser.name("a name for the key"))?;
        if bracketed {
            self.expect("in")?;
        }
        let map = self.expression()?;
        self.expect(")")?;
        Ok(StatementKind::For { names, map, body: self.branch()? })
    }

    fn assignment_or_call(&mut self) -> Parse<StatementKind> {
        let target = self.expression()?;
        let operator = match self.peek().text {
            ":=" => None,
            "++" | "+=" => Some(Binary::Add),
            "--" | "-=" => Some(Binary::Subtract),
            "=" => return Err(self.expected("`:=`").help("assignment is written `:=`")),
            _ => return Ok(StatementKind::Expression(target)),
        };
        let token = self.advance();
        let value = match token.text {
            "++" | "--" => Expression { kind: ExpressionKind::Literal(1.into()), span: token.span },
            _ => self.expression()?,
        };
        Ok(StatementKind::Assign { target, operator, value })
    }
}
