//! Decides where the probes go, and what each is to do.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use pltrace_common::plan::{Code, END, KEPT_VALUES, MAX_STEPS, MAX_VALUES, Op};
use pltrace_monitor::{Diagnostic, EventId, Span};

use super::capture::{Capture, Captured, Text};
use super::decode::Layout;
use super::elf::{Address, Image};
use super::explanation;
use super::fetch::{Assembler, Fetch};
use super::places::{Spot, SpotKind};
use super::returns::{self, Hazard, Returns};
use super::site::SiteWriter;
use super::tasks::{Call, FRAME, Task, Visit};
use super::wanted::Wanted;
use super::x86_64::entry::EntrySite;
use super::x86_64::flow::Flow;
use super::x86_64::instructions::{self, can_be_probed};
use crate::kernel::{Plan, Site, SiteKind};
use crate::target::{CodeFile, Roles};
use crate::technology::Explanation;

/// One source of an event, at one of its places.
pub struct Request<'s> {
    pub wanted: Wanted<'s>,
    pub roles: Roles,
    pub spot: Spot,
    pub capture: Capture,
}

pub struct Planner {
    pub plan: Plan,
    pub layouts: Vec<Layout>,
    pub explanations: Vec<Explanation>,
    /// The roles whose probes fire in every process, and so must ask whose it is.
    pub everywhere: Roles,
    /// The last number under which something is kept in the kernel.
    kept: u32,
    /// Whether the agent runs its plans, rather than the kernel.
    is_hooked: bool,
    /// The sites that the last file was given.
    pub placed: Vec<Placed>,
}

pub struct Placed {
    pub address: Address,
    pub is_return: bool,
    pub semaphore: Option<Address>,
    pub ops: Range<usize>,
    /// The events that it serves, each with its pattern's place in the spec.
    pub events: Vec<(EventId, Span)>,
}

/// By address, and whether the probe is a trampoline's.
type Visits<'r> = BTreeMap<(Address, bool), Visit<'r>>;

impl Request<'_> {
    pub fn fetches(&self) -> impl Iterator<Item = &Fetch> {
        let of_parameters = self.capture.parameters.iter().flat_map(|captured| match captured {
            Captured::Word(word, _) => vec![word],
            Captured::Text(text) => vec![&text.address, &text.length],
            Captured::Constant(_) | Captured::EntryText(_) => vec![],
        });
        of_parameters.chain(&self.capture.filter)
    }

    pub fn entry_texts(&self) -> impl Iterator<Item = &Text> {
        self.capture
            .parameters
            .iter()
            .filter_map(|captured| if let Captured::EntryText(text) = captured { Some(text) } else { None })
    }

    pub fn unless_stale(self) -> Result<Self, Vec<Diagnostic>> {
        let SpotKind::Inside { stores, .. } = &self.spot.kind else { return Ok(self) };
        if !self.fetches().any(|fetch| stores.could_change(fetch)) {
            return Ok(self);
        }
        let reason = format!(
            "reads memory that can be out of date at {}, where the optimiser may have put a store off",
            self.spot.description
        );
        Err(vec![
            self.wanted
                .error(&reason)
                .help("read it in a function that is not inlined, or build with less optimisation"),
        ])
    }

    /// Why the kernel cannot serve it.
    pub fn needs_agent(&self) -> Option<&'static str> {
        match self.wanted.event.blocks {
            true => Some("blocks its thread"),
            false => {
                self.fetches().any(Fetch::reads_vectors).then_some("has a floating-point value in a register")
            }
        }
    }

    /// The entry of its function, if it is that or the function's return.
    fn function(&self) -> Option<Address> {
        matches!(self.spot.kind, SpotKind::Entry { .. }).then_some(self.spot.address)
    }

    /// The registers that it needs as they were when some function was entered.
    fn entry_values(&self) -> Vec<(Address, u8)> {
        let mut found = Vec::new();
        let mut note = |part: &Fetch| {
            if let Fetch::Entered { function, register, .. } = *part {
                found.push((function, register));
            }
            true
        };
        self.fetches().for_each(|fetch| fetch.walk(&mut note));
        found
    }
}

