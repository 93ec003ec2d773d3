//! JSON Lines, including recordings.

use std::io::Read;

use pltrace_evaluator::{Text, Value, text_from_bytes};

use super::json_fields::{Field, Kind, split, split_plain};
use super::json_plain::read_plain;
use super::lines::Lines;
use super::names::{Names, position_of};
use super::recording::{Mark, RECORDING_VERSION, Special, field_name};
use super::{Batch, Malformed, TraceError, TraceOptions, cells};
use crate::{Answer, Ending, EventType, Input, Parameter, Spec, ValueType};

pub(super) struct Parser {
    reader: Reader,
    fields: Vec<Field>,
    /// The names and values of a line that is not plain.
    text: Vec<u8>,
}

struct Reader {
    event_field: String,
    time_field: String,
    /// The user named the time field, so a trace without it is a mistake.
    awaits_time: bool,
    /// Neither field is renamed, and no parameter is called like one.
    has_usual_names: bool,
    recording: Option<Recording>,
}

struct Recording {
    joined_late: bool,
    ending: Option<Ending>,
}

#[derive(Clone, Copy)]
struct Line<'a> {
    text: &'a [u8],
    fields: &'a [Field],
}

type Cell<'a> = (&'a [u8], Kind);

impl<'a> Line<'a> {
    #[inline(always)]
    fn exactly(self, name: &str) -> Option<Cell<'a>> {
        let is_named = |field: &&Field| {
            field.name.len() == name.len() && self.text[field.name.clone()].iter().eq(name.as_bytes())
        };
        self.fields.iter().find(is_named).map(|field| (&self.text[field.value.clone()], field.kind))
    }

    #[inline(always)]
    fn get(self, name: &str) -> Option<Cell<'a>> {
        self.exactly(name).or_else(|| self.in_any_case(name))
    }

    #[inline(never)]
    fn in_any_case(self, name: &str) -> Option<Cell<'a>> {
        let field =
            &self.fields[position_of(name, self.fields.iter().map(|field| &self.text[field.name.clone()]))?];
        Some((&self.text[field.value.clone()], field.kind))
    }
}

impl Parser {
    /// Reads a recording's first line, if the trace is one, and samples the spec as that was.
    pub fn new<R: Read>(
        spec: &mut Spec,
        options: &TraceOptions,
        lines: &mut Lines<R>,
    ) -> Result<Self, TraceError> {
        let (event_field, time_field) =
            (options.event_field.clone(), options.time_field.clone().unwrap_or("time".into()));
        let mut reader = Reader {
            event_field,
            time_field,
            awaits_time: options.time_field.is_some(),
            has_usual_names: false,
            recording: None,
        };
        while lines.unread().trim_ascii().is_empty() && lines.read_more()? {}
        if lines
            .unread()
            .trim_ascii_start()
            .strip_prefix(b"{")
            .is_some_and(|rest| rest.trim_ascii_start().starts_with(b"\"$recording\""))
        {
            let line = std::iter::from_fn(|| lines.next().map(<[u8]>::to_vec))
                .find(|line| !line.trim_ascii().is_empty());
            let mark: Mark = serde_json::from_slice(&line.unwrap_or_default())
                .map_err(|error| lines.malformed(error.to_string()))?;
            if let Some(version) = mark.recording.filter(|&version| version > RECORDING_VERSION) {
                return Err(lines.malformed(format!(
                    "this recording has format version {version}; a newer pltrace wrote it"
                )));
            }
            if let Some(sample) = &mark.sample {
                *spec = sample.apply_to(spec).map_err(|reason| lines.malformed(reason))?;
            }
            let recording = Some(Recording { joined_late: mark.joined_late, ending: None });
            reader = Reader {
                event_field: "event".into(),
                time_field: "time".into(),
                awaits_time: false,
                recording,
                ..reader
            };
        }
        let mut parameters = spec.events().flat_map(|event| &event.parameters);
        reader.has_usual_names = reader.event_field == "event"
            && !reader.awaits_time
            && !parameters.any(|parameter| reader.is_stamp(parameter));
        Ok(Self { reader, fields: Vec::new(), text: Vec::new() })
    }

    pub fn is_recording(&self) -> bool {
        self.reader.recording.is_some()
    }

    pub fn joined_late(&self) -> bool {
        self.reader.recording.as_ref().is_some_and(|recording| recording.joined_late)
    }

    pub fn ending(&self) -> Ending {
        self.reader
            .recording
            .as_ref()
            .map_or(Ending::Complete, |recording| recording.ending.unwrap_or(Ending::Detached))
    }

