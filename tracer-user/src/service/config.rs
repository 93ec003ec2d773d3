//! The configuration, as it is written.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use async_nats::ServerAddr;
use pltrace_monitor::{Share, Time, limits};
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer};

use super::selector::Selector;
use crate::cli::{self, Engine};
use crate::hosts::is_name;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "keys such as `specs`")]
pub struct Config {
    pub output: Option<PathBuf>,
    pub state: Option<PathBuf>,
    /// The inner one is absent for `off`.
    #[serde(deserialize_with = "metrics")]
    pub metrics: Option<Option<SocketAddr>>,
    pub nats: Option<Nats>,
    pub specs: BTreeMap<Name, Entry>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(pub String);

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "keys such as `file` and `target`")]
pub struct Entry {
    pub file: PathBuf,
    pub target: Option<Selector>,
    #[serde(default)]
    pub components: BTreeMap<String, Selector>,
    #[serde(default)]
    pub engine: Engine,
    #[serde(default = "number::<64>", deserialize_with = "buffer")]
    pub buffer: u32,
    #[serde(default = "milliseconds::<5000>", deserialize_with = "duration")]
    pub time_limit: Time,
    #[serde(default, deserialize_with = "sample")]
    pub sample: Option<Share>,
    #[serde(default = "number::<{ limits::INSTANCES as u32 }>")]
    pub max_instances: u32,
    #[serde(default)]
    pub assume_fresh: bool,
    pub run_as: Option<String>,
    pub record: Option<PathBuf>,
    #[serde(default)]
    pub local: bool,
    #[serde(default = "positive::<1>")]
    pub shares: NonZeroU32,
    pub own_shares: Option<Vec<u32>>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "keys such as `servers`")]
pub struct Nats {
    #[serde(deserialize_with = "servers")]
    pub servers: Vec<ServerAddr>,
    #[serde(default = "host_name")]
    pub host: String,
    pub credentials: Option<PathBuf>,
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    #[serde(default)]
    pub plaintext: bool,
    #[serde(default = "milliseconds::<5>", deserialize_with = "duration")]
    pub max_skew: Time,
    #[serde(default = "milliseconds::<30_000>", deserialize_with = "duration")]
    pub silence: Time,
    #[serde(default = "milliseconds::<600_000>", deserialize_with = "duration")]
    pub forget: Time,
    /// In MiB.
    #[serde(default = "positive::<1024>")]
    pub retention: NonZeroU32,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected some text, or a list of texts")]
pub enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl Config {
    /// Its paths are taken from its own folder.
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let describe = |error: serde_yaml::Error| {
            let Some(place) = error.location() else { return anyhow!("{}: {error}", path.display()) };
            let message = error
                .to_string()
                .replace(&format!(" at line {} column {}", place.line(), place.column()), "");
            let has_tab = text
                .lines()
                .skip(place.line().saturating_sub(1))
                .take(2)
                .any(|line| line.trim_start_matches(' ').starts_with('\t'));
            anyhow!(
                "{}:{}:{}: {message}{}",
                path.display(),
                place.line(),
                place.column(),
                if has_tab { "; YAML is indented with spaces, not tabs" } else { "" }
            )
        };
        let text = text.trim_start_matches('\u{feff}');
        // Only this finds a spec or a component that is given twice.
        let is_empty = serde_yaml::from_str::<serde_yaml::Value>(text).map_err(describe)?.is_null();
        let mut config: Self =
            if is_empty { Self::default() } else { serde_yaml::from_str(text).map_err(describe)? };
        let of_nats = config
            .nats
            .iter_mut()
            .flat_map(|nats| [&mut nats.credentials, &mut nats.ca, &mut nats.certificate, &mut nats.key]);
        let of_specs = config.specs.values_mut().flat_map(|entry| {
            let programs = entry
                .target
                .iter_mut()
                .chain(entry.components.values_mut())
                .flat_map(|selector| &mut selector.programs);
            programs.chain([&mut entry.file]).chain(&mut entry.record)
        });
        let all =
            [&mut config.output, &mut config.state].into_iter().chain(of_nats).flatten().chain(of_specs);
        all.for_each(|own| *own = path.with_file_name(&*own));
        Ok(config)
    }
}

impl Entry {
    /// Each with its component.
    pub fn selectors(&self) -> impl Iterator<Item = (Option<&str>, &Selector)> {
        let named = self.components.iter().map(|(name, selector)| (Some(&**name), selector));
        named.chain(self.target.iter().map(|selector| (None, selector)))
    }
}

impl Nats {
    /// Events hold the programs' data, and orders act on them.
    pub fn needs_tls(&self) -> bool {
        let is_near = |server: &ServerAddr| {
            server.host() == "localhost"
                || server.host().parse().is_ok_and(|address: IpAddr| address.is_loopback())
        };
        self.ca.is_some()
            || self.certificate.is_some()
            || !self.plaintext && !self.servers.iter().all(is_near)
    }
}

impl<T> From<OneOrMany<T>> for Vec<T> {
    fn from(given: OneOrMany<T>) -> Self {
        match given {
            OneOrMany::One(only) => vec![only],
            OneOrMany::Many(all) => all,
        }
    }
}

/// An error from inside a visitor gets the word's own line.
fn word<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    parse: fn(&str) -> Result<T, String>,
) -> Result<T, D::Error> {
    struct Word<T>(fn(&str) -> Result<T, String>);

    impl<T> Visitor<'_> for Word<T> {
        type Value = T;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("one word")
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
            self.0(text.trim()).map_err(E::custom)
        }
    }

    deserializer.deserialize_str(Word(parse))
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        word(deserializer, |name| {
            is_name(name, false)
                .then(|| Self(name.into()))
                .ok_or("a spec's name has only letters, digits, `-` and `_`".into())
        })
    }
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Time, D::Error> {
    word(deserializer, cli::duration)
}

fn sample<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Share>, D::Error> {
    word(deserializer, cli::share).map(Some)
}

fn buffer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    word(deserializer, |text| {
        text.parse()
            .ok()
            .filter(|size| (1..=1024).contains(size))
            .ok_or("expected a number of MiB, from 1 to 1024".into())
    })
}

fn metrics<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<SocketAddr>>, D::Error> {
    let parse = |text: &str| match (text, text.parse::<u16>()) {
        ("off" | "false", _) => Ok(None),
        (_, Ok(port)) => Ok(Some(([127, 0, 0, 1], port).into())),
        _ => text
            .replace("localhost", "127.0.0.1")
            .parse()
            .map(Some)
            .map_err(|_| "expected a port, an address such as 0.0.0.0:9471, or `off`".into()),
    };
    word(deserializer, parse).map(Some)
}

fn servers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<ServerAddr>, D::Error> {
    let all = Vec::from(OneOrMany::<String>::deserialize(deserializer)?);
    let parsed = all.iter().map(|server| server.parse()).collect::<Result<Vec<_>, _>>();
    parsed
        .ok()
        .filter(|all| !all.is_empty())
        .ok_or_else(|| Error::custom("expected `servers` such as nats://example.com:4222"))
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

fn number<const N: u32>() -> u32 {
    N
}

fn positive<const N: u32>() -> NonZeroU32 {
    const { NonZeroU32::new(N).unwrap() }
}

fn milliseconds<const N: i64>() -> Time {
    Time::from_nanos(N * 1_000_000)
}
