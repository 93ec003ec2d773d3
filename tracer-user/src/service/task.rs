//! What a configuration comes to, once its files have been read and checked.

use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pltrace_monitor::{Diagnostic, EventType, Spec};

use super::Role;
use super::config::{Config, Entry, Nats};
use crate::boundary::{self, Boundary};
use crate::cli::{Engine, Live, OutputFormat, Shared};
use crate::hosts::{self, Roster};
use crate::pool::Pools;
use crate::privileges::{self, Identity};
use crate::report::{Reporter, ServiceLog, console, files};
use crate::session::Session;
use crate::technology::Unresolved;
use crate::{clock, java, target};

const MAX_CONFIG_BYTES: u64 = 1 << 20;
const MAX_SHARES: u32 = 256;

pub struct Plan {
    pub role: Role,
    pub path: PathBuf,
    pub text: String,
    pub config: Config,
    pub tasks: Vec<Task>,
}

/// One spec, with all that its worker needs.
pub struct Task {
    pub name: String,
    pub entry: Entry,
    pub spec: Spec,
    /// Absent if it is checked where it is traced.
    pub nats: Option<Nats>,
    pub state: PathBuf,
    pub output: PathBuf,
    pub live: Live,
    pub has_lost_state: bool,
    shared: Shared,
}

/// A spec can run code in its targets, and a configuration says which those are.
fn require_guarded(path: &Path) -> Result<()> {
    let user = nix::unistd::geteuid().as_raw();
    privileges::require_guarded(path, user).with_context(|| format!("refusing {}", path.display()))
}

/// The same for a path that may not exist yet.
fn require_guarded_place(path: &Path) -> Result<()> {
    path.ancestors().find(|part| part.symlink_metadata().is_ok()).map_or(Ok(()), require_guarded)
}

pub fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_CONFIG_BYTES + 1).read_to_string(&mut text));
    let length = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        length as u64 <= MAX_CONFIG_BYTES,
        "{} is larger than {} MiB",
        path.display(),
        MAX_CONFIG_BYTES >> 20
    );
    Ok(text)
}

impl Plan {
    pub fn load(role: Role, path: &Path) -> Result<Self> {
        let text = read(path)?;
        require_guarded(path)?;
        let mut plan = Self::parse(role, path, text)?;
        let output = plan.output();
        ensure!(
            output.metadata().ok().is_none_or(|found| found.is_file()),
            "the output, {}, is not a regular file",
            output.display()
        );
        [plan.output(), plan.state()].iter().try_for_each(|path| require_guarded_place(path))?;
        match &plan.config.nats {
            Some(nats) => check_nats(nats).with_context(|| format!("{}: nats", path.display()))?,
            None => ensure!(
                role == Role::Serve || plan.config.specs.is_empty(),
                "{}: a monitor needs `nats`",
                path.display()
            ),
        }
        let names = plan.config.specs.iter().filter(|(_, entry)| role == Role::Serve || !entry.local);
        plan.tasks = names
            .map(|(name, entry)| {
                plan.load_task(&name.0, entry)
                    .with_context(|| format!("{}: specs.{}", path.display(), name.0))
            })
            .collect::<Result<_>>()?;
        plan.tasks.iter().for_each(|task| console::spec_warnings(&task.spec));
        Ok(plan)
    }

    /// Without its tasks.
    pub fn parse(role: Role, path: &Path, text: String) -> Result<Self> {
        Ok(Self { role, path: path.into(), config: Config::parse(path, &text)?, text, tasks: Vec::new() })
    }

    pub fn output(&self) -> PathBuf {
        self.config.output.clone().unwrap_or(self.role.defaults().output.into())
    }

    pub fn state(&self) -> PathBuf {
        self.config.state.clone().unwrap_or(self.role.defaults().state.into())
    }

    pub fn metrics(&self) -> Option<SocketAddr> {
        self.config.metrics.unwrap_or(Some(([127, 0, 0, 1], self.role.defaults().metrics_port).into()))
    }

    fn load_task(&self, name: &str, entry: &Entry) -> Result<Task> {
        let spec = Spec::load(&entry.file)?;
        spec.sources().files().try_for_each(|file| require_guarded(file.as_ref()))?;
        let programs = entry.selectors().flat_map(|(_, selector)| selector.programs.clone());
        let inputs = spec.sources().files().map(PathBuf::from).chain(programs).chain([self.path.clone()]);
        files::keep_apart(inputs.collect(), [&self.output()].into_iter())?;
        entry.record.iter().try_for_each(|folder| require_guarded_place(folder))?;
        let task = self.task(name, spec)?;
        Identity::to_run_as(&task.live)?;
        (self.role == Role::Serve).then(|| task.check_targets()).transpose()?;
        task.check_hosts().map(|()| task)
    }

