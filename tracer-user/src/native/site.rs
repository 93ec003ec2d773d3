//! Writes the operations that one site runs, and the layouts of the records that they send.

use pltrace_common::plan::{
    BLOCKS, BLOCKS_SIGNALS_TOO, Code, FIRST_SCRATCH, FIRST_VALUE, IF_FAULTED, IF_NONZERO, IF_ZERO, MAX_VALUES,
};
use pltrace_common::record::FEW_VALUES;
use pltrace_monitor::EventType;

use super::capture::{Captured, Text};
use super::decode::{Layout, Part};
use super::fetch::{Assembler, Fetch, TooComplex};
use super::planner::Request;
use super::tasks::{Call, FRAME, Task, Visit};
use crate::target::Roles;

pub struct SiteWriter<'a> {
    pub assembler: Assembler<'a>,
    pub layouts: &'a mut Vec<Layout>,
    /// If the site fires only while it is enabled, and only in processes with one of these roles.
    pub unguarded_roles: Option<Roles>,
}

impl<'a> SiteWriter<'a> {
    pub fn visit(&mut self, visit: &'a Visit) -> Result<(), TooComplex> {
        for (number, is_taken, _) in &visit.marks {
            self.assembler.compute(is_taken, FIRST_SCRATCH)?;
            let skip = self.assembler.jump(FIRST_SCRATCH, IF_ZERO);
            self.with_frame(Code::Keep, 0, *number)?;
            self.assembler.land(skip);
        }
        let if_looped = visit.loop_mark.map(|number| self.with_frame(Code::Forget, 0, number)).transpose()?;
        visit.entering.iter().try_for_each(|task| self.guarded(task))?;
        if_looped.into_iter().for_each(|jump| self.assembler.land(jump));
        visit.others.iter().try_for_each(|task| self.guarded(task))
    }

    fn guarded(&mut self, task: &'a Task) -> Result<(), TooComplex> {
        let roles = task.request().roles;
        let guard =
            (self.unguarded_roles != Some(roles)).then(|| self.assembler.push(Code::Require, 0, 0, 0, roles));
        self.task(task)?;
        guard.into_iter().for_each(|guard| self.assembler.land(guard));
        Ok(())
    }

    /// An operation on what is kept under `number` for one call.
    fn with_frame(&mut self, code: Code, right: usize, number: u32) -> Result<usize, TooComplex> {
        let frame = self.assembler.operand(&FRAME, FIRST_SCRATCH, FIRST_SCRATCH + 1)?;
        Ok(self.assembler.push(code, 0, frame, right, number.into()))
    }

    fn task(&mut self, task: &'a Task) -> Result<(), TooComplex> {
        match *task {
            Task::Enter(request) => self.event(request, None),
            Task::Remember { register, number, .. } => {
                self.assembler.compute(&Fetch::Register(register), FIRST_VALUE)?;
                self.with_frame(Code::Keep, 0, number).map(drop)
            }
            Task::Keep(call) => {
                let texts: Vec<_> = call.request.entry_texts().collect();
                if !texts.is_empty() {
                    self.emit(Layout::EntryTexts { call: call.number }, &texts, &[&FRAME], None)?;
                }
                (FIRST_VALUE..)
                    .zip(&call.kept)
                    .try_for_each(|(slot, value)| self.assembler.compute(value, slot))?;
                self.with_frame(Code::Keep, call.uses_trampoline.into(), call.number).map(drop)
            }
            Task::Return { call, is_shared } => self.exit(call, is_shared),
        }
    }

    fn exit(&mut self, call: &'a Call, is_shared: bool) -> Result<(), TooComplex> {
        self.assembler.recalled = &call.kept;
        let mut skip = self.with_frame(Code::Recall, 0, call.number)?;
        if is_shared {
            // If a `longjmp` abandoned the call, another that ends here can have the same frame.
            let is_other = Fetch::OnEntry(Box::new(call.kept[0].clone())).with(Code::Xor, FRAME.load(8));
            self.assembler.compute(&is_other, FIRST_SCRATCH)?;
            let if_other = self.assembler.jump(FIRST_SCRATCH, IF_NONZERO);
            self.event(call.request, Some(call.number))?;
            self.assembler.land(if_other);
        } else {
            self.event(call.request, Some(call.number))?;
            let if_unmatched =
                std::mem::replace(&mut skip, self.assembler.jump(0, IF_ZERO | IF_NONZERO | IF_FAULTED));
            self.assembler.land(if_unmatched);
            self.emit(
                Layout::UnmatchedReturn { name: call.request.wanted.event.name.to_string() },
                &[],
                &[],
                None,
            )?;
        }
        self.assembler.land(skip);
        Ok(())
    }

