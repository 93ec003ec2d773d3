//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum, ValueHint};
use pltrace_monitor::{Share, Time, limits};
use serde::{Deserialize, Serialize};

use crate::technology::OfferKind;

pub const EXIT_STATUS: &str = "Exit status:
  0  the spec holds
  1  it is violated
  2  pltrace could not run
  3  the verdict is inconclusive";

/// Checks running programs against rules, with no recompilation or restart
#[derive(Parser)]
#[command(name = "pltrace", version, after_help = EXIT_STATUS)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Monitor running programs until they exit, or until Ctrl-C
    #[command(after_help = EXIT_STATUS)]
    Attach(Attach),
    /// Start a program, and monitor it and its children from the first instruction
    #[command(after_help = EXIT_STATUS)]
    Run(Run),
    /// Check recorded traces, or with none, only the spec
    #[command(after_help = EXIT_STATUS)]
    Check(Check),
    /// Run as a service: watch the programs that a configuration names, as they come and go
    Serve(Service),
    /// Run as a service: check the events that other hosts send through NATS
    Monitor(Service),
    /// Show what the running services are doing
    Status {
        /// Ask only the service that has this configuration
        #[arg(long, short, value_name = "FILE.yaml")]
        config: Option<PathBuf>,
        /// How to write it
        #[arg(long, default_value = "text")]
        format: OutputFormat,
    },
    /// Show where each event is probed, how its values are fetched and what it costs, without attaching
    Explain(Explain),
    /// Show the functions, structs and USDT probes of a program or a library, or the methods and fields of a JVM or a jar
    #[command(override_usage = "pltrace list [OPTIONS] <FILE | --pid PID> [FILTER]...")]
    List(List),
    /// Check whether this host lets pltrace probe programs, and say what to fix
    Doctor {
        /// How to write the findings
        #[arg(long, default_value = "text")]
        format: OutputFormat,
    },
    /// Write a script with which a shell completes pltrace's arguments
    Completions {
        /// The shell that is to run it
        shell: clap_complete::Shell,
    },
    /// Write the manual page
    Manual,
    /// Remove a dead pltrace's probe definitions, once standard input closes
    #[command(hide = true)]
    Sweep { group: String },
    /// Do one job of a service, which is described on standard input
    #[command(hide = true)]
    Work { name: String },
}

#[derive(Args)]
pub struct Service {
    /// The configuration [default: /etc/pltrace/pltrace.yaml, or monitor.yaml there]
    #[arg(long, short, value_name = "FILE.yaml")]
    pub config: Option<PathBuf>,
    /// Only look for mistakes in the configuration and its specs
    #[arg(long)]
    pub check: bool,
}

#[derive(Args)]
pub struct Selection {
    /// A process to monitor, with all of its threads and later children
    #[arg(long = "pid", short, value_name = "[COMPONENT=]PID", num_args = 1.., value_parser = process)]
    pub processes: Vec<(Option<String>, u32)>,
    /// An executable, to monitor every present and future process of it
    #[arg(long = "exe", short, value_name = "[COMPONENT=]PATH", num_args = 1.., value_parser = executable, value_hint = ValueHint::FilePath)]
    pub executables: Vec<(Option<String>, PathBuf)>,
    /// Of the processes of --exe, monitor only this user's
    #[arg(long, value_name = "USER", requires = "executables")]
    pub user: Option<String>,
}

#[derive(Args)]
pub struct Explain {
    /// The spec to explain
    #[arg(long, short, value_name = "FILE.plv")]
    pub spec: PathBuf,
    #[command(flatten)]
    pub selection: Selection,
    /// Where events would be taken
    #[arg(long, default_value = "auto")]
    pub engine: Engine,
    /// Instead, measure each part of the blocking rules in this recording, and advise on which side to place it
    #[arg(long, value_name = "RECORDING", conflicts_with_all = ["processes", "executables", "engine"])]
    pub profile: Option<PathBuf>,
    /// How to write the explanation
    #[arg(long, default_value = "text")]
    pub format: OutputFormat,
}

#[derive(Args)]
pub struct List {
    /// The file, unless an option names the target; then parts of names, or patterns with `*` and `?`
    #[arg(value_name = "FILE | FILTER", value_hint = ValueHint::FilePath)]
    pub words: Vec<OsString>,
    /// A running process
    #[arg(long, short, conflicts_with = "exe")]
    pub pid: Option<u32>,
    /// A program or a library
    #[arg(long, short, value_name = "PATH")]
    pub exe: Option<PathBuf>,
    /// List one of its libraries, named as in a pattern
    #[arg(long = "in", value_name = "LIBRARY")]
    pub library: Option<String>,
    /// List only these kinds
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    pub only: Vec<OfferKind>,
    /// How to write the list
    #[arg(long, default_value = "text")]
    pub format: OutputFormat,
}