    pub fn parse<R>(
        &mut self,
        lines: &mut Lines<R>,
        names: &mut Names,
        batch: &mut Batch,
    ) -> Result<(), Malformed> {
        while batch.has_room() {
            if self.reader.has_usual_names
                && lines.take_each(batch, |window, event| read_plain(window, &names.forms, event))
            {
                continue;
            }
            if let Some(length) = split_plain(lines.unread(), &mut self.fields) {
                let parsed =
                    self.reader.line(Line { text: lines.unread(), fields: &self.fields }, names, batch);
                lines.skip(length, 1);
                parsed?;
                continue;
            }
            let Some(line) = lines.next() else {
                return if lines.is_exhausted() { self.reader.finish(batch) } else { Ok(()) };
            };
            let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
            if line.is_empty() {
                continue;
            }
            match split(line, &mut self.text, &mut self.fields) {
                Ok(()) => self.reader.line(Line { text: &self.text, fields: &self.fields }, names, batch)?,
                // A recording can break off in mid-line.
                Err(_)
                    if self.reader.recording.is_some()
                        && lines.is_exhausted()
                        && lines.unread().is_empty() => {}
                Err(malformed) => return Err(malformed),
            }
        }
        Ok(())
    }
}

impl Reader {
    #[inline(always)]
    fn line(&mut self, line: Line, names: &mut Names, batch: &mut Batch) -> Result<(), Malformed> {
        let name = line.get(&self.event_field);
        let event = name.and_then(|(name, _)| names.find(name));
        let mut ids = [0; 2];
        // A line that holds only a name and the parameters needs no search for the optional fields.
        if event.is_none_or(|event| {
            line.fields.len() > event.parameters.len() + 1
                || event.parameters.iter().any(|parameter| self.is_stamp(parameter))
        }) {
            ids = self.stamp(line, event, batch)?;
        }
        let Some(event) = event else { return self.other_line(line, name, names, batch) };
        for (place, parameter) in batch.arguments(event.parameters.len()).iter_mut().zip(&event.parameters) {
            match line.exactly(&parameter.name) {
                Some((text, kind)) if self.recording.is_none() || !self.is_stamp(parameter) => {
                    read_into(place, (text, kind), parameter, event)?
                }
                _ => self.read_elsewhere(place, line, parameter, event)?,
            }
        }
        batch.push_event(event.id, event.parameters.len(), ids);
        Ok(())
    }

    #[inline(always)]
    fn is_stamp(&self, parameter: &Parameter) -> bool {
        parameter.name == self.time_field || matches!(&*parameter.name, "pid" | "tid" | "event")
    }

    /// A field that is also a parameter, as a `pid` may be a name, is a stamp only if it reads as one.
    fn stamp(
        &mut self,
        line: Line,
        event: Option<&EventType>,
        batch: &mut Batch,
    ) -> Result<[u32; 2], Malformed> {
        let given = |cell: &Cell| *cell != (b"null", Kind::Other);
        let is_parameter = |field: &str| {
            event.is_some_and(|event| event.parameters.iter().any(|parameter| parameter.name == field))
        };
        match line.get(&self.time_field).filter(given).map(|(text, _)| cells::time(text)) {
            Some(Err(malformed)) if !is_parameter(&self.time_field) => return Err(malformed),
            Some(Ok(time)) => (batch.time, self.awaits_time) = (time, false),
            _ => {}
        }
        let id = |field| {
            let id = line.exactly(field).filter(given).map_or(Ok(0), |(text, _)| cells::id(text, field));
            if is_parameter(field) { id.or(Ok(0)) } else { id }
        };
        Ok([id("pid")?, id("tid")?])
    }

    /// Finds a parameter that is escaped, in another letter case, or inside another field.
    fn read_elsewhere(
        &self,
        place: &mut Value,
        line: Line,
        parameter: &Parameter,
        event: &EventType,
    ) -> Result<(), Malformed> {
        let name = if self.recording.is_some() {
            field_name(&parameter.name)
        } else {
            parameter.name.as_str().into()
        };
        if let Some(cell) = line.get(&name) {
            return read_into(place, cell, parameter, event);
        }
        let inner = name.find(['.', '[']).and_then(|end| {
            let mut outer: serde_json::Value = serde_json::from_slice(line.get(&name[..end])?.0).ok()?;
            outer
                .pointer_mut(&name[end..].replace(['.', '['], "/").replace(']', ""))
                .map(serde_json::Value::take)
        });
        match inner.ok_or_else(|| cells::missing(parameter, event))? {
            serde_json::Value::String(text) => {
                read_into(place, (text.as_bytes(), Kind::String), parameter, event)
            }
            other => read_into(place, (other.to_string().as_bytes(), Kind::Other), parameter, event),
        }
    }

