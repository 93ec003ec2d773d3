//! Finding events in very large debug information, beside gdb, and probing very many sites.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use wait4::Wait4;
use xshell::{Shell, cmd};

use super::medians;
use crate::child::Child;
use crate::tools;

/// The functions of `xtask/specs/jvm.plv`.
const FUNCTIONS: [&str; 5] = [
    "JVM_StartThread",
    "JavaThread::exit",
    "SafepointSynchronize::begin",
    "ObjectMonitor::enter",
    "SystemDictionary::define_instance_class",
];

const SITES: usize = 500;

pub fn run(shell: &Shell, pltrace: &Path) -> Result<()> {
    tools::debian(shell, &["gdb", "binutils"])?;
    let folder = tools::unpacked(shell, "jvm", &["openjdk-17-jre-headless", "openjdk-17-dbg"], false)?;
    let library = folder.join("usr/lib/jvm/java-17-openjdk-amd64/lib/server/libjvm.so");
    // The package is not installed, so its debug file goes where the debug link leads: beside the library.
    let notes = cmd!(shell, "readelf --notes {library}").read()?;
    let (first, rest) = notes
        .split("Build ID: ")
        .nth(1)
        .and_then(|id| id.lines().next()?.split_at_checked(2))
        .context("libjvm has no build-id")?;
    let beside = library.with_extension("debuginfo");
    cmd!(shell, "ln --force {folder}/usr/lib/debug/.build-id/{first}/{rest}.debug {beside}").quiet().run()?;

    let breakpoints = &FUNCTIONS.map(|function| format!("--eval-command=break {function}"));
    let by_build_id = format!("set debug-file-directory {}/usr/lib/debug", folder.display());
    let figures = medians(&[false, true], |&is_gdb| match is_gdb {
        false => measure(
            cmd!(shell, "{pltrace} explain --spec xtask/specs/jvm.plv --exe {library}").into(),
            "the entry of",
        ),
        true => measure(
            cmd!(shell, "gdb --batch --nx -iex {by_build_id} {library} {breakpoints...}").into(),
            ": file ",
        ),
    })?;
    println!("\nResolving five events in libjvm:");
    ["pltrace", "gdb"]
        .iter()
        .zip(&figures)
        .for_each(|(name, [seconds, megabytes])| println!("  {name:8}{seconds:6.2} s {megabytes:5.0} MB"));
    println!("  ratio   {:6.2}   (targets: at most 0.5, in under 300 MB)", figures[0][0] / figures[1][0]);
    Ok(())
}

/// Seconds and megabytes. The output must have `found` for each function.
fn measure(mut command: Command, found: &str) -> Result<[f64; 2]> {
    let (start, mut child) =
        (Instant::now(), command.env_remove("DEBUGINFOD_URLS").stdout(Stdio::piped()).spawn()?);
    let output = child.stdout.take().map(std::io::read_to_string).transpose()?.unwrap_or_default();
    let usage = child.wait4()?.rusage;
    ensure!(output.matches(found).count() >= FUNCTIONS.len(), "{command:?} did not find them all: {output}");
    Ok([start.elapsed().as_secs_f64(), usage.maxrss as f64 / 1e6])
}

pub fn many_sites(shell: &Shell, pltrace: &Path) -> Result<()> {
    let (scratch, each) =
        (shell.create_temp_dir()?, |line: &dyn Fn(usize) -> String| (0..SITES).map(line).collect::<String>());
    let [source, program, spec] = ["many.c", "many", "many.plv"].map(|name| scratch.path().join(name));
    // They differ in length, as real functions do.
    let functions = each(&|n| {
        format!(
            "__attribute__((noipa)) void f{n}(int value) {{ {} }}\n",
            "printf(\"%.0d\", value);".repeat(1 + n * 7 % 23)
        )
    });
    let main = format!(
        "int main(void) {{ while (getchar() > 0) {{ {} puts(\"\"); fflush(stdout); }} }}",
        each(&|n| format!("f{n}(0);"))
    );
    shell.write_file(&source, format!("#include <stdio.h>\n{functions}{main}"))?;
    shell.write_file(
        &spec,
        format!("events {{\n{}}}", each(&|n| format!("e{n}(value) = {{ f{n}(value) }}\n"))),
    )?;
    cmd!(shell, "gcc -g -O2 {source} -o {program}").quiet().run()?;
    let mut target = Child::start(&mut Command::new(program))?;
    target.ask("")?;
    let measure = |(): &()| {
        let start = Instant::now();
        let mut monitor = super::attach(shell, pltrace, &[&target.pid()], &spec)?;
        let attaching = start.elapsed().as_secs_f64();
        target.ask("")?;
        let (start, output) = (Instant::now(), monitor.interrupt()?.concat());
        ensure!(
            output.contains(&format!("\"events\":{SITES},")),
            "pltrace did not see each call once: {output}"
        );
        Ok([attaching, start.elapsed().as_secs_f64()])
    };
    let [attaching, detaching] = medians(&[()], measure)?[0];
    println!("\nWith {SITES} probe sites:");
    println!("  from start to ready   {attaching:6.2} s (target: under 1 s)");
    println!("  from Ctrl-C to exit   {detaching:6.2} s (target: under 1 s)");
    Ok(())
}
