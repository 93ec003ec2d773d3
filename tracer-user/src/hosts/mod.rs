//! Monitoring across hosts, through NATS JetStream.
//!
//! On each host a `tracer` puts its events into an `outbox`. The `monitor` reads all hosts' batches from one stream, `merge`s
//! them, and passes them through a `window` that doubts close orders. Its calls and verdicts go back as `orders`.

mod checkpoint;
mod courier;
mod feeder;
mod journal;
mod link;
mod merge;
mod monitor;
mod orders;
mod outbox;
mod remote;
mod rivals;
mod roster;
mod stream;
mod tracer;
mod window;
mod wire;

use anyhow::{Result, bail};
use pltrace_monitor::Spec;

pub use self::courier::Request;
pub use self::monitor::run as monitor;
pub use self::remote::Remote;
pub use self::roster::{Origin, Roster};
pub use self::tracer::Tracer;
pub use self::wire::is_name;

pub fn require_portable(spec: &Spec) -> Result<()> {
    match spec.process_id_used() {
        Some(name) => bail!("this spec cannot span hosts, since `{name}` would mean another process on each"),
        None => Ok(()),
    }
}
