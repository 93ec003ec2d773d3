// Threads that are always in malloc, dlopen, epoll_wait, fork or a signal handler, and check their own work.
// For each line on standard input, waits until each has made progress, and says so.
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "target.h"

enum { ALLOCATING, LOADING, POLLING, WORKING, FORKING, JOBS };

static atomic_long rounds[JOBS];
static atomic_long interruptions;
static int doorbell;

static void require(int holds, const char *what) {
    if (!holds) {
        USE(write(STDOUT_FILENO, what, strlen(what)));
        _exit(1);
    }
}

PROBED long work(long round, double weight) { return round < 0 ? 0 : round * 3 + (long)weight; }

static void allocate(long round) {
    size_t size = 16 + (size_t)round * 97 % 5000;
    long *block = malloc(size);
    *block = round;
    USE(block);
    require(*block == round, "malloc");
    free(block);
}

static void load(void) {
    void *library = dlopen("libm.so.6", RTLD_NOW);
    double (*root)(double) = (double (*)(double))dlsym(library, "cbrt");
    require((long)(root(27) + 0.5) == 3, "dlopen");
    dlclose(library);
}

static void await_doorbell(void) {
    struct epoll_event event = {.events = EPOLLIN};
    int set = epoll_create1(0);
    eventfd_t count = 0;
    epoll_ctl(set, EPOLL_CTL_ADD, doorbell, &event);
    while (epoll_wait(set, &event, 1, -1) < 0) {
        interruptions++;
    }
    require(eventfd_read(doorbell, &count) == 0, "epoll_wait");
    close(set);
}

static void make_child(long round) {
    int status = 0;
    pid_t child = fork();
    if (child == 0) {
        _exit((int)(work(round, 1) % 100));
    }
    require(waitpid(child, &status, 0) == child && status == (round * 3 + 1) % 100 << 8, "fork");
    usleep(2000);
}

static void on_alarm(int signal) { require(work(signal, 2) == signal * 3L + 2, "handler"); }

static void *run(void *job) {
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    if (job == &rounds[WORKING]) {
        pthread_sigmask(SIG_UNBLOCK, &alarm, NULL);
    }
    for (long round = 0;; round = ++*(atomic_long *)job) {
        switch ((atomic_long *)job - rounds) {
        case ALLOCATING:
            allocate(round);
            break;
        case LOADING:
            load();
            break;
        case POLLING:
            await_doorbell();
            break;
        case WORKING:
            errno = EDOM;
            require(work(round, 5) == round * 3 + 5 && errno == EDOM, "work");
            break;
        default:
            make_child(round);
        }
    }
    return NULL;
}

int main(void) {
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    pthread_sigmask(SIG_BLOCK, &alarm, NULL);
    signal(SIGALRM, on_alarm);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    setbuf(stdout, NULL);
    doorbell = eventfd(0, 0);
    for (int job = 0; job < JOBS; job++) {
        pthread_t thread;
        pthread_create(&thread, NULL, run, &rounds[job]);
    }
    for (puts("ready"); getchar() > 0; printf("%ld interruptions\n", atomic_exchange(&interruptions, 0))) {
        for (int job = 0; job < JOBS; job++) {
            long before = rounds[job];
            eventfd_write(doorbell, 1);
            while (rounds[job] == before) {
                usleep(100);
            }
        }
    }
}
