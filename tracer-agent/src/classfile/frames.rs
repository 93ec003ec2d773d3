//! Stack map frames, by which the verifier knows the types at each jump's target.

use alloc::vec::Vec;

use super::Reader;

/// A `verification_type_info`: its tag, and for the last two a class's index or the offset of a `new`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Type(u8, u16);

impl Type {
    pub const TOP: Self = Self(0, 0);
    pub const LONG: Self = Self(4, 0);
    pub const UNINITIALISED_THIS: Self = Self(6, 0);
    const OBJECT: u8 = 7;
    const UNINITIALISED: u8 = 8;

    pub fn object(class: u16) -> Self {
        Self(Self::OBJECT, class)
    }

    pub fn primitive(letter: u8) -> Self {
        match letter {
            b'F' => Self(2, 0),
            b'D' => Self(3, 0),
            b'J' => Self::LONG,
            _ => Self(1, 0),
        }
    }

    pub fn slots(self) -> usize {
        if matches!(self.0, 3 | 4) { 2 } else { 1 }
    }

    fn read(reader: &mut Reader) -> Option<Self> {
        let tag = reader.u8()?;
        Some(Self(tag, if tag >= Self::OBJECT { reader.u16()? } else { 0 }))
    }
}

#[derive(Clone)]
pub(super) struct Frame {
    pub offset: usize,
    pub locals: Vec<Type>,
    pub stack: Vec<Type>,
}

impl Frame {
    pub fn move_to(&mut self, moved: impl Fn(usize) -> usize) {
        self.offset = moved(self.offset);
        let unfinished =
            self.locals.iter_mut().chain(&mut self.stack).filter(|entry| entry.0 == Type::UNINITIALISED);
        unfinished.for_each(|entry| entry.1 = moved(entry.1.into()) as u16);
    }
}

/// Each frame in full, from the locals that the method starts with.
pub(super) fn read(table: &[u8], mut locals: Vec<Type>) -> Option<Vec<Frame>> {
    let mut next = 0;
    Reader(table).list(|reader| {
        let (tag, mut stack) = (reader.u8()?, Vec::new());
        let offset = next + usize::from(if tag < 128 { u16::from(tag % 64) } else { reader.u16()? });
        match tag {
            0..64 | 251 => {}
            64..128 | 247 => stack.push(Type::read(reader)?),
            248..251 => locals.truncate(locals.len().checked_sub(251 - usize::from(tag))?),
            252..255 => (251..tag).try_for_each(|_| Type::read(reader).map(|added| locals.push(added)))?,
            255 => (locals, stack) = (reader.list(Type::read)?, reader.list(Type::read)?),
            _ => return None,
        }
        next = offset + 1;
        Some(Frame { offset, locals: locals.clone(), stack })
    })
}

pub(super) fn write(frames: &[Frame]) -> Vec<u8> {
    let (mut table, mut next) = (Vec::from((frames.len() as u16).to_be_bytes()), 0);
    for Frame { offset, locals, stack } in frames {
        table.push(255);
        table.extend((offset.wrapping_sub(next) as u16).to_be_bytes());
        for types in [locals, stack] {
            table.extend((types.len() as u16).to_be_bytes());
            for &Type(tag, detail) in types {
                table.push(tag);
                table.extend((tag >= Type::OBJECT).then(|| detail.to_be_bytes()).into_iter().flatten());
            }
        }
        next = offset + 1;
    }
    table
}
