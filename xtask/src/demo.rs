//! `cargo xtask demo`.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use xshell::Shell;

use crate::child::Child;
use crate::tools;

pub fn run(shell: &Shell) -> Result<()> {
    catch_the_mailer(
        shell,
        &tools::pltrace(shell)?,
        &tools::target(shell, "mailer", &[])?,
        Path::new("specs/mail.plv"),
    )
}

pub fn catch_the_mailer(shell: &Shell, pltrace: &Path, mailer: &Path, spec: &Path) -> Result<()> {
    let mailer = Child::start(&mut Command::new(mailer))?;
    let attach = tools::as_root(shell, pltrace)?.args(["attach", "--pid", &mailer.pid(), "--spec"]).arg(spec);
    let attach = attach.args(["--stop-on-violation", "--duration", "1m"]);
    eprintln!(
        "\nA mail sender is running. It can miss someone who unsubscribes during a mailing.\n\n$ {attach}"
    );
    let status = Command::from(attach).status()?;
    ensure!(status.code() == Some(1), "pltrace should have found a violation, but ended with {status}");
    Ok(())
}
