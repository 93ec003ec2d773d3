//! What the patterns come to in the classes that are loaded: what is wrong with them, and what `explain` shows.

use std::collections::HashMap;

use anyhow::Result;
use pltrace_agent::classfile::{ABSTRACT, BRIDGE, descriptor};
use pltrace_agent::protocol::{
    self, CONSTRUCTOR, Class, Command, Match, Moment, Report, Root, Step, is_called,
};
use pltrace_monitor::ast::Name;
use pltrace_monitor::{Diagnostic, Printable, Read, Spec, Value, quoted_list};

use super::agent::Agent;
use super::calls::impossible_denials;
use super::hotspot;
use super::listing::{declaration, dotted};
use super::patterns::Wanted;
use crate::target::Target;
use crate::technology::Explanation;

/// In nanoseconds, from `cargo xtask bench java`.
const THROUGH_KERNEL: u32 = 1400;
const INLINE: u32 = 50;
const REFERENCE: u32 = 80;

const LATER: &str = "it is looked for in each class that is loaded later";
const LISTED_OVERLOADS: usize = 5;

#[derive(Default)]
pub struct Diagnosis {
    pub diagnostics: Vec<Diagnostic>,
    pub explanations: Vec<Explanation>,
    /// By pid and by the name that was asked for.
    families: HashMap<(u32, String), Vec<Class>>,
}

/// Why a match cannot be hooked, if it cannot.
pub fn obstacle(wanted: &Wanted, found: &Match) -> Option<Diagnostic> {
    let role = if found.lambda_arity.is_some() { ", which a method reference calls," } else { "" };
    let message = format!(
        "`{}`{role} {}",
        Printable(&declaration(&found.class, &found.method, true)),
        Printable(&found.obstacle.as_ref()?.to_string())
    );
    Some(Diagnostic::error(wanted.span, message).help("name a narrower class, or a method that calls it"))
}

fn survey<'a>(all: &[Wanted], agents: &'a [Agent]) -> Result<Vec<(&'a Agent, Match)>> {
    let mut matches = Vec::new();
    for agent in agents {
        agent.send(&Command::Survey(Wanted::patterns_for(all, agent.roles)), None)?;
        matches.extend(agent.answer()?.into_iter().filter_map(|report| {
            if let Report::Found(found) = report { Some((agent, found)) } else { None }
        }));
    }
    matches.sort_by_cached_key(|(agent, found)| (agent.process.pid, found.class.clone()));
    Ok(matches)
}

impl Diagnosis {
    pub fn of(spec: &Spec, all: &[Wanted], agents: &[Agent], targets: &[Target]) -> Result<Self> {
        let (mut diagnosis, mut matches) = (Self::default(), survey(all, agents)?);
        // A class can load at any time. What is said of it must be older than the search that found nothing there.
        for wanted in all
            .iter()
            .filter(|wanted| matches.iter().all(|(_, found)| found.pattern != wanted.pattern.number))
        {
            let named = agents
                .iter()
                .find(|agent| agent.roles & wanted.roles != 0)
                .zip(wanted.pattern.class.as_ref());
            named.map(|(agent, class)| diagnosis.family(agent, class)).transpose()?;
        }
        if !diagnosis.families.is_empty() {
            matches = survey(all, agents)?;
        }
        for wanted in all {
            let is_inline = wanted.pattern.is_pooled;
            let own =
                Vec::from_iter(matches.iter().filter(|(_, found)| found.pattern == wanted.pattern.number));
            for (agent, found) in &own {
                diagnosis.diagnostics.extend(obstacle(wanted, found));
                diagnosis.diagnostics.extend(impossible_denials(spec, wanted, found));
                diagnosis.examine(wanted, agent, found, is_inline)?;
            }
            let mut players = targets.iter().filter(|target| target.role & wanted.roles != 0);
            match agents.iter().find(|agent| agent.roles & wanted.roles != 0) {
                Some(agent) if own.is_empty() => diagnosis.find_cause(wanted, agent)?,
                None if !players
                    .any(|target| target.is_held || hotspot::is_launcher(&target.files[0].path)) =>
                {
                    let error = Diagnostic::error(
                        wanted.span,
                        "this is a Java pattern, but no target that could raise its event is a JVM",
                    );
                    diagnosis.diagnostics.push(error.help("give the pid of the `java` process itself"));
                }
                Some(agent) => diagnosis.check_exception(wanted, agent)?,
                None => {}
            }
            if diagnosis.explanations.iter().all(|explanation| explanation.event != wanted.event) {
                diagnosis.explain(
                    wanted,
                    "each method that it matches, as its class is loaded".into(),
                    Vec::new(),
                    is_inline,
                );
            }
        }
        Ok(diagnosis)
    }

