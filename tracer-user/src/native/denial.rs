//! What a function returns if its call is denied.

use pltrace_agent::pool::verb;
use pltrace_monitor::Value;

use super::calls::Passing;
use super::ctype::CType;
use super::location::Location;

#[derive(Clone, Copy)]
pub enum Denial {
    Nothing,
    Value(Passing),
    /// With the reason.
    Impossible(&'static str),
}

impl Denial {
    pub const NO_CALL: Self = Self::Impossible(
        "only a call that has yet to run can be denied, and here it has no entry of its own",
    );

    pub fn of(result: &CType, location: &Location) -> Self {
        match (result, Passing::of(result)) {
            (CType::Void, _) => Self::Nothing,
            (_, None) => Self::Impossible("only a number or a pointer can be returned in its place"),
            _ if !location.is_available() => Self::Impossible(
                "its callers may not look at its result, since the compiler knows them all; export the function, or in C make it non-static",
            ),
            (_, Some(passing)) => Self::Value(passing),
        }
    }

    /// The verbs and the value of the order. Only the register that the function would set is changed.
    pub fn order(self, value: Option<&Value>) -> Result<(u64, u64), String> {
        match (self, value) {
            (Self::Impossible(reason), _) => Err(reason.into()),
            (Self::Nothing | Self::Value(Passing::Untyped), None) => Ok((verb::DENY, 0)),
            (Self::Nothing, Some(_)) => Err("the function returns nothing, so write `deny()`".into()),
            (Self::Value(_), None) => Err("the function returns a value, so write it as in `deny(0)`".into()),
            (Self::Value(passing), Some(value)) => match passing.word(value) {
                Some((word, is_float)) => {
                    Ok((verb::DENY | if is_float { verb::WITH_FLOAT } else { verb::WITH_INTEGER }, word))
                }
                None => Err(format!("the function cannot return the {} {value}", value.type_name())),
            },
        }
    }
}
