// Returns across switched stacks, and under a seccomp filter that allows almost nothing.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "target.h"

static ucontext_t contexts[2];

PROBED int yield(int from, int value) {
    swapcontext(&contexts[from], &contexts[1 - from]);
    printf("yield %d %d\n", value, value + 1);
    return value + 1;
}

static void coroutine(void) {
    USE(yield(1, 10));
    USE(yield(1, 20));
}

PROBED int leaf(int value) { return value * 3; }

static void allow_only_write_and_exit(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_write, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){5, rules});
}

int main(void) {
    static char stack[1 << 16];
    getcontext(&contexts[1]);
    contexts[1].uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    contexts[1].uc_link = &contexts[0];
    makecontext(&contexts[1], coroutine, 0);
    for (int value = 1; value <= 3; value++)
        USE(yield(0, value));
    allow_only_write_and_exit();
    printf("leaf %d\n", leaf(4));
    fflush(stdout);
    _exit(0);
}
