//! Follows a pattern's paths through objects, and turns what they lead to into a message's values.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering};

use pltrace_evaluator::Unreadable;

use super::classes::Vm;
use super::jni::{Id, Object, Slot, Weak};
use super::objects::Objects;
use super::session::Session;
use super::threads::Scratch;
use crate::classfile::{STATIC, descriptor};
use crate::message::{Kind, MAX_TEXT_BYTES};
use crate::protocol::{Read, Step, is_called};

pub enum Start {
    /// One of the hook's words, with its type's letter and descriptor.
    Word(usize, u8, String),
    /// The class, once it is found, and how many classes had been linked when it last was not.
    Class(String, Box<boxcar::Vec<Weak>>, AtomicUsize),
    Lambda,
}

pub struct Path {
    start: Start,
    /// Each with the fields that it has turned out to be.
    steps: Vec<(Step, boxcar::Vec<Field>)>,
    wants_identity: bool,
}

pub struct Field {
    pub class: Weak,
    pub id: Id,
    pub descriptor: String,
    pub is_static: bool,
}

/// What a reference is to the spec.
pub enum Meaning {
    Text(Option<Object>),
    Number(Slot),
    Object,
}

impl Path {
    pub fn new(start: Start, read: &Read) -> Self {
        let steps = read.steps.iter().map(|step| (step.clone(), boxcar::Vec::new())).collect();
        Self { start, steps, wants_identity: read.wants_identity }
    }

    #[inline(always)]
    pub fn capture(&self, vm: Vm, session: &Session, words: &[u64], scratch: &mut Scratch) {
        match self.start {
            Start::Word(word, letter, _) if letter != b'L' && self.steps.is_empty() => {
                push_number(scratch, letter, words[word])
            }
            _ => self
                .capture_slowly(vm, session, words, scratch)
                .unwrap_or_else(|reason| scratch.message.push_unreadable(reason)),
        }
    }

    #[inline(never)]
    fn capture_slowly(
        &self,
        vm: Vm,
        session: &Session,
        words: &[u64],
        scratch: &mut Scratch,
    ) -> Result<(), Unreadable> {
        let (mut slot, mut declared) = match &self.start {
            Start::Word(word, b'L', descriptor) => {
                (Slot::Reference(Object::new(words[*word] as _)), &**descriptor)
            }
            Start::Word(..) => return Err(Unreadable::NoField),
            Start::Class(name, found, tried) => {
                (Slot::Reference(Some(find_class(vm, session, name, found, tried)?)), "")
            }
            Start::Lambda => return Err(Unreadable::Lambda),
        };
        let starts_in_class = matches!(self.start, Start::Class(..));
        let mut is_own = starts_in_class;
        for (position, (step, fields)) in self.steps.iter().enumerate() {
            let Slot::Reference(holder) = slot else { return Err(Unreadable::NoField) };
            let holder = holder.ok_or(Unreadable::Memory)?;
            let next = follow(vm, (holder, declared, starts_in_class && position == 0), step, fields);
            core::mem::replace(&mut is_own, true).then(|| vm.env.delete(holder));
            (slot, declared) = next?;
        }
        match slot {
            Slot::Number(letter, word) => push_number(scratch, letter, word),
            Slot::Reference(None) => scratch.message.push(Kind::Null, 0),
            Slot::Reference(Some(object)) => {
                push_reference(
                    vm,
                    &session.objects,
                    (object, descriptor::class_name(declared)),
                    self.wants_identity,
                    scratch,
                );
                is_own.then(|| vm.env.delete(object));
            }
        }
        Ok(())
    }
}

/// `class` is the declared one.
pub fn push_reference(
    vm: Vm,
    objects: &Objects,
    (object, class): (Object, &str),
    wants_identity: bool,
    scratch: &mut Scratch,
) {
    let boxed = || descriptor::BOXES.iter().zip(&vm.known.boxes).find(|((name, _), _)| *name == class);
    let meaning = if class == "java/lang/String" {
        Meaning::Text(None)
    } else if let Some((_, &(_, field, letter))) = class.starts_with("java/lang/").then(boxed).flatten() {
        Meaning::Number(vm.env.field(object, field, letter, false))
    } else if let Some(number) = Objects::known(vm.tool, object) {
        objects.note_sent(vm.env, number, object);
        return scratch.message.push(Kind::Object, number);
    } else {
        meaning_of(vm, object)
    };
    match (&meaning, wants_identity) {
        (&Meaning::Number(Slot::Number(letter, word)), false) => push_number(scratch, letter, word),
        (Meaning::Text(name), false) => {
            match vm.env.text(name.unwrap_or(object), &mut scratch.units, MAX_TEXT_BYTES) {
                true => scratch.message.push_text(&scratch.units),
                false => scratch.message.push_unreadable(Unreadable::TooLong),
            }
        }
        _ => match objects.number(vm.tool, object, !matches!(meaning, Meaning::Object)) {
            Some(number) => {
                objects.note_sent(vm.env, number, object);
                scratch.message.push(Kind::Object, number);
            }
            None => scratch.message.push_unreadable(Unreadable::Memory),
        },
    }
    if let Meaning::Text(Some(name)) = meaning {
        vm.env.delete(name);
    }
}

