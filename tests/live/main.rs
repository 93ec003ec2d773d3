//! End-to-end tests of the `pltrace` command, against real programs and the real kernel.
//!
//! A test whose needs are not met is reported as ignored. In CI that is a failure instead.

mod attaching;
mod calling;
mod cases;
mod checking;
mod debian;
mod enforcing;
mod entangling;
mod harness;
mod injecting;
mod inspecting;
mod java;
mod loading;
mod matrix;
mod processes;
mod redis;
mod refusals;
mod sampling;
mod service;
mod shortcuts;
mod stress;
mod tutorial;

use libtest_mimic::{Arguments, Trial};

#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    Root,
    /// A kernel that keeps probes to the targets and their descendants.
    Inheritance,
    Redis,
    Debian,
    Java,
}

pub fn trial(name: impl Into<String>, needs: Needs, test: impl FnOnce() + Send + 'static) -> Trial {
    let is_root = nix::unistd::Uid::effective().is_root();
    let can_run = match needs {
        Needs::Nothing => true,
        Needs::Root => is_root,
        Needs::Inheritance => {
            is_root && procfs::KernelVersion::current().unwrap() >= procfs::KernelVersion::new(6, 12, 0)
        }
        Needs::Redis => is_root && redis::folder().is_some(),
        Needs::Java => is_root && debian::folder().is_some() && java::homes().is_some(),
        Needs::Debian => is_root && debian::folder().is_some(),
    };
    let run = move || {
        harness::ENGINE.set("--engine=auto");
        test();
        Ok(())
    };
    Trial::test(name, run).with_ignored_flag(!can_run && std::env::var_os("CI").is_none())
}

/// A trial for each function, named after it.
#[macro_export]
macro_rules! trials {
    ($needs:expr; $($test:ident),* $(,)?) => {
        vec![$($crate::trial(concat!(module_path!(), "::", stringify!($test)), $needs, $test)),*]
    };
}

/// The same, once with each engine.
#[macro_export]
macro_rules! trials_of_both_engines {
    ($needs:expr; $($test:ident),* $(,)?) => {{
        let inline = [$($crate::trial(concat!(module_path!(), "::", stringify!($test), " (inline)"), $needs, || {
            $crate::harness::ENGINE.set("--engine=inline");
            $test()
        })),*];
        $crate::trials![$needs; $($test),*].into_iter().chain(inline).collect::<Vec<_>>()
    }};
}

fn main() {
    // The service refuses files that a group can write.
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    let trials = [
        cases::trials(),
        matrix::trials(),
        processes::trials(),
        loading::trials(),
        inspecting::trials(),
        attaching::trials(),
        injecting::trials(),
        enforcing::trials(),
        calling::trials(),
        shortcuts::trials(),
        entangling::trials(),
        sampling::trials(),
        tutorial::trials(),
        stress::trials(),
        refusals::trials(),
        checking::trials(),
        redis::trials(),
        debian::trials(),
        java::trials(),
        service::trials(),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials.into_iter().flatten().collect()).exit();
}
