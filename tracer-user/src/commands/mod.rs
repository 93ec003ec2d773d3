//! The commands.

mod attach;
mod check;
mod doctor;
mod explain;
mod list;
mod live;
mod profile;
mod reference;
mod run;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};
use pltrace_monitor::trace::Format;
use pltrace_monitor::{Spec, Verdict, quoted_list};

pub use self::attach::attach;
pub use self::check::check;
pub use self::doctor::doctor;
pub use self::explain::explain;
pub use self::list::list;
pub use self::reference::{completions, manual};
pub use self::run::run;
use crate::cli::{Live, Shared};
use crate::report::{console, files};

/// Runs a command that only writes to standard output. A reader that has had enough is no error.
pub fn print(command: impl FnOnce(&mut BufWriter<anstream::Stdout>) -> Result<()>) -> Result<Verdict> {
    let mut out = BufWriter::new(anstream::stdout());
    match command(&mut out).and_then(|()| Ok(out.flush()?)) {
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) =>
        {
            Err(error)
        }
        _ => Ok(Verdict::Holds),
    }
}

/// Loads the spec, and makes sure that no output would overwrite it or another input.
fn load_spec(arguments: &Shared, other_inputs: &[PathBuf]) -> Result<Spec> {
    let spec = Spec::load(&arguments.spec)?;
    console::spec_warnings(&spec);
    if let Some(path) = arguments
        .record
        .as_deref()
        .filter(|path| Format::of(path).is_some_and(|format| format != Format::JsonLines))
    {
        bail!(
            "a recording is JSON Lines, but {} would be read as another format; end its name in .jsonl",
            path.display()
        );
    }
    let inputs = spec.sources().files().map(PathBuf::from).chain(other_inputs.iter().cloned());
    files::keep_apart(inputs.collect(), [&arguments.output, &arguments.record].into_iter().flatten())?;
    Ok(spec)
}

fn sampled(spec: Spec, live: &Live) -> Result<Spec> {
    let Some(share) = live.sample else { return Ok(spec) };
    let spec = spec.sampled(share)?;
    let keys = spec.events().filter_map(|event| Some(&*event.parameters[event.sample?.0].name));
    let keys = Vec::from_iter(std::collections::BTreeSet::from_iter(keys));
    console::note(&format!(
        "the verdict covers 1 in {} instances, chosen by {}",
        share.0,
        quoted_list(&keys, "and")
    ));
    Ok(spec)
}
