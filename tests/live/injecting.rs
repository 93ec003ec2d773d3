//! The agent in awkward processes and awkward code.

use std::os::unix::process::CommandExt;
use std::process::{Command, Output};

use libtest_mimic::Trial;
use nix::sys::signal::Signal;

use crate::attaching::{Setup, WORK, code_of, setup};
use crate::cases::{Expected, verify};
use crate::harness::{Process, Scratch, assert_refused, pltrace, wait_until};
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    trials![Needs::Root;
        hooks_need_no_privileges,
        a_stopped_target_stays_stopped,
        a_target_of_another_tracer_is_refused,
        the_hooks_of_a_dead_pltrace_are_cleared_away,
        a_sandbox_is_respected,
        short_functions_and_jumps_into_them,
        registers_flags_and_the_red_zone_survive,
        a_call_in_progress_returns_after_the_detach,
        the_kernel_engine_never_injects,
        a_target_that_scribbles_over_its_pool_does_no_harm,
    ]
}

const INLINE: &str = "--engine=inline";
const NOBODY: u32 = 65534;

fn attach_briefly(pid: u32, spec: &std::path::Path, engine: &str) -> Output {
    pltrace()
        .args(["attach", "--duration=0s", engine, "--pid", &pid.to_string(), "--spec"])
        .arg(spec)
        .output()
        .unwrap()
}

fn run_inline(scratch: &Scratch, code: &str, spec: &str) {
    let (program, spec) = (scratch.build("target", code, ""), scratch.write("spec.plv", spec));
    verify(scratch, (&spec, &[program]), &Expected::default(), (pltrace(), "inline"));
}

fn hooks_need_no_privileges() {
    let Setup { spec, program, scratch, .. } = setup(WORK);
    // Another process writes the copy, or a child that a parallel test forks could hold it open.
    scratch.shell(&format!("cp '{}' pltrace", pltrace().get_program().display()));
    let mut command = Command::new(scratch.path("pltrace"));
    command.args(["run", "--format=json", INLINE, "--output=/dev/stderr", "--spec"]).arg(spec).arg(program);
    let mut monitor = Process::when_ready(
        command.uid(NOBODY).gid(NOBODY).env_remove("SUDO_UID").stderr(std::process::Stdio::null()),
    );
    monitor.call(2, 10);
    assert_eq!(monitor.finish().0, Some(0));
}

fn a_stopped_target_stays_stopped() {
    let Setup { spec, mut target, scratch: _scratch, .. } = setup(WORK);
    target.signal(Signal::SIGSTOP);
    wait_until("it has stopped", || target.state() == 'T');
    let mut monitor = Process::attach(target.pid(), &spec, &[INLINE.as_ref()]);
    wait_until("it has stopped again", || target.state() == 'T');
    target.signal(Signal::SIGCONT);
    target.call(1, 3);
    target.signal(Signal::SIGSTOP);
    assert_eq!(monitor.interrupt().summary()["events"], 3);
    wait_until("it has stopped again", || target.state() == 'T');
    target.signal(Signal::SIGCONT);
    target.call(1, 1);
}

fn a_target_of_another_tracer_is_refused() {
    let Setup { spec, mut target, scratch: _scratch, .. } = setup(WORK);
    let mut first = Process::attach(target.pid(), &spec, &[INLINE.as_ref()]);
    assert_refused(&attach_briefly(target.pid(), &spec, INLINE), &["another pltrace has its hooks there"]);
    assert_refused(
        &attach_briefly(target.pid(), &spec, "--engine=kernel"),
        &["another pltrace has its hooks there"],
    );
    first.interrupt();
    let mut first = Process::attach(target.pid(), &spec, &["--engine=kernel".as_ref()]);
    let original = code_of(&target);
    assert_refused(
        &attach_briefly(target.pid(), &spec, INLINE),
        &["another tracer may have a breakpoint there"],
    );
    assert!(code_of(&target) == original);
    target.call(1, 2);
    assert_eq!(first.interrupt().summary()["events"], 2);
    nix::sys::ptrace::seize(
        nix::unistd::Pid::from_raw(target.pid() as i32),
        nix::sys::ptrace::Options::empty(),
    )
    .unwrap();
    assert_refused(&attach_briefly(target.pid(), &spec, INLINE), &["is tracing it"]);
    target.call(1, 1);
}

