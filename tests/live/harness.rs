//! Builds targets, and runs pltrace on them.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Lines, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

pub fn pltrace() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pltrace"));
    command.env_remove("SUDO_UID");
    command
}

thread_local! {
    /// That of the test which this thread runs.
    pub static ENGINE: Cell<&'static str> = const { Cell::new("--engine=auto") };
}

/// A scratch folder that any user can read.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(
            tempfile::Builder::new()
                .prefix("pltrace test ")
                .permissions(PermissionsExt::from_mode(0o755))
                .tempdir()
                .unwrap(),
        )
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) -> PathBuf {
        std::fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    /// `build` is a compiler and its flags.
    pub fn compile(&self, source: &Path, build: &str) -> PathBuf {
        let program = self.path(source.file_stem().unwrap().to_str().unwrap());
        let is_cpp = source.extension().is_some_and(|extension| extension == "cpp");
        let build =
            if is_cpp { build.replace("gcc", "g++").replace("clang", "clang++") } else { build.into() };
        let mut words = build.split(' ');
        let mut compiler = Command::new(words.next().unwrap());
        compiler.arg(source).args(words).current_dir(self.0.path());
        if build.starts_with("rustc") {
            compiler.args(["--edition=2024", "--deny=warnings"]);
        } else {
            compiler.args(["-Wall", "-Wextra", "-Werror", "-pthread", "-I"]).arg(project("tests/targets"));
        }
        assert!(compiler.arg("-o").arg(&program).status().unwrap().success(), "{build} {}", source.display());
        program
    }

    /// Runs a shell script in the folder.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(self.0.path()).output().unwrap();
        assert!(output.status.success(), "{script}: {}", text(&output.stderr));
        text(&output.stdout)
    }

    /// Compiles C code to a file of this name.
    pub fn build(&self, name: &str, code: &str, flags: &str) -> PathBuf {
        let source = self.write(&format!("{name}.c"), format!("#include \"target.h\"\n{code}"));
        self.compile(&source, format!("gcc -g -O2 {flags}").trim_end())
    }
}

/// A child that is ended when the test is, however that ends.
pub struct Process {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    /// Starts `calls.c`, and waits until it has loaded its libraries.
    pub fn calls(program: &Path) -> Self {
        Self::when_ready(&mut Command::new(program))
    }

    /// Starts a target, and waits until it says that it is ready.
    pub fn when_ready(command: &mut Command) -> Self {
        let mut process = Self::start(command);
        assert_eq!(process.line(), "ready");
        process
    }

    /// Has `calls.c` make this many calls on each thread.
    pub fn call(&mut self, threads: u32, calls: u64) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{threads} {calls}").unwrap();
        self.line();
    }

    /// Starts pltrace, and waits until its probes are live.
    pub fn attach(pid: u32, spec: &Path, options: &[&OsStr]) -> Self {
        Self::ready(
            pltrace()
                .args(["attach", "--format", "json", "--pid", &pid.to_string(), "--spec"])
                .arg(spec)
                .args(
                    options
                        .iter()
                        .all(|option| !option.to_string_lossy().starts_with("--engine"))
                        .then(|| ENGINE.get()),
                )
                .args(options),
        )
    }

    pub fn ready(command: &mut Command) -> Self {
        let mut process = Self::start(command);
        assert_eq!(process.line(), r#"{"kind":"ready"}"#);
        process
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn line(&mut self) -> String {
        self.lines.next().expect("the process ended its output").unwrap()
    }

    pub fn send(&mut self, text: &str) {
        self.child.stdin.as_ref().unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Sends a line, and returns the next that comes back.
    pub fn ask(&mut self, line: &str) -> String {
        self.send(&format!("{line}\n"));
        self.line()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Its letter in `/proc`.
    pub fn state(&self) -> char {
        procfs::process::Process::new(self.pid() as i32).unwrap().stat().unwrap().state
    }

    pub fn is_alive(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Closes its input, and waits for it to end.
    pub fn finish(&mut self) -> (Option<i32>, String) {
        drop(self.child.stdin.take());
        let output: Vec<_> = self.lines.by_ref().map(Result::unwrap).collect();
        (self.child.wait().unwrap().code(), output.join("\n"))
    }

    pub fn report(&mut self) -> Report {
        let (status, output) = self.finish();
        Report::new(status, &output)
    }

    pub fn interrupt(&mut self) -> Report {
        self.signal(Signal::SIGINT);
        self.report()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// What pltrace wrote with `--format json`, and its exit status.
#[derive(Debug, PartialEq)]
pub struct Report {
    pub status: Option<i32>,
    pub lines: Vec<Value>,
}

impl Report {
    pub fn new(status: Option<i32>, output: &str) -> Self {
        let lines = output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        Self { status, lines: lines.filter(|line| line["kind"] != "ready").collect() }
    }

    pub fn of_check(spec: &Path, trace: &Path) -> Self {
        let output =
            pltrace().args(["check", "--format", "json", "--spec"]).arg(spec).arg(trace).output().unwrap();
        Self::new(output.status.code(), &text(&output.stdout))
    }

    pub fn messages(&self, kind: &str) -> Vec<&str> {
        self.lines
            .iter()
            .filter(|line| line["kind"] == kind)
            .map(|line| line["message"].as_str().unwrap())
            .collect()
    }

    pub fn summary(&self) -> &Value {
        self.lines.last().filter(|line| line["kind"] == "summary").expect("the last line is the summary")
    }

    /// Without the warnings, some of which only a live run can give.
    pub fn results(&self) -> (Option<i32>, Vec<&Value>) {
        (self.status, self.lines.iter().filter(|line| line["kind"] != "warning").collect())
    }
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.to_vec()).unwrap()
}

/// Asserts that pltrace gave up with status 2 and one line, which has each of `parts`.
#[track_caller]
pub fn assert_refused(output: &Output, parts: &[&str]) {
    let message = text(&output.stderr);
    assert_eq!((output.status.code(), message.lines().count()), (Some(2), 1), "{message}");
    parts.iter().for_each(|part| assert!(message.contains(part), "`{part}` is not in: {message}"));
}

/// Polls for something that another process is about to do.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !holds() {
        assert!(start.elapsed().as_secs() < 60, "gave up waiting until {what}");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}
