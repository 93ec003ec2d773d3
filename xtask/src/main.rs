//! `cargo xtask`: the commands for working on pltrace.

mod bench;
mod child;
mod demo;
mod dist;
mod ebpf;
mod kernels;
mod test;
mod tools;

use std::path::Path;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start a faulty mail system, attach to it, and show the violation
    Demo,
    /// Install what is missing, then run the formatters, the linters and every test
    Test {
        /// Run the core cases on Debian's 6.1 and 6.12 kernels instead, under qemu
        #[arg(long)]
        kernels: bool,
        /// Attach a thousand times, and kill pltrace two hundred times, instead
        #[arg(long, conflicts_with = "kernels")]
        stress: bool,
    },
    /// Rebuild the checked-in eBPF object from its sources
    BuildEbpf,
    /// Build a Debian package, in target/dist
    Dist,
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
        Task::Test { kernels, stress } => test::run(&shell, kernels, stress),
        Task::BuildEbpf => ebpf::build(&shell),
        Task::Dist => dist::run(&shell),
        Task::Bench { suites } => bench::run(&shell, &suites),
    }
}
