//! `cargo xtask`: the commands for working on pltrace.

mod bench;
mod child;
mod demo;
mod ebpf;
mod test;
mod tools;

use std::path::Path;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start a faulty mail sender, attach to it, and show the violation
    Demo,
    /// Install what is missing, then run the formatters, the linters and every test
    Test,
    /// Rebuild the checked-in eBPF object from its sources
    BuildEbpf,
    /// Measure pltrace beside its peers
    Bench {
        /// Run only these [default: all]
        suites: Vec<bench::Suite>,
    },
}

fn main() -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(""));
    match Task::parse() {
        Task::Demo => demo::run(&shell),
        Task::Test => test::run(&shell),
        Task::BuildEbpf => ebpf::build(&shell),
        Task::Bench { suites } => bench::run(&shell, &suites),
    }
}
