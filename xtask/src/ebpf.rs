//! Builds the eBPF object, and tells whether the checked-in one is stale.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use object::build::elf::{Builder, SectionData};
use sha2::{Digest, Sha256};
use xshell::{Cmd, Shell, cmd};

use crate::tools;

const OBJECT: &str = "tracer-user/assets/pltrace.bpf.o";
/// A digest of the object together with the sources that it was built from.
const DIGEST: &str = "tracer-user/assets/pltrace.bpf.sha256";

pub fn build(shell: &Shell) -> Result<()> {
    cargo(shell, "build")?.run()?;
    shell.write_file(
        OBJECT,
        without_dwarf(&shell.read_binary_file("target/ebpf/bpfel-unknown-none/ebpf/libpltrace_ebpf.so")?)?,
    )?;
    Ok(shell.write_file(DIGEST, digest(shell)?)?)
}

pub fn require_fresh(shell: &Shell) -> Result<()> {
    ensure!(shell.read_file(DIGEST)? == digest(shell)?, "{OBJECT} is stale; run `cargo xtask build-ebpf`");
    Ok(())
}

/// The kernel reads BTF, so the DWARF that it was made from is dead weight in every pltrace.
fn without_dwarf(object: &[u8]) -> Result<Vec<u8>> {
    let mut builder = Builder::read(object)?;
    for section in &mut builder.sections {
        section.delete = section.name.starts_with(b".debug_") || section.name.starts_with(b".rel.debug_");
    }
    builder.delete_orphans();
    // LLVM keeps the names of sections with those of symbols, which this writer cannot do.
    let names = builder.sections.add();
    (names.name, names.sh_type, names.data) =
        (".shstrtab".into(), object::elf::SHT_STRTAB, SectionData::SectionString);
    let mut stripped = Vec::new();
    builder.write(&mut stripped)?;
    Ok(stripped)
}

/// A cargo command for the eBPF target.
pub fn cargo<'a>(shell: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
    let (linker, library) = (tools::bpf_linker(shell)?.join("bpf-linker"), tools::rust_source(shell)?);
    let registries = PathBuf::from(shell.var("CARGO_HOME")?).join("registry/src");
    let mut flags =
        vec![format!("-Clinker={}", linker.display()), "-Clink-arg=--btf".into(), "-Ctarget-cpu=v3".into()];
    // The object is checked in, so it must not hold the paths of the machine that built it.
    let folders = [(shell.current_dir(), "pltrace"), (library.clone(), "rust")];
    for (folder, name) in
        folders.into_iter().chain(shell.read_dir(registries)?.into_iter().map(|folder| (folder, "crates")))
    {
        flags.push(format!("--remap-path-prefix={}={name}", folder.display()));
    }
    let command = cmd!(
        shell,
        "cargo {subcommand} --package pltrace-ebpf --profile ebpf --target bpfel-unknown-none --target-dir target/ebpf -Zbuild-std=core"
    );
    Ok(command
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("AYA_BPF_TARGET_ARCH", "x86_64"))
}

fn digest(shell: &Shell) -> Result<String> {
    let mut files = [shell.read_dir("tracer-common/src")?, shell.read_dir("tracer-ebpf/src")?].concat();
    files.extend(["tracer-ebpf/Cargo.toml", OBJECT].map(PathBuf::from));
    let mut hasher = Sha256::new();
    for file in files {
        hasher.update(shell.read_binary_file(file)?);
    }
    Ok(format!("{:x}\n", hasher.finalize()))
}
