//! Installs what the other tasks need, if it is missing. Only Debian packages go outside `target/tools`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

const BPF_LINKER: &str = "0.10.3";

fn folder(shell: &Shell) -> PathBuf {
    shell.current_dir().join("target/tools")
}

pub fn is_root(shell: &Shell) -> Result<bool> {
    Ok(cmd!(shell, "id -u").read()? == "0")
}

/// A command that runs `program` as root, through sudo if need be.
pub fn as_root(shell: &Shell, program: impl AsRef<Path>) -> Result<Cmd<'_>> {
    Ok(if is_root(shell)? { shell.cmd(program) } else { shell.cmd("sudo").arg(program.as_ref()) })
}

fn apt(shell: &Shell) -> Result<Cmd<'_>> {
    Ok(as_root(shell, "env")?.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]))
}

/// Unpacks Debian packages into a folder of their own, since installing them would start servers or remove others.
/// With `is_to_run`, whatever they need and the machine lacks goes there too.
pub fn unpacked(shell: &Shell, name: &str, packages: &[&str], is_to_run: bool) -> Result<PathBuf> {
    let root = folder(shell).join(name);
    if shell.read_file(root.join(".unpacked")).ok() != Some(packages.join(" ")) {
        apt(shell)?.arg("update").run()?;
        let plan = cmd!(shell, "apt-get install --simulate --no-install-recommends {packages...}").read()?;
        let needed = plan
            .lines()
            .filter(|_| is_to_run)
            .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        let (all, scratch) =
            (BTreeSet::from_iter(needed.chain(packages.iter().copied())), shell.create_temp_dir()?);
        shell.remove_path(&root)?;
        let (root, _inside) = (shell.create_dir(&root)?, shell.push_dir(scratch.path()));
        cmd!(shell, "apt-get -qq download {all...}").ignore_stderr().run()?;
        shell
            .read_dir(".")?
            .iter()
            .try_for_each(|package| cmd!(shell, "dpkg --extract {package} {root}").quiet().run())?;
        shell.write_file(root.join(".unpacked"), packages.join(" "))?;
    }
    Ok(root)
}

/// The `LD_LIBRARY_PATH` for unpacked packages.
pub fn libraries(root: &Path) -> Result<OsString> {
    Ok(std::env::join_paths(
        ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|folder| root.join(folder)),
    )?)
}

pub fn debian(shell: &Shell, packages: &[&str]) -> Result<()> {
    let is_missing = |package: &&&str| {
        let status = cmd!(shell, "dpkg-query --show --showformat '${db:Status-Status}' {package}")
            .ignore_stderr()
            .read();
        status.ok().is_none_or(|status| status != "installed")
    };
    let missing: Vec<_> = packages.iter().filter(is_missing).collect();
    if !missing.is_empty() {
        apt(shell)?.arg("update").run()?;
        apt(shell)?
            .args(["install", "--yes", "--no-install-recommends"])
            .args(missing)
            .ignore_stdout()
            .run()?;
    }
    Ok(())
}

/// Installs one conda-forge package, such as `redis-server=8.8`, and returns its prefix.
fn conda(shell: &Shell, package: &str, options: &[&str]) -> Result<PathBuf> {
    let prefix = folder(shell).join(package.replace('=', "-"));
    let finished = prefix.join(".installed");
    if !finished.exists() {
        let is_installed = |program: &&str| cmd!(shell, "{program} --version").ignore_stderr().read().is_ok();
        let installer = ["micromamba", "mamba", "conda"].into_iter().find(is_installed);
        let installer = installer.with_context(|| {
            format!("{package} comes from conda-forge, which needs micromamba, mamba or conda")
        })?;
        shell.remove_path(&prefix)?;
        cmd!(
            shell,
            "{installer} create --yes --quiet --prefix {prefix} --channel conda-forge {options...} {package}"
        )
        .ignore_stdout()
        .run()?;
        shell.write_file(finished, "")?;
    }
    Ok(prefix)
}

/// Installs one package from PyPI, and returns the `PYTHONPATH` for it.
pub fn python_package(shell: &Shell, package: &str) -> Result<PathBuf> {
    let root = folder(shell).join(package.replace(['=', '*'], ""));
    if !root.exists() {
        debian(shell, &["python3-pip"])?;
        cmd!(shell, "python3 -m pip install --quiet --target {root} {package}").ignore_stderr().run()?;
    }
    Ok(root)
}

/// The folder of a Redis with full debug information, which Debian's lacks.
pub fn redis(shell: &Shell) -> Result<PathBuf> {
    Ok(conda(shell, "redis-server=8.8", &[])?.join("bin"))
}

/// The home of Debian's JDK, which unlike the others has HotSpot's USDT probes.
pub fn jdk(shell: &Shell) -> Result<PathBuf> {
    debian(shell, &["openjdk-17-jdk-headless"]).map(|()| "/usr/lib/jvm/java-17-openjdk-amd64".into())
}

/// Those of Java 8, 17, 21 and 25.
pub fn jdks(shell: &Shell) -> Result<[PathBuf; 4]> {
    let other = |version| conda(shell, &format!("openjdk={version}"), &[]);
    Ok([other(8)?, jdk(shell)?, other(21)?, other(25)?])
}

/// Builds pltrace as users get it.
pub fn pltrace(shell: &Shell) -> Result<PathBuf> {
    cmd!(shell, "cargo build --release --package pltrace --target-dir target").run()?;
    Ok(shell.current_dir().join("target/release/pltrace"))
}

/// Builds one of the programs in `tests/targets`.
pub fn target(shell: &Shell, name: &str, flags: &[&str]) -> Result<PathBuf> {
    program(shell, &format!("tests/targets/{name}.c"), flags)
}

pub fn program(shell: &Shell, source: &str, flags: &[&str]) -> Result<PathBuf> {
    debian(shell, &["gcc", "libc6-dev"])?;
    let name = source.trim_end_matches(".c").rsplit('/').next().unwrap_or_default();
    let program = shell
        .create_dir("target/programs")?
        .join([&[name], flags].concat().concat().replace(['-', '='], "_"));
    cmd!(shell, "gcc -g -O2 -pthread {flags...} {source} -o {program}").quiet().run()?;
    Ok(program)
}

/// The folder of a bpf-linker that works with this Rust's own LLVM.
pub fn bpf_linker(shell: &Shell) -> Result<PathBuf> {
    let root = folder(shell).join(format!("bpf-linker-{BPF_LINKER}"));
    if !root.join("bin/bpf-linker").exists() {
        cmd!(shell, "cargo install --quiet --locked --debug --root {root} bpf-linker@{BPF_LINKER}").run()?;
    }
    Ok(root.join("bin"))
}

/// The source of the standard library, which has no prebuilt form for eBPF.
pub fn rust_source(shell: &Shell) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let own = PathBuf::from(cmd!(shell, "rustc --print sysroot").read()?).join(LIBRARY);
    let version = cmd!(shell, "rustc --version").read()?;
    let package = format!("rust-src={}", version.split(' ').nth(1).context("rustc has no version")?);
    let is_from_conda = folder(shell).join(package.replace('=', "-")).exists();
    if own.exists()
        || !is_from_conda && cmd!(shell, "rustup component add rust-src").ignore_stderr().run().is_ok()
    {
        return Ok(own);
    }
    Ok(conda(shell, &package, &["--no-deps"])?.join(LIBRARY))
}
