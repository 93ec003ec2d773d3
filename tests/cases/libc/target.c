// Functions whose symbol is not their code: IFUNCs, and one that has two versions.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "target.h"

char *old_realpath(const char *path, char *resolved);
__asm__(".symver old_realpath, realpath@GLIBC_2.2.5");

static PROBED void slow_greet(int times) { printf("greet %d\n", times); }
static PROBED void fast_greet(int times) { printf("greet %d%s\n", times, ""); }

int prefers_speed = 1;
__attribute__((used)) static void (*choose_greet(void))(int) {
    return prefers_speed ? fast_greet : slow_greet;
}
void greet(int times) __attribute__((ifunc("choose_greet")));

PROBED __attribute__((ms_abi)) void other_convention(long first, long second) {
    printf("other_convention %ld %ld\n", first, second);
}

int main(void) {
    size_t (*volatile length_of)(const char *) = strlen;
    puts("strlen");
    USE(length_of("marked text"));
    greet(3);
    char resolved[4096];
    puts("realpath /usr");
    USE(old_realpath("/usr", resolved));
    puts("realpath /etc");
    USE(realpath("/etc", resolved));
    other_convention(5, 6);
}
