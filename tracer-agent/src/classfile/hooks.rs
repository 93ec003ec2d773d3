//! The code that calls the agent. It passes a site's number, then numbers as longs, then references.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::bytecode::{INVOKE_STATIC, WIDE};
use super::constants::Additions;
use super::{Constants, MethodName, NATIVE, OBJECT, STATIC, descriptor};
use crate::protocol::Moment;

pub const HOOK_METHOD: &str = "hook";
/// Takes a double and returns its bits. Calling the JDK's would make the program's loader look for a class.
const BITS_METHOD: (&str, &str) = ("bits", "(D)J");
/// The first throws any exception that pltrace has ordered. If it returns true, one of the others has the method's result.
pub const VERDICT_METHODS: [(&str, &str); 4] =
    [("isDenied", "()Z"), ("integer", "()J"), ("real", "()D"), ("object", "()Ljava/lang/Object;")];
/// How many values a call can have. Unused ones are nulls.
pub const HOOK_WIDTHS: [usize; 3] = [3, 6, 16];

/// The names and descriptors of the native methods that hooks call.
pub fn native_methods() -> Vec<(&'static str, String)> {
    let of_width = |width| (0..=width).map(move |numbers| (HOOK_METHOD, hook_descriptor(numbers, width)));
    HOOK_WIDTHS
        .into_iter()
        .flat_map(of_width)
        .chain(
            [BITS_METHOD]
                .into_iter()
                .chain(VERDICT_METHODS)
                .map(|(name, descriptor)| (name, descriptor.into())),
        )
        .collect()
}

/// The file of the class that declares them.
pub fn hook_class_file(name: &str) -> Option<Vec<u8>> {
    const PUBLIC: u16 = 1;
    const START_FOR_JAVA_8: &[u8] = b"\xCA\xFE\xBA\xBE\0\0\0\x34";
    let (methods, mut constants) = (native_methods(), Additions::after(&Constants::parse(1, &[])?));
    // The zeros count interfaces, fields and attributes.
    let mut words =
        Vec::from([PUBLIC, constants.class(name)?, constants.class(OBJECT)?, 0, 0, methods.len() as u16]);
    for (name, descriptor) in &methods {
        words.extend([PUBLIC | STATIC | NATIVE, constants.text(name)?, constants.text(descriptor)?, 0]);
    }
    let ((count, pool), rest) = (constants.finish(), words.into_iter().chain([0]).flat_map(u16::to_be_bytes));
    Some([START_FOR_JAVA_8, &count, &pool, &Vec::from_iter(rest)].concat())
}

fn hook_descriptor(numbers: usize, width: usize) -> String {
    format!("(I{}{})V", "J".repeat(numbers), "Ljava/lang/Object;".repeat(width - numbers))
}

pub struct Hook {
    pub moment: Moment,
    pub site: u32,
    pub may_deny: bool,
    /// Each with its type's letter. The numbers come first.
    pub values: Vec<(Local, u8)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Local {
    This,
    Parameter(usize),
    /// The result or the exception.
    Outcome,
}

pub(super) struct Assembler<'a> {
    pub code: Vec<u8>,
    pub constants: &'a mut Additions,
    pub hook_class: &'a str,
}

pub(super) fn slots(letter: u8) -> usize {
    match letter {
        b'V' => 0,
        b'J' | b'D' => 2,
        _ => 1,
    }
}

