#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "target.h"

PROBED int greet(const char *name, unsigned char count) {
    printf("greet %s %d\n", name, count);
    return -1;
}

int main(void) {
    printf("greeted %d\n", greet("ann", 200));
    printf("access /no/such/file %d\n", R_OK);
    return access("/no/such/file", R_OK) + 1;
}
