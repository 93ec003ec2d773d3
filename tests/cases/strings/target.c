#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "target.h"

enum { PAGE = 4096, LONG = 10000 };

PROBED void two(const char *first, const char *second) { printf("%s|%s\n", first ? first : "null", second); }

PROBED void counted(const void *bytes, int length) { printf("%.*s\n", length, (const char *)bytes); }

int main(int argc, char **argv) {
    two("", "caf\xc3\xa9");
    two(NULL, "after null");
    counted("no end here", 6);

    static char text[LONG + 1];
    for (int position = 0; position < LONG; position++) {
        text[position] = (char)('a' + position % 26);
    }
    two(text, text + LONG - 100);

    // It ends just before a page that cannot be read.
    char *pages = mmap(NULL, 2L * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + PAGE, PAGE, PROT_NONE);
    pages[PAGE - 2] = 'z';
    two(pages + PAGE - 2, "edge");

    // It is on a page that the program has never touched.
    const char *untouched = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open(argv[argc - 1], O_RDONLY), 0);
    counted(untouched + 1, 3);
    two(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), "zero page");
    return 0;
}
