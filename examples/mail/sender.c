// Goes through one file of a mailing, which has the mailing's number and then an address on each line, and
// removes it. It sends nothing.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct job {
    long mailing;
    int sent;
};

struct recipient {
    char address[64];
};

__attribute__((noinline)) void send_mail(struct job *job, const struct recipient *to) {
    job->sent += strchr(to->address, '@') != NULL;
}

int main(int argc, char **argv) {
    struct recipient to;
    FILE *file = argc == 2 ? fopen(argv[1], "r") : NULL;
    if (file == NULL || fgets(to.address, sizeof to.address, file) == NULL) {
        return 2;
    }
    struct job job = {.mailing = strtol(to.address, NULL, 10)};
    while (fgets(to.address, sizeof to.address, file)) {
        to.address[strcspn(to.address, "\n")] = 0;
        send_mail(&job, &to);
    }
    return remove(argv[1]) != 0 || job.sent == 0;
}
