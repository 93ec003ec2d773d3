//! Decides where the probes go, and what each is to do.

use std::collections::BTreeMap;
use std::fs::File;

use pltrace_common::plan::{Code, END, KEPT_VALUES, MAX_STEPS, MAX_VALUES, Op};
use pltrace_monitor::ast::FunctionPattern;
use pltrace_monitor::{Diagnostic, EventType};

use super::capture::{Capture, Captured, Text};
use super::decode::{Decoder, Layout};
use super::fetch::{Assembler, Fetch};
use super::image::{Address, Image};
use super::returns::{self, Hazard, Returns};
use super::site::{Call, FRAME, SiteWriter, Task};
use super::x86_64::entry::EntrySite;
use super::x86_64::flow::Flow;
use super::{Native, programs};
use crate::kernel::{Plan, Site};
use crate::target::Target;

/// One source of an event, at one copy of its function.
pub struct Request<'s> {
    pub event: &'s EventType,
    pub pattern: &'s FunctionPattern,
    pub entry: Address,
    pub capture: Capture,
}

pub struct Planner {
    plan: Plan,
    layouts: Vec<Layout>,
    calls: u32,
}

impl Default for Planner {
    fn default() -> Self {
        Self {
            plan: Plan { files: Vec::new(), sites: Vec::new(), ops: vec![Op::default()] },
            layouts: Vec::new(),
            calls: 0,
        }
    }
}

impl Request<'_> {
    fn error(&self, reason: &str) -> Diagnostic {
        Diagnostic::error(self.pattern.function.span, format!("`{}` {reason}", self.pattern.function.text))
    }

    fn fetches(&self) -> impl Iterator<Item = &Fetch> {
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
}

