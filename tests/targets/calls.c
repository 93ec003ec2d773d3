// For each line "THREADS CALLS" on standard input, calls work() that often on each thread, and
// prints the nanoseconds that one call took.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "target.h"

enum { MAX_THREADS = 64 };

static long calls;

PROBED long mix(long value) { return value * 31; }

PROBED long work(long round, long size, const char *label) {
    USE(label);
    return mix(round) + size;
}

static void *run(void *unused) {
    for (long round = 0; round < calls; round++) {
        USE(work(round, 64, "ann@example.com"));
    }
    return unused;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

int main(void) {
    char line[64];
    setbuf(stdout, NULL);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        char *rest = NULL;
        long count = strtol(line, &rest, 10);
        calls = strtol(rest, NULL, 10);
        if (count < 1 || count > MAX_THREADS) {
            return 2;
        }
        pthread_t threads[MAX_THREADS];
        double start = now();
        for (long thread = 0; thread < count; thread++) {
            pthread_create(&threads[thread], NULL, run, NULL);
        }
        for (long thread = 0; thread < count; thread++) {
            pthread_join(threads[thread], NULL);
        }
        printf("%.1f\n", (now() - start) / (double)calls);
    }
    return 0;
}
