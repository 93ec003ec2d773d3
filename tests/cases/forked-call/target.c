#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "target.h"

PROBED int split(void) { return fork() == 0 ? 0 : 1; }

int main(void) {
    if (split() == 1) {
        wait(NULL);
        puts("1");
    }
    return 0;
}
