//! Keeps two monitors of one share from both acting. The later stands by for as long as it hears the other.

use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::Message;
use pltrace_monitor::Time;
use tokio::sync::mpsc;

use super::link::Link;
use super::wire;
use crate::clock;

const BEAT: Duration = Duration::from_secs(1);
/// How long it listens before it first begins, and after it has heard another.
const FIRST_WAIT: Duration = Duration::from_millis(300);
const LATER_WAIT: Duration = Duration::from_secs(5);

/// When a monitor began, and its pid. One that has yet to begin sends none, to ask.
type Claim = Option<(Time, u32)>;

pub struct Rivals {
    link: Link,
    subject: String,
    messages: mpsc::Receiver<Message>,
    own: Claim,
    /// When to speak next, or else when to begin.
    due: Instant,
    pub has_heard_one: bool,
}

impl Rivals {
    pub fn new(link: &Link, share: u32) -> Result<Self> {
        let subject = link.subject(format_args!("monitors.{share}"));
        let messages = link.listen(subject.clone())?;
        link.tell(subject.clone(), wire::encode(&Claim::None));
        Ok(Self {
            link: link.clone(),
            subject,
            messages,
            own: None,
            due: Instant::now() + FIRST_WAIT,
            has_heard_one: false,
        })
    }

    /// Returns whether the share is this monitor's.
    pub fn tend(&mut self) -> bool {
        let now = Instant::now();
        while let Ok(message) = self.messages.try_recv() {
            match (postcard::from_bytes::<Claim>(&message.payload), self.own) {
                (Ok(Some(other)), own) if own.is_none_or(|own| other < own) => {
                    (self.own, self.due, self.has_heard_one) = (None, now + LATER_WAIT, true)
                }
                (Ok(other), Some(_)) if other != self.own => self.due = now,
                _ => {}
            }
        }
        if now >= self.due {
            (self.own, self.due, self.has_heard_one) =
                (self.own.or(Some((clock::wall(), std::process::id()))), now + BEAT, false);
            self.link.tell(self.subject.clone(), wire::encode(&self.own));
        }
        self.own.is_some()
    }
}
