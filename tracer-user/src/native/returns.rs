//! Chooses how to observe a function's returns without harming the target.
//!
//! The kernel's return probe swaps the return address for a trampoline's. That is quick, but it kills a program
//! that unwinds through the call or switches stacks in it. Probes on the `ret` instructions change nothing,
//! but cost more, and miss a tail call to an unknown function.

use super::elf::Image;
use super::x86_64::flow::Flow;
use crate::kernel::Abilities;

#[derive(PartialEq)]
pub enum Returns {
    Trampoline,
    Instructions,
}

/// Fails with the reason why neither way will do.
pub fn choose(
    image: &Image,
    flow: &Flow,
    may_prefer_trampoline: bool,
    hazard: &dyn Fn() -> Hazard,
) -> Result<Returns, String> {
    let has_unknown_exit = flow.has_unknown_exit;
    let wants_trampoline = has_unknown_exit || may_prefer_trampoline && flow.is_self_contained(image);
    if !wants_trampoline {
        return Ok(Returns::Instructions);
    }
    match hazard() {
        Hazard::None => Ok(Returns::Trampoline),
        Hazard::DuringCalls(_) if !has_unknown_exit => Ok(Returns::Trampoline),
        _ if !has_unknown_exit => Ok(Returns::Instructions),
        Hazard::DuringCalls(reason) | Hazard::Always(reason) => Err(reason),
    }
}

/// Why the trampoline could harm a process.
#[derive(Clone)]
pub enum Hazard {
    None,
    /// Only if the function calls other code.
    DuringCalls(String),
    Always(String),
}

/// `images` are all the files of the programs that use the function. With `is_shared`, other programs do too.
pub fn kernel_hazard(images: &[&Image], is_shared: bool, abilities: Abilities) -> Hazard {
    if is_shared {
        return Hazard::Always("the probe would be in every program that uses the library".into());
    }
    if abilities.filters_return_probes() {
        return Hazard::Always("this kernel lets a seccomp filter kill a program for it".into());
    }
    hazard(images)
}

/// That of any change to a return address.
pub fn hazard(images: &[&Image]) -> Hazard {
    let mut hazard = Hazard::None;
    // The C library defines all of these, and uses none unless it is asked to.
    for image in
        images.iter().filter(|image| !image.name.starts_with("libc.so") && !image.name.starts_with("ld-"))
    {
        if image.has_section(".gopclntab") {
            return Hazard::Always(format!("{} is a Go program, whose stacks move", image.name));
        } else if image.mentions(&["__cxa_throw", "_Unwind_RaiseException", "pthread_cancel", "backtrace"]) {
            hazard = Hazard::DuringCalls(format!("{} can unwind the stack", image.name));
        } else if image.mentions(&["swapcontext", "setcontext", "jump_fcontext"]) {
            hazard = Hazard::DuringCalls(format!("{} can switch stacks", image.name));
        }
    }
    hazard
}
