//! Keeps a worker running for each spec, and answers to systemd.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use libsystemd::daemon::{NotifyState, notify, watchdog_enabled};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use pltrace_monitor::plural;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use super::config::{Entry, Nats};
use super::task::Plan;
use super::worker::Job;
use super::{Figures, Role, metrics, status};
use crate::report::{ServiceLog, console, files};

/// A worker that says nothing for this long is shown as stalled.
const STALL: Duration = Duration::from_secs(5);
/// It is killed after this long and twice its time limit, since new processes may be waiting for it. Attaching gets longer.
const WORKER_PATIENCE: Duration = Duration::from_secs(20);
const ATTACH_PATIENCE: Duration = Duration::from_secs(300);
/// One gets this long to detach, and the service waits this long for all to start before it is ready.
const STOP_PATIENCE: Duration = Duration::from_secs(30);
const START_PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A spec's name, and on a monitor the share.
pub type Label = (String, Option<u32>);

#[derive(Default)]
pub struct Board {
    pub workers: BTreeMap<Label, Figures>,
    /// Why the last reload was refused.
    pub refusal: Option<String>,
}

pub type SharedBoard = Rc<RefCell<Board>>;

struct Worker {
    /// If these are the same after a reload, it goes on.
    settings: (Entry, Option<Nats>, [u8; 32]),
    stop: watch::Sender<()>,
    ended: JoinHandle<()>,
}

struct Supervisor {
    first: Plan,
    workers: BTreeMap<Label, Worker>,
    board: SharedBoard,
}

fn tell_systemd(states: &[NotifyState]) {
    notify(false, states)
        .map_or_else(|error| console::warning(&format!("cannot reach systemd: {error}")), drop);
}

pub async fn run(plan: Plan) -> Result<()> {
    LocalSet::new().run_until(supervise(plan)).await
}

async fn supervise(mut plan: Plan) -> Result<()> {
    let [mut hangup, mut terminate, mut interrupt] =
        [signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    [&plan.state(), plan.output().parent().unwrap_or(&plan.output())]
        .into_iter()
        .try_for_each(files::create_folder)?;
    let board = SharedBoard::default();
    let _socket = status::answer(&plan.role.socket(&plan.state()), &board)?;
    if let Some(address) = plan.metrics() {
        metrics::answer(address, &board)
            .await
            .with_context(|| format!("cannot serve metrics on {address}"))?;
    }
    if let Some(period) = watchdog_enabled(false) {
        spawn_local(async move {
            loop {
                tell_systemd(&[NotifyState::Watchdog]);
                sleep(period / 3).await;
            }
        });
    }
    let first = Plan::parse(plan.role, &plan.path, plan.text.clone())?;
    let mut supervisor = Supervisor { first, workers: BTreeMap::new(), board };
    supervisor.follow(&mut plan).await;
    let mut is_ready = false;
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => {
                tell_systemd(&[NotifyState::Reloading]);
                supervisor.reload().await;
                is_ready = false;
            }
            _ = timeout(START_PATIENCE, all_have_started(&supervisor.board)), if !is_ready => {
                let refusal = supervisor.board.borrow().refusal.as_ref().map(|_| "; the last reload was refused");
                let status = format!("{}{}", plural(supervisor.workers.len(), "worker"), refusal.unwrap_or_default());
                tell_systemd(&[NotifyState::Ready, NotifyState::Status(status)]);
                is_ready = true;
            }
        }
    }
    tell_systemd(&[NotifyState::Stopping]);
    supervisor.stop(|_, _| true).await;
    Ok(())
}

async fn all_have_started(board: &SharedBoard) {
    while board.borrow().workers.values().any(|figures| figures.state == "starting") {
        sleep(Duration::from_millis(10)).await;
    }
}

impl Supervisor {
    async fn reload(&mut self) {
        let loaded = Plan::load(self.first.role, &self.first.path);
        self.board.borrow_mut().refusal = loaded.as_ref().err().map(|error| format!("{error:#}"));
        match loaded {
            Ok(mut plan) => {
                let places = |plan: &Plan| (plan.output(), plan.state(), plan.metrics());
                if places(&plan) != places(&self.first) {
                    console::warning(
                        "`output`, `state` and `metrics` stay as they were until the service is restarted",
                    );
                }
                self.follow(&mut plan).await;
                console::note("reloaded");
            }
            Err(error) => {
                console::error(&error);
                console::warning("the reload is refused, and the old configuration goes on");
            }
        }
    }

