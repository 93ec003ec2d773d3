//! Puts hooks at the start of methods, before their returns, and in a handler around them.
//!
//! A hook at an exit reads copies of the arguments, in new locals, since a method may reuse its own.

use alloc::vec::Vec;
use core::ops::Range;

use super::bytecode::{self, LOOKUP_SWITCH, TABLE_SWITCH};
use super::constants::Additions;
use super::frames::{self, Frame, Type};
use super::hooks::{Assembler, HOOK_WIDTHS, Hook, Local, slots};
use super::{ClassFile, Member, OBJECT, Reader, STATIC, descriptor};
use crate::protocol::{CONSTRUCTOR, Moment, Obstacle};

const FIRST_VERSION_WITH_FRAMES: u16 = 50;
const FRAMES: &str = "StackMapTable";

pub struct Rewriter<'a> {
    class: &'a ClassFile<'a>,
    hook_class: &'a str,
    constants: Additions,
    /// New `Code` attributes, each with the place of the old one.
    bodies: Vec<(Range<usize>, Vec<u8>)>,
}

/// A `Code` attribute.
struct Body<'a> {
    max_stack: usize,
    max_locals: usize,
    instructions: Vec<(usize, &'a [u8])>,
    handlers: Vec<[u16; 4]>,
    attributes: Vec<(u16, &'a [u8])>,
}

/// What goes into one method.
struct Insertions {
    at_start: Vec<u8>,
    /// Where in that a call goes on that has not been denied.
    if_allowed: Option<usize>,
    before_returns: Vec<u8>,
    /// Empty if there is none.
    handler: Vec<u8>,
    copies: Vec<(Local, u8)>,
    max_locals: usize,
    /// The offsets of the returns, as they were.
    returns: Vec<usize>,
}

impl Insertions {
    /// Where an instruction now starts, with whatever has been put before it.
    fn moved(&self, offset: usize) -> usize {
        offset
            + self.at_start.len()
            + self.before_returns.len() * self.returns.partition_point(|&at| at < offset)
    }
}

fn short(number: usize) -> Option<[u8; 2]> {
    u16::try_from(number).ok().map(u16::to_be_bytes)
}

fn block(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

impl<'a> Body<'a> {
    fn parse(attribute: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(attribute);
        Some(Self {
            max_stack: reader.u16()?.into(),
            max_locals: reader.u16()?.into(),
            instructions: bytecode::decode(reader.block()?)?,
            handlers: reader
                .list(|reader| Some([reader.u16()?, reader.u16()?, reader.u16()?, reader.u16()?]))?,
            attributes: reader.attributes()?,
        })
    }
}

impl<'a> Rewriter<'a> {
    pub fn new(class: &'a ClassFile<'a>, hook_class: &'a str) -> Self {
        Self { class, hook_class, constants: Additions::after(&class.constants), bodies: Vec::new() }
    }

    /// Methods must come in the order of the class file. After a failure, the method stays as it was.
    pub fn add(&mut self, method: &Member<'a>, hooks: &[Hook]) -> Result<(), Obstacle> {
        if method.name == CONSTRUCTOR && hooks.iter().any(|hook| hook.moment == Moment::Throw) {
            return Err(Obstacle::Constructor);
        }
        let attribute = self.class.attribute(method, "Code").ok_or(Obstacle::Malformed)?;
        let body = Body::parse(attribute).ok_or(Obstacle::Malformed)?;
        let insertions = self.insertions(method, &body, hooks);
        let rewritten = insertions.and_then(|insertions| self.rewrite(method, &body, &insertions));
        self.bodies.push((self.class.range_of(attribute), rewritten.ok_or(Obstacle::TooLarge)?));
        Ok(())
    }

    /// Nothing, if no method has changed.
    pub fn finish(self) -> Option<Vec<u8>> {
        let (old, (count, added)) = (self.class.bytes, self.constants.finish());
        let mut copied = 10 + self.class.constants.byte_length();
        let mut new = [&old[..8], &count, &old[10..copied], &added].concat();
        for (range, body) in &self.bodies {
            new.extend(old.get(copied..range.start - 4)?);
            new.extend(block(body));
            copied = range.end;
        }
        new.extend(&old[copied..]);
        (!self.bodies.is_empty()).then_some(new)
    }

    fn insertions(&mut self, method: &Member, body: &Body, hooks: &[Hook]) -> Option<Insertions> {
        let at = |moment| hooks.iter().filter(move |hook| hook.moment == moment);
        let original = |local, letter| match local {
            Local::Parameter(position) => {
                let before = descriptor::parameters(method.descriptor).take(position).map(descriptor::letter);
                Some((usize::from(method.flags & STATIC == 0) + before.map(slots).sum::<usize>(), letter))
            }
            _ => Some((0, letter)),
        };
        let mut copies = Vec::new();
        for &value in at(Moment::Return).chain(at(Moment::Throw)).flat_map(|hook| &hook.values) {
            copies.extend((value.0 != Local::Outcome && !copies.contains(&value)).then_some(value));
        }
        // Each copy has two slots, as has the outcome after them.
        let outcome = body.max_locals + 2 * copies.len();
        let kept = |local, letter| match copies.iter().position(|&(copied, _)| copied == local) {
            Some(position) => {
                Some((body.max_locals + 2 * position, if letter == b'L' { b'L' } else { b'J' }))
            }
            None => Some((outcome, letter)),
        };
        let mut assembler =
            Assembler { code: Vec::new(), constants: &mut self.constants, hook_class: self.hook_class };
        at(Moment::Entry).try_for_each(|hook| assembler.hook(hook, original))?;
        let result = (method.name != CONSTRUCTOR).then(|| descriptor::result(method.descriptor));
        let if_allowed = if hooks.iter().any(|hook| hook.may_deny) { assembler.obey(result)? } else { None };
        for &(local, letter) in &copies {
            let (from, to) = (original(local, letter)?, kept(local, letter)?);
            assembler.load_word(from.0, from.1)?;
            assembler.store(to.0, to.1);
        }
        let at_start = assembler.finish();
        let mut exit = |moment, letter, last: &[u8]| {
            if at(moment).next().is_some() {
                assembler.store(outcome, letter);
                at(moment).try_for_each(|hook| assembler.hook(hook, kept))?;
                assembler.load(outcome, letter);
                assembler.code.extend(last);
            }
            // Nothing may follow a handler's `athrow`, since it would need a frame.
            Some(if last.is_empty() { assembler.finish() } else { core::mem::take(&mut assembler.code) })
        };
        const THROW: u8 = 191;
        let before_returns =
            exit(Moment::Return, descriptor::letter(descriptor::result(method.descriptor)), &[])?;
        let handler = exit(Moment::Throw, b'L', &[THROW])?;
        let returns = body.instructions.iter().filter(|(_, instruction)| bytecode::is_return(instruction));
        let returns = returns.map(|&(at, _)| at).collect();
        let max_locals =
            if before_returns.is_empty() && handler.is_empty() { body.max_locals } else { outcome + 2 };
        Some(Insertions { at_start, if_allowed, before_returns, handler, copies, max_locals, returns })
    }

    fn rewrite(&mut self, method: &Member, body: &Body, insertions: &Insertions) -> Option<Vec<u8>> {
        let mut code = insertions.at_start.clone();
        for &(at, instruction) in &body.instructions {
            code.extend(insertions.before_returns.iter().filter(|_| bytecode::is_return(instruction)));
            code.extend(with_moved_targets(at, instruction, insertions)?);
        }
        let (start, end) = (short(insertions.at_start.len())?, code.len());
        let moved = |offset: u16| short(insertions.moved(offset.into()));
        let handler = |&[start, end, target, class]: &[u16; 4]| {
            Some([moved(start)?, moved(end)?, moved(target)?, class.to_be_bytes()])
        };
        let mut handlers = body.handlers.iter().map(handler).collect::<Option<Vec<_>>>()?;
        handlers.extend((!insertions.handler.is_empty()).then_some([
            start,
            short(end)?,
            short(end)?,
            [0; 2],
        ]));
        code.extend(&insertions.handler);
        short(code.len())?;

        let mut attributes = Vec::new();
        for &(name, table) in &body.attributes {
            // The JVM ignores the others, which have offsets too.
            let entry_bytes = match self.class.constants.text(name)? {
                "LineNumberTable" => 4,
                "LocalVariableTable" | "LocalVariableTypeTable" => 10,
                _ => continue,
            };
            attributes.push((name, with_moved_starts(table, entry_bytes, insertions)?));
        }
        let frames = self.frames(method, body, insertions, end)?;
        if !frames.is_empty() && self.class.version >= FIRST_VERSION_WITH_FRAMES {
            attributes.push((self.constants.text(FRAMES)?, frames::write(&frames)));
        }
        let max_stack = body.max_stack + 1 + 2 * HOOK_WIDTHS[HOOK_WIDTHS.len() - 1];
        let mut new =
            [&short(max_stack)?, &short(insertions.max_locals)?, &block(&code)[..], &short(handlers.len())?]
                .concat();
        new.extend(handlers.as_flattened().as_flattened());
        new.extend(short(attributes.len())?);
        attributes
            .iter()
            .for_each(|(name, table)| new.extend([&name.to_be_bytes(), &block(table)[..]].concat()));
        Some(new)
    }

    fn frames(
        &mut self,
        method: &Member,
        body: &Body,
        insertions: &Insertions,
        end: usize,
    ) -> Option<Vec<Frame>> {
        let is_unfinished = method.name == CONSTRUCTOR && self.class.name != OBJECT;
        let this = if is_unfinished { Type::UNINITIALISED_THIS } else { Type::object(self.class.this) };
        let mut initial = Vec::from_iter((method.flags & STATIC == 0).then_some(this));
        for parameter in descriptor::parameters(method.descriptor) {
            initial.push(match descriptor::letter(parameter) {
                b'L' => Type::object(self.constants.class(descriptor::class_name(parameter))?),
                letter => Type::primitive(letter),
            });
        }
        let table = body.attributes.iter().find(|(name, _)| self.class.constants.text(*name) == Some(FRAMES));
        let mut frames = table.map_or(Some(Vec::new()), |(_, table)| frames::read(table, initial.clone()))?;
        frames.iter_mut().for_each(|frame| frame.move_to(|offset| insertions.moved(offset)));
        if !insertions.handler.is_empty() {
            let stack = Vec::from([Type::object(self.constants.class("java/lang/Throwable")?)]);
            frames.push(Frame { offset: end, locals: Vec::new(), stack });
        }
        let object = Type::object(self.constants.class(OBJECT)?);
        for Frame { locals, .. } in frames.iter_mut().filter(|_| !insertions.copies.is_empty()) {
            let this =
                if locals.contains(&Type::UNINITIALISED_THIS) { Type::UNINITIALISED_THIS } else { object };
            let unused = body.max_locals.checked_sub(locals.iter().map(|local| local.slots()).sum())?;
            locals.resize(locals.len() + unused, Type::TOP);
            for copy in &insertions.copies {
                match copy {
                    (Local::This, _) => locals.extend([this, Type::TOP]),
                    (_, b'L') => locals.extend([object, Type::TOP]),
                    _ => locals.push(Type::LONG),
                }
            }
        }
        frames.splice(
            ..0,
            insertions.if_allowed.map(|offset| Frame { offset, locals: initial, stack: Vec::new() }),
        );
        Some(frames)
    }
}

/// Fails if a jump no longer reaches.
fn with_moved_targets(at: usize, instruction: &[u8], insertions: &Insertions) -> Option<Vec<u8>> {
    let moved = |distance: i32| {
        Some(insertions.moved(at.checked_add_signed(distance as isize)?) as i32 - insertions.moved(at) as i32)
    };
    let mut new = instruction.to_vec();
    let (first, is_target): (usize, fn(usize) -> bool) = match *instruction {
        [opcode @ (153..=168 | 198 | 199), high, low] => {
            let distance = i16::try_from(moved(i16::from_be_bytes([high, low]).into())?).ok()?;
            return Some([&[opcode], &distance.to_be_bytes()[..]].concat());
        }
        [200 | 201, ..] => (1, |_| true),
        [TABLE_SWITCH, ..] => (4 - at % 4, |word| word == 0 || word > 2),
        [LOOKUP_SWITCH, ..] => (4 - at % 4, |word| word == 0 || word > 2 && word % 2 == 1),
        _ => return Some(new),
    };
    for (_, word) in
        new[first..].as_chunks_mut().0.iter_mut().enumerate().filter(|&(word, _)| is_target(word))
    {
        *word = moved(i32::from_be_bytes(*word))?.to_be_bytes();
    }
    Some(new)
}

/// Each entry starts with an offset, and a long one goes on with a length. What began with the method still does.
fn with_moved_starts(table: &[u8], entry_bytes: usize, insertions: &Insertions) -> Option<Vec<u8>> {
    let mut new = table.to_vec();
    for entry in new.get_mut(2..)?.chunks_exact_mut(entry_bytes) {
        let mut reader = Reader(entry);
        let (start, length) = (usize::from(reader.u16()?), usize::from(reader.u16()?));
        let moved = if start == 0 { 0 } else { insertions.moved(start) };
        entry[..2].copy_from_slice(&short(moved)?);
        if entry_bytes > 4 {
            entry[2..4].copy_from_slice(&short(insertions.moved(start + length) - moved)?);
        }
    }
    Some(new)
}
