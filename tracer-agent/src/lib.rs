//! What pltrace puts into its targets, and the formats that it shares with them.
//!
//! pltrace builds this crate as an ordinary library, and as two shared objects that it embeds. The one for a JVM links to no
//! particular C library, so that it loads beside any. The one with the feature `hooks` is for native code, and uses none
//! at all. Neither has a way to survive a panic.

#![no_std]

extern crate alloc;

pub mod channel;
pub mod classfile;
pub mod hooks;
#[cfg(not(feature = "hooks"))]
mod jvm;
pub mod message;
pub mod pool;
pub mod protocol;
#[cfg(not(feature = "hooks"))]
mod runtime;
#[cfg(panic = "abort")]
mod standalone;
