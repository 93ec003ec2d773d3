//! The `pltrace` command.

mod boundary;
mod cli;
mod clock;
mod commands;
mod hosts;
mod inject;
mod java;
mod kernel;
mod launch;
mod live;
mod native;
mod order;
mod pool;
mod privileges;
mod relay;
mod report;
mod service;
mod session;
mod target;
mod technology;

use std::process::ExitCode;

use clap::Parser;
use pltrace_monitor::Verdict;

use crate::cli::{Cli, Command};
use crate::service::Role;

fn main() -> ExitCode {
    report::console::show_probe_diagnostics();
    let verdict = match Cli::parse().command {
        Command::Attach(arguments) => commands::attach(&arguments),
        Command::Run(arguments) => commands::run(&arguments),
        Command::Check(arguments) => commands::check(&arguments),
        Command::Serve(arguments) => service::run(Role::Serve, &arguments).map(|()| Verdict::Holds),
        Command::Monitor(arguments) => service::run(Role::Monitor, &arguments).map(|()| Verdict::Holds),
        Command::Status { config, format } => {
            commands::print(|out| service::status(config.as_deref(), format, out))
        }
        Command::Work { .. } => service::work().map(|()| Verdict::Holds),
        Command::Explain(arguments) => commands::print(|out| commands::explain(&arguments, out)),
        Command::List(arguments) => commands::print(|out| commands::list(&arguments, out)),
        Command::Doctor { format } => commands::print(|out| commands::doctor(format, out)),
        Command::Completions { shell } => commands::print(|out| commands::completions(shell, out)),
        Command::Manual => commands::print(commands::manual),
        Command::Sweep { group } => kernel::sweep(&group).map(|()| Verdict::Holds),
    };
    ExitCode::from(match verdict {
        Ok(Verdict::Holds) => 0,
        Ok(Verdict::Violated) => 1,
        Ok(Verdict::Inconclusive) => 3,
        Err(error) => {
            report::console::error(&error);
            2
        }
    })
}
