//! What pltrace loads into a JVM, and the formats that the two share.
//!
//! pltrace builds this crate twice: as an ordinary library, and as the shared object that it embeds. That object
//! links to no particular C library, so that it loads into a JVM on any, and has no way to survive a panic.

#![no_std]

extern crate alloc;

pub mod channel;
pub mod classfile;
mod jvm;
pub mod message;
pub mod pool;
pub mod protocol;
mod runtime;
