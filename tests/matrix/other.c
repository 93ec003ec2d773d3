// Defines a struct that `calls.c` only points to, and a static function of a name that it has too.
#include "other.h"

#include <stdio.h>

#include "target.h"

struct hidden {
    long padding;
    int secret;
};

PROBED struct hidden *make_hidden(void) {
    static struct hidden hidden = {.secret = 42};
    return &hidden;
}

PROBED int secret_of(const struct hidden *hidden) { return hidden->secret; }

static __attribute__((noinline)) void twin(const char *where, long value) {
    printf("twin %s %ld\n", where, value);
}

PROBED void call_the_other_twin(long value) {
    const char *volatile where = "there";
    twin(where, value);
}