#[inline(always)]
pub fn push_number(scratch: &mut Scratch, letter: u8, word: u64) {
    let kind = match letter {
        b'Z' => Kind::Boolean,
        b'F' | b'D' => Kind::Float,
        _ => Kind::Int,
    };
    scratch.message.push(kind, word);
}

pub fn meaning_of(Vm { env, known, .. }: Vm, object: Object) -> Meaning {
    if env.is_instance(object, known.string) {
        return Meaning::Text(None);
    }
    if env.is_instance(object, known.enumeration.0)
        && let Slot::Reference(name @ Some(_)) = env.field(object, known.enumeration.1, b'L', false)
    {
        return Meaning::Text(name);
    }
    let is_number = env.is_instance(object, known.number);
    let mut boxes = known.boxes.iter().filter(|(.., letter)| is_number != matches!(letter, b'Z' | b'C'));
    let found = boxes.find(|(class, ..)| env.is_instance(object, *class));
    found.map_or(Meaning::Object, |&(_, field, letter)| {
        Meaning::Number(env.field(object, field, letter, false))
    })
}

/// Takes one step from `holder`, which has its declared type with it, and may be a class for the sake of its statics.
pub fn follow<'f>(
    vm: Vm,
    (holder, declared, is_class): (Object, &str, bool),
    step: &Step,
    fields: &'f boxcar::Vec<Field>,
) -> Result<(Slot, &'f str), Unreadable> {
    let read = |field: &'f Field| {
        let class = vm.env.upgrade(&field.class)?;
        let is_there = if is_class { field.is_static } else { vm.env.is_instance(holder, class) };
        let from = if field.is_static { class } else { holder };
        let slot = is_there
            .then(|| vm.env.field(from, field.id, descriptor::letter(&field.descriptor), field.is_static));
        vm.env.delete(class);
        Some((slot?, &*field.descriptor))
    };
    if let Some(found) = fields.iter().find_map(|(_, field)| read(field)) {
        return Ok(found);
    }
    let class = if is_class { Some(holder) } else { vm.env.class_of(holder) }.ok_or(Unreadable::Memory)?;
    let name = vm.tool.class_name(class);
    let found = match (step, name.strip_prefix('[')) {
        (Step::Field(field), Some(_)) if field == "length" => {
            Some((Slot::Number(b'I', vm.env.length(holder).into()), ""))
        }
        (&Step::Element(position), Some(element)) if position < vm.env.length(holder) => {
            Some((vm.env.element(holder, position, descriptor::letter(element)), ""))
        }
        (Step::Field(field), None) => {
            let found = vm.env.frame(|| find_field(vm, class, descriptor::class_name(declared), field));
            found
                .filter(|field| field.is_static || !is_class)
                .and_then(|field| fields.get(fields.push(field)))
                .and_then(read)
        }
        _ => None,
    };
    (!is_class).then(|| vm.env.delete(class));
    found.ok_or(Unreadable::NoField)
}

/// As in Java, the declared type's field comes before one that a subclass has given the same name.
pub fn find_field(vm: Vm, class: Object, declared: &str, name: &str) -> Option<Field> {
    let ancestry = vm.ancestry(class);
    let (below, from_declared) = ancestry
        .split_at(ancestry.iter().position(|named| is_called(&named.name, declared)).unwrap_or_default());
    from_declared.iter().chain(below).find_map(|named| {
        let (id, field) = vm.tool.fields(named.class)?.into_iter().find(|(_, field)| field.name == name)?;
        Some(Field {
            class: vm.env.weak(named.class)?,
            id,
            descriptor: field.descriptor,
            is_static: field.flags & STATIC != 0,
        })
    })
}

/// There must be exactly one of the name, and its static fields must have been set.
fn find_class(
    vm: Vm,
    session: &Session,
    name: &str,
    found: &boxcar::Vec<Weak>,
    tried: &AtomicUsize,
) -> Result<Object, Unreadable> {
    let (known, linked) = (
        || found.iter().find_map(|(_, class)| vm.env.upgrade(class)),
        session.linked.load(Ordering::Relaxed),
    );
    let search = || {
        vm.env.frame(|| {
            if let [only] =
                &Vec::from_iter(vm.loaded().into_iter().filter(|named| is_called(&named.name, name)))[..]
            {
                vm.env.weak(only.class).map(|class| found.push(class));
            }
        });
        tried.store(linked, Ordering::Relaxed);
        known()
    };
    let class = known().or_else(|| (tried.load(Ordering::Relaxed) != linked).then(search)?);
    class.filter(|&class| vm.tool.is_initialised(class)).ok_or(Unreadable::NoField)
}