impl Assembler<'_> {
    fn access(&mut self, int_opcode: u8, slot: usize, letter: u8) {
        let opcode =
            int_opcode + b"JFDL".iter().position(|&known| known == letter).map_or(0, |kind| 1 + kind as u8);
        match (letter, u8::try_from(slot)) {
            (b'V', _) => {}
            (_, Ok(slot)) => self.code.extend([opcode, slot]),
            _ => self.code.extend([WIDE, opcode, (slot >> 8) as u8, slot as u8]),
        }
    }

    pub fn load(&mut self, slot: usize, letter: u8) {
        self.access(21, slot, letter);
    }

    pub fn store(&mut self, slot: usize, letter: u8) {
        self.access(54, slot, letter);
    }

    fn with_index(&mut self, opcode: u8, index: u16) {
        self.code.extend([opcode, (index >> 8) as u8, index as u8]);
    }

    fn call(&mut self, name: &str, descriptor: &str) -> Option<()> {
        let method = self.constants.method(MethodName { class: self.hook_class, name, descriptor })?;
        self.with_index(INVOKE_STATIC, method);
        Some(())
    }

    /// Loads a local as a long or a reference.
    pub fn load_word(&mut self, slot: usize, letter: u8) -> Option<()> {
        const INT_TO_LONG: u8 = 133;
        const FLOAT_TO_DOUBLE: u8 = 141;
        self.load(slot, letter);
        match letter {
            b'J' | b'L' => {}
            b'F' | b'D' => {
                self.code.extend((letter == b'F').then_some(FLOAT_TO_DOUBLE));
                self.call(BITS_METHOD.0, BITS_METHOD.1)?;
            }
            _ => self.code.push(INT_TO_LONG),
        }
        Some(())
    }

    /// `place` gives the slot of a value, and the letter of what is there.
    pub fn hook(&mut self, hook: &Hook, place: impl Fn(Local, u8) -> Option<(usize, u8)>) -> Option<()> {
        const LOAD_CONSTANT: u8 = 19;
        const NULL: u8 = 1;
        let site = self.constants.integer(hook.site)?;
        self.with_index(LOAD_CONSTANT, site);
        for &(local, letter) in &hook.values {
            let (slot, letter) = place(local, letter)?;
            self.load_word(slot, letter)?;
        }
        let width = HOOK_WIDTHS.into_iter().find(|&width| width >= hook.values.len())?;
        self.code.extend((hook.values.len()..width).map(|_| NULL));
        self.call(
            HOOK_METHOD,
            &hook_descriptor(hook.values.iter().filter(|(_, letter)| *letter != b'L').count(), width),
        )
    }

    /// Returns from the method if its call has been denied. Gives the offset at which it goes on otherwise.
    pub fn obey(&mut self, result: Option<&str>) -> Option<Option<usize>> {
        const IF_FALSE: u8 = 153;
        const POP: u8 = 87;
        const CHECK_CAST: u8 = 192;
        const LONG_TO_INT: u8 = 136;
        const DOUBLE_TO_FLOAT: u8 = 144;
        const RETURN_INT: u8 = 172;
        let [is_denied, integer, real, object] = VERDICT_METHODS;
        self.call(is_denied.0, is_denied.1)?;
        // A constructor can only throw.
        let Some(result) = result else {
            self.code.push(POP);
            return Some(None);
        };
        let (jump, letter) = (self.code.len(), descriptor::letter(result));
        self.with_index(IF_FALSE, 0);
        match letter {
            b'V' => {}
            b'L' => {
                let class = self
                    .call(object.0, object.1)
                    .and_then(|()| self.constants.class(descriptor::class_name(result)))?;
                self.with_index(CHECK_CAST, class);
            }
            b'F' | b'D' => self
                .call(real.0, real.1)
                .map(|()| self.code.extend((letter == b'F').then_some(DOUBLE_TO_FLOAT)))?,
            _ => self
                .call(integer.0, integer.1)
                .map(|()| self.code.extend((letter != b'J').then_some(LONG_TO_INT)))?,
        }
        self.code.push(
            RETURN_INT + b"JFDLV".iter().position(|&known| known == letter).map_or(0, |kind| 1 + kind as u8),
        );
        let target = self.code.len();
        self.code[jump + 2] = (target - jump) as u8;
        // The method's first instruction may have a frame of its own.
        self.code.push(0);
        Some(Some(target))
    }

    /// Pads the code with `nop`s, so that a `switch` after it stays aligned.
    pub fn finish(&mut self) -> Vec<u8> {
        self.code.resize(self.code.len().next_multiple_of(4), 0);
        core::mem::take(&mut self.code)
    }
}
