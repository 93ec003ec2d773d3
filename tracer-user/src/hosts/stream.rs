//! A spec's JetStream stream: tracers add to it in order and at least once, and monitors read it from where they were.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull};
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::{self, Context, stream};
use bytes::Bytes;
use futures_util::StreamExt;
use pltrace_monitor::Time;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};

use super::link::{Link, PATIENCE, PAUSE};
use crate::clock;

const MAX_AGE: Duration = Duration::from_hours(24);
const READ_AHEAD_BYTES: usize = 8 << 20;
const READ_AHEAD_MESSAGES: usize = 256;

/// The last message that has been read. A stream that is made anew counts from the start again.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    created: i64,
    sequence: u64,
}

pub struct Arrival {
    pub position: Position,
    pub host: String,
    /// By the server's clock.
    pub stored: Time,
    pub bytes: Bytes,
}

#[derive(Clone)]
pub struct Publisher(Arc<(Mutex<Backlog>, Notify)>);

#[derive(Default)]
pub struct Backlog {
    /// Each with its number, and when it was sealed.
    batches: VecDeque<(u64, Time, Bytes)>,
    pub bytes: usize,
    /// See [`Header::round_trip`](super::wire::Header::round_trip).
    pub round_trip: Option<(u64, Time, Time)>,
}

fn context(link: &Link) -> Context {
    let mut context = jetstream::new(link.client.clone());
    context.set_timeout(PATIENCE);
    context
}

/// One that exists is left as its owner has set it up.
async fn open(link: &Link, context: &Context) -> Result<stream::Stream> {
    let config = stream::Config {
        name: format!("pltrace-{}", link.name),
        subjects: vec![link.subject("events.>")],
        max_bytes: i64::from(link.settings.retention.get()) << 20,
        max_age: MAX_AGE,
        ..stream::Config::default()
    };
    context
        .get_or_create_stream(config)
        .await
        .map_err(|error| anyhow!("cannot open the stream; is JetStream on? {error}"))
}

impl Backlog {
    pub fn oldest(&self) -> Option<Time> {
        self.batches.front().map(|&(_, sealed, _)| sealed)
    }
}

impl Publisher {
    pub fn start(link: &Link, share: u32, sender: &str) -> Self {
        let publisher = Self(Arc::default());
        link.runtime.spawn(
            publisher.clone().run(link.clone(), link.subject(format_args!("events.{share}.{sender}"))),
        );
        publisher
    }

    pub fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.0.0.lock().expect("no holder panics")
    }

    pub fn add(&self, number: u64, batch: Bytes) {
        let mut backlog = self.backlog();
        backlog.bytes += batch.len();
        backlog.batches.push_back((number, clock::now(), batch));
        self.0.1.notify_one();
    }

    async fn run(self, link: Link, subject: String) {
        let context = context(&link);
        loop {
            let Some((number, _, batch)) = self.backlog().batches.front().cloned() else {
                self.0.1.notified().await;
                continue;
            };
            let sent = clock::wall();
            while let Err(error) =
                async { context.publish(subject.clone(), batch.clone()).await?.await }.await
            {
                let outcome = match error.kind() {
                    PublishErrorKind::StreamNotFound => open(&link, &context).await.map(drop),
                    _ => Err(anyhow!("events are held back: {error}")),
                };
                if let Err(error) = outcome {
                    link.complain(&error.to_string());
                    sleep(PAUSE).await;
                }
            }
            link.note_success();
            let mut backlog = self.backlog();
            backlog.batches.pop_front();
            (backlog.bytes, backlog.round_trip) =
                (backlog.bytes - batch.len(), Some((number, sent, clock::wall())));
            link.pools.ring();
        }
    }
}

/// The batches of one share after a position. Each rings the bell.
pub fn read(link: &Link, share: u32, mut position: Position) -> mpsc::Receiver<Arrival> {
    let ((sender, receiver), link) = (mpsc::channel(READ_AHEAD_MESSAGES), link.clone());
    link.runtime.clone().spawn(async move {
        while !sender.is_closed() {
            if let Err(error) = read_some(&link, share, &mut position, &sender).await {
                link.complain(&error.to_string());
                sleep(PAUSE).await;
            }
        }
    });
    receiver
}

/// Ends when all is quiet. Tracers never are for long, so that more likely means that the server has lost the consumer.
async fn read_some(
    link: &Link,
    share: u32,
    position: &mut Position,
    sender: &mpsc::Sender<Arrival>,
) -> Result<()> {
    let (stream, prefix) = (open(link, &context(link)).await?, link.subject(format_args!("events.{share}.")));
    let (created, last) =
        (stream.cached_info().created.unix_timestamp(), stream.cached_info().state.last_sequence);
    if position.created != created || position.sequence > last {
        *position = Position { created, sequence: 0 };
    }
    let config = pull::Config {
        deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: position.sequence + 1 },
        ack_policy: AckPolicy::None,
        filter_subject: format!("{prefix}>"),
        inactive_threshold: Duration::from_secs(60),
        memory_storage: true,
        num_replicas: 1,
        ..pull::Config::default()
    };
    let consumer = stream.create_consumer(config).await?;
    link.note_success();
    let batches = consumer
        .stream()
        .max_bytes_per_batch(READ_AHEAD_BYTES)
        .max_messages_per_batch(4 * READ_AHEAD_MESSAGES);
    let (mut messages, mut count) = (batches.messages().await?, 0);
    while let Ok(Some(message)) = timeout(PATIENCE, messages.next()).await {
        let message = message?;
        let info = message.info().map_err(anyhow::Error::from_boxed)?;
        count += 1;
        ensure!(info.consumer_sequence == count, "a batch went missing on its way, and is read again");
        position.sequence = info.stream_sequence;
        let arrival = Arrival {
            position: *position,
            host: message.subject.strip_prefix(&prefix).unwrap_or_default().into(),
            stored: Time::from_nanos(info.published.unix_timestamp_nanos() as i64),
            bytes: message.payload.clone(),
        };
        sender.send(arrival).await?;
        link.pools.ring();
    }
    _ = stream.delete_consumer(&consumer.cached_info().name).await;
    Ok(())
}
