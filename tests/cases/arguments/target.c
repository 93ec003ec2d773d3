#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

#include "target.h"

enum colour { RED = -2, BLUE = 7 };
struct pair {
    int first;
    short second;
    long third;
};
struct large {
    long items[5];
};

PROBED void narrow(signed char a, unsigned char b, short c, unsigned d, bool e, enum colour f) {
    printf("narrow %d %d %d %u %s %d\n", a, b, c, d, e ? "true" : "false", f);
}

PROBED void many(long a, long b, long c, long d, long e, unsigned long f, int g, long h) {
    printf("many %ld %lu %d %ld\n", a + b + c + d + e, f, g, h);
}

PROBED void after_floats(double x, int a, float y, int b) {
    USE(x > y);
    printf("afterFloats %d %d\n", a, b);
}

PROBED void by_value(struct pair pair, struct large large, int after) {
    printf("byValue %d %d %ld %ld %d\n", pair.first, pair.second, pair.third, large.items[4], after);
}

PROBED struct large hidden_pointer(int seed) {
    printf("hiddenPointer %d\n", seed);
    return (struct large){{seed}};
}

// The compiler may specialise this for its one caller.
static __attribute__((noinline)) int specialised(int fixed, int varying) {
    return printf("specialised %d %d\n", fixed, varying);
}

int main(int argc, char **argv) {
    USE(argv);
    narrow(-3, 200, -300, UINT_MAX, true, RED);
    many(1, 2, 3, 4, 5, ULONG_MAX, -7, LONG_MIN);
    after_floats(1.5, 11, 2.5F, 22);
    by_value((struct pair){-1, -2, 3}, (struct large){{0, 0, 0, 0, 44}}, 9);
    USE(hidden_pointer(5).items[0]);
    specialised(42, argc);
    specialised(42, argc + 1);
    return 0;
}
