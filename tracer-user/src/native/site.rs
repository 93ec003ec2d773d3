//! Writes the operations that one site runs, and the layouts of the records that they send.

use pltrace_common::plan::{Code, FIRST_SCRATCH, FIRST_VALUE, IF_NONZERO, IF_ZERO, MAX_STRINGS, MAX_VALUES};
use pltrace_common::x86_64::RSP;

use super::capture::{Captured, Text};
use super::decode::{Layout, Part};
use super::fetch::{Assembler, Fetch, TooComplex};
use super::planner::Request;

/// The stack pointer at the entry, which identifies a call.
pub const FRAME: Fetch = Fetch::Register(RSP);

/// A return event, which pairs a probe at the entry with one at each way out.
pub struct Call<'r> {
    pub request: &'r Request<'r>,
    pub number: u32,
    /// The return address, then the values that the event needs from the entry.
    pub kept: Vec<Fetch>,
    pub uses_trampoline: bool,
}

pub enum Task<'r> {
    Enter(&'r Request<'r>),
    Keep(&'r Call<'r>),
    Return { call: &'r Call<'r>, is_shared: bool },
}

pub struct SiteWriter<'a> {
    pub assembler: Assembler<'a>,
    pub layouts: &'a mut Vec<Layout>,
}

impl SiteWriter<'_> {
    pub fn task(&mut self, task: &Task) -> Result<(), TooComplex> {
        match *task {
            Task::Enter(request) => self.event(request, None),
            Task::Keep(call) => {
                let texts: Vec<_> = call.request.entry_texts().collect();
                if !texts.is_empty() {
                    self.emit(
                        Layout::EntryTexts { call: call.number, count: texts.len() },
                        &texts,
                        &[&FRAME],
                        None,
                    )?;
                }
                (FIRST_VALUE..)
                    .zip(&call.kept)
                    .try_for_each(|(slot, value)| self.assembler.compute(value, slot))?;
                let frame = self.assembler.operand(&FRAME, FIRST_SCRATCH, FIRST_SCRATCH + 1)?;
                self.assembler.push(Code::Keep, 0, frame, call.uses_trampoline.into(), call.number.into());
                Ok(())
            }
            Task::Return { call, is_shared } => {
                let frame = self.assembler.operand(&FRAME, FIRST_SCRATCH, FIRST_SCRATCH + 1)?;
                let mut skips = vec![self.assembler.push(Code::Recall, 0, frame, 0, call.number.into())];
                // If a `longjmp` abandoned the call, another that ends here can have the same frame.
                if is_shared {
                    let is_other =
                        Fetch::OnEntry(Box::new(call.kept[0].clone())).with(Code::Xor, FRAME.load(8));
                    self.assembler.compute(&is_other, FIRST_SCRATCH)?;
                    skips.push(self.assembler.jump(FIRST_SCRATCH, IF_NONZERO));
                }
                self.event(call.request, Some(call.number))?;
                skips.into_iter().for_each(|skip| self.assembler.land(skip));
                Ok(())
            }
        }
    }

    fn event(&mut self, request: &Request, call: Option<u32>) -> Result<(), TooComplex> {
        let (mut texts, mut words, mut entry_texts) = (Vec::new(), Vec::new(), 0);
        let mut parts = Vec::new();
        for captured in &request.capture.parameters {
            parts.push(match captured {
                Captured::Constant(value) => Part::Constant(value.clone()),
                Captured::Word(word, reading) => Part::Word(position_in(&mut words, word), *reading),
                Captured::Text(text) => Part::Text(position_in(&mut texts, text)),
                Captured::EntryText(_) => {
                    entry_texts += 1;
                    Part::EntryText(entry_texts - 1)
                }
            });
        }
        let call = call.filter(|_| entry_texts > 0).map(|call| (call, position_in(&mut words, &FRAME)));
        let filter = request.capture.filter.as_ref();
        let layout = Layout::Event {
            id: request.event.id,
            name: request.event.name.to_string(),
            parts,
            texts: texts.len(),
            call,
            filter: filter.map(|_| words.len()),
        };
        self.emit(layout, &texts, &words, filter)
    }

    /// The filter's value goes last in the record, so that the reader can tell if it could not be computed.
    fn emit(
        &mut self,
        layout: Layout,
        texts: &[&Text],
        words: &[&Fetch],
        filter: Option<&Fetch>,
    ) -> Result<(), TooComplex> {
        let values: Vec<_> = texts
            .iter()
            .flat_map(|text| [&text.address, &text.length])
            .chain(words.iter().copied())
            .collect();
        let count = values.len() + usize::from(filter.is_some());
        if count > MAX_VALUES || texts.len() > MAX_STRINGS {
            return Err(TooComplex);
        }
        let filter_slot = FIRST_VALUE + values.len();
        let skip = filter
            .map(|filter| {
                self.assembler
                    .compute(filter, filter_slot)
                    .map(|()| self.assembler.jump(filter_slot, IF_ZERO))
            })
            .transpose()?;
        for (position, value) in values.iter().enumerate() {
            let slot = FIRST_VALUE + position;
            match value {
                // The string's address has just been computed.
                Fetch::Unary(Code::Measure, address, _, limit)
                    if position % 2 == 1 && **address == *values[position - 1] =>
                {
                    self.assembler.push(Code::Measure, slot, slot - 1, 0, *limit);
                }
                _ => self.assembler.compute(value, slot)?,
            }
        }
        self.assembler.push(Code::Emit, 0, count, texts.len(), self.layouts.len() as u64);
        self.layouts.push(layout);
        skip.into_iter().for_each(|skip| self.assembler.land(skip));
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
