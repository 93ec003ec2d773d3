//! `cargo xtask test --kernels`: the core cases on Debian's kernels, in emulated machines.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::tools;

/// Patterns for the names of their packages.
const KERNELS: [(&str, &str); 2] = [
    ("6.1", r"^linux-image-6\.1\.0-[0-9]+-amd64$"),
    ("6.12", r"^linux-image-6\.12\.[0-9]+\+deb[0-9]+-amd64$"),
];

/// The arguments of each run of the live tests. What makes a million calls would take too long.
const SELECTIONS: [&str; 6] = [
    "'(gcc -g -O2, auto)'",
    "'matrix::gcc -O2 ('",
    "live::attaching:: --skip losses --skip killed",
    // Hooks under --exe need a later kernel than the oldest.
    "processes:: --skip '(inline)'",
    "loading::",
    "doctor",
];

pub fn run(shell: &Shell) -> Result<()> {
    tools::debian(shell, &["kmod", "xz-utils"])?;
    let machine = tools::unpacked(shell, "qemu", &["qemu-system-x86", "busybox-static"], true)?;
    let built =
        cmd!(shell, "cargo test --package pltrace --test live --no-run --locked --message-format json")
            .read()?;
    let executable = |line: &str| Some(line.split_once(r#""executable":""#)?.1.split_once('"')?.0.to_owned());
    let tests = built
        .lines()
        .filter_map(executable)
        .find(|path| path.contains("/live-"))
        .context("cargo built no live tests")?;
    for (version, pattern) in KERNELS {
        let names = cmd!(shell, "apt-cache search --names-only {pattern}").read()?;
        let names = cmd!(shell, "sort --version-sort").stdin(names).read()?;
        let package = names
            .lines()
            .last()
            .and_then(|line| line.split(' ').next())
            .with_context(|| format!("apt offers no Linux {version}"))?;
        let kernel = tools::unpacked(shell, package, &[package], false)?;
        let scratch = shell.create_temp_dir()?;
        let release = package.trim_start_matches("linux-image-");
        let archive = first_files(shell, scratch.path(), (&kernel, release), &machine, &tests)?;
        ensure!(
            boot(&machine, &kernel.join(format!("boot/vmlinuz-{release}")), &archive)?,
            "the tests failed on Linux {release}"
        );
    }
    Ok(())
}

/// Packs what the machine starts with: a shell, the modules that reach the host's files, and the commands to run.
fn first_files(
    shell: &Shell,
    folder: &Path,
    (kernel, release): (&Path, &str),
    machine: &Path,
    tests: &str,
) -> Result<PathBuf> {
    let (root, busybox) = (folder.join("root"), machine.join("bin/busybox"));
    shell.create_dir(root.join("modules"))?;
    shell.copy_file(&busybox, &root)?;
    cmd!(shell, "install xtask/kernels/init.sh {root}/init").quiet().run()?;
    shell.write_file(
        root.join("tests"),
        SELECTIONS.map(|selection| format!("'{tests}' --color never {selection}\n")).concat(),
    )?;
    cmd!(shell, "/sbin/depmod --basedir {kernel} {release}").quiet().run()?;
    let needed = cmd!(shell, "/sbin/modprobe --dirname {kernel} --set-version {release} --show-depends --all virtio_pci 9pnet_virtio 9p overlay").read()?;
    let mut modules: Vec<&str> = Vec::new();
    for module in needed.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
        if !modules.contains(&module) {
            let plain = cmd!(shell, "xz --decompress --force --stdout {module}").quiet().output()?.stdout;
            shell.write_file(root.join(format!("modules/{:02}.ko", modules.len())), plain)?;
            modules.push(module);
        }
    }
    let (_inside, archive) = (shell.push_dir(&root), folder.join("files.cpio"));
    cmd!(shell, "{busybox} cpio -o -H newc -F {archive}")
        .stdin(cmd!(shell, "find .").read()?)
        .quiet()
        .ignore_stderr()
        .run()?;
    Ok(archive)
}

/// Returns whether the tests passed.
fn boot(machine: &Path, kernel: &Path, archive: &Path) -> Result<bool> {
    let mut qemu = Command::new("timeout");
    qemu.arg("30m")
        .arg(machine.join("usr/bin/qemu-system-x86_64"))
        .env("LD_LIBRARY_PATH", tools::libraries(machine)?);
    qemu.env("QEMU_MODULE_DIR", machine.join("usr/lib/x86_64-linux-gnu/qemu"));
    ["qemu", "seabios"]
        .iter()
        .for_each(|firmware| _ = qemu.arg("-L").arg(machine.join("usr/share").join(firmware)));
    // With a thread for each processor, qemu can run stale code where the kernel has just copied a probed instruction.
    qemu.args([
        "-accel",
        "tcg,thread=single",
        "-cpu",
        "max",
        "-smp",
        "2",
        "-m",
        "3G",
        "-nodefaults",
        "-display",
        "none",
        "-serial",
        "stdio",
        "-no-reboot",
    ]);
    qemu.args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]);
    qemu.args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off", "-kernel"])
        .arg(kernel)
        .arg("-initrd")
        .arg(archive);
    let (mut running, mut has_passed) = (qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?, false);
    for line in BufReader::new(running.stdout.take().context("qemu has no output")?).lines() {
        let line = line?;
        has_passed |= line.starts_with("All tests passed");
        println!("{line}");
    }
    Ok(running.wait()?.success() && has_passed)
}
