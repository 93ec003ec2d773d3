//! `pltrace status`, and the socket that it asks.

use std::fs::{File, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::HumanCount;
use pltrace_monitor::{Printable, plural};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_local;

use super::supervisor::SharedBoard;
use super::{Figures, Role, task};
use crate::cli::OutputFormat;

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Line {
    Status {
        spec: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        share: Option<u32>,
        #[serde(flatten)]
        figures: Box<Figures>,
    },
    Warning {
        message: String,
    },
}

/// While the file is open, no other service can take the socket, or the checkpoints beside it.
pub fn answer(path: &Path, board: &SharedBoard) -> Result<File> {
    let cannot = || format!("cannot listen on {}", path.display());
    let lock = File::create(path.with_extension("lock")).with_context(cannot)?;
    lock.try_lock()
        .map_err(|_| anyhow!("another service has {}; give each its own `state`", path.display()))?;
    _ = std::fs::remove_file(path);
    let (listener, board) = (tokio::net::UnixListener::bind(path).with_context(cannot)?, board.clone());
    std::fs::set_permissions(path, Permissions::from_mode(0o600)).with_context(cannot)?;
    spawn_local(async move {
        loop {
            let Ok((mut stream, _)) = listener.accept().await else {
                tokio::time::sleep(PATIENCE / 100).await;
                continue;
            };
            let board = board.borrow();
            let workers = board.workers.iter().map(|((spec, share), figures)| Line::Status {
                spec: spec.clone(),
                share: *share,
                figures: figures.clone().into(),
            });
            let refusal = board
                .refusal
                .iter()
                .map(|reason| Line::Warning { message: format!("the last reload was refused: {reason}") });
            let text = String::from_iter(
                workers
                    .chain(refusal)
                    .map(|line| format!("{}\n", serde_json::to_string(&line).expect("it is serialisable"))),
            );
            spawn_local(
                async move { tokio::time::timeout(PATIENCE, stream.write_all(text.as_bytes())).await },
            );
        }
    });
    Ok(lock)
}

pub fn status(config: Option<&Path>, format: OutputFormat, out: &mut impl Write) -> Result<()> {
    let mut has_answer = false;
    for role in [Role::Serve, Role::Monitor] {
        // A configuration with a mistake in it can still have a service.
        let path = config.unwrap_or(role.defaults().config.as_ref());
        let text = task::read(path)
            .or_else(|error| if config.is_some() { Err(error) } else { Ok(String::new()) })?;
        let given = text
            .trim_start_matches('\u{feff}')
            .lines()
            .find(|line| line.starts_with("state"))
            .unwrap_or_default();
        let written =
            [&text, given].map(|text| serde_yaml::from_str::<serde_yaml::Value>(text).unwrap_or_default());
        let state =
            written.iter().find_map(|written| written["state"].as_str()).unwrap_or(role.defaults().state);
        let socket = role.socket(&path.with_file_name(state));
        let mut stream = match std::os::unix::net::UnixStream::connect(&socket) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                continue;
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("permission denied: {}; run pltrace with sudo", socket.display())
            }
            connected => connected.with_context(|| format!("cannot reach {}", socket.display()))?,
        };
        let mut answer = String::new();
        stream
            .set_read_timeout(Some(PATIENCE))
            .and_then(|()| stream.read_to_string(&mut answer))
            .context("the service does not answer")?;
        has_answer = true;
        match format {
            OutputFormat::Json => out.write_all(answer.as_bytes())?,
            OutputFormat::Text if answer.is_empty() => {
                writeln!(out, "`pltrace {}` is running, with no specs", role.defaults().command)?
            }
            OutputFormat::Text => {
                answer.lines().try_for_each(|line| write_text(out, serde_json::from_str(line)?))?
            }
        }
    }
    ensure!(
        has_answer,
        "no service is running{}",
        config.map(|path| format!(" with {}", path.display())).unwrap_or_default()
    );
    Ok(())
}

fn write_text(out: &mut impl Write, line: Line) -> Result<()> {
    let (spec, share, figures) = match line {
        Line::Status { spec, share, figures } => (spec, share, figures),
        Line::Warning { message } => {
            return Ok(message.lines().try_for_each(|line| writeln!(out, "{}", Printable(line)))?);
        }
    };
    let (bold, share) =
        (anstyle::Style::new().bold(), share.map(|share| format!(", share {share}")).unwrap_or_default());
    let Figures { state, reason, events, violations, suspects, lost, instances, lag, waits, hosts, .. } =
        &*figures;
    let state = reason.as_ref().map_or(state.clone(), |reason| {
        if reason.starts_with(state) { reason.clone() } else { format!("{state}: {reason}") }
    });
    writeln!(out, "{bold}{spec}{bold:#}{share}  {}", Printable(&state))?;
    let [events, violations, suspects, lost, instances] =
        [events, violations, suspects, lost, instances].map(|&count| HumanCount(count));
    writeln!(
        out,
        "  events {events}, violations {violations}, suspect {suspects}, lost {lost}, live instances {instances}, lag {lag:.3} s"
    )?;
    let blocked: u64 = waits.buckets.iter().sum();
    let notes = [
        (blocked > 0).then(|| {
            format!(
                "{} waited {:.3} ms on average",
                plural(blocked, "blocking event"),
                1000.0 * waits.seconds / blocked as f64
            )
        }),
        (*hosts > 0).then(|| {
            format!("{}; {} too close to order", plural(*hosts, "host"), plural(figures.unordered, "event"))
        }),
        (!figures.silent_hosts.is_empty()).then(|| format!("silent: {}", figures.silent_hosts.join(", "))),
        (figures.unwritten > 0)
            .then(|| format!("{} could not be written", plural(figures.unwritten, "result"))),
        (figures.restarts > 0).then(|| format!("started again {}", plural(figures.restarts, "time"))),
    ];
    Ok(notes
        .iter()
        .flatten()
        .chain(&figures.doubts)
        .try_for_each(|note| writeln!(out, "  {}", Printable(note)))?)
}
