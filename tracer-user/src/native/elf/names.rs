//! Functions by the names that their source gives them, in C, C++ and Rust.

use std::borrow::Cow;

use cpp_demangle::DemangleOptions;

use super::Symbol;

/// A function's name as a pattern has it, such as `send` or `mail::Sender::send`.
pub struct SourceName {
    path: String,
}

impl SourceName {
    pub fn new(written: &str) -> Self {
        Self { path: written.split_whitespace().collect::<String>() }
    }

    /// What the function is called inside its class or namespace.
    pub fn last(&self) -> &str {
        self.path.rsplit("::").next().unwrap_or_default()
    }

    pub fn is_exactly(&self, qualified: &str) -> bool {
        self.path.trim_start_matches("::") == qualified
    }

    /// Outer namespaces may be left out, unless the name starts with `::`.
    pub fn fits(&self, qualified: &str) -> bool {
        self.is_exactly(qualified)
            || qualified.strip_suffix(&self.path).is_some_and(|outer| outer.ends_with("::"))
    }

    /// The symbol's qualified name, if this fits it.
    pub fn match_symbol<'a>(&self, symbol: &Symbol<'a>) -> Option<Cow<'a, str>> {
        if symbol.name == self.path {
            return Some(symbol.name.into());
        }
        // Demangling is slow, and a mangled name holds every identifier as it is.
        let last = self.last().trim_start_matches('~');
        let is_operator = last.starts_with("operator") && is_mangled(symbol.name);
        (is_operator || symbol.name.contains(last))
            .then(|| qualified(symbol.name))
            .filter(|name| self.fits(name))
    }
}

fn is_mangled(symbol: &str) -> bool {
    symbol.starts_with("_Z") || symbol.starts_with("_R")
}

/// With its namespaces, but without parameters, template arguments, or what a compiler adds to a copy.
pub fn qualified(symbol: &str) -> Cow<'_, str> {
    match demangle(symbol, &DemangleOptions::new().no_params().no_return_type()) {
        Some(name) => plain(&name).into(),
        None => without_suffix(symbol).into(),
    }
}

/// Other languages have dots in their own names.
fn without_suffix(symbol: &str) -> &str {
    const SUFFIXES: [&str; 12] = [
        "isra",
        "constprop",
        "part",
        "cold",
        "lto_priv",
        "localalias",
        "llvm",
        "specialized",
        "argprom",
        "argelim",
        "__uniq",
        "resolver",
    ];
    let is_suffix = |suffix: &str| SUFFIXES.contains(&suffix) || suffix.parse::<u32>().is_ok();
    symbol
        .split_once('.')
        .filter(|(_, rest)| rest.split('.').next().is_some_and(is_suffix))
        .map_or(symbol, |(name, _)| name)
}

/// For C++, with its parameters' types.
pub fn in_full(symbol: &str) -> Cow<'_, str> {
    demangle(symbol, &DemangleOptions::new().no_return_type()).map_or_else(|| qualified(symbol), Cow::from)
}

fn demangle(symbol: &str, options: &DemangleOptions) -> Option<String> {
    if !is_mangled(symbol) {
        return None;
    }
    // Rust's older mangling is C++'s, with a hash as the last name.
    let in_rust = rustc_demangle::try_demangle(symbol)
        .ok()
        .filter(|_| symbol.starts_with("_R") || symbol.contains("17h"));
    let in_cpp =
        || cpp_demangle::Symbol::new(symbol.split('.').next()?).ok()?.demangle_with_options(options).ok();
    in_rust.map(|name| format!("{name:#}")).or_else(in_cpp)
}

/// Drops template arguments and tags. Rust's `<Type as Trait>::method` becomes `Type::method`.
pub fn plain(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "");
    let (name, operator) = name.split_at(
        name.find("::operator").or(name.starts_with("operator").then_some(0)).unwrap_or(name.len()),
    );
    let (mut kept, mut depth, mut rest) = (String::new(), 0usize, name);
    if let Some(inner) = name.strip_prefix('<') {
        rest = inner;
    }
    while let Some(character) = rest.chars().next() {
        match character {
            '-' if rest.starts_with("->") => rest = &rest[1..],
            ' ' if depth == 0 && rest.starts_with(" as ") => depth += 1,
            '<' | '[' => depth += 1,
            '>' | ']' => depth = depth.saturating_sub(1),
            _ if depth == 0 => kept.push(character),
            _ => {}
        }
        rest = &rest[character.len_utf8()..];
    }
    kept.replace("::::", "::").trim_end_matches("::").to_owned() + &operator.replace(' ', "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_give_the_names_of_the_source() {
        for (symbol, name) in [
            ("send.constprop.0", "send"),
            ("main.send", "main.send"),
            ("_ZN4mail6Sender4sendEi.isra.0", "mail::Sender::send"),
            ("_ZN12_GLOBAL__N_13BoxIiE3putEi", "Box::put"),
            ("_Z5twiceIlET_S0_", "twice"),
            ("_ZN4mail6SenderD2Ev", "mail::Sender::~Sender"),
            ("_ZN4mail6SenderlsEi", "mail::Sender::operator<<"),
            ("_Z4nameB5cxx11v", "name"),
            ("_ZN4shop4Cart3add17h0123456789abcdefE", "shop::Cart::add"),
            (
                "_ZN52_$LT$shop..Cart$u20$as$u20$core..ops..drop..Drop$GT$4drop17h0123456789abcdefE",
                "shop::Cart::drop",
            ),
        ] {
            assert_eq!(qualified(symbol), name);
        }
    }
}