    /// An undeclared event, or one of a recording's marks.
    fn other_line(
        &mut self,
        line: Line,
        name: Option<Cell>,
        names: &mut Names,
        batch: &mut Batch,
    ) -> Result<(), Malformed> {
        let number = |text| cells::plain_int(text).map(|number| number as u64);
        if let Some((name, _)) = name {
            names.skip(name, batch);
        } else if line.exactly("$recording").is_some() {
            return Err("a recording starts here, in the middle of a trace; check each recording as a file of its own".into());
        } else if let (Some(recording), Some((how, _))) = (&mut self.recording, line.exactly("$end")) {
            recording.ending = Some(if how == b"complete" { Ending::Complete } else { Ending::Detached });
            batch.push(Input::Time(batch.time));
        } else if let Some((call, _)) = line.exactly("$asked").or_else(|| line.exactly("$did")) {
            let value = line.exactly("answer").and_then(|(text, kind)| match (kind, text) {
                (Kind::String, _) => Some(Value::Text(json_text(text))),
                (_, b"null") => Some(Value::Null),
                (_, [b'{', ..]) => serde_json::from_slice::<Special>(text).ok().map(Value::from),
                _ => literal(text),
            });
            let (is_action, cpu_nanos) = (
                line.exactly("$did").is_some(),
                line.exactly("cpuNanos").and_then(|(nanos, _)| number(nanos)),
            );
            batch.push_answer(Answer {
                call: json_text(call).to_string(),
                value,
                is_action,
                cpu_nanos: cpu_nanos.unwrap_or_default(),
            });
        } else if let Some((lost, _)) = line.exactly("$gap") {
            batch.push(Input::Gap(batch.time, number(lost)));
        } else if let Some(Value::Object(object)) = line
            .exactly("$died")
            .and_then(|(text, _)| serde_json::from_slice::<Special>(text).ok())
            .map(Value::from)
        {
            batch.push(Input::Death(batch.time, object));
        } else if let Some(point) = line.exactly("$point").and_then(|(point, _)| number(point)) {
            batch.push(Input::Point(batch.time, point));
        } else {
            return Err(format!(
                "field `{}` is missing; if another field names the event, give it with --event-field",
                self.event_field
            ));
        }
        Ok(())
    }

    fn finish(&mut self, batch: &mut Batch) -> Result<(), Malformed> {
        if let Some(Recording { ending: ending @ None, .. }) = &mut self.recording {
            *ending = Some(Ending::Detached);
            batch.warn("the recording breaks off before its end".into());
            batch.push(Input::Gap(batch.time, None));
        }
        if self.awaits_time { Err(format!("no line has a field `{}`", self.time_field)) } else { Ok(()) }
    }
}

/// JSON has types of its own, which an untyped parameter keeps.
#[inline(always)]
fn read_into(
    place: &mut Value,
    (text, kind): Cell,
    parameter: &Parameter,
    event: &EventType,
) -> Result<(), Malformed> {
    let is_untyped = matches!(parameter.value_type, ValueType::Any | ValueType::Object);
    let value = match (kind, text) {
        (Kind::String, _) if is_untyped || parameter.value_type == ValueType::String => {
            Value::Text(json_text(text))
        }
        (Kind::String, _) => return cells::read_into(place, text, parameter, event),
        (Kind::Other, b"null") => Value::Null,
        (Kind::Other, [b'{' | b'[', ..]) => {
            serde_json::from_slice::<Special>(text).map_or_else(|_| compact(text), Value::from)
        }
        (Kind::Other, _) if is_untyped && cells::plain_int(text).is_none() => {
            literal(text).ok_or_else(|| cells::wrong_type(text, parameter, event))?
        }
        (Kind::Other, _) => return cells::read_into(place, text, parameter, event),
    };
    *place = parameter.value_type.admit(value).ok_or_else(|| cells::wrong_type(text, parameter, event))?;
    Ok(())
}

/// An object or an array stands for its content, however that is spaced or ordered.
fn compact(json: &[u8]) -> Value {
    serde_json::from_slice::<serde_json::Value>(json)
        .map_or_else(|_| Value::Text(text_from_bytes(json)), |value| value.to_string().into())
}

fn literal(text: &[u8]) -> Option<Value> {
    let text = str::from_utf8(text).ok()?;
    match text.parse::<i128>() {
        // An id too large for an int must not be rounded into another.
        Ok(int) => Value::from_wide(int).or(Some(text.into())),
        Err(_) => text.parse().ok().map(Value::Boolean).or_else(|| cells::float(text)),
    }
}

/// A recording's strings already have their stray bytes escaped, and must not have it done again.
#[inline(always)]
fn json_text(bytes: &[u8]) -> Text {
    str::from_utf8(bytes).map_or_else(|_| text_from_bytes(bytes), Into::into)
}