    fn family(&mut self, agent: &Agent, name: &str) -> Result<&[Class]> {
        let key = (agent.process.pid, name.to_owned());
        if !self.families.contains_key(&key) {
            self.families.insert(key.clone(), agent.classes(&Command::DescribeFamily(name.into()))?);
        }
        Ok(&self.families[&key])
    }

    fn check_exception(&mut self, wanted: &Wanted, agent: &Agent) -> Result<()> {
        let Some(class) = wanted.written.throwing.as_ref().and_then(|thrown| thrown.written_type.as_ref())
        else {
            return Ok(());
        };
        let family = self.family(agent, &class.text)?;
        let is_thrown = |known: &Class| {
            known.name == "java/lang/Throwable" || known.is_interface && is_called(&known.name, &class.text)
        };
        let diagnostic = match family.is_empty() {
            true => Some(not_loaded(agent, class)?),
            false => (!family.iter().any(is_thrown))
                .then(|| Diagnostic::error(class.span, format!("`{}` is not an exception", class.text))),
        };
        self.diagnostics.extend(diagnostic);
        Ok(())
    }

    fn find_cause(&mut self, wanted: &Wanted, agent: &Agent) -> Result<()> {
        let (method, at) =
            (&wanted.pattern.method, wanted.written.method.as_ref().map_or(wanted.span, |name| name.span));
        let Some((class, written)) = wanted.pattern.class.as_ref().zip(wanted.written.class.as_ref()) else {
            let message = format!("no class that {agent} has loaded has a method `{method}` that fits");
            self.diagnostics.push(Diagnostic::warning(at, message).help(LATER));
            return Ok(());
        };
        let family = self.family(agent, class)?;
        let diagnostic = match family.iter().find(|known| is_called(&known.name, class)) {
            None => not_loaded(agent, written)?,
            Some(Class { members: None, .. }) => return Ok(()),
            Some(Class { name, is_interface: true, .. }) if method == CONSTRUCTOR => Diagnostic::error(
                written.span,
                format!("{} is an interface, so it has no constructor", Printable(&dotted(name))),
            ),
            Some(Class { name, .. }) => {
                let methods = || {
                    family.iter().flat_map(|known| {
                        known
                            .members
                            .iter()
                            .flat_map(|[_, methods]| methods)
                            .map(move |method| (known, method))
                    })
                };
                let same = methods().filter(|(known, other)| {
                    other.name == *method
                        && other.flags & BRIDGE == 0
                        && (method != CONSTRUCTOR || known.name == *name)
                });
                let same = Vec::from_iter(
                    same.take(LISTED_OVERLOADS).map(|(known, other)| declaration(&known.name, other, true)),
                );
                match same.is_empty() {
                    true => Diagnostic::error(at, format!("{} has no method `{method}`", Printable(&dotted(name))))
                        .help(format!("`pltrace list --pid {} {class}` shows what it has", agent.process.pid))
                        .suggest(method, methods().map(|(_, other)| &*other.name).filter(|name| !name.contains(char::is_control))),
                    false => Diagnostic::error(wanted.span, format!("the pattern does not fit {}", Printable(&quoted_list(&same, "or"))))
                        .help("`...` stands for further arguments; a static method has no receiver, a void one no result, and only overrides count in subclasses"),
                }
            }
        };
        self.diagnostics.push(diagnostic);
        Ok(())
    }

