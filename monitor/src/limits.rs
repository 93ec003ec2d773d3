//! The stated limits. Each is far above real use, and keeps bad input from exhausting time, stack or memory.

/// Bytes in a spec and its imports together.
pub const SPEC_BYTES: usize = 4 << 20;
/// Operators, brackets, statements and calls around one another.
pub const NESTING: usize = 400;
/// Scopes, or imports, inside one another.
pub const SCOPE_DEPTH: usize = 16;
/// Keys of a scope and its enclosing scopes together.
pub const KEYS: usize = 16;
/// Expressions and statements in a spec, once its conditions and actions are written out where they are used.
pub const EXPANDED_SIZE: usize = 2_000_000;
/// Bytes in one line of a trace.
pub const LINE_BYTES: usize = 16 << 20;
/// Emitted and clock events between two input events, beyond [`CASCADE_PER_INSTANCE`] for each live instance.
pub const CASCADE: u64 = 1_000_000;
pub const CASCADE_PER_INSTANCE: u64 = 16;
/// The default for [`Options::max_instances`](crate::Options::max_instances).
pub const INSTANCES: usize = 10_000_000;
