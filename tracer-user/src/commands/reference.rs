//! `pltrace completions` and `pltrace manual`, both made from the definitions of the commands.

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::cli::Cli;

pub fn completions(shell: Shell, out: &mut impl Write) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "pltrace", &mut script);
    Ok(out.write_all(&script)?)
}

/// One page, with a section for each command.
pub fn manual(out: &mut impl Write) -> Result<()> {
    let mut command = Cli::command().disable_help_subcommand(true);
    command.build();
    let page = Man::new(command.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        let (page, mut text) = (Man::new(subcommand.clone()), Vec::new());
        page.render_synopsis_section(&mut text)?;
        page.render_description_section(&mut text)?;
        page.render_options_section(&mut text)?;
        let text = String::from_utf8(text)?
            .replace(".SH SYNOPSIS\n", "")
            .replace(".SH DESCRIPTION", ".PP")
            .replace(".SH OPTIONS\n", "")
            .replace(".SH ", ".SS ");
        write!(out, ".SH \"PLTRACE {}\"\n{text}", subcommand.get_name().to_uppercase())?;
    }
    let statuses = crate::cli::EXIT_STATUS.lines().skip(1).filter_map(|line| line.trim().split_once("  "));
    writeln!(out, ".SH \"EXIT STATUS\"")?;
    Ok(statuses.into_iter().try_for_each(|(status, meaning)| writeln!(out, ".TP\n{status}\n{meaning}"))?)
}