    fn examine(&mut self, wanted: &Wanted, agent: &Agent, found: &Match, is_inline: bool) -> Result<()> {
        let (class, method) = (format!("L{};", found.class), &found.method);
        let mut values = Vec::new();
        for (read, written) in wanted.pattern.reads.iter().zip(&wanted.extraction.reads) {
            let (start, declared) = match (&read.root, wanted.pattern.moment) {
                (Root::Class(name), _) => (format!("class {name}"), Some(format!("L{name};"))),
                (Root::Receiver, _) if found.lambda_arity.is_some() => {
                    ("the lambda, which cannot be read".into(), None)
                }
                (Root::Receiver, _) => ("the receiver".into(), Some(class.clone())),
                (Root::Argument(position), _) => {
                    let declared = descriptor::parameters(&method.descriptor)
                        .nth(*position)
                        .filter(|_| found.lambda_arity.is_none());
                    (format!("argument {}", position + 1), declared.map(String::from))
                }
                (Root::Outcome, Moment::Throw) => ("the exception".into(), None),
                (Root::Outcome, _) if method.name == CONSTRUCTOR => {
                    ("the new object".into(), Some(class.clone()))
                }
                (Root::Outcome, _) => {
                    ("the result".into(), Some(descriptor::result(&method.descriptor).into()))
                }
            };
            let declared = self.follow(agent, declared, (read, written))?;
            self.diagnostics.extend(declared.as_ref().and_then(|declared| misfit(declared, written, found)));
            let how = if read.steps.is_empty() { start } else { format!("from {start}") };
            let kind = declared
                .as_ref()
                .map(|declared| format!(", of type {}", Printable(&dotted(&descriptor::in_source(declared)))))
                .unwrap_or_default();
            values.push((
                path(written),
                how + &kind,
                declared
                    .is_none_or(|declared| descriptor::letter(&declared) == b'L' || !read.steps.is_empty()),
            ));
        }
        if method.flags & ABSTRACT == 0 {
            let moment = match wanted.pattern.moment {
                Moment::Entry => "the entry of",
                Moment::Return => "each return from",
                Moment::Throw => "each exception out of",
            };
            let role = if found.lambda_arity.is_some() { ", when a lambda calls it," } else { "" };
            self.explain(
                wanted,
                format!("{moment} {}{role} in {agent}", Printable(&declaration(&found.class, method, true))),
                values,
                is_inline,
            );
        }
        Ok(())
    }

    /// Each value says whether reading it takes calls to the JVM.
    fn explain(
        &mut self,
        wanted: &Wanted,
        place: String,
        values: Vec<(String, String, bool)>,
        is_inline: bool,
    ) {
        let (engine, cost) = if is_inline { ("inline", INLINE) } else { ("kernel", THROUGH_KERNEL) };
        self.explanations.push(Explanation {
            event: wanted.event,
            place,
            probes: Vec::new(),
            nanoseconds: cost + REFERENCE * values.iter().filter(|(.., is_slow)| *is_slow).count() as u32,
            values: values.into_iter().map(|(name, how, _)| (name, how)).collect(),
            engine,
        });
    }

