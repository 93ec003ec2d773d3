//! From a spec's Java patterns to what the agent is told.

use pltrace_agent::message::MAX_PATTERNS;
use pltrace_agent::protocol::{self, CONSTRUCTOR, Moment, Root};
use pltrace_common::plan::MAX_VALUES;
use pltrace_monitor::ast::{MethodPattern, Name, Pattern, PatternArgument};
use pltrace_monitor::shortcut::Shortcut;
use pltrace_monitor::{
    Diagnostic, Effect, EventId, EventType, Extraction, Read, Span, Spec, Step, ValueType,
};

use crate::target::{Roles, Target};

/// The hook may also need the receiver and the exception, to decide whether a call counts.
const MAX_READS: usize = MAX_VALUES - 2;

/// A Java source of an event. Its position among them is its pattern's number.
#[derive(Clone)]
pub struct Wanted {
    pub event: EventId,
    pub span: Span,
    pub written: MethodPattern,
    pub extraction: Extraction,
    pub roles: Roles,
    pub pattern: protocol::Pattern,
}

impl Wanted {
    pub fn all(spec: &Spec, targets: &[Target], is_inline: bool) -> (Vec<Self>, Vec<Diagnostic>) {
        let (mut all, mut errors) = (Vec::new(), Vec::new());
        for event in spec.events() {
            for (source, extraction) in event.sources.iter().zip(&event.extractions) {
                let (Pattern::Method(written), Some(extraction)) = (&source.pattern, extraction) else {
                    continue;
                };
                if event.may_be_denied && (written.returning.is_some() || written.throwing.is_some()) {
                    errors.push(
                        Diagnostic::error(
                            source.span,
                            "a rule can `deny` or `throw` here, but the call has run by then",
                        )
                        .help("use its entry"),
                    );
                }
                let denials = spec
                    .interventions()
                    .iter()
                    .filter(|action| action.effect == Effect::Deny && action.causes.contains(&event.id));
                errors.extend(denials.filter(|_| written.method.is_none()).map(|denial| {
                    Diagnostic::error(
                        denial.span,
                        "a constructor can only `throw`, since it has no result to replace",
                    )
                }));
                match pattern(all.len(), (written, source.span), extraction) {
                    Err(error) => errors.push(error),
                    Ok(pattern) => all.push(Self {
                        event: event.id,
                        span: source.span,
                        written: written.clone(),
                        extraction: extraction.clone(),
                        roles: Target::roles_playing(event.component.as_deref(), targets),
                        pattern: protocol::Pattern {
                            is_pooled: is_inline || event.blocks,
                            blocks: event.blocks,
                            may_be_denied: event.may_be_denied,
                            shortcut: shortcut(event, extraction),
                            sample: event.sample.and_then(|(position, share)| {
                                Some((extraction.plain_read(position)?, share))
                            }),
                            ..pattern
                        },
                    }),
                }
            }
        }
        (all, errors)
    }

    pub fn patterns_for(all: &[Self], roles: Roles) -> Vec<protocol::Pattern> {
        all.iter().filter(|wanted| wanted.roles & roles != 0).map(|wanted| wanted.pattern.clone()).collect()
    }
}

fn pattern(
    number: usize,
    (written, span): (&MethodPattern, Span),
    extraction: &Extraction,
) -> Result<protocol::Pattern, Diagnostic> {
    let text = |name: &Option<Name>| name.as_ref().map(|name| name.text.to_string());
    let (moment, outcome) = match (&written.returning, &written.throwing) {
        (Some(result), _) => (Moment::Return, Some(result)),
        (_, Some(thrown)) => (Moment::Throw, Some(thrown)),
        _ => (Moment::Entry, None),
    };
    if let (None, Some(thrown)) = (&written.method, &written.throwing) {
        let error =
            Diagnostic::error(thrown.span, "the JVM allows no handler around the whole of a constructor");
        return Err(error.help("watch a method that calls it"));
    }
    if number >= MAX_PATTERNS || extraction.reads.len() > MAX_READS {
        let message = format!(
            "a spec has at most {MAX_PATTERNS} Java patterns, and each reads at most {MAX_READS} values"
        );
        return Err(Diagnostic::error(span, message));
    }
    Ok(protocol::Pattern {
        number: number as u16,
        is_pooled: false,
        blocks: false,
        may_be_denied: false,
        shortcut: None,
        sample: None,
        class: text(&written.class)
            .filter(|class| written.method.is_none() || !protocol::is_called("java/lang/Object", class)),
        method: text(&written.method).unwrap_or(CONSTRUCTOR.into()),
        types: written.arguments.iter().map(|argument| text(&argument.written_type)).collect(),
        has_rest: written.has_rest,
        moment,
        outcome_type: outcome.and_then(|outcome| text(&outcome.written_type)),
        reads: extraction.reads.iter().map(|path| read(path, written, outcome)).collect::<Result<_, _>>()?,
        filter: extraction.filter.clone().filter(|(code, _)| code.is_self_contained()),
    })
}

