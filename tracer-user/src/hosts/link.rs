//! The connection to NATS. It lives on a thread of its own, so that the network never holds up an event.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use async_nats::connection::State;
use async_nats::{Client, ConnectOptions, Event, Message, ServerAddr};
use futures_util::StreamExt;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::pool::Pools;
use crate::report::console;
use crate::service::{Nats, Task};

pub const PATIENCE: Duration = Duration::from_secs(2);
pub const PAUSE: Duration = Duration::from_millis(200);
const THREAD: &str = "nats";
const QUEUED_MESSAGES: usize = 1 << 16;

#[derive(Clone)]
pub struct Link {
    pub client: Client,
    pub runtime: Handle,
    pub settings: Arc<Nats>,
    /// The spec's.
    pub name: Arc<str>,
    /// Their bell wakes the main thread.
    pub pools: Pools,
    trouble: Trouble,
}

/// What has gone wrong since all was last well. Each is said once.
#[derive(Clone, Default)]
struct Trouble(Arc<Mutex<Vec<String>>>);

impl Link {
    pub fn open(task: &Task, settings: &Nats, pools: &Pools) -> Result<Self> {
        let (runtime, trouble) =
            (tokio::runtime::Builder::new_current_thread().enable_all().build()?, Trouble::default());
        let told = trouble.clone();
        let options = runtime
            .block_on(credentials(settings))?
            .name(format!("pltrace {} on {}", task.name, settings.host))
            .retry_on_initial_connect()
            .reconnect_delay_callback(|attempts| PAUSE * attempts.saturating_sub(1).min(3) as u32)
            // TCP alone takes minutes to find that the other side has gone.
            .ping_interval(PATIENCE)
            .event_callback(move |event| {
                (!matches!(event, Event::Connected | Event::ClientError(_)))
                    .then(|| told.complain(&event.to_string()));
                async {}
            });
        let (client, handle) =
            (runtime.block_on(options.connect(&settings.servers[..]))?, runtime.handle().clone());
        runtime.spawn(explain_outages(client.clone(), settings.clone(), trouble.clone()));
        end_with_a_panic_of_the_thread();
        std::thread::Builder::new()
            .name(THREAD.into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(Self {
            client,
            runtime: handle,
            settings: settings.clone().into(),
            name: (*task.name).into(),
            pools: pools.clone(),
            trouble,
        })
    }

    pub fn subject(&self, rest: impl std::fmt::Display) -> String {
        format!("pltrace.{}.{rest}", self.name)
    }

    /// With no promise that it arrives.
    pub fn tell(&self, subject: String, message: Vec<u8>) {
        let client = self.client.clone();
        self.runtime.spawn(async move {
            tokio::time::timeout(PATIENCE, client.publish(subject, message.into())).await
        });
    }

    /// Each message rings the bell. Those that find no room are dropped.
    pub fn listen(&self, subject: String) -> Result<mpsc::Receiver<Message>> {
        let ((sender, receiver), pools) = (mpsc::channel(QUEUED_MESSAGES), self.pools.clone());
        let mut messages = self.runtime.block_on(self.client.subscribe(subject))?;
        self.runtime.spawn(async move {
            while let Some(message) = messages.next().await {
                _ = sender.try_send(message);
                pools.ring();
            }
        });
        Ok(receiver)
    }

    pub fn complain(&self, reason: &str) {
        self.trouble.complain(reason);
    }

    pub fn note_success(&self) {
        if !std::mem::take(&mut *self.trouble.0.lock().expect("no holder panics")).is_empty() {
            console::note("NATS works again");
        }
    }

    /// The first thing that has gone wrong since it last worked.
    pub fn trouble(&self) -> Option<String> {
        self.trouble.0.lock().expect("no holder panics").first().map(|reason| format!("NATS: {reason}"))
    }
}

async fn credentials(settings: &Nats) -> Result<ConnectOptions> {
    let options = ConnectOptions::new().require_tls(settings.needs_tls()).connection_timeout(PATIENCE);
    let mut options = settings.ca.iter().cloned().fold(options, ConnectOptions::add_root_certificates);
    if let Some((certificate, key)) = settings.certificate.clone().zip(settings.key.clone()) {
        options = options.add_client_certificate(certificate, key);
    }
    if let Some((user, password)) =
        settings.servers.iter().find_map(|server| server.username().zip(server.password()))
    {
        options = options.user_and_password(user.into(), password.into());
    }
    match &settings.credentials {
        Some(path) => {
            options.credentials_file(path).await.with_context(|| format!("cannot use {}", path.display()))
        }
        None => Ok(options),
    }
}

/// A client that tries again by itself never tells why it failed, so one more attempt is made only for that.
async fn explain_outages(client: Client, settings: Nats, trouble: Trouble) {
    loop {
        tokio::time::sleep(PATIENCE / 2).await;
        if client.connection_state() != State::Connected
            && let Err(error) = async {
                Ok::<_, anyhow::Error>(credentials(&settings).await?.connect(&settings.servers[..]).await?)
            }
            .await
        {
            let needs_tls = settings.needs_tls()
                && settings.ca.is_none()
                && !settings.servers.iter().any(ServerAddr::tls_required);
            let help = if needs_tls { "; beyond loopback it needs TLS, or `plaintext: true`" } else { "" };
            trouble.complain(&format!("cannot connect: {error}{help}"));
            tokio::time::sleep(5 * PATIENCE).await;
        }
    }
}

/// The runtime would go on without that task. This way the worker detaches, and is started again.
fn end_with_a_panic_of_the_thread() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        usual(panic);
        (std::thread::current().name() == Some(THREAD)).then(|| kill(Pid::this(), Signal::SIGTERM));
    }));
}

impl Trouble {
    fn complain(&self, reason: &str) {
        const MAX_REASONS: usize = 16;
        let mut said = self.0.lock().expect("no holder panics");
        if said.len() < MAX_REASONS && said.iter().all(|known| known != reason) {
            console::warning(&format!("NATS: {reason}"));
            said.push(reason.into());
        }
    }
}
