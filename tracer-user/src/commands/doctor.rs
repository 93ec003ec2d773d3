//! `pltrace doctor`.

use std::io::Write;

use anstyle::AnsiColor;
use anyhow::{Result, bail, ensure};
use serde_json::json;

use crate::cli::OutputFormat;
use crate::kernel::{self, Abilities, OLDEST_KERNEL};
use crate::privileges;

enum Finding {
    Fine(String),
    /// pltrace works, but less well.
    Limited(String),
    Broken(String),
}

impl Finding {
    fn of(outcome: Result<()>, fine: &str) -> Self {
        outcome.map_or_else(
            |error| Self::Broken(format!("{error:#}").lines().next().unwrap_or_default().into()),
            |()| Self::Fine(fine.into()),
        )
    }
}

pub fn doctor(format: OutputFormat, out: &mut impl Write) -> Result<()> {
    let findings = examine(Abilities::current()?);
    for (subject, finding) in &findings {
        let (status, colour, text) = match finding {
            Finding::Fine(text) => ("ok", AnsiColor::Green, text),
            Finding::Limited(text) => ("limited", AnsiColor::Yellow, text),
            Finding::Broken(text) => ("broken", AnsiColor::Red, text),
        };
        let style = colour.on_default().bold();
        match format {
            OutputFormat::Text => writeln!(out, "{style}{status:7}{style:#}  {subject:10}  {text}")?,
            OutputFormat::Json => writeln!(
                out,
                "{}",
                json!({"kind": "check", "subject": subject, "status": status, "message": text})
            )?,
        }
    }
    out.flush()?;
    if findings.iter().any(|(_, finding)| matches!(finding, Finding::Broken(_))) {
        bail!("pltrace cannot probe programs here; `pltrace check` works regardless");
    }
    Ok(())
}

fn examine(abilities: Abilities) -> Vec<(&'static str, Finding)> {
    let setting = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let limited_if = |is_limited: bool, limit: &str, fine: &str| {
        if is_limited { Finding::Limited(limit.into()) } else { Finding::Fine(fine.into()) }
    };
    let is_unlocked = || {
        let is_locked = setting("/sys/kernel/security/lockdown").contains("[confidentiality]");
        ensure!(!is_locked, "the kernel keeps its memory from eBPF; boot with lockdown=integrity");
        Ok(())
    };
    let mut findings = vec![
        (
            "kernel",
            Finding::of(
                abilities.require(),
                &format!("Linux {}; {OLDEST_KERNEL} or later is needed", abilities.version),
            ),
        ),
        (
            "bystanders",
            limited_if(
                !abilities.spares_other_processes(),
                "other processes that use a probed file pay for each call too; Linux 6.12 spares them",
                "other processes that use a probed file run at full speed",
            ),
        ),
        (
            "returns",
            limited_if(
                abilities.filters_return_probes(),
                "the kernel's return probe is not used, since seccomp could kill a program for it; update to Linux 6.12.14 or 6.13.3",
                "the kernel's return probe is safe under seccomp",
            ),
        ),
        (
            "run",
            limited_if(
                setting("/proc/sys/kernel/yama/ptrace_scope").trim() == "3",
                "ptrace is switched off until the next boot, so use `attach --exe` instead",
                "ptrace can hold a program as it starts",
            ),
        ),
        ("lockdown", Finding::of(is_unlocked(), "eBPF may read the kernel's memory")),
        (
            "types",
            Finding::of(kernel::check_types(abilities), "the kernel's BTF has all that the probes read"),
        ),
        ("rights", Finding::of(privileges::require(), "pltrace has CAP_SYS_ADMIN")),
    ];
    // Each of these would only fail for the same reason.
    if findings.iter().all(|(_, finding)| !matches!(finding, Finding::Broken(_))) {
        findings.push((
            "uprobes",
            Finding::of(kernel::check_tracefs(), "tracefs can be mounted, and takes uprobes"),
        ));
        findings.push((
            "eBPF",
            Finding::of(kernel::check_programs(abilities), "the kernel accepts the programs"),
        ));
    }
    findings
}
