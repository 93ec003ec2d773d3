// USDT probes with every kind of operand, with several sites, and behind a semaphore.
#define _SDT_HAS_SEMAPHORES 1 // NOLINT: the header chose this name.
#include <stdio.h>
#include <sys/sdt.h>
#include <sys/wait.h>
#include <unistd.h>

#include "target.h"

#define SEMAPHORE __attribute__((section(".probes"), used)) volatile unsigned short

SEMAPHORE shop_operands_semaphore, shop_sale_semaphore, shop_written_semaphore;
signed char discount = -5;

PROBED void operands(long position) {
    volatile unsigned char bytes[16];
    for (int each = 0; each < 16; each++)
        bytes[each] = (unsigned char)(240 + each);
    unsigned char copies[16];
    for (int each = 0; each < 16; each++)
        copies[each] = bytes[each];
    USE(copies);
    STAP_PROBE4(shop, operands, copies[position], 5, discount, (short)-position);
    printf("operands %d 5 %d %ld\n", copies[position], discount, -position);
}

// The compiler chooses the operands above. These forms are written out, so that each is sure to occur.
PROBED void written(void) {
    long words[13] = {0x4004000000000000, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 77};
    // clang-format off
    __asm__ volatile("sub $128, %%rsp; push $-9\n" STAP_PROBE_ASM(shop, written, 8@(%%rsp) 1@-96(%%rbx,%%rcx,8) -4@$5 8f@%%rax -1@discount(%%rip) 1@%%ah) "add $136, %%rsp"
                     :
                     : "b"(words), "c"(24L), "a"(words[0] + 0x0300)
                     : "memory", "cc");
    // clang-format on
    puts("written 18446744073709551607 77 5 true -5 3");
}

static void sell(const char *item) {
    if (shop_sale_semaphore)
        STAP_PROBE1(shop, sale, item);
    printf("sale %s\n", item);
}

int main(void) {
    operands(3);
    written();
    sell("tea");
    if (shop_sale_semaphore)
        STAP_PROBE1(shop, sale, "milk");
    puts("sale milk");
    fflush(stdout);
    if (fork() == 0)
        sell("cake");
    wait(NULL);
}