#[derive(Args)]
#[command(group = ArgGroup::new("target").args(["processes", "executables"]).required(true).multiple(true))]
pub struct Attach {
    #[command(flatten)]
    pub shared: Shared,
    #[command(flatten)]
    pub selection: Selection,
    /// Trust state that no event has written, as if the programs had only just started
    #[arg(long)]
    pub assume_fresh: bool,
    #[command(flatten)]
    pub live: Live,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub shared: Shared,
    #[command(flatten)]
    pub live: Live,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub shared: Shared,
    /// The traces' format [default: by extension, and jsonl for standard input]
    #[arg(long, value_name = "FORMAT")]
    pub trace_format: Option<TraceFormat>,
    /// The JSON field or CSV column that names the event
    #[arg(long, value_name = "NAME", default_value = "event")]
    pub event_field: String,
    /// The JSON field or CSV column that holds the time [default: time]
    #[arg(long, value_name = "NAME")]
    pub time_field: Option<String>,
    /// In CSV without a header, the last cell is the time [default for *.timed.csv]
    #[arg(long)]
    pub timed: bool,
    /// Trust state that no event has written, even in a recording of a program that was already running
    #[arg(long)]
    pub assume_fresh: bool,
    /// Each is checked on its own; `-` is standard input
    #[arg(value_name = "TRACE")]
    pub traces: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Shared {
    /// The rules to check
    #[arg(long, short, value_name = "FILE.plv")]
    pub spec: PathBuf,
    /// How to write the results
    #[arg(long, default_value = "text")]
    pub format: OutputFormat,
    /// Write the results here instead of to standard output
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Save the events, for `pltrace check`
    #[arg(long, value_name = "FILE.jsonl")]
    pub record: Option<PathBuf>,
    /// Stop monitoring at the first violation
    #[arg(long)]
    pub stop_on_violation: bool,
    /// Stop, with an inconclusive verdict, if more instances than this are live
    #[arg(long, value_name = "N", default_value_t = limits::INSTANCES as u32)]
    pub max_instances: u32,
}

#[derive(Args)]
pub struct Live {
    /// Detach after this long, such as `30s` or `5m`
    #[arg(long, value_parser = duration)]
    pub duration: Option<Time>,
    /// Where events are taken
    #[arg(long, default_value = "auto")]
    pub engine: Engine,
    /// The size of the event buffer, in MiB; it is rounded up to a power of two
    #[arg(long, value_name = "MIB", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub buffer: u32,
    /// How long a blocking event holds its thread at most; past that, the verdict is inconclusive
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    pub time_limit: Time,
    /// Monitor only this share of the instances, chosen by key, and drop the others' events where they happen
    #[arg(long, value_name = "1/N", value_parser = share)]
    pub sample: Option<Share>,
    /// The user to run the program, `exec` actions and compilers as [default: the one who ran sudo]
    #[arg(long, value_name = "USER")]
    pub run_as: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OutputFormat {
    Text,
    /// One object on each line
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum TraceFormat {
    #[value(alias = "json")]
    Jsonl,
    Csv,
    #[value(alias = "log")]
    Monpoly,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// eBPF for all that the kernel can do, and an agent for the rest
    #[default]
    Auto,
    /// eBPF alone: nothing is put into the program
    Kernel,
    /// The agent alone, through shared memory: the fastest, and it needs only the right to ptrace
    Inline,
}

fn process(text: &str) -> Result<(Option<String>, u32), String> {
    let (component, pid) =
        text.split_once('=').map_or((None, text), |(component, pid)| (Some(component.to_owned()), pid));
    Ok((component, pid.trim().parse().map_err(|_| "expected a process id, such as 1234 or mailer=1234")?))
}

/// A path can have `=` in it, but a component's name cannot have `/`.
fn executable(text: &str) -> Result<(Option<String>, PathBuf), String> {
    match text.split_once('=').filter(|(component, _)| !component.contains('/')) {
        Some((_, "")) => Err("expected a path, such as ./sender or mailer=./sender".into()),
        Some((component, path)) => Ok((Some(component.into()), path.into())),
        None => Ok((None, text.into())),
    }
}

pub fn duration(text: &str) -> Result<Time, String> {
    let duration = Time::parse(text.as_bytes()).or_else(|| Time::parse_duration(text));
    duration
        .filter(|duration| duration.nanos >= 0)
        .ok_or_else(|| "expected a duration, such as 500ms, 30s, 5m or 2h".into())
}

pub fn share(text: &str) -> Result<Share, String> {
    let every = text
        .split_once('/')
        .filter(|(one, _)| one.trim() == "1")
        .and_then(|(_, every)| every.trim().parse().ok());
    every.map(Share).ok_or_else(|| "expected a share such as 1/10".into())
}
