// Calls after a vfork, after the main thread has exited, and after an exec from another thread.
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "target.h"

static pthread_t main_thread;
static char *program;

PROBED void step(const char *name) { dprintf(STDOUT_FILENO, "%s\n", name); }

static void *grandchild(void *unused) {
    step("in a thread of a thread");
    return unused;
}

static void *survivor(void *unused) {
    pthread_join(main_thread, NULL);
    step("after the main thread");
    pthread_t thread;
    pthread_create(&thread, NULL, grandchild, NULL);
    pthread_join(thread, NULL);
    if (fork() == 0) {
        step("forked from a thread");
        _exit(0);
    }
    wait(NULL);
    execl(program, program, "after exec from a thread", NULL);
    return unused;
}

int main(int count, char **arguments) {
    if (count > 1) {
        step(arguments[1]);
        return 0;
    }
    program = arguments[0];
    if (vfork() == 0) {      // NOLINT: what runs between vfork and exec is the point.
        step("after vfork"); // NOLINT
        execl(program, program, "after vfork and exec", NULL);
        _exit(1);
    }
    wait(NULL);
    main_thread = pthread_self();
    pthread_t thread;
    pthread_create(&thread, NULL, survivor, NULL);
    pthread_exit(NULL);
}
