//! Runs monitor-side `c { }` blocks in processes of their own, so that one that crashes or hangs takes nothing with it.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::process::{Child, Stdio};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, anyhow, bail};
use pltrace_monitor::{Call, CallBody, Effect, Spec, Value, ValueType, bytes_from_text, text_from_bytes};

use super::Outcome;
use super::c_block::{self, Carrier, Parameter};
use crate::launch::command_as;
use crate::pool::Pools;
use crate::privileges::Identity;
use crate::technology::Unresolved;

const MAX_WORKERS: usize = 64;
const MAX_RESULT_BYTES: u64 = 1 << 20;

/// A request is a call's number and then its arguments, each a word. That of a string is its length, or -1 for null, and
/// its bytes follow. The reply is the result, the call's processor time, and then such a string.
const SERVER: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
static FILE *pltrace_in, *pltrace_out;
static char *pltrace_texts[256];
static long pltrace_word(void) { long word; if (fread(&word, 8, 1, pltrace_in) != 1) exit(0); return word; }
static double pltrace_real(void) { long word = pltrace_word(); double real; memcpy(&real, &word, 8); return real; }
static long pltrace_text(int number) {
  long length = pltrace_word();
  if (length < 0) return 0;
  char *text = pltrace_texts[number] = realloc(pltrace_texts[number], length + 1);
  text[fread(text, 1, length, pltrace_in)] = 0;
  return (long)text;
}
static long pltrace_now(void) { struct timespec now; clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now); return now.tv_sec * 1000000000 + now.tv_nsec; }
static void pltrace_reply(struct pltrace_result result, long start, bool is_text) {
  long nanos = pltrace_now() - start;
  long length = is_text && result.word ? (long)strlen((char *)result.word) : -1;
  fwrite(&result, 16, 1, pltrace_out), fwrite(&nanos, 8, 1, pltrace_out), fwrite(&length, 8, 1, pltrace_out);
  if (length > 0) fwrite((char *)result.word, 1, length, pltrace_out);
  fflush(NULL);
}
int main(void) {
  pltrace_in = fdopen(dup(0), "r"), pltrace_out = fdopen(dup(1), "w");
  if (!freopen("/dev/null", "r", stdin) || dup2(2, 1) < 0) return 1;
  for (;;) switch (pltrace_word()) { CASES }
}
"#;

pub struct Workers {
    spec: Spec,
    /// Its folder is gone, so it is run through this.
    program: File,
    identity: Option<Identity>,
    pools: Pools,
    idle: Vec<Worker>,
    /// Each worker has a share.
    count: Arc<()>,
}

/// It is killed when this is dropped.
pub struct Worker {
    process: Child,
    replies: mpsc::Receiver<Result<Reply>>,
    call: Option<Call>,
    _share: Arc<()>,
}

type Reply = (u64, f64, u64, Option<Vec<u8>>);

impl Workers {
    /// Nothing if the spec has no such block.
    pub fn compile(spec: &Spec, identity: Option<&Identity>, pools: &Pools) -> Result<Option<Self>> {
        let (mut functions, mut cases, mut errors) = (String::new(), String::new(), Vec::new());
        for intervention in spec.interventions() {
            let Effect::Call(number) = intervention.effect else { continue };
            let call @ &Call { side: None, body: CallBody::Block { text, .. }, .. } = spec.call(number)
            else {
                continue;
            };
            let parameter = |supplied: &pltrace_monitor::Supplied| {
                let typed = Parameter::of(spec.sources().text(supplied.span), supplied.value_type);
                errors.extend(typed.is_none().then(|| Parameter::untyped(spec, supplied.span)));
                typed
            };
            let parameters = Vec::from_iter(call.supplied.iter().filter_map(parameter));
            functions +=
                &c_block::function(spec, (call, text), &format!("pltrace_block_{number}"), &parameters, "");
            let read = |(position, parameter): (usize, &Parameter)| match parameter.carrier {
                Carrier::Word => format!("long value_{position} = pltrace_word();"),
                Carrier::Real => format!("double value_{position} = pltrace_real();"),
                Carrier::Text => format!("long value_{position} = pltrace_text({position});"),
            };
            let values =
                Vec::from_iter((0..parameters.len()).map(|position| format!("value_{position}"))).join(", ");
            let (reads, is_text) = (
                String::from_iter(parameters.iter().enumerate().map(read)),
                call.result == Some(ValueType::String),
            );
            cases += &format!(
                "case {number}: {{ {reads} long start = pltrace_now(); pltrace_reply(pltrace_block_{number}({values}), start, {is_text}); break; }}\n"
            );
        }
        Unresolved::check(spec, errors)?;
        if functions.is_empty() {
            return Ok(None);
        }
        let (_folder, program) =
            c_block::compile(&(functions + &SERVER.replace("CASES", &cases)), &["-lm"], identity)?;
        let (program, identity, pools) = (File::open(program)?, identity.cloned(), pools.clone());
        Ok(Some(Self {
            spec: spec.clone(),
            program,
            identity,
            pools,
            idle: Vec::new(),
            count: Arc::default(),
        }))
    }