fn the_hooks_of_a_dead_pltrace_are_cleared_away() {
    let Setup { spec, mut target, scratch: _scratch, .. } =
        setup(&format!("{WORK} rules {{ work(-1) -> deny(0); }}"));
    let (original, kernel_spec) = (code_of(&target), spec.with_file_name("plain.plv"));
    std::fs::write(&kernel_spec, WORK).unwrap();
    for next in [&spec, &kernel_spec] {
        let dead = Process::attach(target.pid(), &spec, &[]);
        dead.signal(Signal::SIGSTOP);
        target.send("2 5\n");
        drop(dead);
        target.line();
        let mut monitor = Process::attach(target.pid(), next, &[]);
        target.call(1, 7);
        assert_eq!(monitor.interrupt().summary()["events"], 7);
        assert!(code_of(&target) == original);
    }
    assert!(
        !std::fs::read_to_string(format!("/proc/{}/maps", target.pid())).unwrap().contains("pltrace-hooks")
    );
}

fn a_sandbox_is_respected() {
    let scratch = Scratch::new();
    let code = r#"
        #include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <stdio.h>
        #include <sys/prctl.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        PROBED void work(long round, const char *label) { USE(round); USE(label); }
        int main(void) {
            unsigned number;
            for (puts("ready"); fflush(stdout), scanf("%u", &number) == 1; puts("done")) {
                struct sock_filter rules[] = {
                    BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                };
                syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &(struct sock_fprog){4, rules});
                work(number, "label");
            }
        }"#;
    let mut target = Process::calls(&scratch.build("sandboxed", code, ""));
    let spec = scratch.write(
        "spec.plv",
        r#"events { work(n, label) = { work(n, label) } } rules { work -> log("{n}"); work -> log(label); }"#,
    );
    target.ask(&libc::SYS_reboot.to_string());
    let mut monitor = Process::attach(target.pid(), &spec, &[INLINE.as_ref()]);
    [libc::SYS_futex, libc::SYS_process_vm_readv, libc::SYS_munmap]
        .iter()
        .for_each(|number| assert_eq!(target.ask(&number.to_string()), "done"));
    let report = monitor.interrupt();
    assert_eq!((report.status, report.messages("log")), (Some(3), vec!["202", "label", "310", "11"]));
    target.ask(&libc::SYS_mmap.to_string());
    assert_refused(&attach_briefly(target.pid(), &spec, INLINE), &["its seccomp filter forbids `mmap`"]);
    assert_eq!(target.finish().0, Some(0));
}

