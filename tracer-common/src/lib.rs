//! What the probes and the user side share.
//!
//! A *fetch plan* is a short list of [`plan::Op`]s that says which values to take from a stopped thread, whether
//! to keep the event, and how to lay it out. Plans are data, so one prebuilt probe serves every spec.

#![no_std]
#![forbid(unsafe_code)]

pub mod interpreter;
pub mod kernel;
pub mod plan;
pub mod record;
pub mod x86_64;
