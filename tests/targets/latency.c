// For each line "WHAT ROUNDS" on standard input, does that so often, and prints the median nanoseconds.
// WHAT is `idle` for one call after a pause, `fork` for a child, or `exec` for a child that starts this
// program.
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "target.h"

enum { MAX_ROUNDS = 1000 };

PROBED long work(long round, long size) { return round * 31 + size; }

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int compare(const void *left, const void *right) {
    return (*(const long *)left > *(const long *)right) - (*(const long *)left < *(const long *)right);
}

static long measure(char what, char *program) {
    usleep(what == 'i' ? 3000 : 0);
    long start = now();
    if (what == 'i') {
        USE(work(1, 64));
    } else if (fork() == 0) {
        _exit(what == 'e' ? execl(program, program, "once", NULL) : work(1, 64) < 0);
    } else {
        wait(NULL);
    }
    return now() - start;
}

int main(int count, char **words) {
    if (count > 1) {
        return work(1, 64) < 0;
    }
    char line[64];
    setbuf(stdout, NULL);
    for (puts("ready"); fgets(line, sizeof line, stdin);) {
        long times[MAX_ROUNDS];
        long rounds = strtol(line + 4, NULL, 10) % MAX_ROUNDS;
        for (long round = 0; round < rounds; round++) {
            times[round] = measure(line[0], words[0]);
        }
        qsort(times, (size_t)rounds, sizeof *times, compare);
        printf("%ld\n", rounds > 0 ? times[rounds / 2] : 0);
    }
}
