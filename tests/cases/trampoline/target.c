#include <stdio.h>

#include "target.h"

struct span {
    long start;
    long end;
};

PROBED long twice(long value) { return 2 * value; }

PROBED struct span around(long middle) { return (struct span){middle - 1, twice(middle)}; }

int main(void) {
    for (long middle = -1; middle <= 1; middle++) {
        struct span span = around(middle);
        printf("entered %ld\ntwice %ld\naround %ld %ld %ld\n", middle, 2 * middle, middle, span.start,
               span.end);
    }
    return 0;
}