impl Planner {
    pub fn new(everywhere: Roles) -> Self {
        let plan = Plan { files: Vec::new(), sites: Vec::new(), ops: vec![Op::default()] };
        Self {
            plan,
            layouts: Vec::new(),
            explanations: Vec::new(),
            everywhere,
            kept: 0,
            is_hooked: false,
            placed: Vec::new(),
        }
    }

    /// Hooks are never muted, so each plan asks whether it is to run.
    pub fn for_hooks() -> Self {
        Self { is_hooked: true, ..Self::new(Roles::MAX) }
    }

    fn next_number(&mut self) -> u32 {
        self.kept += 1;
        self.kept
    }

    pub fn add_file(
        &mut self,
        image: &Image,
        file: &CodeFile,
        requests: &[Request],
        hazard: &dyn Fn() -> Hazard,
    ) -> Vec<Diagnostic> {
        self.placed.clear();
        let (mut errors, mut entered) = (Vec::new(), BTreeMap::new());
        requests
            .iter()
            .flat_map(Request::entry_values)
            .for_each(|value| _ = entered.entry(value).or_insert_with(|| self.next_number()));
        let entries: BTreeSet<_> = requests
            .iter()
            .filter_map(Request::function)
            .chain(entered.keys().map(|&(entry, _)| entry))
            .collect();
        let flows: BTreeMap<_, _> =
            entries.into_iter().map(|entry| (entry, Flow::of(image, entry))).collect();
        let returning = || {
            requests
                .iter()
                .filter(|request| request.wanted.is_return())
                .filter_map(|request| Some((request, &flows[&request.function()?])))
        };
        // A shared `ret` is told apart by the return address, which a trampoline would change.
        let shares_exits = returning().any(|(_, flow)| flow.returns.iter().any(|&(_, is_shared)| is_shared));
        let calls = returning()
            .map(|(request, flow)| self.call(image, request, flow, !shares_exits && !self.is_hooked, hazard));
        let calls: Vec<_> = calls.filter_map(|call| call.map_err(|error| errors.push(error)).ok()).collect();

        let mut visits = Visits::new();
        let mut entering: BTreeMap<Address, Vec<Task>> = BTreeMap::new();
        let tasks = requests
            .iter()
            .filter(|request| !request.wanted.is_return())
            .map(Task::Enter)
            .chain(calls.iter().map(Task::Keep));
        for task in tasks {
            match task.request().spot {
                Spot { address, kind: SpotKind::Entry { .. }, .. } => {
                    entering.entry(address).or_default().push(task)
                }
                Spot { address, .. } => visit(&mut visits, address).others.push(task),
            }
        }
        for request in requests {
            let remember = |(entry, register)| {
                entering.entry(entry).or_default().push(Task::Remember {
                    request,
                    register,
                    number: entered[&(entry, register)],
                })
            };
            request.entry_values().into_iter().for_each(remember);
        }
        // After a tail call, the function that has the `ret` returns first.
        for wanted in [false, true] {
            for call in &calls {
                let exits = call.exits.iter().filter(|&&(_, is_shared)| is_shared == wanted);
                exits.for_each(|&(address, is_shared)| {
                    visit(&mut visits, address).others.push(Task::Return { call, is_shared })
                });
            }
        }
        for (entry, tasks) in entering {
            errors.extend(self.add_entry(image, (entry, &flows[&entry]), tasks, &mut visits).err());
        }

        self.plan.files.push(file.file.clone());
        self.explanations.extend(explanation::of(image, requests, &visits, self.is_hooked));
        for ((_, is_return), mut visit) in visits {
            visit.others.sort_by_key(Task::rank);
            errors.extend(self.add_site(image, &visit, is_return, &entered).err());
        }
        errors
    }

