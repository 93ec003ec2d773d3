//! Builds the two agents that pltrace embeds: one for JVMs, and one for native code.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let (folder, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET").replace("musl", "gnu"));
    // pltrace itself loads the hooks, and has no symbols to give them.
    let hooks = ("hooks.so", "hooks", &["-Clink-arg=-Wl,--no-undefined"][..]);
    for (name, features, flags) in [("jvm.so", "", &[][..]), hooks] {
        let mut cargo = Command::new(variable("CARGO"));
        cargo.args(["rustc", "--quiet", "--locked", "--package=pltrace-agent", "--crate-type=cdylib"]);
        cargo.args(["--profile=agent", "--features", features, "--target", &target]);
        // Without the C library at link time, its functions get no versions, and so any C library will do.
        cargo.arg("--target-dir").arg(&folder).args(["--", "-Clink-arg=-nostdlib"]).args(flags);
        // Flags and wrappers for pltrace itself, such as those for this processor or for clippy, are not for the agent.
        ["CARGO_ENCODED_RUSTFLAGS", "RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER"]
            .iter()
            .for_each(|name| _ = cargo.env_remove(name));
        assert!(cargo.status().is_ok_and(|status| status.success()), "cannot build {name}");
        std::fs::copy(folder.join(&target).join("agent/libpltrace_agent.so"), folder.join(name))
            .unwrap_or_else(|error| panic!("cannot copy {name}: {error}"));
    }
    for source in ["tracer-agent", "tracer-common", "evaluator", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed=../{source}");
    }
}
