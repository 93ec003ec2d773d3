//! The values of a system-side body, and how each becomes one of a Java type.

use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;

use pltrace_evaluator::Value;

use crate::classfile::OBJECT;
use crate::classfile::descriptor::{self, BOXES};
use crate::jvm::classes::Vm;
use crate::jvm::jni::{Object, Slot, Weak};
use crate::jvm::values::{Meaning, meaning_of};

/// From the narrowest.
const NUMBERS: &[u8] = b"BSIJFD";
const BOXING: u32 = 100;

#[derive(Clone, Copy)]
pub enum Operand {
    /// An integer of the spec's, which has no Java type yet.
    Whole(i64),
    Real(f64),
    Slot(Slot),
    /// It stands for its static members.
    Class(Object),
}

/// As much of an operand as the choice of a method depends on.
pub enum Shape {
    /// The narrowest type that it fits, and whether it fits a `char`.
    Whole(u8, bool),
    Real,
    Number(u8),
    Null,
    Instance(Weak),
}

fn narrowest(whole: i64) -> u8 {
    let fits =
        [i8::try_from(whole).is_ok(), i16::try_from(whole).is_ok(), i32::try_from(whole).is_ok(), true];
    NUMBERS[fits.iter().position(|&fits| fits).unwrap_or_default()]
}

/// How many steps of widening lead from one primitive type to another.
fn widening(from: u8, to: u8) -> Option<u32> {
    let rank = |letter| NUMBERS.iter().position(|&known| known == letter);
    match from {
        _ if from == to => Some(0),
        b'C' => widening(b'I', to).map(|steps| steps + 1),
        _ => rank(to)?.checked_sub(rank(from)?).map(|steps| steps as u32),
    }
}

pub fn converted(from: u8, word: u64, to: u8) -> Slot {
    let is_real = |letter| matches!(letter, b'F' | b'D');
    let word = match (is_real(from), is_real(to)) {
        (false, true) => (word as i64 as f64).to_bits(),
        (true, false) => f64::from_bits(word) as i64 as u64,
        _ => word,
    };
    Slot::Number(to, word)
}

impl Operand {
    pub fn of_number(value: &Value) -> Option<Self> {
        match *value {
            Value::Boolean(flag) => Some(Self::Slot(Slot::Number(b'Z', flag.into()))),
            Value::Int(whole) => Some(Self::Whole(whole)),
            Value::Null => Some(Self::Slot(Slot::Reference(None))),
            Value::Float(_) | Value::Time(_) => value.as_float().map(Self::Real),
            _ => None,
        }
    }

    /// With its type's letter, out of any box.
    pub fn number(self, vm: Vm) -> Option<(u8, u64)> {
        match self {
            Self::Whole(whole) => Some((b'J', whole as u64)),
            Self::Real(real) => Some((b'D', real.to_bits())),
            Self::Slot(Slot::Number(letter, word)) => Some((letter, word)),
            Self::Slot(Slot::Reference(Some(object)))
                if let Meaning::Number(slot) = meaning_of(vm, object) =>
            {
                Self::Slot(slot).number(vm)
            }
            _ => None,
        }
    }

    pub fn shape(self, vm: Vm) -> Option<Shape> {
        Some(match self {
            Self::Whole(whole) => Shape::Whole(narrowest(whole), u16::try_from(whole).is_ok()),
            Self::Real(_) => Shape::Real,
            Self::Slot(Slot::Number(letter, _)) => Shape::Number(letter),
            Self::Slot(Slot::Reference(None)) => Shape::Null,
            Self::Slot(Slot::Reference(Some(object))) | Self::Class(object) => {
                Shape::Instance(vm.env.weak(vm.env.class_of(object)?)?)
            }
        })
    }

    pub fn has_shape(self, vm: Vm, shape: &Shape) -> bool {
        match (self, shape) {
            (Self::Whole(whole), &Shape::Whole(letter, is_char)) => {
                (narrowest(whole), u16::try_from(whole).is_ok()) == (letter, is_char)
            }
            (Self::Slot(Slot::Number(letter, _)), &Shape::Number(other)) => letter == other,
            (Self::Real(_), Shape::Real) | (Self::Slot(Slot::Reference(None)), Shape::Null) => true,
            (Self::Slot(Slot::Reference(Some(object))) | Self::Class(object), Shape::Instance(class)) => {
                vm.env.class_of(object).is_some_and(|own| vm.env.is_same(class, own))
            }
            _ => false,
        }
    }