impl Planner {
    pub fn add_file(
        &mut self,
        image: &Image,
        file: File,
        targets: &[usize],
        requests: &[Request],
        hazard: &dyn Fn() -> Hazard,
    ) -> Vec<Diagnostic> {
        let mut errors = Vec::new();
        let mut flows = BTreeMap::new();
        for request in requests {
            if flows
                .entry(request.entry)
                .or_insert_with(|| Flow::of(image, request.entry))
                .jump_targets
                .contains(&request.entry.0)
            {
                errors.push(request.error("loops back to its first instruction, so a probe would take each round for a call").help("probe a function that calls it"));
            }
        }
        let returning = requests.iter().filter(|request| request.pattern.returning.is_some());
        // A shared `ret` is told apart by the return address, which a trampoline would change.
        let shares_exits = returning
            .clone()
            .any(|request| flows[&request.entry].returns.iter().any(|&(_, is_shared)| is_shared));
        let calls: Vec<_> = returning
            .filter_map(|request| {
                self.call(image, request, &flows[&request.entry], !shares_exits, hazard)
                    .map_err(|error| errors.push(error))
                    .ok()
            })
            .collect();

        // By address, and whether the probe is a trampoline's.
        let mut sites: BTreeMap<(Address, bool), (EntrySite, Vec<Task>)> = BTreeMap::new();
        for (&entry, flow) in &flows {
            let entering = requests
                .iter()
                .filter(|request| request.entry == entry && request.pattern.returning.is_none())
                .map(Task::Enter);
            let tasks: Vec<_> = entering
                .chain(
                    calls
                        .iter()
                        .map(|(call, _)| call)
                        .filter(|call| call.request.entry == entry)
                        .map(Task::Keep),
                )
                .collect();
            let site = EntrySite::choose(image, entry, flow, needed_registers(&tasks));
            // The trampoline is armed where the return address is on top of the stack.
            let needs_first = site.stack_growth != 0
                && tasks.iter().any(|task| matches!(task, Task::Keep(call) if call.uses_trampoline));
            let site = if needs_first { EntrySite::first(entry) } else { site };
            for (call, _) in
                calls.iter().filter(|(call, _)| call.uses_trampoline && call.request.entry == entry)
            {
                let after_return =
                    EntrySite { stack_growth: 8u64.wrapping_neg(), ..EntrySite::first(site.address) };
                sites
                    .entry((site.address, true))
                    .or_insert((after_return, Vec::new()))
                    .1
                    .push(Task::Return { call, is_shared: false });
            }
            sites.insert((site.address, false), (site, tasks));
        }
        // After a tail call, the function that has the `ret` returns first.
        for wanted in [false, true] {
            for (call, exits) in &calls {
                for &(address, is_shared) in exits.iter().filter(|&&(_, is_shared)| is_shared == wanted) {
                    sites
                        .entry((address, false))
                        .or_insert((EntrySite::first(address), Vec::new()))
                        .1
                        .push(Task::Return { call, is_shared });
                }
            }
        }

        self.plan.files.push(file);
        for ((_, is_return), (site, tasks)) in sites.into_iter().filter(|(_, (_, tasks))| !tasks.is_empty()) {
            errors.extend(self.add_site(image, site, is_return, targets, &tasks).err());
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
    ) -> Result<(Call<'r>, Vec<(Address, bool)>), Diagnostic> {
        let returns = returns::choose(image, flow, may_prefer_trampoline, hazard).map_err(|reason| {
            request.error(&format!("can end in a jump to unknown code, and a return probe could crash the program, since {reason}")).help("use its entry, or the return of a function that calls it")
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
            return Err(
                request.error(&format!("can keep at most {} arguments for its return", KEPT_VALUES - 1))
            );
        }
        self.calls += 1;
        Ok((Call { request, number: self.calls, kept, uses_trampoline }, exits))
    }

    fn add_site(
        &mut self,
        image: &Image,
        site: EntrySite,
        is_return: bool,
        targets: &[usize],
        tasks: &[Task],
    ) -> Result<(), Diagnostic> {
        let first_op = self.plan.ops.len();
        let mut offset = 0;
        for task in tasks {
            let (Task::Enter(request)
            | &Task::Keep(Call { request, .. })
            | &Task::Return { call: Call { request, .. }, .. }) = task;
            offset =
                image.file_offset(site.address).ok_or_else(|| request.error("has no code in its file"))?;
            let recalled = if let Task::Return { call, .. } = task { &call.kept[..] } else { &[] };
            let mut writer = SiteWriter {
                assembler: Assembler { ops: &mut self.plan.ops, site, recalled },
                layouts: &mut self.layouts,
            };
            let written = writer.task(task).ok().filter(|()| {
                self.plan.ops.len() - first_op < MAX_STEPS as usize && self.layouts.len() <= u16::MAX.into()
            });
            written.ok_or_else(|| {
                let help = format!(
                    "an event takes at most {MAX_VALUES} values besides strings; simplify `where` and `when`"
                );
                request.error("has too much to compute in the kernel").help(help)
            })?;
        }
        if let Some(last @ Op { code: Code::Emit | Code::EmitFew, .. }) = self.plan.ops.last_mut() {
            last.target = END;
        }
        self.plan.ops.push(Op::default());
        self.plan.sites.push(Site {
            targets: targets.into(),
            file: self.plan.files.len() - 1,
            offset,
            is_return,
            first_op: first_op as u32,
        });
        Ok(())
    }

    pub fn finish(self, functions: Vec<String>, targets: &[Target]) -> Native {
        Native {
            plan: self.plan,
            decoder: Decoder::new(self.layouts, programs::Programs::new(functions, targets)),
        }
    }
}

/// A bit for each register that the tasks read.
fn needed_registers(tasks: &[Task]) -> u32 {
    let mut needed = 0;
    let mut note = |fetch: &Fetch| {
        fetch.walk(&mut |part| {
            needed |= if let Fetch::Register(register) = part { 1 << register } else { 0 };
            true
        });
    };
    for task in tasks {
        match task {
            Task::Enter(request) => request.fetches().for_each(&mut note),
            Task::Keep(call) => call
                .kept
                .iter()
                .chain(call.request.entry_texts().map(|text| &text.address))
                .for_each(&mut note),
            Task::Return { .. } => {}
        }
    }
    needed
}