    /// The declared type at the end of a path, as far as the loaded classes show it.
    fn follow(
        &mut self,
        agent: &Agent,
        mut declared: Option<String>,
        (read, written): (&protocol::Read, &Read),
    ) -> Result<Option<String>> {
        for step in &read.steps {
            let Some(holder) = declared.take() else { break };
            let (class, mut near) = (descriptor::class_name(&holder), Vec::new());
            declared = match (step, holder.strip_prefix('[')) {
                (Step::Element(_), Some(element)) => Some(element.into()),
                (Step::Field(name), Some(_)) if name == "length" => Some("I".into()),
                _ if class == "java/lang/Object" => break,
                (Step::Field(name), None) if holder.starts_with('L') => {
                    let family = self.family(agent, class)?;
                    let is_open = family.iter().any(|known| {
                        known.members.is_none() || known.is_interface && is_called(&known.name, class)
                    });
                    near.extend(
                        family
                            .iter()
                            .flat_map(|known| &known.members)
                            .flat_map(|[fields, _]| fields)
                            .cloned(),
                    );
                    let mut types = Vec::from_iter(
                        near.iter().filter(|field| field.name == *name).map(|field| &field.descriptor),
                    );
                    types.dedup();
                    match types[..] {
                        [only] => Some(only.clone()),
                        [] if !is_open && !family.is_empty() => None,
                        _ => break,
                    }
                }
                _ => None,
            };
            if declared.is_none() {
                let holder = Printable(&dotted(&descriptor::in_source(&holder))).to_string();
                self.diagnostics.push(match step {
                    Step::Element(_) => Diagnostic::error(written.span, format!("{holder} is not an array")),
                    Step::Field(name) => {
                        Diagnostic::error(written.span, format!("{holder} has no field `{name}`")).suggest(
                            name,
                            near.iter()
                                .map(|field| &*field.name)
                                .filter(|name| !name.contains(char::is_control)),
                        )
                    }
                });
            }
        }
        Ok(declared)
    }
}

fn not_loaded(agent: &Agent, Name { text: class, span }: &Name) -> Result<Diagnostic> {
    let (loaded, written) = (agent.classes(&Command::ListClasses)?, Vec::from_iter(class.split(['.', '$'])));
    let as_written = |known: &Class| {
        let names = Vec::from_iter(known.name.split(['/', '$']));
        Printable(&names[names.len().saturating_sub(written.len())..].join(".")).to_string()
    };
    let is_elsewhere = |known: &&Class| {
        written[0].starts_with(char::is_lowercase) && is_called(&known.name, written[written.len() - 1])
    };
    let (names, elsewhere) = (
        Vec::from_iter(loaded.iter().map(as_written)),
        Vec::from_iter(loaded.iter().filter(is_elsewhere).take(3).map(|known| dotted(&known.name))),
    );
    Ok(Diagnostic::warning(*span, format!("{agent} has loaded no class `{class}` so far"))
        .help(LATER)
        .suggest(class, names.iter().map(String::as_str))
        .help_if(
            !elsewhere.is_empty(),
            &format!("did you mean {}?", Printable(&quoted_list(&elsewhere, "or"))),
        ))
}

fn path(Read { root, steps, .. }: &Read) -> String {
    steps.iter().fold(root.text.to_string(), |path, step| match step {
        pltrace_monitor::Step::Field(name) => format!("{path}.{name}"),
        pltrace_monitor::Step::Element(position) => format!("{path}[{position}]"),
    })
}

fn misfit(declared: &str, read: &Read, found: &Match) -> Option<Diagnostic> {
    let boxed = descriptor::BOXES.iter().find(|(class, _)| *class == descriptor::class_name(declared));
    let example: Value = match boxed.map_or(descriptor::letter(declared), |&(_, letter)| letter) {
        b'L' if declared == "Ljava/lang/String;" => "".into(),
        b'L' => return None,
        b'Z' => true.into(),
        b'F' | b'D' => 0.5.into(),
        _ => 0.into(),
    };
    let (actual, method) = (descriptor::in_source(declared), declaration(&found.class, &found.method, true));
    let message = format!(
        "the spec uses `{}` as {}, but its type is {actual} in `{}`",
        path(read),
        read.value_type.described(),
        Printable(&method)
    );
    read.value_type.admit(example).is_none().then(|| {
        Diagnostic::error(read.span, message).help("to choose among overloads, give the arguments' types")
    })
}
