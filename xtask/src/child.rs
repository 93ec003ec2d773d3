//! A program that is talked to line by line, and ended with whatever started it.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub struct Child {
    process: std::process::Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Child {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self {
            lines: BufReader::new(process.stdout.take().context("it has no output")?).lines(),
            process,
        })
    }

    pub fn pid(&self) -> String {
        self.process.id().to_string()
    }

    pub fn line(&mut self) -> Result<String> {
        Ok(self.lines.next().context("a program ended early")??)
    }

    /// Sends a line, and returns the next one that comes back.
    pub fn ask(&mut self, line: &str) -> Result<String> {
        writeln!(self.process.stdin.as_ref().context("it has no input")?, "{line}")?;
        self.line()
    }

    /// Closes its input, and waits for it to exit.
    pub fn finish(&mut self) -> Result<()> {
        drop(self.process.stdin.take());
        Ok(self.process.wait().map(drop)?)
    }

    /// Sends SIGINT, waits for it to exit, and returns the rest of its output.
    pub fn interrupt(&mut self) -> Result<Vec<String>> {
        kill(Pid::from_raw(self.process.id() as i32), Signal::SIGINT)?;
        let rest = self.lines.by_ref().collect::<Result<_, _>>()?;
        self.process.wait()?;
        Ok(rest)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
