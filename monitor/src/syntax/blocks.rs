//! The grammar of scopes and of the blocks in them.

use super::ast::*;
use super::lexer::{Kind, Token};
use super::parser::{Parse, Parser};
use crate::{Diagnostic, Language, SystemSide};

const BLOCKS: [&str; 9] =
    ["state", "events", "conditions", "actions", "rules", "automaton", "upon", "foreach", "import"];

impl Parser<'_> {
    pub fn file(&mut self) -> Vec<Item> {
        let mut items = Vec::new();
        while self.peek().kind != Kind::End {
            if self.at("}") {
                let span = self.advance().span;
                self.report(Diagnostic::error(span, "this `}` closes nothing").help("remove it"));
            } else {
                self.recovering(|parser| parser.scope_item(&mut items));
            }
        }
        items
    }

    fn scope_item(&mut self, items: &mut Vec<Item>) -> Parse<()> {
        let keyword = self.name("a block such as `events` or `rules`")?;
        match &*keyword.text {
            "state" => self.sided_block(None, &mut |parser, _| parser.variables(items)),
            "conditions" => self.sided_block(None, &mut |parser, side| {
                parser.routine(side).map(|routine| items.push(Item::Condition(routine)))
            }),
            "actions" => self.sided_block(None, &mut |parser, side| {
                parser.routine(side).map(|routine| items.push(Item::Action(routine)))
            }),
            "events" => self.block(|parser| parser.event().map(|event| items.push(Item::Event(event)))),
            "rules" => self.block(|parser| parser.rule().map(|rule| items.push(Item::Rule(rule)))),
            "automaton" => self.automaton().map(|automaton| items.push(Item::Automaton(automaton))),
            "upon" | "foreach" => self.scope(&keyword).map(|scope| items.push(Item::Scope(scope))),
            "import" => {
                let name = self.string("the file's name in quotes")?;
                items.extend(self.files.import(self.path, &name)?);
                self.end_of_item()
            }
            other => {
                // The block's declarations are unknown, so its end is the place to go on from.
                self.advance();
                Err(Diagnostic::error(keyword.span, format!("`{other}` is not a kind of block"))
                    .help(format!("a scope holds {}", crate::quoted_list(&BLOCKS, "and")))
                    .suggest(other, BLOCKS))
            }
        }
    }

    fn scope(&mut self, keyword: &Name) -> Parse<Scope> {
        let head = if keyword.text == "foreach" {
            self.expect("(")?;
            ScopeHead::Foreach(self.list(")", |parser| parser.name("a key's name"))?)
        } else {
            let close = if self.eat("(") { Some(")") } else { self.eat("{").then_some("}") };
            let event = self.event_use()?;
            close.map(|close| self.expect(close)).transpose()?;
            ScopeHead::Upon(event)
        };
        let span = self.span_from(keyword.span);
        let mut items = Vec::new();
        self.files.enter(span)?;
        let parsed = self.block(|parser| parser.scope_item(&mut items));
        self.files.open.pop();
        parsed.map(|()| Scope { head, span, items })
    }

    /// A block whose declarations may be wrapped in `systemSide { }` or `monitorSide { }`.
    fn sided_block(
        &mut self,
        side: Option<&Option<SystemSide>>,
        declaration: &mut dyn FnMut(&mut Self, Option<SystemSide>) -> Parse<()>,
    ) -> Parse<()> {
        self.block(|parser| {
            let wraps = side.is_none() && matches!(parser.ahead(1).text, "{" | "@" | "threadSafe");
            match parser.peek().text {
                "monitorSide" | "remoteSide" if wraps => {
                    parser.advance();
                    parser.sided_block(Some(&None), declaration)
                }
                "systemSide" if wraps => {
                    parser.advance();
                    let component = parser.component()?.map(|name| name.text);
                    let side = SystemSide { component, is_thread_safe: parser.eat("threadSafe") };
                    parser.sided_block(Some(&Some(side)), declaration)
                }
                _ => declaration(parser, side.cloned().flatten()),
            }
        })
    }

    fn component(&mut self) -> Parse<Option<Name>> {
        self.eat("@").then(|| self.name("a component's name")).transpose()
    }

    fn variables(&mut self, items: &mut Vec<Item>) -> Parse<()> {
        let declared_type = self.declared_type()?;
        loop {
            let name = self
                .name("a variable's name")
                .map_err(|error| error.help("write the type first: `int count;`"))?;
            let initial = (self.eat(":=") || self.eat("=")).then(|| self.expression()).transpose()?;
            items.push(Item::Variable(Variable { name, declared_type: declared_type.clone(), initial }));
            if !self.eat(",") {
                return self.end_of_item();
            }
        }
    }

    fn declared_type(&mut self) -> Parse<Type> {
        let (base, mut map_depth) = (self.name("a type")?, 0);
        while self.eat("[") {
            self.expect("]").map_err(|error| error.help("a map takes any key, and is written `int[]`"))?;
            map_depth += 1;
        }
        Ok(Type { base, map_depth })
    }

    fn parameters(&mut self) -> Parse<Vec<Parameter>> {
        if !self.eat("(") {
            return Ok(Vec::new());
        }
        self.list(")", |parser| {
            let is_typed = parser.ahead(1).kind == Kind::Name || parser.ahead(1).text == "[";
            let declared_type = is_typed.then(|| parser.declared_type()).transpose()?;
            Ok(Parameter { name: parser.name("a parameter's name")?, declared_type })
        })
    }

    fn event(&mut self) -> Parse<Event> {
        let is_async = self.eat_keyword("async");
        if self.at_keyword("event") || self.at("event") && self.ahead(1).text == "@" {
            self.advance();
        }
        let component = self.component()?;
        let start = self.position;
        let name = self.name("an event's name")?;
        let parameters = self.parameters()?;
        let mut sources = Vec::new();
        while self.eat(if sources.is_empty() { "=" } else { "|" }) {
            sources.push(self.source(&parameters)?);
        }
        let words =
            self.tokens[start..self.position].iter().map(|token| token.text).filter(|&text| text != ";");
        let spelling = words.collect::<Vec<_>>().join(" ");
        self.eat(";");
        Ok(Event { name, component, is_async, parameters, sources, spelling })
    }

    fn routine(&mut self, side: Option<SystemSide>) -> Parse<Routine> {
        let name = self.name("a name")?;
        let parameters = self.parameters()?;
        self.expect("=")?;
        let language = [("c", Language::C), ("java", Language::Java)]
            .into_iter()
            .find_map(|(label, language)| (self.at(label) && self.ahead(1).text == "{").then_some(language));
        let body = if language.is_some() || side.is_some() && self.at_typed_declarations() {
            let start = self.peek().span;
            self.position += usize::from(language.is_some());
            let open = self.advance().span;
            self.skip_to_closing_brace()?;
            let close = self.advance().span;
            Body::Foreign { language, whole: start.to(close), text: open.until(close) }
        } else {
            Body::Statements(self.actions()?)
        };
        self.end_of_item()?;
        Ok(Routine { name, parameters, side, body })
    }

    /// Whether a block follows that declares a variable as C and Java do, and so is in one of those languages.
    fn at_typed_declarations(&mut self) -> bool {
        let start = self.position;
        let is_block = self.eat("{") && self.skip_to_closing_brace().is_ok();
        let inside = &self.tokens[start..std::mem::replace(&mut self.position, start)];
        let declares = |words: &[Token]| {
            words[..2].iter().all(|word| word.kind == Kind::Name)
                && words[0].text != "var"
                && words[2].text == "="
        };
        is_block && inside.windows(3).any(declares)
    }

    pub fn event_use(&mut self) -> Parse<EventUse> {
        let name = self.name("an event's name")?;
        let form = if self.eat("(") {
            EventForm::Arguments(self.list(")", Self::expression)?)
        } else if self.eat("@") {
            EventForm::Deadline(self.primary()?)
        } else {
            EventForm::Bare
        };
        Ok(EventUse { span: self.span_from(name.span), name, form })
    }

    fn rule(&mut self) -> Parse<Rule> {
        let start = self.peek().span;
        let name = (self.ahead(1).text == "=").then(|| self.name("the rule's name")).transpose()?;
        self.eat("=");
        let event = self.event_use()?;
        self.arrow_ends_expression = true;
        let condition = self.eat("\\").then(|| self.expression()).transpose()?;
        self.arrow_ends_expression = false;
        self.expect("->").map_err(|error| match &condition {
            _ if self.at("=") || self.peek().kind == Kind::Unknown => error,
            Some(_) if self.tokens[self.position.saturating_sub(2)].text == "->" => {
                error.help("`->` with no space around it reads a field; put spaces around the rule's arrow")
            }
            _ => error.help("a rule is `event \\ condition -> action;`"),
        })?;
        let actions = self.actions()?;
        let span = self.span_from(start);
        self.end_of_item()?;
        Ok(Rule { name, event, condition, actions, span })
    }

    fn automaton(&mut self) -> Parse<Automaton> {
        let name = self.name("the automaton's name")?;
        let mut automaton =
            Automaton { name, start: vec![], bad: vec![], accepting: vec![], transitions: vec![] };
        self.block(|parser| {
            let states = if parser.eat_keyword("start") {
                &mut automaton.start
            } else if parser.eat_keyword("bad") {
                &mut automaton.bad
            } else if parser.eat_keyword("accepting") {
                &mut automaton.accepting
            } else {
                return parser.transition().map(|transition| automaton.transitions.push(transition));
            };
            states.push(parser.name("a state's name")?);
            while parser.eat(",") {
                states.push(parser.name("a state's name")?);
            }
            parser.end_of_item()
        })?;
        Ok(automaton)
    }

    fn transition(&mut self) -> Parse<Transition> {
        let form =
            |error: Diagnostic| error.help("a transition is `from -> to [event \\ condition \\ actions];`");
        let from = self.name("a state's name")?;
        self.expect("->").map_err(form)?;
        let to = self.name("a state's name")?;
        self.expect("[").map_err(form)?;
        let event = self.event_use()?;
        let has_condition = self.eat("\\") && !self.at("\\") && !self.at("]");
        let condition = has_condition.then(|| self.expression()).transpose()?;
        let actions = if self.eat("\\") && !self.at("]") { self.statements_until("]")? } else { Vec::new() };
        let span = from.span.to(self.expect("]").map_err(form)?);
        self.end_of_item()?;
        Ok(Transition { from, to, rule: Rule { name: None, event, condition, actions, span } })
    }
}
