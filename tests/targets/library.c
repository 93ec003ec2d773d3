// Each line on standard input is a command: "lend MEMBER TITLE", or the same with "ask", which lends on a new
// thread.
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "target.h"

enum standing { GOOD, BANNED = 7 };

typedef struct member {
    int number;
    unsigned loans : 5;
    enum standing standing;
    char name[16];
} member;

struct rules {
    long most_loans;
    double fine;
    int checks;
};

member members[] = {{0, 0, GOOD, "ann"}, {1, 0, BANNED, "bob"}, {2, 0, GOOD, "cyd"}};
struct rules rules = {2, 0.5, 0};
_Atomic int released;
// A static program has only the functions that it names.
int (*const for_blocks)(char *, size_t, const char *, ...) = snprintf;

PROBED bool is_banned(const member *who) {
    rules.checks++;
    errno = EPERM;
    return who->standing == BANNED;
}

PROBED member *find(const char *name) { return strcmp(name, "bob") == 0 ? &members[1] : NULL; }

PROBED double fine_for(int days, float rate) { return (double)days * rate * rules.fine; }

// It knows its string by the byte before it, as Redis does.
PROBED int shelf_of(const char *title) { return title[-1]; }

PROBED bool is_cleared(int number) {
    while (number == 0 && !released) {
        usleep(1000);
    }
    return true;
}

PROBED bool lend(member *who, const char *title) {
    USE(title);
    who->loans++;
    return true;
}

static void *serve(void *line) {
    char *title = NULL;
    member *who = &members[strtol((char *)line + 4, &title, 10) % 3];
    title[strcspn(title, "\n")] = 0;
    errno = 0;
    bool is_lent = lend(who, title + 1);
    printf("%s %s, %d loans, %d checks, errno %d\n", who->name, is_lent ? "yes" : "no", who->loans,
           rules.checks, errno);
    free(line);
    return NULL;
}

int main(void) {
    char line[64];
    setlinebuf(stdout);
    for (puts("ready"); fgets(line, sizeof line, stdin);) {
        pthread_t thread;
        if (line[0] == 'r') {
            released = 1;
        } else if (line[0] == 'a') {
            pthread_create(&thread, NULL, serve, strdup(line));
        } else {
            serve(strdup(line));
        }
    }
}
