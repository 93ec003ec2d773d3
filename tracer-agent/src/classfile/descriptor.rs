//! Types as class files write them, such as `(I[Ljava/lang/String;)V`.

use alloc::string::String;

pub fn parameters(method: &str) -> impl Iterator<Item = &str> + Clone {
    let mut rest = method.strip_prefix('(').unwrap_or_default();
    core::iter::from_fn(move || {
        let element = rest.trim_start_matches('[');
        let length = match element.bytes().next()? {
            b')' => return None,
            b'L' => element.find(';')? + 1,
            _ => 1,
        };
        let (first, after) = rest.split_at_checked(rest.len() - element.len() + length)?;
        rest = after;
        Some(first)
    })
}

pub fn result(method: &str) -> &str {
    method.get(2 + parameters(method).map(str::len).sum::<usize>()..).unwrap_or_default()
}

/// A primitive type's letter, `V`, or `L` for any reference.
pub fn letter(descriptor: &str) -> u8 {
    descriptor.bytes().next().filter(|&letter| letter != b'[').unwrap_or(b'L')
}

/// The name by which the constant pool and JVMTI know a reference type.
pub fn class_name(descriptor: &str) -> &str {
    descriptor.strip_prefix('L').and_then(|name| name.strip_suffix(';')).unwrap_or(descriptor)
}

/// As Java writes it, but for `$` before a nested class.
pub fn in_source(descriptor: &str) -> String {
    let element = descriptor.trim_start_matches('[');
    let name = match element {
        "Z" => "boolean",
        "B" => "byte",
        "C" => "char",
        "S" => "short",
        "I" => "int",
        "J" => "long",
        "F" => "float",
        "D" => "double",
        "V" => "void",
        class => class_name(class),
    };
    name.replace('/', ".") + &"[]".repeat(descriptor.len() - element.len())
}

/// The letter of the primitive that a class holds.
pub const BOXES: [(&str, u8); 8] = [
    ("java/lang/Integer", b'I'),
    ("java/lang/Long", b'J'),
    ("java/lang/Boolean", b'Z'),
    ("java/lang/Double", b'D'),
    ("java/lang/Character", b'C'),
    ("java/lang/Float", b'F'),
    ("java/lang/Short", b'S'),
    ("java/lang/Byte", b'B'),
];
