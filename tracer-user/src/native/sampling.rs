//! Computes [`Share::includes`] where an event happens.

use pltrace_common::plan::{Code, FIRST_VALUE, IF_FAULTED, IF_ZERO, MAX_STRING_BYTES};
use pltrace_monitor::Share;

use super::capture::{Captured, Reading, Text};
use super::fetch::{Assembler, Fetch, TooComplex};

/// These are free until the event's values are computed.
const HASH: usize = FIRST_VALUE;
const ADDRESS: usize = FIRST_VALUE + 1;
const LENGTH: usize = FIRST_VALUE + 2;
const LAST: usize = FIRST_VALUE + 3;
const WORD: usize = FIRST_VALUE + 4;

fn slot(number: usize) -> Fetch {
    Fetch::Slot(number as u8)
}

fn least(word: Fetch, most: u64) -> Fetch {
    word.clone().with(Code::LessUnsigned, Fetch::Constant(most)).choose(word, Fetch::Constant(most))
}

fn less_eight(word: Fetch) -> Fetch {
    word.clone().with(Code::Subtract, least(word, 8))
}

impl Assembler<'_> {
    /// Gives the jump that is taken if the key is left out. Where that cannot be told, pltrace gets the event and decides.
    pub fn sample(&mut self, key: &Captured, share: Share) -> Result<Option<usize>, TooComplex> {
        let mut undecided = None;
        let words = match key {
            Captured::Word(word, Reading::Int { .. } | Reading::Object) => vec![word.clone()],
            Captured::Word(word, Reading::Boolean) => vec![word.clone().negated().negated()],
            Captured::Text(text) => self.words_of(text, &mut undecided)?,
            _ => return Ok(None),
        };
        self.compute(&Fetch::Constant(Share::START), HASH)?;
        for word in words {
            self.compute(&word, WORD)?;
            self.compute(
                &slot(HASH)
                    .with(Code::Xor, slot(WORD))
                    .with(Code::WrappingMultiply, Fetch::Constant(Share::FACTOR)),
                WORD,
            )?;
            self.compute(&slot(WORD).extract(32, 32, false).with(Code::Xor, slot(WORD)), HASH)?;
        }
        let high = slot(HASH).with(Code::ShiftRightUnsigned, Fetch::Constant(Share::SHIFT));
        self.compute(&high.with(Code::Remainder, Fetch::Constant(share.0.get().into())).negated(), WORD)?;
        let if_out = self.jump(WORD, IF_ZERO);
        undecided.into_iter().for_each(|jump| self.land(jump));
        Ok(Some(if_out))
    }

    fn words_of(
        &mut self,
        Text { address, length }: &Text,
        undecided: &mut Option<usize>,
    ) -> Result<Vec<Fetch>, TooComplex> {
        self.compute(address, ADDRESS)?;
        self.compute(length, LENGTH)?;
        let is_readable = slot(LENGTH).with(Code::LessUnsigned, Fetch::Constant(MAX_STRING_BYTES + 1));
        self.compute(&slot(ADDRESS).choose(is_readable, Fetch::Constant(0)), WORD)?;
        *undecided = Some(self.jump(WORD, IF_ZERO | IF_FAULTED));
        self.compute(&less_eight(slot(LENGTH)), LAST)?;
        // Eight bytes are read in any case. If the page ends within them, that only leaves the key undecided.
        let spare_bits = Fetch::Constant(8)
            .with(Code::Subtract, least(slot(LENGTH), 8))
            .with(Code::Multiply, Fetch::Constant(8));
        let mask = slot(LENGTH)
            .choose(Fetch::Constant(u64::MAX).with(Code::ShiftRightUnsigned, spare_bits), Fetch::Constant(0));
        self.compute(&mask, WORD + 1)?;
        let word = |start: Fetch| {
            slot(ADDRESS).with(Code::WrappingAdd, start).load(8).with(Code::And, slot(WORD + 1))
        };
        Ok(vec![
            slot(LENGTH),
            word(Fetch::Constant(0)),
            word(least(slot(LAST), 8)),
            word(less_eight(slot(LAST))),
            word(slot(LAST)),
        ])
    }
}
