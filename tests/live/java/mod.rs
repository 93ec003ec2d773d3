//! Events in Java programs, on real JDKs.

mod attaching;
mod boundary;
mod cases;
mod classes;
mod inspecting;
mod programs;
pub mod systems;

use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;

use crate::harness::{Process, Scratch, project, text};

const VERSIONS: [u32; 4] = [8, 17, 21, 25];
const WORK: &str = "events { work(round) = { Calls.work(round, _) } }";

pub fn trials() -> Vec<Trial> {
    [
        cases::trials(),
        boundary::trials(),
        attaching::trials(),
        classes::trials(),
        inspecting::trials(),
        programs::trials(),
        systems::trials(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// `cargo xtask test` installs them, and says where: one folder for each of [`VERSIONS`].
pub fn homes() -> Option<Vec<PathBuf>> {
    std::env::var_os("PLTRACE_JDKS").map(|list| std::env::split_paths(&list).collect())
}

/// A JDK, and a folder with the classes that it has compiled.
pub struct Java {
    version: u32,
    pub scratch: Scratch,
}

impl Java {
    fn new(version: u32) -> Self {
        Self { version, scratch: Scratch::new() }
    }

    /// With one of `tests/java/targets`.
    pub fn with_target(version: u32, name: &str) -> Self {
        Self::new(version).compile(&[&project(&format!("tests/java/targets/{name}.java"))])
    }

    /// With a class `Main` that has these members.
    pub fn with_main(version: u32, members: &str) -> Self {
        let java = Self::new(version);
        let source = java.scratch.write("Main.java", format!("public class Main {{ {members} }}"));
        java.compile(&[&source])
    }

    /// For a test whose targets are all the processes of `java`.
    pub fn with_own_launcher(self) -> Self {
        let launcher = self.tool("java").canonicalize().unwrap();
        let home = launcher.ancestors().nth(2).unwrap().display();
        self.scratch.shell(&format!(
            "mkdir -p jdk/bin; cp '{home}/bin/java' jdk/bin; ln -s '{home}/lib' '{home}/conf' jdk"
        ));
        self
    }

    pub fn tool(&self, name: &str) -> PathBuf {
        if let own = self.scratch.path("jdk/bin").join(name)
            && own.exists()
        {
            return own;
        }
        let homes = homes().expect("PLTRACE_JDKS lists the JDKs");
        homes[VERSIONS.iter().position(|&version| version == self.version).unwrap()].join("bin").join(name)
    }

    fn compile(self, sources: &[&Path]) -> Self {
        let mut javac = Command::new(self.tool("javac"));
        let output = javac
            .args(["-encoding", "UTF-8", "-Xlint:all", "-Werror", "-d"])
            .arg(self.scratch.path(""))
            .args(sources)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", text(&output.stderr));
        self
    }

    /// Every class is verified, the JDK's too, and every use of JNI is checked.
    pub fn arguments(&self, words: &str) -> Vec<String> {
        let strict = "-XX:+UnlockDiagnosticVMOptions -XX:+BytecodeVerificationLocal -Dfile.encoding=UTF-8 -Dstdout.encoding=UTF-8 -cp";
        let (java, classes) =
            (self.tool("java").display().to_string(), self.scratch.path("").display().to_string());
        // Java 8's own launcher fails that check.
        [&*java]
            .into_iter()
            .chain((self.version > 8).then_some("-Xcheck:jni"))
            .chain(strict.split(' '))
            .chain([&*classes])
            .chain(words.split(' '))
            .map(String::from)
            .collect()
    }

    fn command(&self, words: &str) -> Command {
        let arguments = self.arguments(words);
        let mut command = Command::new(&arguments[0]);
        command.args(&arguments[1..]).env_remove("JAVA_TOOL_OPTIONS");
        command
    }

    /// Waits until the program says that it is ready.
    pub fn start(&self, words: &str) -> Process {
        Process::when_ready(&mut self.command(words))
    }

    fn spec(&self, text: &str) -> PathBuf {
        self.scratch.write("spec.plv", text)
    }
}
