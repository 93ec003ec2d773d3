//! The commands.

mod attach;
mod check;
mod live;
mod run;

use std::path::PathBuf;

use anyhow::Result;
use pltrace_monitor::Spec;

pub use self::attach::attach;
pub use self::check::check;
pub use self::run::run;
use crate::cli::Shared;
use crate::report::{console, files};

/// Loads the spec, and makes sure that no output would overwrite it or another input.
fn load_spec(arguments: &Shared, other_inputs: &[PathBuf]) -> Result<Spec> {
    let spec = Spec::load(&arguments.spec)?;
    console::spec_warnings(&spec);
    let inputs = spec.sources().files().map(PathBuf::from).chain(other_inputs.iter().cloned());
    files::keep_apart(inputs.collect(), [&arguments.output, &arguments.record].into_iter().flatten())?;
    Ok(spec)
}
