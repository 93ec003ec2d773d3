//! The values of a spec, the compiled form of its rules, and the one evaluator of that form.
//!
//! This crate needs no operating system and knows nothing of the spec's syntax, so that code inside a
//! target can run the same rules as the monitor. Code, values and paused rules are all serialisable.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod arithmetic;
mod code;
mod compute;
mod escape;
mod evaluate;
mod map;
mod progress;
mod quick;
mod share;
pub mod shortcut;
mod text;
mod time;
mod value;
mod value_type;

pub use arithmetic::{Binary, Comparison, Fault, MAX_TEXT_BYTES, Unary};
pub use code::{Code, Context, Effect, Op, Operand, Path, Variable};
pub use compute::Surroundings;
pub use escape::{Printable, bytes_from_text, text_from_bytes};
pub use evaluate::{Evaluator, Host, Outcome, Paused};
pub use map::Map;
pub use progress::{Progress, Trail};
pub use quick::{Quick, Transitions};
pub use share::Share;
pub use text::Text;
pub use time::Time;
pub use value::{Clock, Object, Process, Unreadable, Value};
pub use value_type::ValueType;