    /// A return event, and the `ret` instructions to probe for it.
    fn call<'r>(
        &mut self,
        image: &Image,
        request: &'r Request,
        flow: &Flow,
        may_prefer_trampoline: bool,
        hazard: &dyn Fn() -> Hazard,
    ) -> Result<Call<'r>, Diagnostic> {
        let is_armed_once = matches!(&request.spot.kind, SpotKind::Entry { loops, .. } if loops.is_empty());
        let cannot_be_armed = || Hazard::Always("it loops back to its first instruction".into());
        let returns = returns::choose(image, flow, may_prefer_trampoline, if is_armed_once { hazard } else { &cannot_be_armed }).map_err(|reason| {
            let reason = format!("can end in a jump to unknown code, and a return probe could crash the program, since {reason}");
            request.wanted.error(&reason).help("use its entry, or the return of a function that calls it")
        })?;
        let uses_trampoline = returns == Returns::Trampoline;
        let exits = if uses_trampoline { Vec::new() } else { flow.returns.clone() };
        let mut kept = vec![if exits.iter().any(|&(_, is_shared)| is_shared) {
            FRAME.load(8)
        } else {
            Fetch::Constant(0)
        }];
        for fetch in request.fetches() {
            fetch.walk(&mut |part| {
                let Fetch::OnEntry(value) = part else { return true };
                kept.extend((!kept.contains(value)).then(|| (**value).clone()));
                false
            });
        }
        if kept.len() > KEPT_VALUES {
            return Err(request
                .wanted
                .error(&format!("can keep at most {} arguments for its return", KEPT_VALUES - 1)));
        }
        Ok(Call { request, number: self.next_number(), kept, uses_trampoline, exits })
    }

    /// Chooses the instruction that stands for a function's entry.
    fn add_entry<'r>(
        &mut self,
        image: &Image,
        (entry, flow): (Address, &Flow),
        tasks: Vec<Task<'r>>,
        visits: &mut Visits<'r>,
    ) -> Result<(), Diagnostic> {
        let request = tasks[0].request();
        let loops: BTreeSet<_> = match tasks.iter().find_map(Task::loops) {
            Some(loops) => loops.iter().copied().collect(),
            None => flow.graph.jumps_to(entry.0).map(Address).collect(),
        };
        let loop_mark = (!loops.is_empty()).then(|| self.next_number());
        for (jump, number) in loops.into_iter().zip(std::iter::repeat_n(loop_mark, usize::MAX).flatten()) {
            let taken = instructions::at(image, jump.0)
                .filter(can_be_probed)
                .as_ref()
                .and_then(instructions::is_taken);
            let taken = taken.ok_or_else(|| {
                request
                    .wanted
                    .error("loops back to its first instruction in a way that cannot be told from a call")
            })?;
            visit(visits, jump).marks.push((number, taken, request));
        }
        let diverted = || {
            tasks.iter().filter_map(|task| {
                if let Task::Keep(call @ Call { uses_trampoline: true, .. }) = task {
                    Some(*call)
                } else {
                    None
                }
            })
        };
        let needed = tasks.iter().fold(0, |needed, task| needed | task.registers());
        let first = instructions::at(image, entry.0).filter(can_be_probed).map(|_| EntrySite::first(entry));
        // The trampoline is armed where the return address is on top of the stack.
        let moved = EntrySite::choose(&flow.graph, entry, needed, |address| {
            visits.contains_key(&(Address(address), false))
        });
        let site = moved.filter(|site| site.stack_growth == 0 || diverted().next().is_none()).or(first);
        let site = if self.is_hooked { Some(EntrySite::first(entry)) } else { site };
        let site = site.ok_or_else(|| {
            request
                .wanted
                .error("begins with an instruction that the kernel cannot probe")
                .help("probe a function that calls it")
        })?;
        for call in diverted() {
            let after_return =
                EntrySite { stack_growth: 8u64.wrapping_neg(), ..EntrySite::first(site.address) };
            visits
                .entry((site.address, true))
                .or_insert(Visit::new(after_return))
                .others
                .push(Task::Return { call, is_shared: false });
        }
        let visit = visit(visits, site.address);
        (visit.site, visit.loop_mark, visit.entering) = (site, loop_mark, tasks);
        Ok(())
    }

    fn add_site(
        &mut self,
        image: &Image,
        visit: &Visit,
        is_return: bool,
        entered: &BTreeMap<(Address, u8), u32>,
    ) -> Result<(), Diagnostic> {
        let Some(request) = visit.requests().next() else { return Ok(()) };
        let (first_op, roles) =
            (self.plan.ops.len(), visit.requests().fold(0, |roles, request| roles | request.roles));
        let offset = image
            .file_offset(visit.site.address)
            .ok_or_else(|| request.wanted.error("has no code in its file"))?;
        let semaphore = visit.requests().find_map(|request| {
            if let SpotKind::Usdt { semaphore } = request.spot.kind { semaphore } else { None }
        });
        let counter = semaphore
            .map(|address| {
                image
                    .file_offset(address)
                    .ok_or_else(|| request.wanted.error("has a semaphore that is not in its file"))
            })
            .transpose()?;
        let runs_muted = visit.loop_mark.is_some() || !visit.marks.is_empty();
        let assembler = Assembler { ops: &mut self.plan.ops, site: visit.site, recalled: &[], entered };
        let unguarded_roles = (!runs_muted && roles & self.everywhere == 0).then_some(roles);
        let written = SiteWriter { assembler, layouts: &mut self.layouts, unguarded_roles }.visit(visit);
        if written.is_err()
            || self.plan.ops.len() - first_op >= MAX_STEPS as usize
            || self.layouts.len() > u16::MAX.into()
        {
            let help = format!(
                "an event takes at most {MAX_VALUES} values besides strings; simplify `where` and `when`"
            );
            return Err(request.wanted.error("has too much to compute where it happens").help(help));
        }
        let kind = match is_return {
            true => SiteKind::Return,
            false if visit.marks.is_empty() => SiteKind::Plain,
            false => SiteKind::Last,
        };
        self.finish_site(Site {
            roles,
            file: self.plan.files.len() - 1,
            offset,
            semaphore: counter,
            kind,
            runs_muted,
            first_op: first_op as u32,
        });
        let events =
            visit.requests().map(|request| (request.wanted.event.id, request.wanted.subject().1)).collect();
        self.placed.push(Placed {
            address: visit.site.address,
            is_return,
            semaphore,
            ops: first_op..self.plan.ops.len(),
            events,
        });
        Ok(())
    }

    /// Has the function at `entry` send the path that is its first argument.
    pub fn add_loader(&mut self, image: &Image, file: &CodeFile, entry: Address, roles: Roles) {
        let (Some(offset), first_op) = (image.file_offset(entry), self.plan.ops.len() as u32) else { return };
        self.plan.files.push(file.file.clone());
        self.plan.ops.push(Op {
            code: Code::SendPath,
            left: super::x86_64::abi::ARGUMENT_REGISTERS[0],
            operand: roles,
            ..Op::default()
        });
        self.finish_site(Site {
            roles,
            file: self.plan.files.len() - 1,
            offset,
            semaphore: None,
            kind: SiteKind::Plain,
            runs_muted: true,
            first_op,
        });
    }

    fn finish_site(&mut self, site: Site) {
        if let Some(last @ Op { code: Code::Emit | Code::EmitFew, .. }) = self.plan.ops.last_mut() {
            last.target = END;
        }
        self.plan.ops.push(Op::default());
        self.plan.sites.push(site);
    }
}

fn visit<'v, 'r>(visits: &'v mut Visits<'r>, address: Address) -> &'v mut Visit<'r> {
    visits.entry((address, false)).or_insert_with(|| Visit::new(EntrySite::first(address)))
}
