#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "target.h"

enum kind { PLAIN, URGENT };
struct job {
    enum kind kind;
};

PROBED void submit(const struct job *job, long size, unsigned long mask, const char *name) {
    if (job && job->kind == URGENT) {
        printf("urgent %ld\n", size);
    }
    if ((size * 3 - 1) / 2 % 5 == -3 || (mask >> 62 & 2)) {
        printf("arithmetic %ld\n", size);
    }
    if (size < 0 || (unsigned long)size < mask) {
        printf("mixed %ld\n", size);
    }
    if (name && strcmp(name, "a name of some length") == 0) {
        printf("named %ld\n", size);
    }
    if (name && strncmp(name, "a n", 3) == 0) {
        printf("prefixed %ld\n", size);
    }
}

int main(void) {
    const char *names[] = {"a name of some length", "a name of some lengths", "a ", NULL,
                           "a name of sime length"};
    const struct job jobs[] = {{PLAIN}, {URGENT}};
    for (long size = -9; size <= 9; size++) {
        long turn = size + 9;
        submit(turn % 3 == 2 ? NULL : &jobs[turn % 3], size, turn % 4 ? 4 : ULONG_MAX, names[turn % 5]);
    }
    return 0;
}
