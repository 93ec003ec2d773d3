//! Turns a `c { }` block into a function, and compiles that with the host's compiler.

use std::io::Write;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use pltrace_monitor::{Call, Diagnostic, Span, Spec, Value, ValueType};
use tempfile::TempDir;

use crate::launch::command_as;
use crate::privileges::Identity;

/// It comes back in `rax` and `xmm0`. A number that is whole has NaN as its `real`.
pub const PRELUDE: &str = "#include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>
struct pltrace_result { long word; double real; };\n";

/// How a value gets into a block.
#[derive(Clone, Copy, PartialEq)]
pub enum Carrier {
    Word,
    Real,
    Text,
}

pub struct Parameter {
    pub carrier: Carrier,
    /// With the name in it.
    pub declaration: String,
}

impl Parameter {
    /// Nothing if the spec does not tell its type.
    pub fn of(name: &str, value_type: ValueType) -> Option<Self> {
        let (carrier, written) = match value_type {
            ValueType::Int => (Carrier::Word, "long "),
            ValueType::Boolean => (Carrier::Word, "bool "),
            ValueType::Object => (Carrier::Word, "void *"),
            ValueType::Float => (Carrier::Real, "double "),
            ValueType::String => (Carrier::Text, "const char *"),
            _ => return None,
        };
        Some(Self { carrier, declaration: format!("{written}{name}") })
    }

    pub fn untyped(spec: &Spec, name: Span) -> Diagnostic {
        let written = spec.sources().text(name);
        Diagnostic::error(name, format!("the block needs the type of `{written}`"))
            .help(format!("write it as in `int {written}` or `string {written}`"))
    }
}

/// The names that a block uses, and some that it does not.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric() && character != '_')
        .filter(|word| word.starts_with(|first: char| !first.is_numeric()))
}

/// Splits off the lines that start with `keyword`, and keeps the others' numbers.
pub fn hoist(text: &str, keyword: &str) -> (String, String) {
    let is_hoisted = |line: &&str| line.trim_start().starts_with(keyword);
    let rest = text.split('\n').map(|line| if is_hoisted(&line) { "" } else { line });
    (text.lines().filter(is_hoisted).flat_map(|line| [line, "\n"]).collect(), Vec::from_iter(rest).join("\n"))
}

/// A condition's block may be only its result.
pub fn with_return(call: &Call, body: String) -> String {
    if call.result.is_some() && words(&body).all(|word| word != "return") {
        format!("return {body};")
    } else {
        body
    }
}

/// `declarations` go inside it, where they cannot clash with those of a header.
pub fn function(
    spec: &Spec,
    (call, text): (&Call, Span),
    name: &str,
    parameters: &[Parameter],
    declarations: &str,
) -> String {
    let (place, (includes, body)) = (spec.locate(text), hoist(spec.sources().text(text), "#include"));
    let (result, wrapping) = match call.result {
        None => ("void", "0, 0"),
        Some(ValueType::Flag | ValueType::Boolean) => ("bool", "value, 0"),
        Some(ValueType::String) => ("const char *", "(long)value, 0"),
        Some(ValueType::Object) => ("const void *", "(long)value, 0"),
        Some(_) => ("long double", "value, value == (long)value ? __builtin_nan(\"\") : value"),
    };
    let numbered = |each: &dyn Fn(usize, &Parameter) -> String, between| {
        Vec::from_iter(parameters.iter().enumerate().map(|(number, parameter)| each(number, parameter)))
            .join(between)
    };
    let carried = numbered(
        &|number, parameter| {
            format!("{} pltrace_{number}", if parameter.carrier == Carrier::Real { "double" } else { "long" })
        },
        ", ",
    );
    let named = numbered(
        &|number, Parameter { declaration, .. }| {
            let own = words(declaration).last().unwrap_or_default();
            format!("{declaration} = (__typeof__({own}))pltrace_{number};")
        },
        " ",
    );
    let (passed, kept) = (
        numbered(&|number, _| format!("pltrace_{number}"), ", "),
        if call.result.is_some() { format!("{result} value =") } else { String::new() },
    );
    let line = format!("\n#line {} {:?}\n", place.line, place.file);
    format!(
        "{line}{includes}static {result} {name}_body({carried}) {{ {declarations} {named} {{{line}{}\n}} }}
        struct pltrace_result {name}({carried}) {{ {kept} {name}_body({passed}); return (struct pltrace_result){{ {wrapping} }}; }}\n",
        with_return(call, body)
    )
}

/// The result, unless it is a string or an object, which are at `word`.
pub fn number(call: &Call, word: u64, real: f64) -> Value {
    match call.result {
        None => Value::Null,
        Some(ValueType::Flag | ValueType::Boolean) => (word != 0).into(),
        _ if real.is_nan() => (word as i64).into(),
        _ => real.into(),
    }
}

/// A folder that the compiler's user can write to.
pub fn workshop(identity: Option<&Identity>) -> Result<TempDir> {
    let folder = tempfile::Builder::new()
        .prefix("pltrace-")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir()?;
    std::os::unix::fs::chown(folder.path(), identity.map(|identity| identity.user.uid.as_raw()), None)?;
    Ok(folder)
}

/// A compiler's first error, on one line. Any others mostly follow from it, and its column is not the spec's.
pub fn complaints(output: &[u8]) -> String {
    let output = String::from_utf8_lossy(output);
    let is_error = |line: &&str| line.contains("error: ") || line.contains("undefined reference");
    let mut lines = output.lines().skip_while(|line| !is_error(line));
    let first = lines.next().unwrap_or_default();
    let symbol =
        lines.take_while(|line| !is_error(line)).find_map(|line| line.trim().strip_prefix("symbol:"));
    let (place, message) = first.split_once(": error: ").unwrap_or(("", first));
    let is_placed = |(line, _): &(&str, &str)| {
        line.rsplit_once(':').is_some_and(|(_, number)| number.parse::<u32>().is_ok())
    };
    let place = place.rsplit_once(':').filter(is_placed).map_or(place, |(line, _)| line);
    let parts = [place, message, symbol.unwrap_or_default().trim()];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(": ")
}

/// Gives the file that it has made, with its folder.
pub fn compile(source: &str, flags: &[&str], identity: Option<&Identity>) -> Result<(TempDir, PathBuf)> {
    let (folder, mut compiler) = (workshop(identity)?, command_as("cc".as_ref(), identity));
    let product = folder.path().join("block");
    compiler.args([
        "-O2",
        "-Werror=implicit-function-declaration",
        "-Werror=int-conversion",
        "-Werror=return-type",
        "-x",
        "c",
        "-",
        "-o",
    ]);
    compiler.arg(&product).args(flags).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut compiler =
        compiler.spawn().context("a `c { }` block needs a C compiler, and `cc` cannot be run")?;
    compiler.stdin.take().map(|mut input| input.write_all([PRELUDE, source].concat().as_bytes()));
    let output = compiler.wait_with_output()?;
    if !output.status.success() {
        bail!("a `c {{ }}` block does not compile: {}", complaints(&output.stderr));
    }
    Ok((folder, product))
}