    /// Nothing if all are busy.
    pub fn start(&mut self, number: u32, arguments: &[Value]) -> Result<Option<Worker>> {
        let mut request = u64::from(number).to_le_bytes().to_vec();
        for (value, supplied) in arguments.iter().zip(&self.spec.call(number).supplied) {
            let (word, bytes) = match (supplied.value_type, value) {
                (ValueType::String, Value::Text(text)) => {
                    (bytes_from_text(text).len() as u64, bytes_from_text(text))
                }
                (ValueType::String, Value::Null) => (u64::MAX, Vec::new()),
                (ValueType::Float, _) if let Some(real) = value.as_float() => (real.to_bits(), Vec::new()),
                (ValueType::Int, _) if let Some(whole) = value.as_int() => (whole as u64, Vec::new()),
                (ValueType::Boolean, Value::Boolean(flag)) => ((*flag).into(), Vec::new()),
                (ValueType::Object, Value::Object(object)) => (object.address, Vec::new()),
                (ValueType::Object, Value::Null) => (0, Vec::new()),
                (wanted, _) => bail!("it was given a {} for {}", value.type_name(), wanted.described()),
            };
            request.extend(word.to_le_bytes().into_iter().chain(bytes));
        }
        let mut worker = match self.idle.pop() {
            Some(worker) => worker,
            None if Arc::strong_count(&self.count) > MAX_WORKERS => return Ok(None),
            None => self.spawn().context("cannot start a worker")?,
        };
        worker.call = Some(self.spec.call(number).clone());
        worker
            .process
            .stdin
            .as_ref()
            .context("its worker has no input")?
            .write_all(&request)
            .context("its worker has crashed")?;
        Ok(Some(worker))
    }

    fn spawn(&self) -> Result<Worker> {
        let mut command =
            command_as(crate::target::through(&self.program).as_os_str(), self.identity.as_ref());
        // Ctrl-C is for pltrace, which still needs it for the last events.
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut output, pools, (sender, replies)) = (
            BufReader::new(process.stdout.take().context("it has no output")?),
            self.pools.clone(),
            mpsc::channel(),
        );
        std::thread::Builder::new().name("worker".into()).spawn(move || {
            loop {
                let reply = read_reply(&mut output);
                let goes_on = reply.is_ok() & sender.send(reply).is_ok();
                pools.ring();
                if !goes_on {
                    break;
                }
            }
        })?;
        Ok(Worker { process, replies, call: None, _share: self.count.clone() })
    }

    pub fn take_back(&mut self, worker: Worker) {
        self.idle.push(worker);
    }
}

fn read_reply(output: &mut impl Read) -> Result<Reply> {
    let mut words = [0u64; 4];
    output.read_exact(bytemuck::cast_slice_mut(&mut words)).map_err(|_| anyhow!("its worker has crashed"))?;
    let mut text = match words[3] {
        u64::MAX => None,
        length @ ..=MAX_RESULT_BYTES => Some(vec![0; length as usize]),
        _ => bail!("its result is longer than {MAX_RESULT_BYTES} bytes"),
    };
    text.iter_mut().try_for_each(|text| output.read_exact(text))?;
    Ok((words[0], f64::from_bits(words[1]), words[2], text))
}

impl Worker {
    pub fn poll(&mut self) -> Option<Outcome> {
        let (reply, call) = (self.replies.try_recv().ok()?, self.call.take()?);
        let nanos = reply.as_ref().map_or(0, |&(_, _, nanos, _)| nanos);
        let value = reply.map(|(word, real, _, text)| match call.result {
            Some(ValueType::String) => text.map_or(Value::Null, |bytes| Value::Text(text_from_bytes(&bytes))),
            _ => c_block::number(&call, word, real),
        });
        Some((value, nanos))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
