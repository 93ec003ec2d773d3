//! The workers' figures, for Prometheus.

use std::convert::Infallible;
use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::Figures;
use super::figures::WAIT_BOUNDS;
use super::supervisor::SharedBoard;

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 64;

type Metric = (&'static str, &'static str, MetricType, fn(&Figures) -> f64);

const METRICS: [Metric; 12] = [
    ("up", "Whether the spec is being watched or checked", Gauge, |figures| {
        f64::from(["watching", "checking"].contains(&&*figures.state))
    }),
    ("events", "Events seen", Counter, |figures| figures.events as f64),
    ("violations", "Violations", Counter, |figures| figures.violations as f64),
    ("suspect_violations", "Violations that unseen or unordered events could explain", Counter, |figures| {
        figures.suspects as f64
    }),
    ("lost_events", "Events known to be lost", Counter, |figures| figures.lost as f64),
    ("unwritten_results", "Results that the output file did not take", Counter, |figures| {
        figures.unwritten as f64
    }),
    ("restarts", "Times that the spec's worker was started again", Counter, |figures| {
        figures.restarts as f64
    }),
    ("unordered_events", "Events too close to another host's to be ordered", Counter, |figures| {
        figures.unordered as f64
    }),
    ("live_instances", "Live instances", Gauge, |figures| figures.instances as f64),
    ("lag_seconds", "Age of the oldest event that may be waiting", Gauge, |figures| figures.lag),
    ("hosts", "Hosts that are sending", Gauge, |figures| figures.hosts as f64),
    ("silent_hosts", "Hosts whose events are being missed", Gauge, |figures| {
        figures.silent_hosts.len() as f64
    }),
];

/// Each worker's labels and figures.
struct Snapshot(Vec<(Vec<(&'static str, String)>, Figures)>);

pub async fn answer(address: SocketAddr, board: &SharedBoard) -> Result<()> {
    let (listener, board, connections) =
        (tokio::net::TcpListener::bind(address).await?, board.clone(), Rc::new(()));
    spawn_local(async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(PATIENCE / 100).await;
                continue;
            };
            let (board, share) = (board.clone(), connections.clone());
            let respond = hyper::service::service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(page(request.uri().path(), &board)))
            });
            let connection =
                http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), respond);
            if Rc::strong_count(&share) <= MAX_CONNECTIONS {
                spawn_local(async move { (timeout(PATIENCE, connection).await, drop(share)) });
            }
        }
    });
    Ok(())
}

fn page(path: &str, board: &SharedBoard) -> Response<String> {
    let labelled = |((spec, share), figures): (&(String, Option<u32>), &Figures)| {
        (
            [("spec", spec.clone())]
                .into_iter()
                .chain(share.map(|share| ("share", share.to_string())))
                .collect(),
            figures.clone(),
        )
    };
    let (mut registry, mut text) = (Registry::with_prefix("pltrace"), String::new());
    registry.register_collector(Box::new(Snapshot(board.borrow().workers.iter().map(labelled).collect())));
    let response =
        match path == "/metrics" && prometheus_client::encoding::text::encode(&mut text, &registry).is_ok() {
            true => Response::builder()
                .header(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")
                .body(text),
            false => Response::builder()
                .status(StatusCode::NOT_FOUND)
                .body("The metrics are at /metrics.\n".into()),
        };
    response.expect("its parts are valid")
}

impl Snapshot {
    fn each(
        &self,
        mut family: MetricEncoder,
        encode: impl Fn(MetricEncoder, &Figures) -> fmt::Result,
    ) -> fmt::Result {
        self.0.iter().try_for_each(|(labels, figures)| encode(family.encode_family(labels)?, figures))
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, help, kind, value) in METRICS {
            self.each(
                encoder.encode_descriptor(name, help, None, kind)?,
                |mut metric, figures| match kind {
                    Counter => metric.encode_counter::<NoLabelSet, _, f64>(&(value(figures) as u64), None),
                    _ => metric.encode_gauge(&value(figures)),
                },
            )?;
        }
        let waits = encoder.encode_descriptor(
            "blocking_seconds",
            "How long blocking events held their threads",
            None,
            Histogram,
        )?;
        self.each(waits, |mut metric, Figures { waits, .. }| {
            let buckets = Vec::from_iter(WAIT_BOUNDS.into_iter().zip(waits.buckets));
            metric.encode_histogram::<NoLabelSet>(waits.seconds, waits.buckets.iter().sum(), &buckets, None)
        })?;
        let mut rules = encoder.encode_descriptor(
            "rule_violations",
            "Violations since the worker started, by rule",
            None,
            Counter,
        )?;
        for (labels, (rule, count)) in
            self.0.iter().flat_map(|(labels, figures)| figures.by_rule.iter().map(move |rule| (labels, rule)))
        {
            rules
                .encode_family(&[labels.clone(), vec![("rule", rule.clone())]].concat())?
                .encode_counter::<NoLabelSet, _, f64>(count, None)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(labels, _)| labels)).finish()
    }
}