    async fn follow(&mut self, plan: &mut Plan) {
        let (mut wanted, mut specs) = (BTreeMap::new(), BTreeMap::new());
        for task in std::mem::take(&mut plan.tasks) {
            let (fingerprint, all) = (task.spec.fingerprint(), 0..task.entry.shares.get());
            let shares = match plan.role {
                Role::Serve => vec![None],
                Role::Monitor => all
                    .filter(|share| task.entry.own_shares.as_ref().is_none_or(|own| own.contains(share)))
                    .map(Some)
                    .collect(),
            };
            specs.insert(task.name.clone(), task.spec.bundle().clone());
            let settings = (Entry { own_shares: None, ..task.entry }, task.nats, fingerprint);
            wanted.extend(shares.into_iter().map(|share| ((task.name.clone(), share), settings.clone())));
        }
        self.stop(|label, worker| wanted.get(label) != Some(&worker.settings)).await;
        for (label, settings) in wanted {
            let Plan { role, path, text, .. } = &*plan;
            let (output, state, name, share) =
                (self.first.output(), self.first.state(), label.0.clone(), label.1.unwrap_or_default());
            let job = Job {
                role: *role,
                path: path.clone(),
                text: text.clone(),
                output,
                state,
                name,
                share,
                spec: specs[&label.0].clone(),
                is_restart: false,
            };
            self.workers.entry(label.clone()).or_insert_with(|| {
                self.board
                    .borrow_mut()
                    .workers
                    .insert(label.clone(), Figures { state: "starting".into(), ..Figures::default() });
                let (stop, stopped) = watch::channel(());
                let patience = WORKER_PATIENCE + 2 * Duration::from_nanos(settings.0.time_limit.nanos as u64);
                Worker {
                    settings,
                    stop,
                    ended: spawn_local(keep_running((job, patience), label, self.board.clone(), stopped)),
                }
            });
        }
    }

    async fn stop(&mut self, is_meant: impl Fn(&Label, &Worker) -> bool) {
        let stopping = Vec::from_iter(self.workers.extract_if(.., |label, worker| is_meant(label, worker)));
        stopping.iter().for_each(|(_, worker)| _ = worker.stop.send(()));
        for (label, worker) in stopping {
            _ = worker.ended.await;
            self.board.borrow_mut().workers.remove(&label);
        }
    }
}

async fn keep_running(
    (mut job, patience): (Job, Duration),
    label: Label,
    board: SharedBoard,
    mut stopped: watch::Receiver<()>,
) {
    let (mut restarts, mut pause) = (0, Duration::ZERO);
    loop {
        let start = Instant::now();
        let post =
            |figures| _ = board.borrow_mut().workers.insert(label.clone(), Figures { restarts, ..figures });
        let Err(error) = run_once((&job, patience), &post, &mut stopped).await else { return };
        pause = if start.elapsed() > LONGEST_PAUSE { Duration::ZERO } else { pause };
        pause = (pause * 2).clamp(Duration::from_millis(500), LONGEST_PAUSE);
        post(Figures { state: "failing".into(), reason: Some(format!("{error:#}")), ..Figures::default() });
        if timeout(pause, stopped.changed()).await.is_ok() {
            return;
        }
        let warning = format!("the worker of {} is started again, since {error:#}", job.name);
        // A monitor loses nothing by that.
        match ServiceLog::new(&job.name, &job.output, None).ok().filter(|_| job.role == Role::Serve) {
            Some(mut log) => {
                log.warning(&format!("{warning}; its state is lost, and events were missed"));
                log.flush();
            }
            None => console::warning(&warning),
        }
        (restarts, job.is_restart) = (restarts + 1, true);
    }
}

/// It succeeds only if it was told to stop.
async fn run_once(
    (job, patience): (&Job, Duration),
    post: &impl Fn(Figures),
    stopped: &mut watch::Receiver<()>,
) -> Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("pltrace")
        .args(["work", "--", &job.name])
        .env_remove("NOTIFY_SOCKET")
        .env_remove("SUDO_UID");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    child.stdin.take().context("it has no input")?.write_all(&serde_json::to_vec(job)?).await?;
    let mut lines = BufReader::new(child.stdout.take().context("it has no output")?).lines();
    let (mut last, mut heard) = (Figures { state: "starting".into(), ..Figures::default() }, Instant::now());
    loop {
        tokio::select! {
            line = timeout(STALL, lines.next_line()) => match line {
                Ok(line) => {
                    let Some(line) = line? else { break };
                    (last, heard) = (serde_json::from_str(&line)?, Instant::now());
                    post(last.clone());
                }
                Err(_) if last.state == "starting" => ensure!(heard.elapsed() < ATTACH_PATIENCE, "it hung while attaching"),
                Err(_) => {
                    ensure!(heard.elapsed() < patience, "it hung");
                    post(Figures { state: "stalled".into(), lag: last.lag + heard.elapsed().as_secs_f64(), ..last.clone() });
                }
            },
            _ = stopped.changed() => {
                child.id().into_iter().try_for_each(|pid| kill(Pid::from_raw(pid as i32), Signal::SIGTERM))?;
                let ended = async { while let Ok(Some(_)) = lines.next_line().await {} child.wait().await };
                _ = timeout(STOP_PATIENCE, ended).await;
                return Ok(());
            }
        }
    }
    match child.wait().await? {
        status if status.signal().is_some() => bail!("it was ended by {status}"),
        _ => bail!("it stopped{}", last.reason.map(|reason| format!(": {reason}")).unwrap_or_default()),
    }
}
