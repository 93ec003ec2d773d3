#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>

#include "target.h"

// More calls than the kernel's return probes can nest.
enum { DEEP = 100 };

static jmp_buf escape;

PROBED short leaf(int value) { return (short)-value; }

PROBED int parse(char *text, long *out) {
    *out = strtol(text, NULL, 10);
    text[0] = 'x';
    return 1;
}

PROBED int recurse(int depth) {
    if (depth == 0) {
        return 0;
    }
    int inner = recurse(depth - 1);
    printf("recurse %d %d\n", depth - 1, inner);
    return inner + 2;
}

PROBED int inner(int value) {
    if (value < 0) {
        longjmp(escape, 1);
    }
    return value * 10;
}

PROBED int outer(int value) { return inner(value + 1); }

PROBED int into_library(int value) { return abs(value) > 0 ? putchar('\n') : 0; }

int main(void) {
    printf("leaf 4 %d\n", leaf(4));
    char text[] = "123";
    long number = 0;
    parse(text, &number);
    printf("parse 123 %ld\n", number);
    printf("recurse %d %d\n", DEEP, recurse(DEEP));
    printf("inner 2 20\nouter 1 %d\n", outer(1));
    if (setjmp(escape) == 0) {
        outer(-5);
    }
    printf("inner 3 %d\n", inner(3));
    printf("intoLibrary 10");
    into_library(1);
    return 0;
}