fn short_functions_and_jumps_into_them() {
    let function = |name: &str, body: &str| {
        format!(
            r#"long {name}(long); __asm__(".globl {name}; .type {name}, @function; {name}: .cfi_startproc; {body}; .cfi_endproc; .size {name}, . - {name}");"#
        )
    };
    let functions = [
        function("roomy", "mov %rdi, %rax; add $1, %rax; add $2, %rax; add $3, %rax; ret"),
        function("tiny", "push %rdi; pop %rax; ret"),
        function("looping", "xor %eax, %eax; 1: add %rdi, %rax; dec %rdi; jnz 1b; ret"),
        function("forked", "xor %eax, %eax; test %rdi, %rdi; jz 2f; js 1f; inc %eax; 1: ret; 2: ret"),
        function("calling", "push %rax; call tiny; pop %rcx; ret"),
        function("pointing", "push %rax; lea tiny(%rip), %rax; call *%rax; pop %rcx; ret"),
    ];
    let calls = r#"int main(void) {
        printf("tiny %ld\n", tiny(5));
        printf("looping %ld\n", looping(4));
        for (long value = -1; value < 2; value++) printf("forked %ld\n", forked(value));
        printf("tiny 6\ncalling %ld\n", calling(6));
        printf("tiny 7\npointing %ld\n", pointing(7));
    }"#;
    let names = ["tiny", "looping", "forked", "calling", "pointing"];
    let spec = names.map(|name| format!(r#"events {{ {name}(r) = {{ {name}() uponReturning(long r) }} }} rules {{ {name} -> log("{name} {{r}}"); }}"#));
    run_inline(
        &Scratch::new(),
        &format!("#include <stdio.h>\n{}\n{calls}", functions.join("\n")),
        &spec.concat(),
    );
}

fn registers_flags_and_the_red_zone_survive() {
    let code = r#"
        #include <errno.h>
        #include <immintrin.h>
        #include <stdio.h>
        #include <sys/sdt.h>
        __attribute__((target("avx"))) PROBED long check(const char *label) {
            register __m256d wide __asm__("ymm1") = _mm256_set_pd(1, 2, 3, 4);
            register long first __asm__("r10") = 10, second __asm__("r11") = 11, third __asm__("rcx") = 12;
            long below, carry;
            __asm__ volatile("movq $77, -120(%%rsp); stc\n" STAP_PROBE_ASM(test, inside, 8@%[label]) "\nmov $0, %k1; adc $0, %1; mov -120(%%rsp), %0"
                : "=&r"(below), "=&r"(carry), "+x"(wide), "+r"(first), "+r"(second), "+r"(third) : [label] "r"(label) : "memory");
            return below + carry + first + second + third + (long)(wide[0] + wide[3]);
        }
        int main(void) {
            errno = EDOM;
            long sum = check("text"), failure = errno;
            printf("text %ld %ld\n", sum, failure);
        }"#;
    let spec = r#"events { inside(label) = { usdt test:inside(char *label) } } rules { inside -> log("{label} 116 33"); inside("") -> suspend; }"#;
    run_inline(&Scratch::new(), code, spec);
}

fn a_call_in_progress_returns_after_the_detach() {
    let scratch = Scratch::new();
    let code = r#"#include <stdio.h>
        int (*volatile next)(void) = getchar;
        PROBED int through_pointer(void) { puts("in"); fflush(stdout); return next(); }
        int main(void) { puts("ready"); fflush(stdout); for (getchar(); through_pointer() > 0;) {} }"#;
    let mut target = Process::calls(&scratch.build("caller", code, ""));
    let spec = scratch.write(
        "spec.plv",
        r#"events { got(byte) = { through_pointer() uponReturning(byte) } } rules { got -> log("{byte}"); }"#,
    );
    let mut monitor = Process::attach(target.pid(), &spec, &[INLINE.as_ref()]);
    assert_eq!([target.ask(""), target.ask("")], ["in"; 2]);
    assert_eq!(monitor.interrupt().messages("log"), ["10"]);
    assert_eq!(target.ask(""), "in");
    let dead = Process::attach(target.pid(), &spec, &[INLINE.as_ref()]);
    assert_eq!(target.ask(""), "in");
    drop(dead);
    assert_eq!((target.ask(""), target.finish().0), ("in".into(), Some(0)));
}

fn the_kernel_engine_never_injects() {
    let Setup { spec, target, scratch: _scratch, .. } =
        setup(&format!("{WORK} rules {{ work -> suspend; }}"));
    assert_refused(
        &attach_briefly(target.pid(), &spec, "--engine=kernel"),
        &["`work` blocks its thread", "never injects"],
    );
}

fn a_target_that_scribbles_over_its_pool_does_no_harm() {
    let scratch = Scratch::new();
    let code = r#"
        #include <stdio.h>
        #include <stdlib.h>
        #include <string.h>
        #include <unistd.h>
        PROBED void work(long round, const char *label) { USE(round); USE(label); }
        int main(void) {
            char line[512];
            unsigned long *pool = NULL;
            for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
                if (strstr(line, "pltrace-hooks")) pool = (unsigned long *)strtoul(line, NULL, 16);
            work(0, "first");
            for (int round = 0; round < 300; round++) {
                for (int word = 0; word < 5 * 4096; word++) {
                    unsigned long noise = (unsigned long)rand() << 33 ^ rand();
                    if (word > 2 && (word > 4096 || word < 40)) pool[word] = noise >> rand() % 64 & (rand() % 2 ? -1ul : 0x3000000ff);
                }
                usleep(500);
            }
        }"#;
    let spec = scratch.write("spec.plv", "events { work(n, label) = { work(n, label) } }");
    let mut command = pltrace();
    let output = command
        .args(["run", INLINE, "--spec"])
        .arg(spec)
        .arg(scratch.build("scribbler", code, ""))
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(3), "{output:?}");
}