    fn event(&mut self, request: &Request, call: Option<u32>) -> Result<(), TooComplex> {
        let (mut texts, mut words, mut entry_texts) = (Vec::new(), Vec::new(), 0);
        let mut parts = Vec::new();
        for captured in &request.capture.parameters {
            parts.push(match captured {
                Captured::Constant(value) => Part::Constant(value.clone()),
                Captured::Word(word, reading) => {
                    let (word, narrowing) = word.without_last_extraction();
                    Part::Word(position_in(&mut words, word), narrowing, *reading)
                }
                Captured::Text(text) => Part::Text(position_in(&mut texts, text)),
                Captured::EntryText(_) => {
                    entry_texts += 1;
                    Part::EntryText(entry_texts - 1)
                }
            });
        }
        // A function may expect more of a string than its bytes, so a call is given the program's own.
        let texts_of_calls =
            request.capture.parameters.iter().enumerate().filter(|_| request.wanted.event.blocks);
        let addresses = texts_of_calls.filter_map(|(position, captured)| match captured {
            Captured::Text(Text { address, length: Fetch::Unary(Code::Measure, ..) }) => {
                Some((position, position_in(&mut words, address)))
            }
            _ => None,
        });
        let addresses = addresses.collect();
        let call = call.filter(|_| entry_texts > 0).map(|call| (call, position_in(&mut words, &FRAME)));
        let filter = request.capture.filter.as_ref();
        let layout = Layout::Event {
            id: request.wanted.event.id,
            name: request.wanted.event.name.to_string(),
            roles: request.roles,
            blocks: match request.wanted.event {
                EventType { blocks: false, .. } => 0,
                EventType { has_calls: false, shortcut: None, .. } => BLOCKS,
                _ => BLOCKS_SIGNALS_TOO,
            },
            is_plain: words.len() <= FEW_VALUES && parts.iter().all(|part| matches!(part, Part::Word(..))),
            denial: request.spot.denial(),
            shortcut: request.wanted.event.shortcut.clone(),
            addresses,
            parts,
            call,
            filter: filter.map(|_| words.len()),
        };
        let sample = request
            .wanted
            .event
            .sample
            .map(|(key, share)| self.assembler.sample(&request.capture.parameters[key], share));
        let if_left_out = sample.transpose()?.flatten();
        self.emit(layout, &texts, &words, filter)?;
        if_left_out.into_iter().for_each(|jump| self.assembler.land(jump));
        Ok(())
    }

    /// Returns the operation, which must be told where to go if the string is lost.
    fn send(&mut self, number: usize, Text { address, length }: &Text) -> Result<usize, TooComplex> {
        let address_slot = self.assembler.operand(address, FIRST_SCRATCH, FIRST_SCRATCH + 1)?;
        let (length_slot, shortcut) = match *length {
            Fetch::Unary(Code::Measure, _, _, limit) => {
                let shortcut = self.assembler.push(Code::SendShortString, number, address_slot, 0, limit);
                self.assembler.push(Code::Measure, FIRST_SCRATCH + 1, address_slot, 0, limit);
                (FIRST_SCRATCH + 1, Some(shortcut))
            }
            _ => (self.assembler.operand(length, FIRST_SCRATCH + 1, FIRST_SCRATCH + 2)?, None),
        };
        let send = self.assembler.push(Code::SendString, number, address_slot, length_slot, 0);
        shortcut.into_iter().for_each(|shortcut| self.assembler.land(shortcut));
        Ok(send)
    }

    /// The filter's value goes last in the record, so that the reader can tell if it could not be computed.
    fn emit(
        &mut self,
        layout: Layout,
        texts: &[&Text],
        words: &[&Fetch],
        filter: Option<&Fetch>,
    ) -> Result<(), TooComplex> {
        let (count, filter_slot) = (words.len() + usize::from(filter.is_some()), FIRST_VALUE + words.len());
        if count > MAX_VALUES {
            return Err(TooComplex);
        }
        let mut skips = Vec::new();
        if let Some(filter) = filter {
            self.assembler.compute(filter, filter_slot)?;
            skips.push(self.assembler.jump(filter_slot, IF_ZERO));
        }
        for (number, text) in texts.iter().enumerate() {
            skips.push(self.send(number, text)?);
        }
        let (kind, mut placed) = (self.layouts.len() as u64, (FIRST_VALUE..).zip(words));
        let waits = if let Layout::Event { blocks, .. } = layout { blocks.into() } else { 0 };
        if count <= FEW_VALUES {
            let slots = placed.map(|(slot, word)| self.assembler.operand(word, slot, FIRST_SCRATCH));
            let slots = slots.chain(filter.map(|_| Ok(filter_slot))).collect::<Result<Vec<_>, _>>()?;
            let sources = slots.into_iter().rfold(0, |sources, slot| sources << 8 | slot as u64);
            self.assembler.push(Code::EmitFew, waits, 0, 0, sources << 16 | kind);
        } else {
            placed.try_for_each(|(slot, word)| self.assembler.compute(word, slot))?;
            self.assembler.push(Code::Emit, waits, 0, 0, kind);
        }
        self.layouts.push(layout);
        skips.into_iter().for_each(|skip| self.assembler.land(skip));
        Ok(())
    }
}

/// Adds `item` to `list` unless it is there.
fn position_in<'a, T: PartialEq>(list: &mut Vec<&'a T>, item: &'a T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
