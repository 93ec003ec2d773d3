//! Writes recordings: JSON Lines with enough added for a later check to reach the same verdict.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};

use pltrace_evaluator::{Object, Process, Time, Unreadable, Value};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::partition::Positions;
use crate::{Answer, Ending, Event, Input, Share, Spec};

/// The format that [`Recorder`] writes.
pub const RECORDING_VERSION: u64 = 1;

/// A recording's first line.
#[derive(Serialize, Deserialize)]
pub(super) struct Mark {
    #[serde(rename = "$recording")]
    pub recording: Option<u64>,
    #[serde(rename = "joinedLate")]
    pub joined_late: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<Sample>,
}

/// What `--sample` kept.
#[derive(Serialize, Deserialize)]
pub(super) struct Sample {
    every: Share,
    /// By event, the parameter that decided.
    by: BTreeMap<SmolStr, SmolStr>,
}

impl Sample {
    fn of(spec: &Spec) -> Option<Self> {
        let by = spec
            .inputs()
            .filter_map(|event| Some((event.name.clone(), event.parameters[event.sample?.0].name.clone())));
        Some(Self { every: spec.sample()?, by: by.collect() })
    }

    /// The spec sampled in the same way, unless what was dropped could then accuse.
    pub fn apply_to(&self, spec: &Spec) -> Result<Spec, String> {
        let (used, mut known) =
            (spec.inputs().filter(|event| spec.uses(event.id) && !event.is_emitted), Positions::new());
        let refuse = |reason: String| {
            format!(
                "it was recorded with --sample 1/{}, which does not suit this spec: {reason}",
                self.every.0
            )
        };
        for event in used {
            let position = |key: &SmolStr| {
                let found = event.parameters.iter().position(|parameter| parameter.name == *key);
                found.ok_or_else(|| refuse(format!("`{}` lacks the key", event.name)))
            };
            known.insert(event.id, self.by.get(&event.name).map(position).transpose()?);
        }
        match known.values().all(Option::is_none) {
            true => Ok(spec.clone()),
            false => spec.sampled_by(self.every, &known).map_err(|mistake| refuse(mistake.message)),
        }
    }
}

/// A value that JSON has no type for.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) enum Special {
    #[serde(rename = "$object")]
    Object { address: u64, pid: u32, host: u16, epoch: u16 },
    #[serde(rename = "$unreadable")]
    Unreadable(Unreadable),
}

impl From<Object> for Special {
    fn from(Object { address, process: Process { pid, host, epoch } }: Object) -> Self {
        Self::Object { address, pid, host, epoch }
    }
}

impl From<Special> for Value {
    fn from(special: Special) -> Self {
        match special {
            Special::Object { address, pid, host, epoch } => {
                Object { address, process: Process { pid, host, epoch } }.into()
            }
            Special::Unreadable(reason) => Self::Unreadable(reason),
        }
    }
}

/// A parameter that is called like one of a line's own fields is written with an `@`.
pub(super) fn field_name(parameter: &str) -> Cow<'_, str> {
    if matches!(parameter, "event" | "time" | "pid" | "tid") {
        format!("@{parameter}").into()
    } else {
        parameter.into()
    }
}

/// Shows a value as plain JSON, for reading. An object is its address, and an unreadable value is null.
pub struct Json<'a>(pub &'a Value);

impl fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Value::Null | Value::Boolean(_) | Value::Int(_) | Value::LargeInt(_) | Value::Time(_) => {
                self.0.fmt(f)
            }
            // Unlike `Display`, this always has a point or an exponent, and so reads back as a float.
            Value::Float(float) => write!(f, "{float:?}"),
            Value::Unreadable(_) => f.write_str("null"),
            other => serde_json::Value::from(other.to_string()).fmt(f),
        }
    }
}

pub struct Recorder<W> {
    writer: W,
    spec: Spec,
}

impl<W: Write> Recorder<W> {
    pub fn new(mut writer: W, spec: &Spec, joined_late: bool) -> io::Result<Self> {
        serde_json::to_writer(
            &mut writer,
            &Mark { recording: Some(RECORDING_VERSION), joined_late, sample: Sample::of(spec) },
        )?;
        writeln!(writer)?;
        Ok(Self { writer, spec: spec.clone() })
    }

    pub fn record(&mut self, input: &Input) -> io::Result<()> {
        match *input {
            Input::Event(event) => self.event(&event),
            Input::Undeclared(time) => writeln!(self.writer, r#"{{"event":"$undeclared","time":{time}}}"#),
            Input::Point(time, point) => writeln!(self.writer, r#"{{"$point":{point},"time":{time}}}"#),
            Input::Gap(time, lost) => {
                writeln!(self.writer, r#"{{"$gap":{},"time":{time}}}"#, serde_json::json!(lost))
            }
            Input::Death(time, object) => {
                writeln!(
                    self.writer,
                    r#"{{"$died":{},"time":{time}}}"#,
                    serde_json::json!(Special::from(object))
                )
            }
            Input::Answer(_, Answer { call, value, is_action, cpu_nanos }) => {
                let kind = if *is_action { "$did" } else { "$asked" };
                write!(self.writer, r#"{{"{kind}":{},"cpuNanos":{cpu_nanos}"#, serde_json::json!(call))?;
                value.iter().filter(|_| !is_action).try_for_each(|value| {
                    write!(self.writer, r#","answer":"#).and_then(|()| write_value(&mut self.writer, value))
                })?;
                writeln!(self.writer, "}}")
            }
            // The next stamp, or the final time, fires the same clocks.
            Input::Time(_) => Ok(()),
        }
    }

    fn event(&mut self, &Event { id, arguments, stamp }: &Event) -> io::Result<()> {
        let (event, writer) = (self.spec.event_type(id), &mut self.writer);
        write!(
            writer,
            r#"{{"event":"{}","time":{},"pid":{},"tid":{}"#,
            event.name, stamp.time, stamp.pid, stamp.tid
        )?;
        for (parameter, value) in event.parameters.iter().zip(arguments) {
            write!(writer, r#","{}":"#, field_name(&parameter.name))?;
            write_value(writer, value)?;
        }
        writer.write_all(b"}\n")
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }

    /// Without this last line, a recording reads as broken off.
    pub fn finish(&mut self, ending: Ending, time: Time) -> io::Result<()> {
        let how = if ending == Ending::Complete { "complete" } else { "detached" };
        writeln!(self.writer, r#"{{"$end":"{how}","time":{time}}}"#)?;
        self.flush()
    }
}

#[inline(always)]
fn write_value(writer: &mut impl Write, value: &Value) -> io::Result<()> {
    match *value {
        Value::Object(object) => Ok(serde_json::to_writer(writer, &Special::from(object))?),
        Value::Unreadable(reason) => Ok(serde_json::to_writer(writer, &Special::Unreadable(reason))?),
        Value::Text(ref text) => Ok(serde_json::to_writer(writer, &**text)?),
        _ => write!(writer, "{}", Json(value)),
    }
}
