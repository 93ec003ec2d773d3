//! `pltrace serve` and `pltrace monitor`.
//!
//! The `supervisor` reads the `config`, and starts a `worker` process for each spec. So a reload need not touch the
//! specs that are unchanged, and a fault in one ends no other.

mod config;
mod figures;
mod finder;
mod metrics;
mod selector;
mod status;
mod supervisor;
mod task;
mod watching;
mod worker;

use std::path::PathBuf;

use anyhow::Result;
use pltrace_monitor::plural;
use serde::{Deserialize, Serialize};

pub use self::config::Nats;
pub use self::figures::{Figures, Pulse, Waits};
pub use self::status::status;
use self::task::Plan;
pub use self::task::Task;
pub use self::watching::Watcher;
pub use self::worker::work;
use crate::cli::Service;
use crate::report::console;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Serve,
    Monitor,
}

/// What a role has unless its configuration says otherwise. They differ, so that one host can have both.
struct Defaults {
    command: &'static str,
    config: &'static str,
    output: &'static str,
    state: &'static str,
    metrics_port: u16,
}

impl Role {
    fn defaults(self) -> Defaults {
        match self {
            Self::Serve => Defaults {
                command: "serve",
                config: "/etc/pltrace/pltrace.yaml",
                output: "/var/log/pltrace/results.jsonl",
                state: "/var/lib/pltrace",
                metrics_port: 9471,
            },
            Self::Monitor => Defaults {
                command: "monitor",
                config: "/etc/pltrace/monitor.yaml",
                output: "/var/log/pltrace-monitor/results.jsonl",
                state: "/var/lib/pltrace-monitor",
                metrics_port: 9472,
            },
        }
    }

    fn socket(self, state: &std::path::Path) -> PathBuf {
        state.join(self.defaults().command).with_extension("socket")
    }
}

pub fn run(role: Role, arguments: &Service) -> Result<()> {
    let path = std::path::absolute(arguments.config.as_deref().unwrap_or(role.defaults().config.as_ref()))?;
    let plan = Plan::load(role, &path)?;
    if arguments.check {
        console::note(&format!(
            "{} is valid, with {}",
            path.display(),
            plural(plan.config.specs.len(), "spec")
        ));
        return Ok(());
    }
    console::speak_as_service(None);
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(supervisor::run(plan))
}
