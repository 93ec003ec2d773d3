// The calls that tracers get wrong. Each prints what it really was.
#include <setjmp.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/sdt.h>

#include "other.h"
#include "target.h"

// Finding the code

static int opaque(int value) {
    __asm__ volatile("" : "+r"(value));
    return value;
}

inline __attribute__((always_inline)) void also_inlined(int value) { printf("also_inlined %d\n", value); }
extern inline void also_inlined(int value);

static inline __attribute__((always_inline)) void only_inlined(int value, const char *text) {
    printf("only_inlined %d %s\n", value, text);
    if (__builtin_expect(value < 0, 0))
        fputs("", stderr);
}

struct pair {
    int first, second;
};

static __attribute__((noinline)) void cloned(const struct pair *pair, int fixed, int varying) {
    USE(pair->second);
    printf("cloned %d %d\n", fixed, varying);
}

static __attribute__((noinline, cold)) void rarely(int value) { USE(value); }

static void in_parts(int value) {
    USE(value);
    if (__builtin_expect(value < 10, 1))
        return;
    for (int round = 0; round < value; round++) {
        if (opaque(round) == 1000)
            rarely(round);
        fprintf(stderr, "%.0s%.0s%.0d", "a", "b", opaque(0));
        fprintf(stderr, "%.0s%.0s%.0d", "c", "d", opaque(0));
        fprintf(stderr, "%.0s%.0s%.0d", "e", "f", opaque(0));
    }
}

PROBED void loops_at_once(volatile int *rounds) {
    do {
        *rounds -= 1;
    } while (*rounds > 0);
}

static __attribute__((noinline)) void twin(int value) { printf("twin here %d\n", value); }

PROBED void find_the_code(void) {
    void (*volatile through_symbol)(int) = also_inlined;
    also_inlined(opaque(1));
    through_symbol(2);
    const char *volatile words[] = {"first", "again"};
    only_inlined(opaque(3), words[0]);
    for (int round = opaque(0); round < opaque(3); round++)
        only_inlined(round - 1, words[1]);
    struct pair pair = {opaque(4), opaque(5)};
    cloned(&pair, 7, opaque(8));
    cloned(&pair, 7, opaque(9));
    puts("in_parts 3");
    in_parts(opaque(3));
    puts("in_parts 12");
    in_parts(opaque(12));
    puts("in_parts 11");
    in_parts(opaque(11));
    volatile int rounds = 5;
    puts("loops_at_once 5");
    loops_at_once(&rounds);
    puts("loops_at_once 0");
    loops_at_once(&rounds);
    twin(opaque(10));
    call_the_other_twin(opaque(11));
}

// Reading values

struct large {
    long words[3];
    char letter;
};

enum colour { RED = -1, GREEN, BLUE };
typedef unsigned short port_number;
typedef const port_number listening_port;

struct mixed {
    int low : 3;
    unsigned high : 9;
    union {
        unsigned whole;
        unsigned char bytes[4];
    };
    enum colour colour;
};

long total = -40;

PROBED void many(long a, long b, long c, long d, long e, long f, int seventh, long eighth) {
    printf("many %ld %d %ld\n", a + b + c + d + e + f, seventh, eighth);
}

PROBED void by_value(struct pair small, struct large large, double weight, int after) {
    USE(weight > 0);
    printf("by_value %d %ld %d %d\n", small.second, large.words[2], large.letter, after);
}

PROBED struct large make_large(long seed) {
    printf("make_large %ld %ld\n", seed, seed * 3);
    return (struct large){{seed, seed * 2, seed * 3}, 'x'};
}

PROBED void narrow(signed char small, short medium, bool flag, enum colour colour, listening_port port) {
    printf("narrow %d %d %s %d %d\n", small, medium, flag ? "true" : "false", colour, port);
}

PROBED void fields(const struct mixed *mixed, struct hidden *hidden) {
    printf("fields %d %d %d %d %d %ld\n", mixed->low, mixed->high, mixed->bytes[1], mixed->colour,
           secret_of(hidden), total);
}

PROBED void counted(const char *bytes, int length) { printf("counted %.*s\n", length, bytes); }

PROBED int parse(const char *text, long *out) {
    *out = (long)strlen(text);
    printf("parsed %s %ld\n", text, *out);
    return 0;
}

PROBED void with_locals(int count, int step) {
    int sum = opaque(100);
    for (int round = 0; round < opaque(count); round++) {
        sum += opaque(step);
        printf("line %d %d\n", round, sum);
    }
}

PROBED void read_values(void) {
    many(1, 2, 3, 4, 5, 6, -7, 1L << 40);
    by_value((struct pair){1, -2}, (struct large){{3, 4, 5}, 'q'}, 0.5, 6);
    USE(make_large(7).words[0]);
    narrow(-3, -300, true, RED, 65000);
    total = opaque(-41);
    fields(&(struct mixed){.low = -2, .high = 300, .whole = 0x1234, .colour = RED}, make_hidden());
    counted("abcdef", 4);
    long length = 0;
    USE(parse("hello", &length));
    with_locals(3, 10);
    const int number = opaque(-12);
    STAP_PROBE3(matrix, reached, number, total, "a probe");
    printf("reached %d %ld a probe\n", number, total);
}

// Returns

static jmp_buf escape;

PROBED int callee(int value) {
    printf("callee returned %d\n", value + 1);
    return value + 1;
}

PROBED int ends_in_a_call(int value) { return callee(value * 2); }

PROBED int recurse(int depth) {
    if (depth == 100)
        longjmp(escape, 1);
    const int result = depth > 0 ? recurse(depth == 101 ? 100 : depth - 1) + 1 : 0;
    printf("recurse %d returned %d\n", depth, result);
    return result;
}

PROBED void see_returns(void) {
    printf("ends_in_a_call 4 returned %d\n", ends_in_a_call(4));
    if (!setjmp(escape))
        recurse(101);
    USE(recurse(2));
}

int main(void) {
    find_the_code();
    read_values();
    see_returns();
}