    /// How badly it fits a type, if it does, and the primitive type that it takes on the way.
    ///
    /// An integer of the spec's does not fit `Object`: as an `Integer` it would silently miss in a map of `Long`s.
    pub fn fit(self, vm: Vm, wanted: &str) -> Option<(u32, u8)> {
        let (letter, class) = (descriptor::letter(wanted), descriptor::class_name(wanted));
        let (target, cost) =
            BOXES.iter().find(|(name, _)| *name == class).map_or((letter, 0), |&(_, inner)| (inner, BOXING));
        let rank = |object| {
            vm.ancestry(vm.env.class_of(object)?)
                .iter()
                .position(|named| named.name == class)
                .map(|rank| rank as u32)
        };
        match self {
            Self::Whole(whole) if target == b'C' => u16::try_from(whole).ok().map(|_| (cost + 9, target)),
            Self::Whole(whole) => widening(narrowest(whole), target)
                .map(|_| (cost + widening(b'I', target).unwrap_or(8), target)),
            Self::Real(_) => {
                widening(target, b'D').filter(|&steps| steps < 2).map(|steps| (cost + steps, target))
            }
            Self::Slot(Slot::Number(own, _)) if letter != b'L' => {
                widening(own, letter).map(|steps| (steps, letter))
            }
            Self::Slot(Slot::Number(own, _)) => {
                let is_general = [OBJECT, "java/lang/Comparable"].contains(&class)
                    || class == "java/lang/Number" && NUMBERS.contains(&own);
                (own == target || is_general).then_some((BOXING + u32::from(is_general), own))
            }
            Self::Slot(Slot::Reference(None)) => (letter == b'L').then_some((0, b'L')),
            Self::Slot(Slot::Reference(Some(_))) if letter != b'L' => {
                widening(self.number(vm)?.0, letter).map(|steps| (BOXING + steps, letter))
            }
            Self::Slot(Slot::Reference(Some(object))) | Self::Class(object) => {
                Some((if class == OBJECT { BOXING - 1 } else { rank(object)? }, b'L'))
            }
        }
    }

    /// `through` is what [`Self::fit`] gave for that type.
    pub fn pass(self, vm: Vm, wanted: &str, through: u8) -> Option<Slot> {
        match self {
            Self::Slot(slot) if through == b'L' => return Some(slot),
            Self::Class(class) => return Some(Slot::Reference(Some(class))),
            _ => {}
        }
        let (from, word) = self.number(vm)?;
        let number = converted(from, word, through);
        if descriptor::letter(wanted) != b'L' {
            return Some(number);
        }
        let ((name, _), &(class, ..)) =
            BOXES.iter().zip(&vm.known.boxes).find(|((_, letter), _)| *letter == through)?;
        let method = vm.env.method_id(
            class,
            c"valueOf",
            &CString::new(format!("({})L{name};", char::from(through))).ok()?,
            true,
        )?;
        vm.env.invoke(class, (method, true), b'L', &[number]).ok()
    }

    pub fn as_type(self, vm: Vm, wanted: &str) -> Result<Slot, String> {
        let slot = self.fit(vm, wanted).and_then(|(_, through)| self.pass(vm, wanted, through));
        slot.ok_or_else(|| format!("{} is no {}", self.describe(vm), descriptor::in_source(wanted)))
    }

    pub fn describe(self, vm: Vm) -> String {
        match self {
            Self::Whole(_) => "an int of the spec's".into(),
            Self::Real(_) => "a float of the spec's".into(),
            Self::Slot(Slot::Number(letter, _)) => {
                descriptor::in_source(char::from(letter).encode_utf8(&mut [0; 4]))
            }
            Self::Slot(Slot::Reference(None)) => "null".into(),
            Self::Slot(Slot::Reference(Some(object))) | Self::Class(object) => vm
                .env
                .class_of(object)
                .map(|class| vm.tool.class_name(class).replace('/', "."))
                .unwrap_or_default(),
        }
    }
}
