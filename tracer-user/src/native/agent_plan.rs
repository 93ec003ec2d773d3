//! Decides which events go through the agent's hooks rather than the kernel's probes, and plans those.

use std::cell::{LazyCell, OnceCell};
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use pltrace_agent::hooks::layout::Duty;
use pltrace_monitor::{Diagnostic, Effect, EventId, Language, Span, Spec};

use super::calls::{Compiler, Library};
use super::elf::{Image, Storage};
use super::hooks::hooking::{Hook, Hooking};
use super::planner::{Placed, Planner, Request};
use super::program::Program;
use super::returns;
use super::search::Files;
use super::wanted::Wanted;
use super::x86_64::detour::Post;
use super::x86_64::flow::Flow;
use super::x86_64::system_calls;
use crate::boundary::Placement;
use crate::cli::Engine;
use crate::privileges::Identity;
use crate::target::{CodeFile, FileIdentity, Roles, Target};

/// Every dynamic loader calls this when it has changed its list of files, for debuggers to stop at.
const LOADER_SIGNAL: &str = "_dl_debug_state";

/// What has turned out to need the agent. Planning starts again until this no longer grows.
#[derive(Clone, Default, PartialEq)]
pub struct Needs {
    pub roles: Roles,
    pub events: BTreeSet<EventId>,
}

pub struct AgentPlan {
    engine: Engine,
    assumed: Needs,
    pub needs: Needs,
    /// From then on, the processes that have the agent use it for every file that they come to run.
    pub has_begun: bool,
    pub planner: Planner,
    pub hookings: HashMap<FileIdentity, Rc<Hooking>>,
    /// By executable and roles.
    pub libraries: HashMap<(FileIdentity, Roles), Rc<Library>>,
    /// By call, the roles that may have to make it.
    call_roles: HashMap<u32, Roles>,
    /// By event and position, the file in which a parameter is captured, and its type there.
    types: HashMap<(EventId, usize), (FileIdentity, String)>,
    run_as: Option<Identity>,
    files: HashMap<FileIdentity, FilePlan>,
}

#[derive(Default)]
struct FilePlan {
    /// Each with its pattern's place in the spec, unless it is the agent's own.
    hooks: Vec<(Hook, Option<Span>)>,
    events: BTreeSet<EventId>,
    probes: Vec<Placed>,
    is_watched: bool,
    is_finished: bool,
}

impl AgentPlan {
    pub fn new(
        engine: Engine,
        assumed: Needs,
        (spec, targets): (&Spec, &[Target]),
        run_as: Option<Identity>,
    ) -> Self {
        let (hookings, libraries, types, files) = Default::default();
        let call_roles = Placement::all(spec)
            .iter()
            .map(|placement| (placement.number, placement.roles(targets)))
            .collect();
        Self {
            engine,
            needs: assumed.clone(),
            assumed,
            has_begun: false,
            planner: Planner::for_hooks(),
            hookings,
            libraries,
            call_roles,
            types,
            run_as,
            files,
        }
    }

    pub fn roles(&self) -> Roles {
        self.assumed.roles
    }

    /// Whether a process with these roles gets the agent.
    pub fn has(&self, roles: Roles) -> bool {
        self.assumed.roles & roles != 0
    }

    pub fn is_settled(&self) -> bool {
        self.needs == self.assumed
    }

