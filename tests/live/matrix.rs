//! Builds the awkward calls of `tests/matrix` in every way, and requires exactly what the program prints.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use libtest_mimic::Trial;

use crate::cases::{ENGINES, Expected, verify};
use crate::harness::{Scratch, assert_refused, pltrace, project};
use crate::{Needs, trial, trials};

const FLAGS: [&str; 20] = [
    "-O0",
    "-O1",
    "-O2",
    "-O3",
    "-Os",
    "-O2 -flto",
    "-O2 -fcf-protection -fstack-protector-all -fno-omit-frame-pointer",
    "-O2 -no-pie -fno-pie",
    "-O2 -static",
    "-O2 -static-pie",
    "-O2 -fuse-ld=lld",
    "-O2 -ffunction-sections -Wl,--gc-sections",
    "-O0 -gdwarf-4",
    "-O2 -gdwarf-4",
    "-O2 -gdwarf-4 -fdebug-types-section",
    "-O0 -gsplit-dwarf",
    "-O2 -gsplit-dwarf",
    "-O2 -gsplit-dwarf -gdwarf-4",
    "-O2 -gz=zlib",
    "-O2 -fPIC -rdynamic",
];

const SEPARATE: &str = "objcopy --only-keep-debug calls calls.debug; strip calls";
const BY_ID: &str = r#"id=$(readelf -n calls | sed -n 's/.*Build ID: //p'); first=$(echo "$id" | cut -c-2)
    mkdir -p "debug/.build-id/$first"; mv calls.debug "debug/.build-id/$first/${id#??}.debug""#;

/// A name, flags, and what is then done to the program.
const PACKAGINGS: [(&str, &str, &[&str]); 6] = [
    ("zstd", "", &["objcopy --compress-debug-sections=zstd calls"]),
    ("dwz", "-gdwarf-4", &["cp calls twin; dwz -m shared.debug -M \"$PWD/shared.debug\" calls twin"]),
    ("dwp", "-gsplit-dwarf -gdwarf-4", &["dwp -o calls.dwp ./*.dwo; rm ./*.dwo"]),
    ("debuglink", "-Wl,--build-id=none", &[SEPARATE, "objcopy --add-gnu-debuglink=calls.debug calls"]),
    ("build-id", "-Wl,--build-id", &[SEPARATE, BY_ID]),
    ("debuginfod", "-Wl,--build-id", &[SEPARATE]),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![Needs::Root; a_debug_file_of_another_build_is_not_used];
    let mut add = |name: String, build: String, packaging: &'static str, steps: &'static [&str]| {
        for engine in ENGINES {
            let build = build.clone();
            trials.push(trial(format!("matrix::{name} ({engine})"), Needs::Root, move || {
                run(&build, packaging, steps, engine)
            }));
        }
    };
    for compiler in ["gcc", "clang"] {
        FLAGS
            .iter()
            .for_each(|flags| add(format!("{compiler} {flags}"), format!("{compiler} {flags}"), "", &[]));
        for (name, flags, steps) in PACKAGINGS {
            add(format!("{compiler} {name}"), format!("{compiler} -O2 {flags}"), name, steps);
        }
    }
    for linking in ["-pie", "-static"] {
        // musl has no `sys/sdt.h` of its own.
        add(
            format!("musl {linking}"),
            format!("musl-gcc -O2 {linking} -idirafter /usr/include/x86_64-linux-gnu"),
            "",
            &[],
        );
    }
    trials
}

fn build(scratch: &Scratch, build: &str) {
    let (compiler, flags) = build.split_once(' ').unwrap();
    let compile = format!("{compiler} -g {flags} -Wall -Wextra -Werror -Wno-unused-command-line-argument");
    let sources =
        [project("tests/matrix"), project("tests/targets/target.h")].map(|path| path.display().to_string());
    scratch.shell(&format!(
        "cp '{}'/* '{}' .; {compile} -c calls.c other.c; {compile} calls.o other.o -o calls",
        sources[0], sources[1]
    ));
}

fn run(flags: &str, packaging: &str, steps: &[&str], engine: &str) {
    let (scratch, mut command) = (Scratch::new(), pltrace());
    build(&scratch, flags);
    steps.iter().for_each(|step| _ = scratch.shell(step));
    if packaging == "build-id" {
        command = std::process::Command::new("unshare");
        let script = r#"mount --bind "$0" /usr/lib/debug; exec "$@""#;
        command
            .args(["--mount", "sh", "-ec", script])
            .arg(scratch.path("debug"))
            .arg(pltrace().get_program())
            .env_remove("SUDO_UID");
    } else if packaging == "debuginfod" {
        command.env("DEBUGINFOD_URLS", serve(std::fs::read(scratch.path("calls.debug")).unwrap()));
        command.env("DEBUGINFOD_CACHE_PATH", scratch.path("cache")).env("NO_PROXY", "127.0.0.1");
    }
    verify(
        &scratch,
        (&scratch.path("spec.plv"), &[scratch.path("calls")]),
        &Expected::default(),
        (command, engine),
    );
}

/// Answers one request for debug information, and returns its own address.
fn serve(file: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        let request: Vec<_> =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        assert!(request[0].starts_with("GET /buildid/") && request[0].contains("/debuginfo "));
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", file.len()).unwrap();
        stream.write_all(&file).unwrap();
    });
    address
}

fn a_debug_file_of_another_build_is_not_used() {
    let scratch = Scratch::new();
    let spec = scratch.write("one.plv", "events { e(value) = { callee(value) } }");
    let explain = || {
        pltrace()
            .args(["explain", "--spec"])
            .arg(&spec)
            .arg("--exe")
            .arg(scratch.path("calls"))
            .output()
            .unwrap()
    };
    build(&scratch, "gcc -O0");
    scratch.shell("objcopy --only-keep-debug calls calls.debug");
    build(&scratch, "gcc -O2");
    scratch.shell("objcopy --strip-debug --add-gnu-debuglink=calls.debug calls");
    assert_refused(&explain(), &["calls has no debug information for `callee`"]);

    build(&scratch, "gcc -O2 -gsplit-dwarf");
    scratch.shell("gcc -g -O0 -gsplit-dwarf -c calls.c");
    assert_refused(&explain(), &["calls.dwo is missing or of another build"]);
}
