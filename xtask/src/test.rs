//! `cargo xtask test`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{demo, dist, ebpf, kernels, tools};

const PACKAGES: [&str; 21] = [
    "binutils",
    "lld",
    "dwz",
    "musl-tools",
    "systemtap-sdt-dev",
    "groff-base",
    "gdb",
    "gcc",
    "g++",
    "libc6-dev",
    "clang",
    "clang-format",
    "clang-tidy",
    "shellcheck",
    "git",
    "util-linux",
    "mount",
    "systemd",
    "iproute2",
    "openssl",
    "procps",
];

const SERVERS: [&str; 9] = [
    "sqlite3",
    "libsqlite3-0",
    "nginx",
    "postgresql-15",
    "postgresql-client-15",
    "tomcat10-common",
    "libtomcat10-java",
    "libh2-java",
    "nats-server",
];

pub fn run(shell: &Shell, on_other_kernels: bool, is_stress: bool) -> Result<()> {
    tools::debian(shell, &PACKAGES)?;
    if on_other_kernels {
        return kernels::run(shell);
    }
    if is_stress {
        let tests = cmd!(
            shell,
            "cargo test --release --package pltrace --test live --locked -- stress --test-threads=1"
        );
        return Ok(tests.env("PLTRACE_STRESS", "1").run()?);
    }
    shell.set_var("PLTRACE_DEBIAN", tools::unpacked(shell, "servers", &SERVERS, true)?);
    match tools::redis(shell) {
        Ok(folder) => shell.set_var("PLTRACE_REDIS", folder),
        Err(error) => eprintln!("The tests on Redis cannot run: {error:#}"),
    }
    match tools::jdks(shell) {
        Ok(homes) => shell.set_var("PLTRACE_JDKS", std::env::join_paths(homes)?),
        Err(error) => eprintln!("The tests on Java cannot run: {error:#}"),
    }
    lint(shell)?;
    cmd!(shell, "cargo test --workspace --locked --no-run").run()?;
    let target = shell.var_os("CARGO_TARGET_DIR").map_or(shell.current_dir().join("target"), Into::into);
    shell.set_var("PLTRACE_PACKAGE", dist::package(shell, &target.join("debug/pltrace"), "target/tmp")?);
    cmd!(shell, "cargo test --workspace --locked --no-fail-fast").run()?;
    install_from_git(shell)
}

fn lint(shell: &Shell) -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if cmd!(shell, "cargo {subcommand} --version").ignore_stderr().read().is_err() {
            cmd!(shell, "rustup component add {component}").run()?;
        }
    }
    ebpf::require_fresh(shell)?;
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "cargo clippy --workspace --all-targets --locked -- --deny warnings").run()?;
    ebpf::cargo(shell, "clippy")?.args(["--", "--deny", "warnings"]).run()?;
    ebpf::cargo(shell, "build")?.run()?;
    cmd!(shell, "cargo doc --workspace --no-deps --locked").env("RUSTDOCFLAGS", "--deny warnings").run()?;

    let sources = cmd!(shell, "find tests examples -name *.c -o -name *.cpp").read()?;
    // Java is linted where the tests compile it.
    let in_java = cmd!(shell, "find tests examples -name *.java").read()?;
    cmd!(shell, "clang-format --dry-run --Werror").args(in_java.lines()).run()?;
    cmd!(shell, "rustfmt --check --edition 2024 tests/cases/rust-names/target.rs").run()?;
    cmd!(shell, "clippy-driver --edition 2024 --deny warnings --emit metadata --out-dir target tests/cases/rust-names/target.rs").run()?;
    let (sources, again) = (sources.lines(), sources.lines());
    cmd!(shell, "clang-format --dry-run --Werror tests/targets/target.h tests/matrix/other.h {sources...}")
        .run()?;
    cmd!(shell, "clang-tidy --quiet {again...} -- -Itests/targets").ignore_stderr().run()?;
    Ok(cmd!(shell, "shellcheck .ci/run xtask/kernels/init.sh tests/live/service/boot.sh packaging/postinst packaging/prerm packaging/postrm").run()?)
}

/// Installs the last commit as a user would, with no eBPF toolchain, and does the main job with it.
fn install_from_git(shell: &Shell) -> Result<()> {
    let (project, scratch) = (shell.current_dir(), shell.create_temp_dir()?);
    let (elsewhere, url) = (shell.push_dir(scratch.path()), format!("file://{}", project.display()));
    cmd!(shell, "cargo install --quiet --git {url} --root . --target-dir {project}/target/install").run()?;
    if !tools::is_root(shell)? {
        eprintln!("Skipped, since it needs root: attaching with the installed pltrace.");
        return Ok(());
    }
    drop(elsewhere);
    demo::catch_the_mail_system(shell, &scratch.path().join("bin/pltrace"))
}