/// The agent must know the arguments, and whether `when` lets the event through.
fn shortcut(event: &EventType, extraction: &Extraction) -> Option<(Shortcut, Vec<(usize, ValueType)>)> {
    extraction.filter.as_ref().is_none_or(|(code, _)| code.is_self_contained()).then_some(())?;
    let reads = event
        .parameters
        .iter()
        .enumerate()
        .map(|(position, parameter)| Some((extraction.plain_read(position)?, parameter.value_type)));
    event.shortcut.clone().zip(reads.collect())
}

fn read(
    Read { root, steps, value_type, .. }: &Read,
    written: &MethodPattern,
    outcome: Option<&PatternArgument>,
) -> Result<protocol::Read, Diagnostic> {
    let is_root = |name: &Option<Name>| name.as_ref().is_some_and(|name| name.text == root.text);
    let mut steps = &steps[..];
    let start = if let Some(position) = written.arguments.iter().position(|argument| is_root(&argument.name))
    {
        Root::Argument(position)
    } else if outcome.is_some_and(|outcome| is_root(&outcome.name)) {
        Root::Outcome
    } else if root.text == "this" || is_root(&written.receiver) {
        match (&written.method, outcome) {
            (Some(_), _) => Root::Receiver,
            (None, Some(_)) => Root::Outcome,
            (None, None) => {
                let error =
                    Diagnostic::error(root.span, "the object does not exist yet when its constructor starts");
                return Err(error.help("add `uponReturning(made)` to the pattern"));
            }
        }
    } else if let Some(class) = take_class(root, &mut steps) {
        Root::Class(class)
    } else {
        let names =
            written.arguments.iter().chain(outcome).map(|argument| &argument.name).chain([&written.receiver]);
        let is_taken_for_class = written.receiver.is_none() && is_root(&written.class);
        return Err(Diagnostic::error(root.span, format!("`{}` is not in the pattern", root.text))
            .help(format!("write a field as `this.{0}`, and a static one as `Class.{0}`", root.text))
            .suggest(&root.text, names.flatten().map(|name| &*name.text))
            .help_if(
                is_taken_for_class,
                "to name the receiver, put its class before it, or `Object` for any",
            ));
    };
    let step = |step: &Step| match step {
        Step::Field(name) => protocol::Step::Field(name.to_string()),
        Step::Element(position) => protocol::Step::Element(*position),
    };
    Ok(protocol::Read {
        root: start,
        steps: steps.iter().map(step).collect(),
        wants_identity: *value_type == ValueType::Object,
    })
}

/// The class of a static field, as Java's conventions tell it from its package and from the field.
fn take_class(root: &Name, steps: &mut &[Step]) -> Option<String> {
    let fields =
        steps.iter().map_while(|step| if let Step::Field(name) = step { Some(&**name) } else { None });
    let names = Vec::from_iter([&*root.text].into_iter().chain(fields));
    let last = end_of_class(&names[..names.len() - 1])?;
    *steps = &steps[last..];
    Some(names[..=last].join("."))
}

/// The position of the last name that is part of a class's.
pub fn end_of_class(names: &[&str]) -> Option<usize> {
    let first = names.iter().position(|name| name.starts_with(char::is_uppercase))?;
    let is_nested = |name: &&&str| name.starts_with(char::is_uppercase) && name.contains(char::is_lowercase);
    Some(first + names[first + 1..].iter().take_while(is_nested).count())
}