    /// Gives the requests for hooks, and those for probes.
    pub fn divide<'s>(
        &mut self,
        requests: Vec<Request<'s>>,
        spec: &Spec,
        errors: &mut Vec<Diagnostic>,
    ) -> (Vec<Request<'s>>, Vec<Request<'s>>) {
        let (mut hooked, mut probed) = (Vec::new(), Vec::new());
        for request in requests {
            let (event, has_agent) = (request.wanted.event.id, request.roles & !self.assumed.roles == 0);
            let refuse = |reason: &str, obstacle: &str| {
                request.wanted.error(&format!("{reason}, which needs the agent{obstacle}"))
            };
            match request.needs_agent() {
                Some(reason) if self.engine == Engine::Kernel => errors.push(
                    refuse(reason, ", and `--engine kernel` never injects that").help("leave the option out"),
                ),
                Some(reason) if self.has_begun && !has_agent => {
                    errors.push(refuse(reason, "").help("use `--engine inline`"))
                }
                None if self.engine != Engine::Inline
                    && !self.assumed.events.contains(&event)
                    && !(self.has_begun && has_agent) =>
                {
                    probed.push(request)
                }
                _ => {
                    errors.extend(impossible_denials(&request, spec));
                    self.needs.roles |= request.roles;
                    hooked.push(request);
                }
            }
        }
        (hooked, probed)
    }

    /// `probes` are the kernel's sites in the file.
    pub fn add_file(
        &mut self,
        image: &Image,
        file: &CodeFile,
        requests: &[Request],
        neighbours: &[&Image],
        probes: &mut Vec<Placed>,
    ) -> Vec<Diagnostic> {
        let (plan, hazard) =
            (self.files.entry(file.identity).or_default(), LazyCell::new(|| returns::hazard(neighbours)));
        let mut errors = self.planner.add_file(image, file, requests, &|| hazard.clone());
        for Request { wanted: Wanted { event, .. }, capture, .. } in requests {
            plan.events.insert(event.id);
            let types = capture.types.iter().enumerate().filter_map(|(position, written)| {
                Some(((event.id, position), (file.identity, written.clone()?)))
            });
            self.types.extend(types);
        }
        let never_returns = |request: &&Request| {
            let flow = Flow::of(image, request.spot.address);
            flow.returns.is_empty() && !flow.has_unknown_exit
        };
        let denied = requests.iter().filter(|request| request.wanted.event.may_be_denied);
        errors.extend(denied.filter(never_returns).map(|request| {
            request.wanted.error("never returns, so its callers cannot go on after a `deny`")
        }));
        for Placed { address, is_return, semaphore, ops, events } in self.planner.placed.drain(..) {
            let (duty, span) = (if is_return { Duty::Returned } else { Duty::Plan }, events[0].1);
            let Some(piece) = image.extent(address.0).filter(|_| !image.has_section(".gopclntab")) else {
                errors.push(Diagnostic::error(
                    span,
                    "this is in Go, or in code whose extent is not known, and so cannot be hooked",
                ));
                continue;
            };
            let (post, plan_of_site) = (
                Post { address: address.0, piece, is_return },
                (ops.start as u32, self.planner.plan.ops[ops].into()),
            );
            plan.hooks.push((
                Hook { duty, post, plan: plan_of_site, semaphore: semaphore.map(|semaphore| semaphore.0) },
                Some(span),
            ));
            plan.is_finished = false;
        }
        plan.is_finished &= probes.is_empty();
        plan.probes.append(probes);
        errors
    }

    /// Compiles the system-side bodies that a program may have to run.
    pub fn add_calls<'a>(
        &mut self,
        spec: &Spec,
        program: &Program,
        files: &Files<'_, 'a>,
        storage: &'a Storage,
    ) -> Vec<Diagnostic> {
        let (placements, mut own, mut errors) = (Placement::all(spec), Vec::new(), Vec::new());
        let is_jvm = files.iter().any(|(_, image)| image.name == "libjvm.so");
        // Whatever else a target starts need not have the component's functions.
        let is_component = !self.has_begun && !files[0].1.is_launcher();
        for placement in
            placements.iter().filter(|placement| self.call_roles[&placement.number] & program.roles != 0)
        {
            let is_raised = |event: &EventId| {
                files.iter().any(|(file, _)| {
                    self.files.get(&file.identity).is_some_and(|plan| plan.events.contains(event))
                })
            };
            let events = Vec::from_iter(
                placement
                    .causes
                    .iter()
                    .filter(|cause| placement.may_run_at(cause))
                    .map(|cause| cause.id)
                    .filter(is_raised),
            );
            let is_native = placement.language().map_or(!is_jvm, |language| language == Language::C);
            let serves = is_native && placement.may_be_remote() && placement.side.is_thread_safe;
            if is_native && placement.is_remote() && !serves && is_component {
                let error = Diagnostic::error(
                    placement.call.span,
                    "no thread of the component waits for this, so it would run beside them all",
                );
                errors.push(
                    error.help("if that is safe, write `threadSafe` after `systemSide` and its component"),
                );
            }
            if serves && self.engine == Engine::Kernel {
                errors.push(
                    Diagnostic::error(
                        placement.call.span,
                        "this needs the agent, and `--engine kernel` never injects that",
                    )
                    .help("leave the option out"),
                );
            }
            let is_java_call = placement.side.component.is_some() && !is_native;
            own.extend(
                (serves || !events.is_empty() && !is_java_call).then_some((placement, events, serves)),
            );
        }
        self.needs.roles |= if own.is_empty() || self.has_begun { 0 } else { program.roles };
        if !own.is_empty() && self.has(program.roles) {
            // A call of pltrace's must raise no event, and only a hook can tell.
            let probes = files
                .iter()
                .filter_map(|(file, _)| self.files.get(&file.identity))
                .flat_map(|plan| &plan.probes);
            self.needs.events.extend(probes.flat_map(|probe| probe.events.iter().map(|&(event, _)| event)));
            let infos = Vec::from_iter(files.iter().map(|_| OnceCell::new()));
            let compiler = Compiler {
                spec,
                files,
                run_as: self.run_as.as_ref(),
                types: &self.types,
                root: &program.setting.root,
                storage,
                infos: &infos,
            };
            let (library, failures) = compiler.library(&own);
            let matters = |number: u32| {
                is_component
                    || own
                        .iter()
                        .any(|(placement, events, _)| placement.number == number && !events.is_empty())
            };
            errors
                .extend(failures.into_iter().filter(|&(number, _)| matters(number)).map(|(_, error)| error));
            self.libraries.insert((files[0].0.identity, program.roles), library.into());
        }
        errors
    }

    /// Adds the agent's own hooks, and works out where the jumps go.
    pub fn finish_file(&mut self, image: &Image, file: &CodeFile) -> Option<Diagnostic> {
        let plan = self.files.entry(file.identity).or_default();
        // Go makes its system calls on stacks that have no room for a hook.
        if !std::mem::replace(&mut plan.is_watched, true) && !image.has_section(".gopclntab") {
            let loader = image
                .functions()
                .iter()
                .find(|symbol| symbol.name == LOADER_SIGNAL)
                .map(|symbol| symbol.address.0);
            let loader = loader.and_then(|address| Some((Duty::Loaded, address, image.extent(address)?)));
            let hook = |(duty, address, piece)| {
                (
                    Hook {
                        duty,
                        post: Post { address, piece, is_return: false },
                        plan: (0, Vec::new()),
                        semaphore: None,
                    },
                    None,
                )
            };
            plan.hooks.splice(..0, system_calls::watches(image).into_iter().chain(loader).map(hook));
        }
        if std::mem::replace(&mut plan.is_finished, true) || plan.hooks.is_empty() {
            return None;
        }
        let hooking = match Hooking::new(image, plan.hooks.iter().map(|(hook, _)| hook.clone()).collect()) {
            Ok(hooking) => hooking,
            Err(place) => {
                let nearest = plan.hooks.iter().min_by_key(|(hook, _)| hook.post.address.abs_diff(place));
                let message = format!("{} has no room for a jump to the agent at {place:#x}", image.name);
                return Some(
                    Diagnostic::error(nearest?.1.unwrap_or_default(), message)
                        .help("use another place, such as a function that calls this one"),
                );
            }
        };
        // The kernel's breakpoint and the agent's jump would corrupt each other.
        let covered = plan.probes.iter().filter(|probe| hooking.detour.changes.covers(probe.address.0));
        let (events, spans): (Vec<_>, Vec<_>) =
            covered.flat_map(|probe| probe.events.iter().copied()).unzip();
        self.needs.events.extend(events);
        self.hookings.insert(file.identity, hooking.into());
        let span = *spans.first().filter(|_| self.has_begun)?;
        Some(
            Diagnostic::error(
                span,
                format!("this has a probe in {}, where the agent now needs a hook", image.name),
            )
            .help("use `--engine inline`"),
        )
    }
}

fn impossible_denials(request: &Request, spec: &Spec) -> Vec<Diagnostic> {
    let own = spec
        .interventions()
        .iter()
        .filter(|intervention| intervention.causes.contains(&request.wanted.event.id));
    let denial = request.spot.denial();
    let check = |intervention: &pltrace_monitor::Intervention| {
        let reason = match (intervention.effect, &intervention.arguments[..]) {
            (Effect::Throw, _) => "native code has no exceptions that pltrace can throw; use `deny`".into(),
            (Effect::Deny, []) => denial.order(None).err()?,
            (Effect::Deny, [value]) => denial.order(Some(value.as_ref().unwrap_or(&0.into()))).err()?,
            _ => return None,
        };
        Some(Diagnostic::error(
            intervention.span,
            format!("this cannot be done at {}: {reason}", request.spot.description),
        ))
    };
    own.filter_map(check).collect()
}