    pub fn task(&self, name: &str, spec: Spec) -> Result<Task> {
        let (_, entry) =
            self.config.specs.iter().find(|(own, _)| own.0 == name).context("there is no such spec")?;
        let Entry { engine, buffer, time_limit, sample, max_instances, .. } = *entry;
        let recording =
            |folder: &PathBuf| folder.join(format!("{name}-{}.jsonl", clock::wall().nanos / 1_000_000));
        Ok(Task {
            name: name.into(),
            entry: entry.clone(),
            spec: sample.map_or(Ok(spec.clone()), |share| spec.sampled(share))?,
            nats: self.config.nats.clone().filter(|_| !entry.local),
            state: self.state(),
            has_lost_state: false,
            output: self.output(),
            live: Live { duration: None, engine, buffer, time_limit, sample, run_as: entry.run_as.clone() },
            shared: Shared {
                spec: entry.file.clone(),
                format: OutputFormat::Json,
                output: None,
                record: entry.record.as_ref().map(recording),
                stop_on_violation: false,
                max_instances,
            },
        })
    }
}

fn check_nats(nats: &Nats) -> Result<()> {
    ensure!(
        hosts::is_name(&nats.host, true),
        "`{}` cannot name a host; give a `host` of letters, digits, `-`, `_` and `.`",
        nats.host
    );
    ensure!(
        nats.certificate.is_some() == nats.key.is_some(),
        "give both `certificate` and `key`, or neither"
    );
    ensure!(
        nats.silence.as_float() >= 2.0 && nats.forget >= nats.silence,
        "`silence` must be at least 2s, and `forget` at least as long"
    );
    ensure!(nats.max_skew < nats.silence, "`max_skew` must be shorter than `silence`");
    [&nats.credentials, &nats.ca, &nats.certificate, &nats.key]
        .into_iter()
        .flatten()
        .try_for_each(|path| require_guarded(path))
}

impl Task {
    fn check_targets(&self) -> Result<()> {
        let Self { entry, spec, .. } = self;
        ensure!(
            entry.target.is_some() || !entry.components.is_empty(),
            "say what to watch, with `target` or `components`"
        );
        entry.components.keys().try_for_each(|name| target::require_component(spec, name))?;
        let is_open = |name: &&str| !entry.components.contains_key(*name);
        if let Some(name) = target::components(spec)
            .into_iter()
            .find(is_open)
            .filter(|_| entry.target.is_none() && self.nats.is_none())
        {
            bail!("nothing plays the component `{name}`; add it to `components`");
        }
        let needs_agent = |event: &EventType| {
            event.blocks || event.sources.iter().any(|source| java::is_java(&source.pattern))
        };
        if let Some(event) = self
            .host_spec()
            .events()
            .find(|event| entry.engine == Engine::Kernel && !event.is_elsewhere && needs_agent(event))
        {
            bail!("`{}` needs the agent, which `engine: kernel` never loads", event.name);
        }
        let mut mistakes = Vec::new();
        for (component, selector) in entry.selectors() {
            let own = self.own_spec(component);
            mistakes.extend(boundary::mistakes_of_all(&own, selector.admission()?.is_open()));
            let native =
                own.events().flat_map(|event| &event.sources).find(|source| !java::is_java(&source.pattern));
            mistakes.extend(native.filter(|_| selector.main_class.is_some()).map(|source| {
                Diagnostic::error(source.span, "`main_class` is for Java patterns alone")
                    .help("select that JVM by `unit` or `exe`")
            }));
        }
        Ok(Unresolved::check(spec, mistakes)?)
    }

    fn check_hosts(&self) -> Result<()> {
        let Entry { shares, own_shares, record, .. } = &self.entry;
        if self.nats.is_none() {
            return (shares.get() == 1 && own_shares.is_none())
                .then_some(())
                .context("only a spec that goes through `nats` has shares");
        }
        hosts::require_portable(&self.spec)
            .map_err(|error| anyhow::anyhow!("{error}; check it on each, with `local: true`"))?;
        ensure!(
            record.is_none(),
            "`record` is only for a spec that is checked on this host, with `local: true`"
        );
        ensure!(shares.get() <= MAX_SHARES, "a spec has at most {MAX_SHARES} shares");
        ensure!(
            own_shares.iter().flatten().all(|share| *share < shares.get()),
            "`own_shares` are numbered from 0 to {}",
            shares.get() - 1
        );
        (shares.get() > 1)
            .then(|| self.spec.partition())
            .transpose()
            .map_err(|mistake| self.spec.refuse(mistake))?;
        Ok(())
    }

    /// As one target probes it. One without a component plays all that are left.
    pub fn own_spec(&self, component: Option<&str>) -> Spec {
        let left = target::components(&self.spec)
            .into_iter()
            .filter(|name| !self.entry.components.contains_key(*name));
        self.spec.for_components(&component.map_or_else(|| left.collect(), |own| vec![own]))
    }

    /// As this host probes it.
    pub fn host_spec(&self) -> Spec {
        match self.entry.target {
            Some(_) => self.spec.clone(),
            None => {
                self.spec.for_components(&Vec::from_iter(self.entry.components.keys().map(String::as_str)))
            }
        }
    }

    pub fn session(&self, joined_late: bool, roster: Option<Roster>) -> Result<Session<'_>> {
        let mut reporter = Reporter::new(&self.spec, &self.shared)?;
        reporter.service = Some(ServiceLog::new(&self.name, &self.output, roster)?.into());
        self.entry.record.iter().try_for_each(|folder| files::create_folder(folder))?;
        Session::new(&self.spec, &self.shared, joined_late, reporter)
    }

    pub fn boundary(&self, pools: &Pools) -> Result<Boundary> {
        Boundary::new(&self.spec, Identity::to_run_as(&self.live)?, pools)
    }
}
