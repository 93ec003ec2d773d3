//! The commands.

mod attach;
mod check;
mod live;
mod run;

use std::path::PathBuf;

use anyhow::{Result, bail};
use pltrace_monitor::Spec;
use pltrace_monitor::trace::Format;

pub use self::attach::attach;
pub use self::check::check;
pub use self::run::run;
use crate::cli::Shared;
use crate::report::{console, files};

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
